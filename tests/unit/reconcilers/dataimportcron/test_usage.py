import pytest

from cdi_async.api import names
from cdi_async.api.datasource import DataSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.populators import VolumeCloneSource
from cdi_async.api.storage import Claim, VolumeSnapshot
from cdi_async.clone.request import CloneSource
from cdi_async.reconcilers.dataimportcron.imports import Placement
from cdi_async.reconcilers.dataimportcron.usage import Usage, as_source, surplus
from cdi_async.runtime import Key
from tests.support.crons import OURS, cron_value, named
from tests.support.crons import import_value as held
from tests.support.structs import make

READY = {"readyToUse": True}
FOUR = [held(version, "Succeeded") for version in (4, 3, 2, 1)]
ONE = {"importsToKeep": 1}
OF_A_MACHINE = [{"apiVersion": "kubevirt.io/v1", "kind": "VirtualMachine", "name": "m", "uid": "1", "controller": True}]

# The first import is the current one.
SURPLUS = {
    "three are kept": (FOUR, {}, False, ["pvc 1"]),
    "or as many as asked": (FOUR, {"importsToKeep": 2}, False, ["pvc 2", "pvc 1"]),
    "and always the current one": (FOUR[:2], {"importsToKeep": 0}, False, ["pvc 3"]),
    "even if it is the oldest": (FOUR[::-1], {}, False, ["pvc 2"]),
    "or all": (FOUR, {"garbageCollect": "Never"}, False, []),
    "times are compared as times": (
        [FOUR[0], FOUR[2], held(1, "bare", annotations={names.LAST_USE: "2026-01-01T23:00:00.123456789-02:00"})],
        {"importsToKeep": 2},
        False,
        ["pvc 2"],
    ),
    "a leftover takes no place": ([FOUR[0], held(3, "Failed"), FOUR[2]], {"importsToKeep": 2}, False, ["pvc 3"]),
    "another cron's": ([FOUR[0], held(1, "bare", labels={names.CRON_LABEL: "other"})], ONE, False, []),
    "a machine's": ([FOUR[0], held(1, "bare", ownerReferences=OF_A_MACHINE)], ONE, False, []),
    "a clone's": ([FOUR[0], held(1, "bare", labels=OURS | {names.OWNER_UID_LABEL: "1"})], ONE, False, []),
    "snapshots count apart": ([held(3, snapshot=READY), held(2, snapshot=READY), FOUR[3]], ONE, True, ["snapshot 2"]),
    "a claim goes once its snapshot is ready": (
        [held(1, "bare", snapshot=READY)],
        {"garbageCollect": "Never"},
        True,
        ["pvc 1"],
    ),
    "or the other way round": ([held(1, "bare", snapshot=READY)], {}, False, ["snapshot 1"]),
}


@pytest.mark.parametrize(("imports", "spec", "as_snapshot", "expected"), SURPLUS.values(), ids=SURPLUS)
def test_what_is_surplus(imports, spec, as_snapshot, expected):
    doomed = surplus(cron_value(**spec), imports[0], imports, Placement(as_snapshot=as_snapshot))
    assert [f"{as_source(parts).kind} {parts[0].name[-1]}" for parts, _ in doomed] == expected


@pytest.mark.parametrize(("spec", "gone"), [({"importsToKeep": 2}, [named(2)]), ({"garbageCollect": "Never"}, [])])
def test_a_replaced_import_goes_and_takes_no_older_versions_place(spec, gone):
    imports = [held((2, 1), "Succeeded"), held(2, "Succeeded"), held(1, "Succeeded")]
    doomed = surplus(cron_value(wanted=2, **spec), imports[0], imports, Placement())
    assert [parts[0].name for parts, _ in doomed] == gone


def at(kind, namespace, name="it", **fields):
    return make(kind, name, metadata={"namespace": namespace}, **fields)


DISK = {"namespace": "ns", "name": "disk"}
DATA_SOURCES = [
    at(DataSource, "ns", "os", spec={"source": {"pvc": {"namespace": "", "name": "disk"}}}),
    at(DataSource, "ns", "alias", spec={"source": {"dataSource": {"namespace": "", "name": "os"}}}),
]
ALIAS = {"sourceRef": {"kind": "DataSource", "namespace": "ns", "name": "alias"}}
RESTORE = {"dataSource": {"kind": "VolumeSnapshot", "name": "disk"}}
POPULATED = {"dataSourceRef": {"apiGroup": names.GROUP, "kind": "VolumeCloneSource", "name": "it"}}
CLONE_SOURCES = [at(VolumeCloneSource, "ns", spec={"source": {"kind": "VolumeSnapshot", "name": "disk"}})]
READ = {
    "a populator's target": (at(Claim, "ns", spec=POPULATED), {"snapshot ns/disk"}),
    "a filled target": (
        at(Claim, "ns", spec=POPULATED, status={"phase": "Bound"}, annotations={names.POD_PHASE: "Succeeded"}),
        set(),
    ),
    "a target elsewhere": (at(Claim, "far", spec=POPULATED, annotations={names.DATA_SOURCE_NAMESPACE: "ns"}), set()),
    "a clone": (at(DataVolume, "far", spec={"source": {"pvc": DISK}}), {"pvc ns/disk"}),
    "a finished one": (at(DataVolume, "far", spec={"source": {"pvc": DISK}}, status={"phase": "Succeeded"}), set()),
    "of a snapshot": (at(DataVolume, "far", spec={"source": {"snapshot": DISK}}), {"snapshot ns/disk"}),
    "through two DataSources": (at(DataVolume, "far", spec=ALIAS), {"pvc ns/disk"}),
    "pinned before they moved": (
        at(DataVolume, "far", spec=ALIAS, annotations={names.CLONE_SOURCE: "pvc ns/old"}),
        {"pvc ns/old", "pvc ns/disk"},
    ),
    "a bare claim's copy": (at(Claim, "ns", annotations={names.CLONE_REQUEST: "ns/disk"}), {"pvc ns/disk"}),
    "a restore": (at(Claim, "ns", spec=RESTORE), {"snapshot ns/disk"}),
    "a finished restore": (at(Claim, "ns", spec=RESTORE, status={"phase": "Bound"}), set()),
    "a snapshot": (at(VolumeSnapshot, "ns", spec={"source": {"persistentVolumeClaimName": "disk"}}), {"pvc ns/disk"}),
}


@pytest.mark.parametrize(("reader", "expected"), READ.values(), ids=READ)
def test_what_is_being_read(reader, expected):
    readers = ([reader] * isinstance(reader, it) for it in (DataVolume, Claim, VolumeSnapshot))
    usage = Usage.of(DATA_SOURCES, *readers, CLONE_SOURCES)
    assert {str(source) for source, users in usage.users.items() if reader in users} == expected
    assert DATA_SOURCES[0] in usage.users[CloneSource(Key("ns", "disk"))]


def test_a_data_volume_answers_for_the_copy_that_its_claim_asks_for():
    volume = make(DataVolume, "it", metadata={"namespace": "far", "uid": "1"}, spec=ALIAS)
    metadata = {"namespace": "far", "ownerReferences": [volume.as_owner()]}
    claim = make(Claim, "it", metadata=metadata, annotations={names.CLONE_REQUEST: "ns/old"})
    assert Usage.of([], [volume], [claim], []).users == {CloneSource(Key("ns", "old")): [volume]}
