"""A standby whose watch of one kind has stalled takes over, and must not act on what it last saw."""

from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.reconcilers import datavolume
from cdi_async.reconcilers.pvc import imports
from cdi_async.runtime import Lease, WatchTiming
from tests.support.gateway import FAILED, gateway_to
from tests.support.kube import LEASE, annotations, total
from tests.support.volumes import uid
from tests.support.waiting import eventually

POD = "importer-disk"


@pytest.fixture
async def stalled_standby(volumes):
    """After the block, the standby leads and has been through its queue; what it did is for the test to judge."""

    @asynccontextmanager
    async def standby(kind, module):
        home = volumes.home
        await home.create(LEASE, names.CONTROLLER_LEASE, spec={"holderIdentity": "it", "leaseDurationSeconds": 600})
        lease = Lease(home.namespace, names.CONTROLLER_LEASE, duration=120, renew_deadline=100, retry=0.2)
        kubeconfig = gateway.kubeconfig_like(volumes.kubeconfig)
        running = home.running(module.controller(volumes.settings), kubeconfig=kubeconfig, lease=lease)
        manager = await stack.enter_async_context(running)
        gateway.hold(kind.kind.plural)
        yield gateway
        await home.patch(LEASE, names.CONTROLLER_LEASE, {"spec": {"holderIdentity": ""}})
        await eventually(lambda: total(manager, "controller_runtime_reconcile_total"))
        await eventually(lambda: not total(manager, "controller_runtime_active_workers"))

    async with gateway_to(volumes.kube.sandbox) as gateway, AsyncExitStack() as stack:
        yield standby


async def fill(volumes):
    async with volumes.running(datavolume, imports):
        await volumes.kube.bind("disk")
        await volumes.kubelet.finish(POD)
        await volumes.phase("disk", "Succeeded")
        await volumes.kube.gone(Pod, POD)


async def test_no_empty_claim_is_made_under_a_volume_that_has_succeeded_since(volumes, stalled_standby):
    await volumes.data_volume("disk", annotations={names.USE_POPULATOR: "false"})
    async with stalled_standby(DataVolume, datavolume) as gateway:
        await fill(volumes)
        await volumes.kube.delete(Claim, "disk")
    assert not await volumes.kube.get(Claim, "disk")
    gateway.release()
    await volumes.kube.until(Claim, "disk")
    await volumes.phase("disk", "Pending")


async def test_a_claim_is_not_given_to_a_volume_that_has_gone(volumes, stalled_standby):
    await volumes.data_volume("disk", annotations={names.USE_POPULATOR: "false", names.ALLOW_CLAIM_ADOPTION: "true"})
    theirs = await volumes.kube.claim("disk", bound=True)
    async with stalled_standby(DataVolume, datavolume):
        await volumes.kube.delete(DataVolume, "disk")
    assert await volumes.kube.get(Claim, "disk") == theirs


async def test_a_filled_claim_that_has_been_replaced_is_no_success(volumes, stalled_standby):
    await volumes.data_volume("disk")
    await fill(volumes)
    async with stalled_standby(Claim, datavolume), volumes.running(datavolume):
        await volumes.kube.delete(Claim, "disk")
        await volumes.kube.until(DataVolume, "disk", lambda it: "PVC disk Pending" in str(it["status"]))
    assert (await volumes.kube.get(DataVolume, "disk"))["status"]["phase"] == "Pending"


async def test_a_finished_worker_that_has_been_replaced_is_no_success(volumes, stalled_standby):
    kube = volumes.kube
    await kube.claim("disk", annotations={names.IMPORT_ENDPOINT: "http://example.com/a.img"}, bound=True)
    async with volumes.running(imports):
        await kube.until(Pod, POD)
    first = await volumes.kubelet.finish(POD)
    async with stalled_standby(Pod, imports):
        await kube.delete(Pod, POD)
        async with volumes.running(imports):
            second = await volumes.kubelet.replaced(first)
    assert annotations(await kube.get(Claim, "disk"))[names.POD_PHASE] == "Pending"
    assert uid(await kube.get(Pod, POD)) == uid(second)


async def test_a_claim_that_came_and_went_between_two_lists_does_not_block_its_name(volumes):
    """The controller knows of it only from its own write."""
    kube, listing = volumes.kube, Claim.kind.path()
    async with gateway_to(kube.sandbox) as gateway:
        kubeconfig, timing = gateway.kubeconfig_like(volumes.kubeconfig), WatchTiming(longest_backoff=0.2)
        async with kube.running(datavolume.controller(volumes.settings), kubeconfig=kubeconfig, timing=timing):
            gateway.fault = lambda request: FAILED if request.path == listing else None
            gateway.reset()
            await volumes.data_volume("disk")
            await volumes.phase("disk", "Pending")
            await kube.delete(DataVolume, "disk")
            await kube.delete(Claim, "disk")
            await volumes.data_volume("disk")
            await kube.until(DataVolume, "disk", lambda it: it["status"])
            gateway.fault = lambda _: None
            await kube.until(Claim, "disk")


async def test_a_gate_is_not_lifted_on_a_claim_that_has_been_filled_since(volumes, stalled_standby):
    kube = volumes.kube
    await kube.claim("disk", annotations={names.IMPORT_ENDPOINT: "http://example.com/a.img"}, bound=True)
    async with volumes.running(imports):
        pod = await volumes.kubelet.released(POD)
    await kube.delete(Pod, POD)
    gates = [{"name": names.SCHEDULING_GATE}]
    kept = {part: pod["metadata"][part] for part in ("labels", "annotations", "ownerReferences")}
    late = await kube.create(Pod, POD, metadata=kept, spec=pod["spec"] | {"schedulingGates": gates})
    async with stalled_standby(Claim, imports):
        await kube.annotate(Claim, "disk", {names.POD_PHASE: "Succeeded"})
    assert await kube.get(Pod, POD) == late
