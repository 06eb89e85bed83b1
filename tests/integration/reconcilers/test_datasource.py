import dataclasses

import pytest

from cdi_async.api import names
from cdi_async.api.crds import crds
from cdi_async.api.datasource import DataSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim, VolumeSnapshot
from cdi_async.reconcilers import datasource
from cdi_async.runtime import WatchTiming
from cdi_async.transfer.settings import Settings
from tests.support.kube import CRD, condition, idle, open_crd, total, writes
from tests.support.waiting import eventually

CONTROLLER = datasource.controller(Settings())
READY = "True", "Ready", "DataSource is ready to be consumed"
NO_CLAIM = "False", "NotFound", "PVC not found"
NO_SNAPSHOT = "False", "NotFound", "Snapshot not found"
NOT_READY = "False", "SnapshotNotReady", "Snapshot phase is not ready"
LEAVING = "False", "ErrResourceMarkedForDeletion", "PersistentVolumeClaim is being deleted"
TOO_DEEP = "False", "MaxReferenceDepthReached", "DataSource reference chain exceeds maximum depth of 1"


def to(member, name, namespace=""):
    return {member: {"name": name, "namespace": namespace}}


async def source(kube, name, members, **options):
    await kube.create(DataSource, name, spec={"source": members}, **options)


async def volume(kube, name, phase=None, **options):
    spec = {"source": {"blank": {}}, "storage": {"resources": {"requests": {"storage": "1Gi"}}}}
    await kube.create(DataVolume, name, spec=spec, **options)
    if phase:
        await kube.set_status(DataVolume, name, phase=phase)


async def says(kube, name, expected, resolved=None):
    def check(found):
        ready = condition(found, "Ready")
        seen = ready["status"], ready.get("reason"), ready["message"]
        return (seen, found["status"]["source"]) == (expected, resolved or {})

    return await kube.until(DataSource, name, check)


async def test_the_decision_table_for_claims_and_references(kube):
    far = await kube.elsewhere()
    await far.claim("far")
    for name in "bare", "busy":
        await kube.claim(name)
    await kube.claim("leaving", metadata={"finalizers": ["test.example/hold"]})
    await kube.delete(Claim, "leaving")
    for name, phase in ("done", "Succeeded"), ("busy", "UploadReady"), ("new", None):
        await volume(kube, name, phase)
    across = "False", "CrossNamespaceReference", "DataSource cannot reference a DataSource in another namespace"
    table = {
        "across": (to("dataSource", "bare", far.namespace), across),
        "itself": (to("dataSource", "itself"), ("False", "SelfReference", "DataSource cannot self-reference")),
        "dangling": (to("dataSource", "x"), ("False", "NotFound", 'DataSource.cdi.kubevirt.io "x" not found')),
        "two-hops": (to("dataSource", "one-hop"), TOO_DEEP),
        "ping": (to("dataSource", "pong"), TOO_DEEP),
        "pong": (to("dataSource", "ping"), TOO_DEEP),
        "one-hop": (to("dataSource", "bare", kube.namespace), READY, to("pvc", "bare")),
        "reference-wins": (to("dataSource", "absent") | to("pvc", "bare"), NO_CLAIM),
        "claim-wins": (to("pvc", "x") | to("snapshot", "x"), NO_CLAIM),
        "done": (to("pvc", "done"), READY, to("pvc", "done")),
        "busy": (to("pvc", "busy"), ("False", "UploadReady", "Import DataVolume phase UploadReady")),
        "new": (to("pvc", "new"), ("False", None, "Import DataVolume phase ")),
        "bare": (to("pvc", "bare"), READY, to("pvc", "bare")),
        "leaving": (to("pvc", "leaving"), LEAVING),
        "far": (to("pvc", "far", far.namespace), READY, to("pvc", "far", far.namespace)),
        "absent": (to("pvc", "far"), NO_CLAIM),
        "empty": ({}, ("False", "NoSource", "No source PVC set")),
    }
    for name, (members, *_) in table.items():
        await source(kube, name, members)
    async with kube.running(CONTROLLER):
        for name, (members, *expected) in table.items():
            found = await says(kube, name, *expected)
            assert (found["spec"], found["metadata"]["generation"]) == ({"source": members}, 2), "not just one write"


async def test_changes_reach_a_data_source_and_its_referrers_across_namespaces(kube):
    far = await kube.elsewhere()
    disk = to("pvc", "disk", far.namespace)

    async def both_say(*expected):
        for name in "direct", "alias":
            await says(kube, name, *expected)

    async with kube.running(CONTROLLER):
        await source(kube, "alias", to("dataSource", "direct"))
        await source(kube, "direct", disk)
        await both_say(NO_CLAIM)
        await far.claim("disk")
        await both_say(READY, disk)
        await volume(far, "disk", "Failed")
        await both_say(("False", "Failed", "Import DataVolume phase Failed"))
        await far.delete(DataVolume, "disk")
        await both_say(READY, disk)
        await far.annotate(Claim, "disk", {names.UPLOAD_TARGET: ""})
        await both_say(("False", "Pending", "The PVC's upload is not finished"))
        await far.annotate(Claim, "disk", {names.POD_PHASE: "Succeeded"})
        await both_say(READY, disk)
        await kube.claim("near", metadata={"finalizers": ["test.example/hold"]})
        await kube.patch(DataSource, "direct", {"spec": {"source": to("pvc", "near")}})
        await both_say(READY, to("pvc", "near"))
        await kube.delete(Claim, "near")
        await both_say(LEAVING)
        await kube.patch(Claim, "near", {"metadata": {"finalizers": None}})
        await both_say(NO_CLAIM)
        await kube.delete(DataSource, "direct")
        await says(kube, "alias", ("False", "NotFound", 'DataSource.cdi.kubevirt.io "direct" not found'))


async def test_labels_are_copied_while_ready_and_never_taken_away(kube):
    preference, clash = "instancetype.kubevirt.io/default-preference", "kubevirt.io/clash"
    strangers = dict.fromkeys(("app", "cdi.kubevirt.io", "my-team.kubevirt.io/x", names.CRON_LABEL), "no")
    await volume(kube, "disk", "Pending", labels={preference: "fedora", clash: "volume", **strangers})
    await kube.claim("disk", labels={clash: "claim"}, annotations={"kubevirt.io/note": "no"})
    await source(kube, "direct", to("pvc", "disk"), labels={clash: "own", "kubevirt.io/middle": "1"})
    await source(kube, "alias", to("dataSource", "direct"))

    async def labelled(labels):
        await kube.until(
            DataSource, "direct", lambda it: it["metadata"]["labels"] == labels | {"kubevirt.io/middle": "1"}
        )
        found = await kube.until(DataSource, "alias", lambda it: it["metadata"]["labels"] == labels)
        assert "annotations" not in found["metadata"]

    async with kube.running(CONTROLLER):
        waiting = await says(kube, "alias", ("False", "Pending", "Import DataVolume phase Pending"))
        assert "labels" not in waiting["metadata"]
        await kube.set_status(DataVolume, "disk", phase="Succeeded")
        await labelled({preference: "fedora", clash: "claim"})
        await kube.label(DataVolume, "disk", {preference: None})
        await kube.label(Claim, "disk", {clash: "later"})
        await labelled({preference: "fedora", clash: "later"})


async def test_a_restart_or_an_irrelevant_change_writes_nothing_and_an_erased_status_comes_back(kube):
    await kube.claim("disk")
    await kube.claim("marker")
    await source(kube, "a", to("pvc", "disk"))
    await source(kube, "b", to("pvc", "marker"))
    async with kube.running(CONTROLLER) as manager:
        await says(kube, "a", READY, to("pvc", "disk"))
        await says(kube, "b", READY, to("pvc", "marker"))
        await idle(manager)
    woken = []

    async def reconcile(context, key):
        if key.namespace == kube.namespace:
            woken.append(key.name)
            await datasource.reconcile(context, key)

    async with kube.running(dataclasses.replace(CONTROLLER, reconcile=reconcile)) as manager:
        await eventually(lambda: woken == ["a", "b"])
        await kube.label(Claim, "disk", {"app": "x"})
        await kube.bind("disk")
        await kube.delete(Claim, "marker")  # On the same watch, so the changes before it have been seen.
        await says(kube, "b", NO_CLAIM)
        assert woken.count("a") == 1
        await kube.annotate(DataSource, "a", {"note": "x"})
        await eventually(lambda: woken.count("a") == 2)
        await idle(manager)
        assert writes(manager) == 1
        for erased in None, {"conditions": []}, {"source": None}, {"source": to("dataSource", "x")}:
            await kube.patch(DataSource, "a", {"status": erased})
            await says(kube, "a", READY, to("pvc", "disk"))


@pytest.mark.timeout(300)
async def test_snapshots_are_followed_while_their_api_comes_and_goes(own_kube):
    kube, snapshot = own_kube, to("snapshot", "snap")
    await kube.sandbox.install(crds())
    await kube.claim("disk")
    await source(kube, "direct", to("pvc", "disk"))
    await source(kube, "alias", to("dataSource", "direct"))
    async with kube.running(CONTROLLER, timing=WatchTiming(probe=0.2)) as manager:
        await says(kube, "alias", READY, to("pvc", "disk"))
        await kube.patch(DataSource, "direct", {"spec": {"source": {"pvc": None, **snapshot}}})
        await says(kube, "alias", NO_SNAPSHOT)
        await kube.sandbox.install([open_crd(VolumeSnapshot)])
        await kube.create(VolumeSnapshot, "snap", labels={"kubevirt.io/os": "fedora"})
        await says(kube, "alias", NOT_READY)
        await kube.patch(VolumeSnapshot, "snap", {"status": {"readyToUse": True}})
        assert (await says(kube, "alias", READY, snapshot))["metadata"]["labels"] == {"kubevirt.io/os": "fedora"}
        await kube.patch(VolumeSnapshot, "snap", {"status": {"readyToUse": False}})
        await says(kube, "direct", NOT_READY)

        await kube.patch(VolumeSnapshot, "snap", {"status": {"readyToUse": "unreadable"}})
        await eventually(lambda: total(manager, "controller_runtime_unreadable_objects") == 1)
        await kube.annotate(DataSource, "direct", {"look": "again"})
        await eventually(lambda: total(manager, "controller_runtime_reconcile_errors_total"))
        assert condition(await kube.get(DataSource, "direct"), "Ready")["reason"] == "SnapshotNotReady"

        await kube.delete(CRD, str(VolumeSnapshot.kind))
        await says(kube, "alias", NO_SNAPSHOT)
        await kube.gone(CRD, str(VolumeSnapshot.kind))
        await kube.sandbox.install([open_crd(VolumeSnapshot)])
        await kube.create(VolumeSnapshot, "snap", status={"readyToUse": True})
        await says(kube, "alias", READY, snapshot)
        await kube.patch(DataSource, "direct", {"spec": {"source": {"snapshot": None, **to("pvc", "disk")}}})
        await says(kube, "direct", READY, to("pvc", "disk"))
