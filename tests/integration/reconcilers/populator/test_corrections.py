"""An import's source is corrected in place, in both modes."""

from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.populators import VolumeImportSource
from cdi_async.api.storage import Claim
from cdi_async.reconcilers.pvc import imports
from tests.support.kube import annotations, idle
from tests.support.volumes import HTTP, job_of

OTHER = {"http": {"url": "https://images.example.com/other.qcow2"}}
MISMATCH = {"result": "fatal", "reason": "ChecksumError", "message": "checksum mismatch"}


async def test_each_correction_starts_the_import_over(site, disk):
    kube, volumes, kubelet = site.kube, site.volumes, site.volumes.kubelet
    async with site.running(kubelet=False):
        wrong = {"http": {**HTTP["http"], "checksum": f"md5:{'0' * 32}"}}
        await disk.create(wrong, {names.RETAIN_POD: "true", names.IMPORT_MEMBER: "a.vmdk"})
        pod = await kubelet.finish(disk.worker(), MISMATCH)
        assert (await volumes.phase("disk", "Failed"))["status"]["reason"] == "ChecksumError"
        assert job_of(pod)["volume"]["member"] == "a.vmdk"

        await disk.edit(source={"http": {"checksum": None}})
        assert "checksum" not in job_of(await kubelet.replaced(pod))["origin"]
        await kube.event("disk", "ImportRestarted")

        for member in ("b.vmdk", None):  # A worker that is getting on is replaced too.
            pod = await kubelet.run(disk.worker())
            await volumes.phase("disk", "ImportInProgress")
            await kube.annotate(DataVolume, "disk", {names.IMPORT_MEMBER: member})
            assert job_of(await kubelet.replaced(pod))["volume"].get("member") == member

        if disk.populated:
            source = (await kube.get(Claim, "disk"))["spec"]["dataSourceRef"]["name"]
            await kube.until(VolumeImportSource, source, lambda it: it["spec"]["source"] == HTTP)
        await kubelet.finish(disk.worker())
        status = (await volumes.phase("disk", "Succeeded"))["status"]
    assert (status["observedGeneration"], status.get("reason")) == (2, None)


async def test_an_outcome_of_the_earlier_source_is_not_recorded(site, disk):
    kubelet = site.volumes.kubelet
    async with site.running(kubelet=False):
        await disk.create(HTTP)
        await kubelet.run(disk.worker())
    old = await kubelet.finish(disk.worker())
    await disk.edit(source=OTHER)
    async with site.volumes.running(imports) as manager:  # It gets there first.
        await idle(manager)
    assert annotations(await site.kube.get(Claim, disk.written))[names.POD_PHASE] != "Succeeded"
    async with site.running(kubelet=False):
        assert job_of(await kubelet.replaced(old))["origin"]["url"] == OTHER["http"]["url"]
        await kubelet.finish(disk.worker())
        await site.volumes.phase("disk", "Succeeded")


async def test_a_disk_that_was_filled_just_before_is_neither_overwritten_nor_called_the_new_one(site, disk):
    volumes = site.volumes
    async with site.running(kubelet=False):
        await disk.create(HTTP)
        await volumes.kubelet.run(disk.worker())
    async with volumes.running(imports):
        await volumes.kubelet.finish(disk.worker())
        await site.kube.gone(Pod, disk.worker())
    await disk.edit(source=OTHER)
    async with site.running(kubelet=False):
        volume = await volumes.says("disk", "Running", "SourceChangedTooLate", "Delete the PVC")
        assert (volume["status"]["phase"], await site.kube.list(Pod)) == ("Failed", [])
        await disk.edit(source=HTTP)
        await volumes.phase("disk", "Succeeded")
