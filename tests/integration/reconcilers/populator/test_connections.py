"""The cap on a download's connections reaches the worker, in both modes."""

from cdi_async.api import names
from cdi_async.api.datavolume import DataVolume
from tests.support.volumes import HTTP, job_of


async def test_a_bad_cap_is_refused_until_it_is_corrected(site, disk):
    async with site.running(kubelet=False):
        await disk.create(HTTP, {names.IMPORT_CONNECTIONS: "17"})
        await site.kube.until(
            DataVolume,
            "disk",
            lambda it: any("from 1 to 16" in each.get("message", "") for each in it["status"]["conditions"]),
        )
        await site.kube.annotate(DataVolume, "disk", {names.IMPORT_CONNECTIONS: "2"})
        pod = await site.volumes.kubelet.finish(disk.worker())
        await site.volumes.phase("disk", "Succeeded")
    assert job_of(pod)["origin"]["connections"] == 2
