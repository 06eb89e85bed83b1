"""A populator's work goes on, or says why not, whatever is edited or deleted under it."""

from cdi_async.api import names
from cdi_async.api.datasource import DataSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.populators import VolumeCloneSource, VolumeImportSource
from cdi_async.api.storage import Claim, PersistentVolume
from cdi_async.reconcilers import datavolume, populator
from tests.integration.reconcilers.populator.test_cloning import GOLDEN
from tests.integration.reconcilers.populator.test_filling import naming
from tests.support.clones import pvc, storage
from tests.support.kube import annotations, idle
from tests.support.volumes import HTTP, size, uid

HOLD = "example.com/hold"  # As Kubernetes holds a claim while a pod mounts it.


async def hold_and_delete(kube, name):
    await kube.patch(Claim, name, {"metadata": {"finalizers": [names.PRIME_FINALIZER, HOLD]}})
    await kube.delete(Claim, name)


async def test_a_deleted_prime_that_lingers_is_named_and_holds_up_no_success(site):
    kube, volumes = site.kube, site.volumes
    spec = storage("1Gi", storageClassName=await site.driver.storage_class("copy"))
    async with site.running(kubelet=False):
        for name in ("filled", "empty"):
            await volumes.data_volume(name, {"upload": {}}, pvc=spec)
            await volumes.kubelet.run(f"cdi-upload-{await site.prime_of(name)}")
            await volumes.phase(name, "UploadReady")
    filled = await kube.annotate(Claim, await site.prime_of("filled"), {names.POD_PHASE: "Succeeded"})
    for name in ("filled", "empty"):
        await hold_and_delete(kube, await site.prime_of(name))
    async with site.running(kubelet=False):
        await volumes.phase("filled", "Succeeded")
        target = await kube.get(Claim, "filled")
        assert target["spec"]["volumeName"] == filled["spec"]["volumeName"]
        assert names.PRIME_NAME not in annotations(target)
        await volumes.says("empty", "Running", "ErrResourceMarkedForDeletion", "is being deleted")
        await kube.event("empty", "UploadInterrupted", "Send the image again")


async def test_a_prime_that_has_lost_its_marks_can_be_deleted_and_is_made_anew(site):
    kube = site.kube
    await kube.create(VolumeImportSource, "image", spec={"source": HTTP})
    await kube.claim("disk", spec=naming(VolumeImportSource, "image", await site.driver.storage_class("copy")))
    async with site.volumes.running(populator):
        name = await site.prime_of("disk")
        stripped = {"ownerReferences": None, "annotations": {names.POPULATOR_KIND: None}}
        first = await kube.patch(Claim, name, {"metadata": stripped})
        await kube.delete(Claim, name)
        await kube.until(Claim, name, lambda it: uid(it) != uid(first))


async def test_the_only_filled_volume_is_kept_when_cdi_called_an_empty_target_filled(site):
    kube = site.kube
    await kube.create(VolumeImportSource, "image", spec={"source": HTTP})
    await kube.claim("disk", spec=naming(VolumeImportSource, "image", await site.driver.storage_class("copy")))
    async with site.volumes.running(populator):
        prime = await site.prime_of("disk")
    for name in (prime, "disk"):
        done = {"metadata": {"annotations": {names.POD_PHASE: "Succeeded"}}, "spec": {"volumeName": f"of-{name}"}}
        await kube.patch(Claim, name, done)
        await kube.bind(name)
    async with site.volumes.running(populator) as manager:
        await kube.event(prime, "RetainedPVCPrime", "the data is only in this PVC")
        await idle(manager)
    assert await kube.get(Claim, prime)


async def test_a_clone_goes_on_when_its_pin_or_its_source_object_is_back(site):
    kube, volumes = site.kube, site.volumes
    fast = await site.driver.storage_class("csi-clone")
    await site.driver.filled_claim(kube, "golden", fast)
    await kube.create(VolumeCloneSource, "golden", spec=GOLDEN)
    await kube.create(DataSource, "golden", spec={"source": pvc(kube)})
    async with site.clones.running(populator):
        await kube.claim("plain", spec=naming(VolumeCloneSource, "golden", fast))
        reference = {"kind": "DataSource", "name": "golden"}
        await volumes.data_volume("pinned", None, sourceRef=reference, pvc=storage("1Gi", storageClassName=fast))
        for name in ("plain", "pinned"):
            await site.prime_of(name)
        await kube.annotate(DataVolume, "pinned", {names.CLONE_SOURCE: None})
        await kube.delete(VolumeCloneSource, "golden")
        await kube.event("plain", "PopulatorSourceNotFound")
        await kube.create(VolumeCloneSource, "golden", spec=GOLDEN)
        async with site.driver.running():
            for name in ("plain", "pinned"):
                await site.filled(name)


async def test_a_raised_size_keeps_a_filled_prime_that_the_target_does_not_show_yet(site):
    kube, volumes = site.kube, site.volumes
    spec = storage("1Gi", storageClassName=await site.driver.storage_class("copy"), volumeMode="Block")
    async with site.running(kubelet=False):
        await volumes.data_volume("disk", pvc=spec)
        name = await site.prime_of("disk")
        await kube.until(Claim, name, lambda it: it["status"]["phase"] == "Bound")
        await volumes.kubelet.crash(f"importer-{name}", "connection reset")
        await volumes.says("disk", "Running", "Error", "connection reset")
    prime = await kube.annotate(Claim, name, {names.POD_PHASE: "Succeeded"})
    await kube.patch(DataVolume, "disk", {"spec": {"pvc": size("2Gi")}})
    async with volumes.running(datavolume) as manager:
        await idle(manager)
    async with site.running(kubelet=False):
        await volumes.phase("disk", "Succeeded")
        grown = await kube.until(Claim, "disk", lambda it: it["status"]["capacity"]["storage"] == str(2 << 30))
        assert grown["spec"]["volumeName"] == prime["spec"]["volumeName"]


async def test_a_volume_that_is_too_small_for_the_target_is_not_handed_over(site):
    kube, volumes = site.kube, site.volumes
    spec = storage("2Gi", storageClassName=await site.driver.storage_class("copy"))
    async with site.running(kubelet=False):
        await volumes.data_volume("disk", pvc=spec)
        name = await site.prime_of("disk")
        prime = await kube.until(Claim, name, lambda it: it["status"]["phase"] == "Bound")
        small = prime["spec"]["volumeName"]
        await kube.patch(PersistentVolume, small, {"spec": {"capacity": {"storage": "1Gi"}}})
        await volumes.kubelet.finish(f"importer-{name}")
        await volumes.says("disk", "Running", "ErrClaimNotValid", f"Delete PVC {kube.namespace}/{name}")
        assert (await kube.get(PersistentVolume, small))["spec"]["claimRef"]["uid"] == uid(prime)
        await kube.delete(Claim, name)
    async with site.running():
        assert (await site.filled("disk"))["spec"]["volumeName"] != small


async def test_what_a_release_without_populators_began_is_finished_without_one(site):
    kube, volumes = site.kube, site.volumes
    fast = await site.driver.storage_class("snapshot")
    await site.driver.filled_claim(kube, "golden", fast)
    sources = {"import": HTTP, "clone": pvc(kube)}
    async with volumes.running(datavolume):
        for name, source in sources.items():
            spec = storage("1Gi", storageClassName=fast)
            await volumes.data_volume(name, source, pvc=spec, annotations={names.USE_POPULATOR: "false"})
        begun = await kube.until(Claim, "import")
        await volumes.phase("clone", "SnapshotForSmartCloneInProgress")  # It has no claim yet.
    for name in sources:
        await kube.annotate(DataVolume, name, {names.USE_POPULATOR: None})
    async with site.running():
        for name in sources:
            assert annotations(await volumes.phase(name, "Succeeded"))[names.USE_POPULATOR] == "false"
            assert (await site.filled(name))["spec"].get("dataSourceRef", {}).get("apiGroup") != names.GROUP
    assert uid(await kube.get(Claim, "import")) == uid(begun)
