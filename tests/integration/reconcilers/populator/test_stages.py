"""Multi-stage imports, as Forklift drives them, in both modes."""

from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.populators import VolumeImportSource
from cdi_async.api.storage import Claim
from tests.support.kube import annotations, condition
from tests.support.volumes import COMPLETE, IMAGEIO, checkpoints, job_of, uid


def stage_keys(claim):
    return {key.removeprefix(names.CHECKPOINT_PREFIX) for key in annotations(claim) if ".checkpoint." in key}


async def test_it_pauses_between_stages_and_ends_without_a_new_one(site, disk):
    kube, volumes, kubelet = site.kube, site.volumes, site.volumes.kubelet
    async with site.running(kubelet=False):
        await disk.create(IMAGEIO, {names.RETAIN_POD: "true"}, checkpoints=checkpoints("a"))
        first = await kubelet.finish(disk.worker("a"), COMPLETE | {"vddkVersion": "8.0"})
        assert (job_of(first)["checkpoint"], job_of(first)["origin"]["disk"]) == ({"current": "a"}, "1")
        paused = await volumes.phase("disk", "Paused")
        assert (condition(paused, "Ready")["status"], paused["status"]["reason"]) == ("False", "ImportPaused")
        assert annotations(paused)[names.VDDK_VERSION] == "8.0"
        await volumes.noted("disk", {f"{names.CHECKPOINT_COPIED}a": uid(first)})
        await kube.event("disk", "ImportPaused", "Multistage import into PVC disk is paused")

        await disk.edit(checkpoints=checkpoints("a", "b"))
        await kubelet.released(disk.worker("b"))
        refused = await kubelet.crash(disk.worker("b"), "wrong password", restarts=4)
        # Only in this phase does Forklift look at the pod, which it finds by this annotation.
        await volumes.says("disk", "Running", "Error", "wrong password")
        await volumes.phase("disk", "ImportInProgress")
        await volumes.noted(disk.written, {names.IMPORT_POD_NAME: disk.worker("b")})

        await disk.edit(source={"imageio": {"secretRef": "better"}})
        assert job_of(await kubelet.replaced(refused))["checkpoint"] == {"current": "b", "previous": "a"}
        second = await kubelet.finish(disk.worker("b"))
        await volumes.noted("disk", {f"{names.CHECKPOINT_COPIED}b": uid(second)})
        await volumes.phase("disk", "Paused")

        await disk.edit(finalCheckpoint=True)
        await volumes.phase("disk", "Succeeded")
    assert stage_keys(await kube.get(Claim, "disk")) == {"done"}
    assert {uid(pod) for pod in await kube.list(Pod)} == {uid(first), uid(second)}


async def test_a_checkpoint_that_will_not_fit_says_so_and_can_be_corrected(site, disk):
    async with site.running(kubelet=False):
        await disk.create(IMAGEIO, checkpoints=checkpoints("a" * 38), finalCheckpoint=True)
        await site.volumes.says("disk", "Running", "ErrCheckpointNotValid", "at most 37")
        await disk.edit(checkpoints=checkpoints("a" * 37))
        await site.volumes.kubelet.finish(disk.worker("a" * 37))
        await site.volumes.phase("disk", "Succeeded")


async def test_a_late_worker_of_an_earlier_stage_never_starts(site, disk):
    kube, kubelet = site.kube, site.volumes.kubelet
    async with site.running(kubelet=False):
        await disk.create(IMAGEIO, checkpoints=checkpoints("a", "b"))
        first = await kubelet.finish(disk.worker("a"))
        await kubelet.run(disk.worker("b"))
        await kube.gone(Pod, disk.worker("a"))
        metadata = {key: first["metadata"][key] for key in ("labels", "annotations", "ownerReferences")}
        gated = first["spec"] | {"schedulingGates": [{"name": names.SCHEDULING_GATE}]}
        # A finalizer keeps it in sight after it is deleted.
        await kube.create(Pod, disk.worker("a"), metadata=metadata | {"finalizers": ["example.com/kept"]}, spec=gated)
        late = await kube.until(Pod, disk.worker("a"), lambda it: "deletionTimestamp" in it["metadata"])
        await kube.patch(Pod, disk.worker("a"), {"metadata": {"finalizers": None}})
    assert late["spec"]["schedulingGates"]


async def test_a_volume_import_source_has_stages_too(site):
    kube, fast = site.kube, await site.driver.storage_class("copy")
    reference = {"apiGroup": names.GROUP, "kind": "VolumeImportSource", "name": "warm"}
    async with site.running():
        spec = {"source": IMAGEIO, "targetClaim": "disk", "checkpoints": checkpoints("a")}
        await kube.create(VolumeImportSource, "warm", spec=spec)
        await kube.claim("disk", spec={"storageClassName": fast, "dataSourceRef": reference})
        paused = await kube.until(Claim, "disk", lambda it: "copied.a" in stage_keys(it))
        assert paused["status"]["phase"] == "Pending"
        last = {"checkpoints": checkpoints("a", "b"), "finalCheckpoint": True}
        await kube.patch(VolumeImportSource, "warm", {"spec": last})
        assert site.driver.ledger.disks[uid(await site.filled("disk"))].checkpoints == ["a", "b"]


async def test_deltas_are_applied_to_a_claim_that_forklift_filled_by_storage_offload(site):
    kube, volumes = site.kube, site.volumes
    source = {"url": "https://vcenter.example.com", "uuid": "u", "backingFile": "[ds] a.vmdk", "thumbprint": "t"}
    offloaded = {
        names.IMPORT_SOURCE: "vddk",
        names.IMPORT_ENDPOINT: source["url"],
        names.IMPORT_SECRET: "of-this-disk",
        names.VDDK_BACKING_FILE: source["backingFile"],
        names.VDDK_IMAGE: "registry.example.com/vddk",
        names.POD_PHASE: "Succeeded",
        names.CURRENT_CHECKPOINT: "a",
        names.PREVIOUS_CHECKPOINT: "",
        names.FINAL_CHECKPOINT: "false",
        f"{names.CHECKPOINT_COPIED}a": "xcopy-initial-offload",
    }
    foreign = {"apiGroup": "forklift.konveyor.io", "kind": "VSphereXcopyVolumePopulator", "name": "a"}
    await kube.claim("disk", annotations=offloaded, spec={"dataSourceRef": foreign, "storageClassName": ""})
    async with site.running(kubelet=False):
        adopt = {names.ALLOW_CLAIM_ADOPTION: "true", names.PRE_POPULATED: "true"}
        vddk = {"vddk": source | {"secretRef": "s"}}
        await volumes.data_volume("disk", vddk, annotations=adopt, checkpoints=checkpoints("a"))
        adopted = await kube.until(DataVolume, "disk", lambda it: it["status"]["claimName"])
        assert adopted["status"]["phase"] == "Pending"  # Forklift would take Paused for a finished copy.
        await kube.annotate(DataVolume, "disk", {names.ALLOW_CLAIM_ADOPTION: "false"})
        await kube.bind("disk")
        await volumes.phase("disk", "Paused")

        await kube.set_status(DataVolume, "disk", phase="Succeeded")  # As CDI may have left it.
        await volumes.phase("disk", "Paused")
        last = [*checkpoints("a"), {"previous": "52 de 10-61/81", "current": "b"}]
        await kube.patch(DataVolume, "disk", {"spec": {"checkpoints": last, "finalCheckpoint": True}})
        pod = await volumes.kubelet.finish("importer-disk-checkpoint-b")
        assert (job_of(pod)["checkpoint"], job_of(pod)["origin"]["disk"]) == (last[1], source["backingFile"])
        await volumes.phase("disk", "Succeeded")
