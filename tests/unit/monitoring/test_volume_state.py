import re
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import pytest

from cdi_async.api import names
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim, StorageClass
from cdi_async.monitoring.volume_state import BLOCKING_REASONS, of_claim, of_data_volume

NOW = datetime(2030, 1, 1, 12, tzinfo=UTC)
JUST_NOW, LONG_AGO = "2030-01-01T11:59:00Z", "2030-01-01T09:00:00Z"
PENDING = ("Pending", "PVC disk Pending")
FOR_CONSUMER = ("Pending", "target PVC disk Pending and waiting for a first consumer.")
NO_ROOM = ("Pending", "target PVC disk Pending and failed to provision volume")
RUNNING = ("Pod is running", "")


def volume(phase, *, bound=None, running=None, changed=LONG_AGO):
    conditions = [
        {"type": type_, "status": str(said == RUNNING), "reason": said[0], "message": said[1]}
        | {"lastHeartbeatTime": changed}
        for type_, said in (("Bound", bound), ("Running", running))
        if said
    ]
    status = {"phase": phase, "conditions": conditions}
    return msgspec.convert({"metadata": {"creationTimestamp": LONG_AGO}, "status": status}, DataVolume)


VOLUMES = {
    "an import": (volume("ImportInProgress", running=RUNNING), "running", ""),
    "a populator's target binds last": (volume("ImportInProgress", bound=PENDING, running=RUNNING), "running", ""),
    "a driver's clone": (volume("CSICloneInProgress", bound=PENDING), "running", ""),
    "a measurement": (volume("CloneScheduled", bound=("SizeDetectionInProgress", "Pod p")), "running", ""),
    "no consumer": (volume("PendingPopulation", bound=FOR_CONSUMER), "waiting", "WaitForFirstConsumer"),
    "a consumer that is not served": (volume("WaitForFirstConsumer", bound=NO_ROOM), "blocked", "Pending"),
    "an upload": (volume("UploadReady", running=RUNNING), "waiting", "UploadReady"),
    "between stages": (volume("Paused", running=("Completed", "Import Complete")), "waiting", "Paused"),
    "a queue": (volume("CloneScheduled", running=("CloneQueued", "Others go first")), "waiting", "CloneQueued"),
    "an unfinished source": (volume("", bound=("CloneSourceNotReady", "Wait")), "waiting", "CloneSourceNotReady"),
    "an old volume's new pod": (volume("", running=("ContainerCreating", ""), changed=JUST_NOW), "waiting", "Starting"),
    "a pod that never starts": (volume("", running=("ContainerCreating", "")), "blocked", "NotStarted"),
    "no status for hours": (volume(""), "blocked", "NotStarted"),
    "a quota": (volume("Pending", bound=("ErrExceededQuota", "Raise it")), "blocked", "ErrExceededQuota"),
    "the pod comes first": (
        volume("", bound=FOR_CONSUMER, running=("Unschedulable", "No")),
        "blocked",
        "Unschedulable",
    ),
    "an invented reason": (volume("ImportScheduled", running=("x7f3a", "anything")), "blocked", "Other"),
    "a message alone": (volume("ImportScheduled", running=("", "anything")), "blocked", "Other"),
    "a wrong checksum": (volume("Failed", running=("ChecksumError", "It differs")), "failed", "ChecksumError"),
    "a lost claim": (volume("Failed", bound=("ClaimLost", "Claim Lost")), "failed", "ClaimLost"),
}


@pytest.mark.parametrize(("volume", "state", "reason"), VOLUMES.values(), ids=VOLUMES)
def test_the_standing_of_a_data_volume(volume, state, reason):
    assert of_data_volume(volume, NOW) == (state, reason)


def says(key, reason, message):
    return {f"{key}.reason": reason, f"{key}.message": message}


WORKING = says(names.RUNNING_CONDITION, *RUNNING)
CLAIMS = {
    "no consumer": ({}, "waiting", "WaitForFirstConsumer"),
    "a consumer": ({names.SELECTED_NODE: "a", **says(names.BOUND_CONDITION, *NO_ROOM)}, "blocked", "Pending"),
    "an import": (WORKING, "running", ""),
    "an upload": ({names.UPLOAD_TARGET: "", **WORKING}, "waiting", "UploadReady"),
    "a copy's source": (WORKING | says(names.SOURCE_RUNNING_CONDITION, "OOMKilled", "Oh"), "blocked", "OOMKilled"),
    "an invented failure": ({names.FATAL_ERROR: "", **says(names.RUNNING_CONDITION, "x7f3a", "x")}, "failed", "Other"),
}


@pytest.mark.parametrize(("annotations", "state", "reason"), CLAIMS.values(), ids=CLAIMS)
def test_the_standing_of_a_claim(annotations, state, reason):
    claim = msgspec.convert({"metadata": {"creationTimestamp": LONG_AGO, "annotations": annotations}}, Claim)
    assert of_claim(claim, StorageClass(volume_binding_mode="WaitForFirstConsumer"), NOW) == (state, reason)


def test_an_alert_names_the_same_reasons_as_the_manual():
    manual = (Path(__file__).parents[3] / "docs/troubleshooting.md").read_text()
    about_volumes = manual[manual.index("### Condition `Bound`") : manual.index("### DataSources")]
    first_cells = re.findall(r"^\| (`\w+`(?:, `\w+`)*) \|", about_volumes, re.MULTILINE)
    listed = set(re.findall(r"\w+", " ".join(first_cells)))
    harmless = {"Bound", "Pending", "CloneQueued", "CloneSourceNotReady", "SizeDetectionInProgress"}
    assert listed - harmless == BLOCKING_REASONS - {"Evicted"}  # That one is the kubelet's.
