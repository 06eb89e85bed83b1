"""What KubeVirt's controllers need of us, beyond the phases and conditions that other tests cover."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from cdi_async.api import names
from cdi_async.api.core import Event, Pod
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.reconcilers import datavolume
from cdi_async.reconcilers.pvc import imports, upload
from cdi_async.runtime import Context, Key
from tests.support.kube import condition, idle
from tests.support.volumes import HTTP, uid
from tests.support.waiting import eventually

ONLY_BINDS = {"kubevirt.io/ephemeral-provisioning": "true"}
WORK = {
    "an import": (imports, HTTP, "importer-disk", "ImportTargetInUse"),
    "an upload": (upload, {"upload": {}}, "cdi-upload-disk", "UploadTargetInUse"),
}


def let_pass(monkeypatch, seconds):
    monkeypatch.setattr(Context, "now", lambda _: datetime.now(UTC) + timedelta(seconds=seconds))


async def bound_by_kubevirt(volumes, source):
    """KubeVirt binds a claim that waits for its consumer with a pod that mounts it and ends."""
    await volumes.configure(featureGates=[names.HONOR_WAIT_FOR_FIRST_CONSUMER])
    await volumes.foreign_pod("binder", claim="disk", annotations=ONLY_BINDS)
    await volumes.data_volume("disk", source)
    await volumes.kube.bind("disk")


@pytest.mark.parametrize(("module", "source", "worker", "reason"), WORK.values(), ids=WORK)
async def test_work_follows_the_binding_pod_promptly_and_without_a_warning(
    volumes, monkeypatch, module, source, worker, reason
):
    kube, filler, pauses = volumes.kube, module.controller(volumes.settings), []

    async def reconcile(context, key):
        again = await filler.reconcile(context, key)
        if again and key == Key(kube.namespace, "disk"):
            pauses.append(again.after)
        return again

    let_pass(monkeypatch, 60)  # A machine may be started long after its claim was made.
    controllers = datavolume.controller(volumes.settings), replace(filler, reconcile=reconcile)
    async with kube.running(*controllers, kubeconfig=volumes.kubeconfig) as manager:
        await bound_by_kubevirt(volumes, source)
        await kube.until(DataVolume, "disk", lambda it: condition(it, "Running")["reason"] == reason)
        assert max(await eventually(lambda: pauses)) <= 2
        assert not await kube.get(Pod, worker)
        await kube.set_status(Pod, "binder", phase="Succeeded")
        await kube.until(Pod, worker)
        await idle(manager)
    assert not await kube.list(Event, fields="type=Warning")


async def test_a_binding_pod_that_does_not_end_is_named(volumes, monkeypatch):
    async with volumes.running(datavolume, imports):
        await bound_by_kubevirt(volumes, HTTP)
        await volumes.noted("disk", {f"{names.RUNNING_CONDITION}.reason": "ImportTargetInUse"})
        let_pass(monkeypatch, 600)
        await volumes.says("disk", "Running", "ImportTargetInUse", f"pod {volumes.kube.namespace}/binder using")
        await volumes.kube.event("disk", "ImportTargetInUse", "binder")
        assert not await volumes.kube.get(Pod, "importer-disk")


async def test_a_binding_pod_does_not_hide_another_user_of_the_claim(volumes):
    await volumes.foreign_pod("machine", claim="disk")
    async with volumes.running(datavolume, imports):
        await bound_by_kubevirt(volumes, HTTP)
        await volumes.says("disk", "Running", "ImportTargetInUse", f"pod {volumes.kube.namespace}/machine using")


async def test_a_worker_that_waits_for_the_provisioner_is_no_failure(volumes):
    kube = volumes.kube

    async def scheduler_says(message):
        refusal = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}
        await kube.set_status(Pod, "importer-disk", conditions=[refusal])

    async with volumes.running(datavolume, imports):
        await volumes.data_volume("disk")
        await kube.until(Pod, "importer-disk")
        await scheduler_says("0/1 nodes are available: 1 Insufficient cpu.")
        await volumes.says("disk", "Running", "Unschedulable", "Insufficient cpu")
        await scheduler_says("0/1 nodes are available: pod has unbound immediate PersistentVolumeClaims. not found")
        volume = await kube.until(
            DataVolume, "disk", lambda it: "cpu" not in condition(it, "Running").get("message", "")
        )
    assert not condition(volume, "Running").get("message")
    assert condition(volume, "Bound")["reason"] == "Pending"
    assert not [event for event in await kube.list(Event, fields="type=Warning") if "unbound" in event["message"]]


async def test_a_disk_that_is_deleted_to_try_again_waits_for_its_old_claim_to_go(volumes):
    """KubeVirt makes the DataVolume anew, with leave to adopt, before the garbage collector has taken the claim."""
    kube, adopt = volumes.kube, {names.ALLOW_CLAIM_ADOPTION: "true"}
    async with volumes.running(datavolume):
        await volumes.data_volume("disk", annotations=adopt)
        old = await kube.until(Claim, "disk")
        await kube.delete(DataVolume, "disk")
        again = await volumes.data_volume("disk", annotations=adopt)
        held = await kube.until(DataVolume, "disk", lambda it: condition(it, "Bound")["reason"].startswith("Err"))
        assert condition(held, "Bound")["reason"] == "ErrResourceMarkedForDeletion"
        assert (await kube.get(Claim, "disk"))["metadata"]["ownerReferences"] == old["metadata"]["ownerReferences"]
        await kube.delete(Claim, "disk")
        await kube.until(Claim, "disk", lambda it: it["metadata"]["ownerReferences"][0]["uid"] == uid(again))
