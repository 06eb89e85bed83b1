"""When a poll is due, what its pod says, and how a cron's annotations record that."""

import re
from datetime import UTC, datetime, timedelta

from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.api.datavolume import DataVolume
from cdi_async.protocol.outcomes import Version
from cdi_async.reconcilers.dataimportcron.schedule import next_time
from cdi_async.runtime import find_condition, timestamp
from cdi_async.storage.claim_state import Annotations
from cdi_async.storage.requests import count
from cdi_async.transfer.pod_status import PodReport

LONG_AGO = datetime.min.replace(tzinfo=UTC)
SHA256 = r"sha256:[0-9a-f]{64}"
_FIRST_PAUSE = timedelta(seconds=10)
_LONGEST_PAUSE = timedelta(minutes=5)


def parse_time(text: str | None) -> datetime:
    """The time in an annotation, or LONG_AGO if it is missing or malformed."""
    try:
        parsed = datetime.fromisoformat((text or "").strip())
        return parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        return LONG_AGO


def due(cron: DataImportCron, volume: DataVolume | None) -> datetime:
    """When to poll next. That is sooner if `volume`, pinned to a validator, fails: the source may have changed."""
    annotations = cron.annotations
    planned, last = parse_time(annotations.get(names.NEXT_POLL)), parse_time(annotations.get(names.LAST_POLL))
    if not volume or names.IMPORT_VALIDATOR not in volume.annotations or names.POLL_FAILURES in annotations:
        return planned
    running = find_condition(volume.status.conditions, "Running")
    failed = running and running.reason == "Error" and volume.status.phase != "Failed"
    if running and failed and parse_time(running.last_heartbeat_time) >= last and planned - last > _FIRST_PAUSE:
        return last + _FIRST_PAUSE
    return planned


def poll_id(cron: DataImportCron) -> str:
    """Identifies the next poll. A poller pod carries it, so that its result is recorded only once."""
    return ",".join(cron.annotations.get(key, "") for key in (names.NEXT_POLL, names.LAST_POLL, names.POLL_FAILURES))


def succeeded(cron: DataImportCron, version: Version, now: datetime) -> Annotations:
    """The cron's annotations after a poll that found `version`."""
    source = cron.spec.template.spec.source
    is_file, digest = bool(source and (source.http or source.s3)), version.digest
    if is_file and digest != version.checksum:  # It is the hash of an ETag or the like, not of the file.
        digest = digest.replace("sha256:", "version:")
    return {
        names.DESIRED_DIGEST: digest,
        names.POLLED_DIGEST: digest if is_file else None,
        names.IMPORT_VALIDATOR: version.validator or None,
        names.SOURCE_CHECKSUM: version.checksum or None,
        names.LAST_POLL: timestamp(now),
        names.NEXT_POLL: timestamp(next_time(cron.spec.schedule, now)),
        names.POLL_FAILURES: None,
        names.POLL_ERROR: None,
    }


def failed(cron: DataImportCron, message: str, now: datetime) -> Annotations:
    """The cron's annotations after a failed poll, with exponential backoff."""
    failures = count(cron.annotations.get(names.POLL_FAILURES))
    pause = min(_FIRST_PAUSE * 2 ** min(failures, 10), _LONGEST_PAUSE)
    return {
        names.NEXT_POLL: timestamp(min(now + pause, next_time(cron.spec.schedule, now))),
        names.POLL_FAILURES: str(failures + 1),
        names.POLL_ERROR: message,
    }


def answer(pod: Pod, observed: PodReport, *, pulled_by_node: bool, late: bool) -> Version | str | PodReport:
    """A poller's result: the version that it found, an error message, or its report if it is still running."""
    statuses, message = pod.status.container_statuses, observed.reason.message
    if pulled_by_node and (image_id := next((each.image_id for each in statuses if each.image_id), "")):
        if found := re.search(f"@({SHA256})$", image_id):
            return Version(digest=found[1])
        return f"The node names no registry digest for the image, only {image_id[:200]}. Use pullMethod pod."
    if observed.outcome and (version := observed.outcome.version) and re.fullmatch(SHA256, version.digest):
        return version
    if observed.reason.name == "ImagePullFailed":
        waiting = (each.state.waiting for each in (*pod.status.init_container_statuses, *statuses))
        said = next((each.message for each in waiting if each and each.message), "")[:700]
        return f"{message} {said}".strip()
    if late or pod.status.reason == "DeadlineExceeded":
        stuck = observed.trouble and not observed.outcome
        return f"The poller did not answer in time. {message if stuck else 'Check the source and the network.'}"
    if observed.outcome:
        return message if observed.trouble else "The poller named no digest. Use the controller's worker image."
    return observed
