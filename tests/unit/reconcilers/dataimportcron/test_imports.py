from datetime import UTC, datetime

import pytest

from cdi_async.api import names
from cdi_async.reconcilers.dataimportcron import status
from cdi_async.reconcilers.dataimportcron.imports import Import, Placement, desired, plan
from cdi_async.runtime import Key
from tests.support.crons import cron_value, named
from tests.support.crons import import_value as held

READY, ERROR = {"readyToUse": True}, {"error": {"message": "pool is full"}}
SNAPSHOTS = {"placement": Placement(as_snapshot=True, snapshot_class="snaps")}
MOVED = {"placement": Placement(storage_class="new"), "annotations": {names.CRON_STORAGE_CLASS: "old"}}
POLLED = {"polled": True}
NEXT, DONE = {"wanted": 2}, {"imported": 1}
MOVED_SNAPSHOTS = MOVED | {"placement": Placement(storage_class="new", as_snapshot=True, snapshot_class="snaps")}
OLD, SECOND = held(1, "Succeeded"), (1, 1)
REPLACING = MOVED | DONE | {"current": SECOND, "annotations": {names.CRON_STORAGE_CLASS: "new"}}
DISK = "DataVolume PersistentVolumeClaim"
OF_A_VOLUME = [
    {"apiVersion": names.API_VERSION, "kind": "DataVolume", "name": named(1), "uid": "1", "controller": True}
]

# What there is of version 1, which is current and wanted unless the options say otherwise; and what is then done.
CASES = {
    "nothing there": (held(1), {}, "1 create"),
    "under way": (held(1, "ImportInProgress"), {}, "1"),
    "done": (held(1, "Succeeded"), {}, "1 finished"),
    "a bare claim is reused": (held(1, "bare"), {}, "1 finished"),
    "but not one that is being filled": (held(1, "bare", annotations={names.UPLOAD_TARGET: ""}), {}, "1"),
    "nor one whose DataVolume has gone": (held(1, "bare", ownerReferences=OF_A_VOLUME), {}, "1"),
    "nor one that is being deleted": (held(1, "Succeeded", deletionTimestamp="now"), {}, "1"),
    "a new digest waits for a healthy import": (held(1, "ImportInProgress"), NEXT, "1"),
    "and until that is recorded": (held(1, "Succeeded"), NEXT, "1 finished"),
    "and then goes on": (held(1, "Succeeded"), NEXT | DONE, "2 create"),
    "it replaces a failing one": (held(1, "ImportInProgress", reason="Error"), NEXT, f"2 create abandon {DISK}"),
    "or one not pulled": (held(1, "ImportScheduled", reason="ImagePullFailed"), NEXT, f"2 create abandon {DISK}"),
    "or a failed one": (held(1, "Failed"), NEXT, f"2 create abandon {DISK}"),
    "but leaves a stranger's": (held(1, "Failed", labels={}), NEXT, "2 create"),
    "a failed import stays until a poll": (held(1, "Failed"), {}, "1"),
    "and is then tried again": (held(1, "Failed"), POLLED, f"1 abandon {DISK}"),
    "unless it is a stranger's": (held(1, "Failed", labels={}), POLLED, "1"),
    "a pending claim leaves the old class": (held(1, "Pending", bound=False), MOVED, f"1 abandon {DISK}"),
    "a bound one finishes there": (held(1, "ImportInProgress"), MOVED | POLLED, "1"),
    "a finished one gets a successor": (held(1, "Succeeded"), MOVED | DONE, "1 successor create"),
    "once it is on offer": (held(1, "Succeeded"), MOVED, "1 finished"),
    "without a snapshot for the new storage": (held(1, "Succeeded"), MOVED_SNAPSHOTS, "1 finished"),
    "as does a snapshot": (held(1, snapshot=READY), MOVED_SNAPSHOTS | DONE, "1 successor create"),
    "but not a stranger's": (held(1, "Succeeded", labels={}), MOVED | DONE, "1 finished"),
    "nor what a new cron finds": (held(1, "Succeeded"), MOVED | DONE | {"annotations": {}}, "1 finished"),
    "the successor is waited for": ([OLD, held(SECOND, "Pending", on="new")], REPLACING, "1 successor"),
    "and tried again": ([OLD, held(SECOND, "Failed", on="new")], REPLACING | POLLED, f"1 successor abandon {DISK}"),
    "and taken": ([OLD, held(SECOND, "Succeeded", on="new")], REPLACING, "1 successor finished"),
    "or dropped if the class returns": (
        [OLD, held(SECOND, "ImportInProgress", on="new")],
        REPLACING | {"placement": Placement(storage_class="old")},
        f"1 finished abandon {DISK}",
    ),
    "but not while there is no default": (
        [OLD, held(SECOND, "ImportInProgress", on="new")],
        REPLACING | {"placement": Placement()},
        "1 successor",
    ),
    "going back finds a successor": ([held(SECOND, "bare")], {"current": 2, "imported": 2}, "1 successor finished"),
    "a forged status chooses no claim": ([OLD, held(2, "bare", labels={})], {"current": 2}, "1 finished"),
    "no class is no new class": (held(1, "Succeeded"), MOVED | DONE | {"placement": Placement()}, "1 finished"),
    "a snapshot is taken": (held(1, "Succeeded"), SNAPSHOTS, "1 snapshot"),
    "and waited for": (held(1, "Succeeded", snapshot={}), SNAPSHOTS | NEXT, "1"),
    "unless it fails": (held(1, "Succeeded", snapshot=ERROR), SNAPSHOTS | NEXT, "2 create abandon VolumeSnapshot"),
    "a poll retries it": (held(1, "Succeeded", snapshot=ERROR), SNAPSHOTS | POLLED, "1 abandon VolumeSnapshot"),
    "a ready snapshot is enough": (held(1, snapshot=READY), SNAPSHOTS | POLLED, "1 finished"),
    "another cron's claim is used as it is": (held(1, "bare", labels={names.CRON_LABEL: "x"}), SNAPSHOTS, "1 finished"),
    "back to claims, beside the snapshot": (held(1, snapshot=READY), DONE, "1 create"),
    "whatever the class": (held(1, snapshot=READY), MOVED | DONE, "1 create"),
    "which stays meanwhile": (held(1, "ImportInProgress", snapshot=READY), DONE | POLLED, "1"),
    "and if that fails": (held(1, "Failed", snapshot=READY), DONE | POLLED, f"1 abandon {DISK}"),
    "an unwanted snapshot is given up": (held(1, "Succeeded", snapshot={}), DONE, "1 finished abandon VolumeSnapshot"),
    "unless it is all there is": (held(1, snapshot={}), DONE | POLLED, "1"),
    "another snapshot class": (
        held(1, snapshot=READY),
        DONE | {"placement": Placement(as_snapshot=True, snapshot_class="other")},
        "1 successor create",
    ),
}


def decide(found, *, placement=None, polled=False, **options):
    cron = cron_value(**{"wanted": 1, "current": 1, **options})

    def find(name):
        there = found if isinstance(found, list) else [found]
        return next((each for each in there if each.key.name == name), Import(Key("ns", name)))

    return cron, plan(cron, find, placement or Placement(), polled=polled)


@pytest.mark.parametrize(("found", "options", "expected"), CASES.values(), ids=CASES)
def test_the_next_step(found, options, expected):
    _, step = decide(found, **options)
    words = [step.current.digest[-1], *["successor"] * (step.current.data_volume_name == named(SECOND))]
    words += [name for name in ("finished", "create", "snapshot") if getattr(step, name)]
    for deletion in step.abandon:
        words += ["abandon", *(each.kind.name for each in deletion.parts)]
    assert " ".join(words) == expected


NO_IMPORT, PROGRESSING = "False NoImport: No current import", "False ImportProgressing: Import is progressing"
CONDITIONS = {
    "no digest": (held(1), {"wanted": None, "current": None}, NO_IMPORT, "False NoDigest: No source digest"),
    "scheduled": (held(1, "ImportScheduled"), {}, "False ImportScheduled: Import is scheduled", PROGRESSING),
    "pending": (held(1, "Pending"), {}, "False Pending: Import DataVolume phase Pending", PROGRESSING),
    "outdated": (
        held(1, "ImportInProgress"),
        NEXT,
        "True ImportProgressing: Import is progressing",
        "False Outdated: Source digest updated since last import",
    ),
    "failed": (
        held(1, "Failed", reason="ChecksumError"),
        {},
        f"False Failed: Import DataVolume phase Failed: DataVolume {named(1)}: no luck",
        f"{PROGRESSING}: DataVolume {named(1)}: no luck",
    ),
    "a snapshot fails": (
        held(1, "Succeeded", snapshot=ERROR),
        SNAPSHOTS,
        NO_IMPORT,
        f"False ImportProgressing: Snapshot of imported data is progressing: VolumeSnapshot {named(1)}: pool is full",
    ),
    "done": (held(1, "Succeeded"), {}, NO_IMPORT, "True UpToDate: Latest import is up to date"),
    "a poll fails": (
        held(1, "Succeeded"),
        {"annotations": {names.POLL_ERROR: "404"}},
        NO_IMPORT,
        "False PollFailed: 404",
    ),
}


@pytest.mark.parametrize(("found", "options", "progressing", "up_to_date"), CONDITIONS.values(), ids=CONDITIONS)
def test_conditions(found, options, progressing, up_to_date):
    conditions = status.updated(*decide(found, **options), datetime.now(UTC)).conditions
    assert [f"{it.status} {it.reason}: {it.message}" for it in conditions] == [progressing, up_to_date]


@pytest.mark.parametrize(
    ("digest", "name"),
    [
        (" sha256:68b44fc891f3fae6703d4b74bcc9b5f24df8d23f12e642805d1420cbe7a4be70\n", "os-68b44fc891f3"),
        ("uid:68b44fc8-91f3-fae6-703d-4b74bcc9b5f2", "os-68b44fc8-91f"),
        ("sha256:68b44", None),
        ("md5:68b44fc891f3fae6", None),
        ("sha256:68b44fc891f3/../x", None),
    ],
)
def test_an_import_is_named_for_its_digest(digest, name):
    found = desired(cron_value(annotations={names.DESIRED_DIGEST: digest}))
    assert (found and found.data_volume_name) == name
