"""A cron's status, from its annotations and its current import."""

from datetime import datetime

from msgspec.structs import replace

from cdi_async.api import names
from cdi_async.api.common import Reference
from cdi_async.api.conditions import Reason, set_condition
from cdi_async.api.dataimportcron import DataImportCron, DataImportCronStatus
from cdi_async.reconcilers.dataimportcron.imports import Import, Step, desired, is_another_disk, last_imported
from cdi_async.reconcilers.dataimportcron.polls import LONG_AGO, parse_time
from cdi_async.reconcilers.dataimportcron.queue import QUEUED
from cdi_async.runtime import find_condition, timestamp
from cdi_async.storage.claim_state import is_routinely_pending
from cdi_async.transfer.pod_status import is_trouble

NOT_AUTHORIZED = Reason("NotAuthorized", "Not authorized to create DataVolume")
POLL_FAILED = "PollFailed"
_NO_IMPORT = Reason("NoImport", "No current import")
_SCHEDULED = Reason("ImportScheduled", "Import is scheduled")
_PROGRESSING = Reason("ImportProgressing", "Import is progressing")
_SNAPSHOTTING = Reason("ImportProgressing", "Snapshot of imported data is progressing")
_UP_TO_DATE = Reason("UpToDate", "Latest import is up to date")
_OUTDATED = Reason("Outdated", "Source digest updated since last import")
_NO_DIGEST = Reason("NoDigest", "No source digest")


def updated(
    cron: DataImportCron,
    step: Step,
    now: datetime,
    *,
    invalid: Reason | None = None,
    blocked: Reason | None = None,
    pinned: bool = False,
    queued: bool = False,
) -> DataImportCronStatus:
    """The new status. `invalid` is why the cron cannot poll at all; `blocked` is why this step failed."""
    status = cron.status
    if step.current:
        status = replace(status, current_imports=(step.current,))
    if step.import_ and step.finished and step.import_.key.name != last_imported(cron):
        reference = Reference(**step.import_.key._asdict())
        status = replace(status, last_imported_pvc=reference, last_import_timestamp=timestamp(now))
    if (polled := parse_time(cron.annotations.get(names.LAST_POLL))) != LONG_AGO:
        status = replace(status, last_execution_timestamp=timestamp(polled))
    progress, freshness = _progress(cron, step, blocked), invalid or _freshness(cron, step, blocked)
    progressing, up_to_date = progress.name == _PROGRESSING.name, freshness == _UP_TO_DATE
    if up_to_date and pinned:
        label = f"{names.CRON_LABEL}={cron.name}"
        remark = f"DataSource {cron.spec.managed_data_source} lacks the label {label}, so it is not moved."
        freshness = _because(freshness, remark)
    if queued:
        progress = QUEUED if progress == _NO_IMPORT else progress
        freshness = freshness._replace(message=f"{freshness.message.rstrip('.')}. {QUEUED.message}")
    conditions = set_condition(status.conditions, "Progressing", progressing, *progress, now=now)
    conditions = set_condition(conditions, "UpToDate", up_to_date, *freshness, now=now)
    return replace(status, conditions=conditions)


def _progress(cron: DataImportCron, step: Step, blocked: Reason | None) -> Reason:
    if blocked:
        return blocked
    if (error := cron.annotations.get(names.POLL_ERROR, "")).startswith(NOT_AUTHORIZED.message):
        return NOT_AUTHORIZED._replace(message=error)
    if step.create:
        return _SCHEDULED
    if not (step.import_ and step.import_.volume) or (phase := step.import_.volume.status.phase) == "Succeeded":
        return _NO_IMPORT
    known = {"": _SCHEDULED, "ImportScheduled": _SCHEDULED, "ImportInProgress": _PROGRESSING}
    return _because(known.get(phase, Reason(phase, f"Import DataVolume phase {phase}")), import_problem(step.import_))


def _freshness(cron: DataImportCron, step: Step, blocked: Reason | None) -> Reason:
    error, wanted = cron.annotations.get(names.POLL_ERROR, ""), desired(cron)
    if not (wanted and step.import_):
        malformed = f"The annotation {names.DESIRED_DIGEST} must be sha256: or uid:, and then the digits in lower case."
        return _because(_NO_DIGEST, error or (malformed if cron.annotations.get(names.DESIRED_DIGEST) else ""))
    if error:
        return Reason(POLL_FAILED, error)
    if blocked:
        return _because(_OUTDATED, blocked.message)
    if step.current and step.current.digest != wanted.digest:
        return _because(_OUTDATED, import_problem(step.import_))
    if step.finished and is_another_disk(cron, step.import_):
        return _because(_OUTDATED, "the template has changed. If no import begins, delete this version's old imports.")
    if step.finished:
        return _UP_TO_DATE
    return _because(_SNAPSHOTTING if step.import_.filled else _PROGRESSING, import_problem(step.import_))


def _because(reason: Reason, cause: str) -> Reason:
    return reason._replace(message=f"{reason.message}: {cause}") if cause else reason


def import_problem(import_: Import) -> str:
    """Why an import is stuck; empty if it only needs time."""
    name = import_.key.name
    if import_.snapshot_ready:
        return ""
    if import_.snapshot and (error := import_.snapshot.status.error):
        return f"VolumeSnapshot {name}: {error.message[:1000]}"
    if deleted := next((each for each in import_.parts if each.terminating), None):
        return f"{deleted.kind.name} {name} is being deleted, and is made anew once it has gone."
    if import_.filled:
        return ""
    if import_.snapshot and not import_.disk:
        return f"VolumeSnapshot {name} is not ready to use. Wait for it, or delete it."
    if not import_.volume:
        return f"PVC {name} does not hold a finished import. Wait for it, or delete it." if import_.claim else ""
    running, bound = (find_condition(import_.volume.status.conditions, each) for each in ("Running", "Bound"))
    if running and not running.holds and is_trouble(Reason(running.reason, running.message)):
        return f"DataVolume {name}: {running.message}"
    if bound and not bound.holds and bound.message and not is_routinely_pending(name, bound.message):
        return f"DataVolume {name}: {bound.message}"
    return ""
