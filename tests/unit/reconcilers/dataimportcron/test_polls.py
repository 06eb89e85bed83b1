import json
from datetime import datetime, timedelta

import pytest

from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.datavolume import DataVolume
from cdi_async.protocol.outcomes import Version
from cdi_async.reconcilers.dataimportcron import polls
from cdi_async.transfer.pod_status import PodReport, report
from tests.support.crons import cron_value, digest
from tests.support.structs import make

NOW = datetime.fromisoformat("2026-01-02T10:00:00Z")


@pytest.mark.parametrize(
    ("failures", "schedule", "seconds"),
    [("", "@daily", 10), ("2", "@daily", 40), ("999", "@daily", 300), ("9", "* * * * *", 60), ("many", "@daily", 10)],
)
def test_a_failed_poll_is_retried_later_and_later_but_not_past_the_schedule(failures, schedule, seconds):
    annotations = polls.failed(cron_value(annotations={names.POLL_FAILURES: failures}, schedule=schedule), "why", NOW)
    assert polls.parse_time(annotations[names.NEXT_POLL]) == NOW + timedelta(seconds=seconds)
    assert names.DESIRED_DIGEST not in annotations


@pytest.mark.parametrize("spoiled", ["", "tomorrow", "0001-01-01T00:00:00+09:00"])
def test_a_spoiled_due_time_is_due(spoiled):
    assert polls.due(cron_value(annotations={names.NEXT_POLL: spoiled}), None) < NOW


EARLY = {
    "a pinned import has failed since the last poll": ({names.IMPORT_VALIDATOR: "etag:1"}, "Error", "10:00:05", True),
    "that failure has had its poll": ({names.IMPORT_VALIDATOR: "etag:1"}, "Error", "09:59:59", False),
    "it is running": ({names.IMPORT_VALIDATOR: "etag:1"}, "Pod is running", "10:00:05", False),
    "it is not pinned to a validator": ({}, "Error", "10:00:05", False),
}


@pytest.mark.parametrize(("pin", "reason", "since", "early"), EARLY.values(), ids=EARLY)
def test_a_source_that_may_have_moved_on_is_polled_early(pin, reason, since, early):
    cron = cron_value(annotations={names.LAST_POLL: "2026-01-02T10:00:00Z", names.NEXT_POLL: "2026-01-03T10:00:00Z"})
    running = {"type": "Running", "status": "False", "reason": reason, "lastHeartbeatTime": f"2026-01-02T{since}Z"}
    volume = make(DataVolume, annotations=pin, status={"conditions": [running]})
    assert polls.due(cron, volume) - NOW == (timedelta(seconds=10) if early else timedelta(days=1))


def pod(phase, state=None, image_id="", **status):
    container = {"name": "poller", "image": "disk:1", "imageID": image_id, "state": state or {}}
    spec = {"containers": [{"name": "poller"}]}
    return make(Pod, spec=spec, status={"phase": phase, "containerStatuses": [container], **status})


def ended(outcome, code=0):
    return pod("Failed" if code else "Running", {"terminated": {"exitCode": code, "message": json.dumps(outcome)}})


FOUND = Version(digest=digest(1))
PULL_FAILED = {"waiting": {"reason": "ErrImagePull", "message": "401 Unauthorized"}}
ANSWERS = {
    "a version": (ended({"result": "complete", "version": {"digest": digest(1)}}), {}, FOUND),
    "a version, seen late": (ended({"result": "complete", "version": {"digest": digest(1)}}), {"late": True}, FOUND),
    "what is no digest": (ended({"result": "complete", "version": {"digest": "x/y"}}), {}, "named no digest"),
    "a failure": (ended({"result": "fatal", "message": "HTTP 404"}), {}, "HTTP 404"),
    "a crash": (ended({"result": "retry", "message": "no job"}, 1), {}, "no job"),
    "the kubelet's deadline": (pod("Failed", reason="DeadlineExceeded"), {}, "did not answer in time"),
    "our deadline": (pod("Pending"), {"late": True}, "did not answer in time"),
    "our own image's id": (pod("Running", {"running": {}}, f"cdi@{digest(1)}"), {}, PodReport),
    "a pull by the node": (
        pod("Running", image_id=f"docker-pullable://a/b@{digest(1)}"),
        {"pulled_by_node": True},
        FOUND,
    ),
    "an image from no registry": (pod("Running", image_id=digest(1)), {"pulled_by_node": True}, "no registry digest"),
    "a failed pull": (pod("Pending", PULL_FAILED), {"pulled_by_node": True}, "401 Unauthorized"),
}


@pytest.mark.parametrize(("poller", "options", "expected"), ANSWERS.values(), ids=ANSWERS)
def test_what_a_poller_says(poller, options, expected):
    found = polls.answer(poller, report(poller, now=NOW), **{"pulled_by_node": False, "late": False, **options})
    if isinstance(expected, str):
        assert isinstance(found, str)
        assert expected in found
    else:
        assert expected in (found, type(found))
