from datetime import UTC, datetime
from types import SimpleNamespace

import msgspec
import pytest

from cdi_async.api import names
from cdi_async.api.datasource import DataSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim, VolumeSnapshot
from cdi_async.reconcilers.datasource import Readiness, changes, readiness_of
from tests.support.structs import make

THEN, NOW = "2020-01-01T00:00:00Z", "2024-05-06T07:08:09Z"
OTHER = {"type": "Other", "status": "True"}


def data_source(claim, status=None):
    source = {"pvc": {"namespace": "", "name": claim}}
    return msgspec.convert({"spec": {"source": source}, "status": status or {}}, DataSource)


def having(ready, reason, claim=None):
    condition = {"type": "Ready", "status": str(ready), "reason": reason, "message": reason}
    times = {"lastTransitionTime": THEN, "lastHeartbeatTime": THEN}
    source = {"pvc": {"namespace": "", "name": claim}} if claim else {}
    return data_source("a", {"source": source, "conditions": [OTHER, condition | times]})


def patch(current, readiness):
    return msgspec.to_builtins(changes(current, readiness, datetime(2024, 5, 6, 7, 8, 9, 999, UTC)))


READY = Readiness("Ready", "Ready", data_source("a").spec.source)
TIMES = {
    "the status flips": (having(False, "NotFound"), READY, NOW),
    "the source moves": (having(True, "Ready", "b"), READY, NOW),
    "only the reason changes": (having(False, "NotFound"), Readiness("Pending", "Pending"), THEN),
}


@pytest.mark.parametrize(("current", "readiness", "transition"), TIMES.values(), ids=TIMES)
def test_times_move_only_with_what_they_stand_for(current, readiness, transition):
    other, ready = patch(current, readiness)["status"]["conditions"]
    assert (other, ready["lastTransitionTime"], ready["lastHeartbeatTime"]) == (OTHER, transition, NOW)


def test_nothing_new_is_no_patch_and_a_new_label_moves_no_time():
    current = having(True, "Ready", "a")
    assert patch(current, READY) == {}
    assert patch(current, READY._replace(labels={"kubevirt.io/a": "1"})) == {
        "metadata": {"labels": {"kubevirt.io/a": "1"}}
    }


def claim(annotations=None, *, spec=None, phase="Bound", **metadata):
    return make(Claim, "a", annotations=annotations, metadata=metadata, spec=spec or {}, status={"phase": phase})


def volume(**metadata):
    return make(DataVolume, "a", metadata={"uid": "1", **metadata}, status={"phase": "Succeeded", "claimName": "a"})


GOING, DELETED = {"deletionTimestamp": THEN}, "ErrResourceMarkedForDeletion"
UPLOAD, FILLED = {names.UPLOAD_TARGET: ""}, {names.POD_PHASE: "Succeeded"}
IMPORT, GROWING = {names.IMPORT_ENDPOINT: "https://example.com/disk"}, {names.CLONE_SIZE: "1"}
RESTORE = {"dataSource": {"kind": "VolumeSnapshot", "name": "s"}}
OWNER = [{"apiVersion": names.API_VERSION, "kind": "DataVolume", "name": "a", "uid": "1", "controller": True}]
SOURCES = {
    "a plain claim, even unbound": ([claim({"note": "x"}, phase="Pending")], "Ready"),
    "an upload": ([claim(UPLOAD)], "Pending"),
    "an import": ([claim(IMPORT | {names.POD_PHASE: "Running"})], "Pending"),
    "a copy": ([claim({names.CLONE_REQUEST: "ns/b"})], "Pending"),
    "a finished import": ([claim(IMPORT | FILLED)], "Ready"),
    "a failed one": ([claim(IMPORT | {names.FATAL_ERROR: "true"})], "Failed"),
    "a restored one": ([claim(IMPORT | {names.POPULATED_FOR: "a"})], "Ready"),
    "a driver has yet to fill it": ([claim(spec=RESTORE, phase="Pending")], "Pending"),
    "whatever was copied onto it": ([claim(FILLED, spec=RESTORE, phase="Pending")], "Pending"),
    "or a populator": ([claim(spec={"dataSourceRef": {"kind": "Any", "name": "s"}}, phase="Pending")], "Pending"),
    "a driver has filled it": ([claim(spec=RESTORE)], "Ready"),
    "a driver's clone has yet to grow": ([claim(GROWING, spec=RESTORE)], "Pending"),
    "and has grown": ([claim(GROWING | FILLED, spec=RESTORE)], "Ready"),
    "a DataVolume speaks for its own claim": ([volume(), claim(UPLOAD, ownerReferences=OWNER)], "Ready"),
    "but not for another of that name": ([volume(), claim(UPLOAD)], "Pending"),
    "nor for one that has gone": ([volume()], "NotFound"),
    "a terminating claim": ([claim(**GOING)], DELETED),
    "even a DataVolume's": ([volume(), claim(ownerReferences=OWNER, **GOING)], DELETED),
    "a terminating DataVolume": ([volume(**GOING), claim(ownerReferences=OWNER)], DELETED),
    "a terminating snapshot": ([make(VolumeSnapshot, "a", metadata=GOING, status={"readyToUse": True})], DELETED),
}


@pytest.mark.parametrize(("objects", "reason"), SOURCES.values(), ids=SOURCES)
def test_only_a_whole_source_that_stays_is_ready_whatever_the_status_claims(objects, reason):
    by_kind = {type(each): each for each in objects}
    source = {"snapshot" if VolumeSnapshot in by_kind else "pvc": {"namespace": "", "name": "a"}}
    forged = {"source": {"pvc": {"namespace": "far", "name": "b"}}, "conditions": [{"type": "Ready", "status": "True"}]}
    current = make(DataSource, spec={"source": source}, status=forged)
    readiness = readiness_of(current, SimpleNamespace(get=lambda kind, _: by_kind.get(kind)))
    written = {member: it for member, it in patch(current, readiness)["status"]["source"].items() if it}
    assert (readiness.reason, written) == (reason, source if reason == "Ready" else {})
