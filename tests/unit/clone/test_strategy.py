import dataclasses

import msgspec
import pytest

from cdi_async.api import names
from cdi_async.api.cdi import CDI, CDISpec
from cdi_async.api.common import LabelSelector, Resources
from cdi_async.api.storage import ClaimSpec, PersistentVolume, StorageClass, VolumeSnapshot, VolumeSnapshotContent
from cdi_async.api.storageprofile import StorageProfile, StorageProfileStatus
from cdi_async.clone.request import CloneSource, parse
from cdi_async.clone.strategy import Original, Target, choose, size_if_omitted
from cdi_async.runtime import Key, ObjectMeta
from cdi_async.storage.config import Config
from cdi_async.storage.rendering import Storage

GIB = 2**30
CLAIM = Original(namespace="a", driver="disks", storage_class="fast", block=False, capacity=GIB, requested=GIB)
SNAPSHOT = {"snapshot": True, "storage_class": None}


def spec(size=0, mode="Filesystem", **fields):
    resources = Resources(requests={"storage": str(size)} if size else {})
    return ClaimSpec(storage_class_name="fast", volume_mode=mode, resources=resources, **fields)


def storage(strategy="", snapshots="snapshots", override="", expands=True):
    named = ObjectMeta(name="fast")
    status = StorageProfileStatus(clone_strategy=strategy, snapshot_class=snapshots)
    classes = [StorageClass(metadata=named, provisioner="disks", allow_volume_expansion=expands)]
    config = Config.of(None, [CDI(spec=CDISpec(clone_strategy_override=override))])
    return Storage(classes, [StorageProfile(metadata=named, status=status)], (), config)


def source(**changes):
    return dataclasses.replace(CLAIM, **changes)


def with_volume(phase="Available", **fields):
    offer = {"storageClassName": "fast", "capacity": {"storage": "1Gi"}, **fields}
    volume = {"metadata": {"name": "spare"}, "spec": offer, "status": {"phase": phase}}
    return dataclasses.replace(storage(), volumes=[msgspec.convert(volume, PersistentVolume)])


CSI, EXISTING = storage("csi-clone"), "copy ExistingVolume"
RESERVED = {"storageClassName": "", "claimRef": {"namespace": "a", "name": "disk"}}
CHOICES = {
    "a snapshot by default": (CLAIM, {}, storage(), "snapshot"),
    "the profile": (CLAIM, {}, CSI, "csi-clone"),
    "the override outranks it": (CLAIM, {}, storage("csi-clone", override="copy"), "copy CopyConfigured"),
    "so does the claim's own choice": (CLAIM, {"asks_for": "csi-clone"}, storage("copy"), "csi-clone"),
    "but not the override": (CLAIM, {"asks_for": "csi-clone"}, storage(override="snapshot"), "snapshot"),
    "a claim that asks for a copy": (CLAIM, {"asks_for": "copy"}, CSI, "copy"),
    "a profile that copies": (CLAIM, {}, storage("copy"), "copy CopyConfigured"),
    "no snapshot class": (CLAIM, {}, storage(snapshots=""), "copy NoVolumeSnapshotClass"),
    "no snapshot API": (CLAIM, {"snapshots_served": False}, storage(), "copy NoVolumeSnapshotClass"),
    "no CSI driver": (CLAIM, {"has_csi_driver": False}, CSI, "copy NoPopulator"),
    "another driver": (source(driver="files"), {}, CSI, "copy IncompatibleProvisioners"),
    "another mode": (source(block=True), {}, CSI, "copy IncompatibleVolumeModes"),
    "smaller": (CLAIM, {"spec": spec(GIB - 1)}, CSI, "copy TargetSmallerThanSource"),
    "as large as a source that was rounded up": (source(capacity=2 * GIB), {"spec": spec(GIB)}, CSI, "csi-clone"),
    "which takes no expansion": (source(capacity=2 * GIB), {"spec": spec(GIB + 1)}, storage(expands=False), "snapshot"),
    "by more than 1 GiB": (
        source(capacity=2 * GIB + 1),
        {"spec": spec(GIB)},
        CSI,
        "copy TargetSmallerThanSource",
    ),
    "larger": (CLAIM, {"spec": spec(GIB + 1)}, CSI, "csi-clone"),
    "larger, with no expansion": (CLAIM, {"spec": spec(GIB + 1)}, storage(expands=False), "copy NoVolumeExpansion"),
    "as large, with no expansion": (CLAIM, {"spec": spec(GIB)}, storage(expands=False), "snapshot"),
    "a volume by name": (CLAIM, {"spec": spec(volume_name="spare")}, CSI, EXISTING),
    "a volume by label": (CLAIM, {"spec": spec(selector=LabelSelector())}, CSI, EXISTING),
    "a spare volume that fits until the claim is grown": (CLAIM, {"spec": spec(2 * GIB)}, with_volume(), EXISTING),
    "one reserved for it": (CLAIM, {}, with_volume(**RESERVED), EXISTING),
    "one reserved for another": (CLAIM, {}, with_volume(claimRef={"namespace": "a", "name": "other"}), "snapshot"),
    "one that is too small": (CLAIM, {}, with_volume(capacity={"storage": "1Mi"}), "snapshot"),
    "one of another class": (CLAIM, {}, with_volume(storageClassName="slow"), "snapshot"),
    "one of another mode": (CLAIM, {}, with_volume(volumeMode="Block"), "snapshot"),
    "one with other access": (CLAIM, {"spec": spec(access_modes=("ReadWriteMany",))}, with_volume(), "snapshot"),
    "one that is released": (CLAIM, {}, with_volume("Released"), "snapshot"),
    "another namespace": (source(namespace="b"), {}, CSI, "snapshot CrossNamespaceClone"),
    "a late consumer": (CLAIM, {"binds_at_once": False}, CSI, "snapshot WaitsForFirstConsumer"),
    "a snapshot is restored whatever the profile": (source(**SNAPSHOT), {}, storage("copy", ""), "snapshot"),
    "but not whatever the override": (source(**SNAPSHOT), {}, storage(override="copy"), "copy CopyConfigured"),
    "another driver's snapshot": (source(**SNAPSHOT, driver="files"), {}, CSI, "copy NoProvisionerMatch"),
    "a snapshot of unknown mode": (source(**SNAPSHOT, block=None), {"spec": spec(0, "Block")}, CSI, "snapshot"),
}


@pytest.mark.parametrize(("original", "target", "offered", "expected"), CHOICES.values(), ids=CHOICES)
def test_the_fastest_strategy_that_works_is_chosen(original, target, offered, expected):
    choice = choose(original, Target(**{"key": Key("a", "disk"), "spec": spec(), **target}), offered)
    strategy, _, reason = expected.partition(" ")
    assert (choice.strategy, choice.fallback_reason.name if choice.fallback_reason else "") == (strategy, reason)
    assert choice.fell_back == (reason not in ("", "CopyConfigured"))


def test_the_annotation_is_the_phrase_that_tools_match_and_the_event_adds_the_cause():
    choice = choose(CLAIM, Target(key=Key("a", "disk"), spec=spec(2 * GIB)), storage(expands=False))
    assert choice.fallback_annotation == "No volume expansion is possible"
    assert choice.fallback_reason.message.startswith("No volume expansion is possible. The target is larger")


SIZES = {
    "a measured disk": (source(capacity=9 * GIB), GIB, "Filesystem", 1138166334),
    "onto a device": (source(capacity=9 * GIB), GIB - 1, "Block", GIB),
    "a device": (source(block=True), 0, "Filesystem", 1138166334),
    "a device's snapshot": (source(**SNAPSHOT, block=True), 0, "Filesystem", 1138166334),
    "a file system's snapshot has its overhead": (source(**SNAPSHOT), 0, "Filesystem", GIB),
}


@pytest.mark.parametrize(("original", "disk", "mode", "expected"), SIZES.values(), ids=SIZES)
def test_an_omitted_size_fits_the_disk(original, disk, mode, expected):
    assert size_if_omitted(original, disk, spec(mode=mode), storage()) == expected


@pytest.mark.parametrize(("advised", "expected"), [("1Gi", GIB), ("much", 0)])
def test_a_crons_annotations_stand_in_for_what_a_driver_does_not_report(advised, expected):
    notes = {names.ADVISED_RESTORE_SIZE: advised, names.SOURCE_VOLUME_MODE: "Block"}
    original = Original.of_snapshot(VolumeSnapshot(metadata=ObjectMeta(annotations=notes)), VolumeSnapshotContent())
    assert (original.capacity, original.block) == (expected, True)


@pytest.mark.parametrize(("advised", "requested"), [("1Gi", GIB), ("3Gi", 2 * GIB), ("-1", 2 * GIB)])
def test_a_crons_snapshot_tells_the_size_that_was_rounded_up(advised, requested):
    snapshot = {"metadata": {"annotations": {names.ADVISED_RESTORE_SIZE: advised}}, "status": {"restoreSize": "2Gi"}}
    original = Original.of_snapshot(msgspec.convert(snapshot, VolumeSnapshot), VolumeSnapshotContent())
    assert (original.capacity, original.requested) == (2 * GIB, requested)


def test_a_pin_reads_back_and_a_spoiled_one_is_none():
    pin = CloneSource(Key("a", "b"), snapshot=True)
    assert parse(str(pin)) == pin
    assert [parse(text) for text in ("", "pvc b", "pvc /b", "pvc a/b/c", "disk a/b")] == [None] * 5
