"""Clones to a class with late binding."""

from datetime import UTC, datetime, timedelta

from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from tests.support.clones import pvc, storage
from tests.support.kube import annotations, idle
from tests.support.volumes import uid


async def test_a_volume_is_not_rebound_while_the_kubelet_may_be_mounting_it(site):
    kube, volumes = site.kube, site.volumes
    await volumes.configure(featureGates=[names.HONOR_WAIT_FOR_FIRST_CONSUMER])
    lazy = await site.driver.storage_class("csi-clone", volumeBindingMode="WaitForFirstConsumer")
    await site.driver.filled_claim(kube, "golden", lazy)
    skipped = timedelta()
    async with site.running(clock=lambda: datetime.now(UTC) + skipped) as manager:
        await volumes.data_volume("disk", pvc(kube), storage=storage(None, storageClassName=lazy))
        await volumes.phase("disk", "PendingPopulation")
        target = uid(await kube.get(Claim, "disk"))
        # In place of ours, a pod that never starts, and that lingers when it is deleted.
        pod, mark = f"prep-{target}", {names.TEMPORARY_FOR: f"{Claim.kind.name}/{kube.namespace}/disk"}
        ours = {names.APP_LABEL: names.APP, names.ROLE_LABEL: names.CLONE_PREPARATION_ROLE}
        await volumes.foreign_pod(pod, "absent", labels=ours | {names.OWNER_UID_LABEL: target})
        await kube.patch(Pod, pod, {"metadata": {"annotations": mark, "finalizers": ["example.com/mounting"]}})
        await volumes.foreign_pod("machine", claim="disk")

        await kube.until(Pod, pod, lambda it: "deletionTimestamp" in it["metadata"])
        await idle(manager)
        assert names.POPULATED_VOLUME not in annotations(await kube.get(Claim, "disk"))
        assert "InUse" not in str(await kube.get(DataVolume, "disk"))

        skipped = timedelta(minutes=1)  # As on a node that has died.
        await volumes.says("disk", "Running", "CloneTargetInUse", f"pod {kube.namespace}/{pod} using")

        await kube.patch(Pod, pod, {"metadata": {"finalizers": None}})
        await volumes.phase("disk", "Succeeded")


async def test_a_target_smaller_than_the_device_is_refused_before_a_machine_starts(site):
    kube, volumes = site.kube, site.volumes
    await volumes.configure(featureGates=[names.HONOR_WAIT_FOR_FIRST_CONSUMER])
    lazy = await site.driver.storage_class("csi-clone", volumeBindingMode="WaitForFirstConsumer")
    await site.driver.filled_claim(kube, "golden", lazy, "Block")
    async with site.running():
        await volumes.data_volume(
            "disk", pvc(kube), storage=storage("512Mi", storageClassName=lazy, volumeMode="Block")
        )
        await volumes.says("disk", "Bound", "CloneValidationFailed", "Raise the DataVolume's size to 1Gi")
        await kube.patch(DataVolume, "disk", {"spec": {"storage": {"resources": {"requests": {"storage": "1Gi"}}}}})
        await volumes.phase("disk", "PendingPopulation")
