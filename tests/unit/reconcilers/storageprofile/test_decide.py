from datetime import UTC, datetime

import pytest

from cdi_async.api import names
from cdi_async.api.storage import PersistentVolume, StorageClass, VolumeSnapshotClass
from cdi_async.api.storageprofile import StorageProfile
from cdi_async.reconcilers.storageprofile.decide import (
    LABELS,
    NO_PROVISIONER,
    annotations_for,
    is_generated,
    status_for,
)
from tests.support.structs import make, modes, plain

CEPH, GKE, UNKNOWN = "rook-ceph.rbd.csi.ceph.com", "pd.csi.storage.gke.io", "example.com/new"
DEFAULT = {names.DEFAULT_SNAPSHOT_CLASS: "true"}


def status(provisioner, spec=None, *, volumes=(), snapshots=(), annotations=None):
    """`snapshots` names the driver's snapshot classes. The one called "default" is its default."""
    snapshot_classes = [
        make(VolumeSnapshotClass, "0-foreign", driver="other", annotations=DEFAULT),
        *(
            make(VolumeSnapshotClass, name, driver=provisioner, annotations=DEFAULT if name == "default" else {})
            for name in snapshots
        ),
    ]
    return status_for(
        make(StorageProfile, spec=spec or {}),
        make(StorageClass, "class", provisioner=provisioner, annotations=annotations),
        [make(PersistentVolume, spec=each) for each in modes(*volumes)],
        snapshot_classes,
        datetime.now(UTC),
    )


MODES = {
    "known": (status("nfs.csi.k8s.io"), ["ReadWriteMany Filesystem"], "RecognizedProvisioner", "is recognized"),
    "unknown": (status("rancher.io/local-path"), [], "UnrecognizedProvisioner", "assumed"),
    "unknown parameters": (
        status("csi.trident.netapp.io"),
        [],
        "UnrecognizedStorageClassParameters",
        "assumed",
    ),
    "the spec wins": (
        status(UNKNOWN, {"claimPropertySets": modes("ReadWriteMany Block")}),
        ["ReadWriteMany Block"],
        "UnrecognizedProvisioner",
        "those in spec.claimPropertySets",
    ),
    "half an entry is ignored": (
        status(CEPH, {"claimPropertySets": modes("Block", "ReadWriteOnce Filesystem")}),
        ["ReadWriteOnce Filesystem"],
        "RecognizedProvisioner",
        "give each both accessModes and volumeMode",
    ),
    "static volumes, Filesystem first and read-only last": (
        status(
            NO_PROVISIONER,
            volumes=["ReadWriteOnce Block", "ReadOnlyMany ReadWriteOnce Filesystem", "ReadWriteOnce Block"],
        ),
        ["ReadWriteOnce Filesystem", "ReadWriteOnce Block", "ReadOnlyMany Filesystem"],
        "UnrecognizedProvisioner",
        "PersistentVolumes",
    ),
    "no static volumes yet": (
        status(NO_PROVISIONER),
        [],
        "UnrecognizedProvisioner",
        "assumed",
    ),
    "provisioned volumes do not count": (
        status(UNKNOWN, volumes=["ReadWriteMany Block"]),
        [],
        "UnrecognizedProvisioner",
        "assumed",
    ),
}


@pytest.mark.parametrize(("found", "sets", "reason", "words"), MODES.values(), ids=MODES)
def test_the_modes_and_where_they_came_from(found, sets, reason, words):
    (condition,) = found.conditions
    assert plain(found.claim_property_sets) == modes(*sets)
    assert (condition.reason, condition.holds) == (reason, reason == "RecognizedProvisioner")
    assert words in condition.message


CLONING = {
    "no snapshots": (status(UNKNOWN), ("", "copy", "pvc")),
    "the first snapshot class": (status(UNKNOWN, snapshots=["b", "a"]), ("a", "snapshot", "pvc")),
    "the default one": (status(CEPH, snapshots=["a", "default"]), ("default", "csi-clone", "snapshot")),
    "the chosen one": (status(GKE, {"snapshotClass": "z"}, snapshots=["default", "z"]), ("z", "snapshot", "snapshot")),
    "advice that needs snapshots": (status(GKE), ("", "copy", "pvc")),
    "advice that does not": (status(CEPH), ("", "csi-clone", "pvc")),
    "the class outranks the table": (status(CEPH, annotations={names.CLONE_STRATEGY: "copy"}), ("", "copy", "pvc")),
    "the spec outranks all": (
        status(
            CEPH,
            {"cloneStrategy": "snapshot", "dataImportCronSourceFormat": "snapshot"},
            annotations={names.CLONE_STRATEGY: "copy"},
        ),
        ("", "snapshot", "snapshot"),
    ),
}


@pytest.mark.parametrize(("found", "expected"), CLONING.values(), ids=CLONING)
def test_snapshot_class_strategy_and_format(found, expected):
    assert (found.snapshot_class, found.clone_strategy, found.data_import_cron_source_format) == expected
    assert "Ignoring" not in found.conditions[0].message


def test_settings_without_effect_are_named():
    spec = {"snapshotClass": "0-foreign", "cloneStrategy": "fast", "dataImportCronSourceFormat": "tape"}
    found = status(CEPH, spec, snapshots=["a"], annotations={names.CLONE_STRATEGY: "slow"})
    assert (found.snapshot_class, found.clone_strategy) == ("a", "csi-clone")
    assert found.data_import_cron_source_format == "snapshot"
    for setting in (*spec, names.CLONE_STRATEGY):
        assert setting in found.conditions[0].message


def test_annotations_are_advised_but_an_admins_stay():
    hyperdisk = make(StorageClass, provisioner=GKE, parameters={"type": "hyperdisk-balanced"})
    snapshots = [
        make(VolumeSnapshotClass, "plain", driver=GKE, annotations=DEFAULT),
        make(VolumeSnapshotClass, "images", driver=GKE, parameters={"snapshot-type": "images"}),
    ]
    advised = {names.MINIMUM_CLAIM_SIZE: "4Gi", names.CRON_READ_WRITE_ONCE: "true", names.CRON_SNAPSHOT_CLASS: "images"}
    assert annotations_for(StorageProfile(), hyperdisk, snapshots) == advised
    edited = make(StorageProfile, annotations=dict.fromkeys(advised, ""))
    assert annotations_for(edited, hyperdisk, snapshots[:1]) == {names.CRON_SNAPSHOT_CLASS: None}
    assert annotations_for(edited, make(StorageClass, provisioner=CEPH), snapshots) == {}


@pytest.mark.parametrize(
    ("fields", "goes"),
    [
        ({"labels": LABELS}, True),
        ({"labels": LABELS, "spec": {"cloneStrategy": "copy"}, "status": {"storageClass": "x"}}, True),
        ({"labels": LABELS, "spec": {"cloneStrategy": "copy"}}, False),
        ({"labels": {names.MANAGED_BY_LABEL: "cdi-controller"}, "status": {"storageClass": "x"}}, False),
    ],
    ids=["new", "edited", "restored ahead of its class", "an admin's"],
)
def test_only_a_controllers_profile_goes_with_its_class(fields, goes):
    assert is_generated(make(StorageProfile, **fields)) == goes
