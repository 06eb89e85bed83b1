"""`explain`, `status` and uploads, on a populator's target."""

import asyncio
import io

import pytest

from cdi_async.admin import status
from cdi_async.admin.explain import blocker
from cdi_async.admin.proxy_route import RouteOptions
from cdi_async.admin.upload import Upload, upload
from cdi_async.admin.upload_claim import awaits_upload
from cdi_async.api import names
from cdi_async.api.populators import VolumeCloneSource, VolumeImportSource, VolumeUploadSource
from cdi_async.api.storage import Claim
from cdi_async.runtime import Key
from tests.integration.admin.test_explain import blocked_at, chain
from tests.integration.reconcilers.populator.test_filling import naming
from tests.support.clones import storage
from tests.support.kube import annotations
from tests.support.uploads import MIB
from tests.support.volumes import HTTP
from tests.support.waiting import eventually

DISK = bytes(range(256)) * 4096


def kinds_in(link):
    return [link.kind, *(kind for each in link.needs for kind in kinds_in(each))]


async def rows(kube):
    found = await status.transfers(kube.client, kube.namespace)
    return [(row.name, row.work, row.phase, row.reason) for row in found]


async def test_explain_leads_through_the_prime_and_status_has_a_row_for_each_target(site):
    kube, volumes, fast = site.kube, site.volumes, await site.driver.storage_class("copy")
    async with site.running(kubelet=False):
        await volumes.data_volume("disk", pvc=storage("1Gi", storageClassName=fast))
        await kube.claim("plain", spec=naming(VolumeImportSource, "image", fast))
        await blocked_at(kube, "pvc/plain", "VolumeImportSource", "image", "does not exist")
        await kube.create(VolumeImportSource, "image", spec={"source": HTTP})
        workers = [f"importer-{await site.prime_of(name)}" for name in ("disk", "plain")]
        for worker in workers:
            await volumes.kubelet.run(worker)

        async def both_run():
            assert await rows(kube) == [
                ("dv/disk", "http", "ImportInProgress", ""),
                ("pvc/plain", "import", "Running", ""),
            ]
            return True

        await eventually(both_run)
        below = [Claim.kind.name, "VolumeImportSource", Claim.kind.name, "Pod", "Source"]
        for subject, expected in (("dv/disk", ["DataVolume", *below]), ("pvc/plain", below)):
            link = await chain(kube, subject)
            assert (kinds_in(link), blocker(link)) == (expected, None)

        for subject, worker in zip(("dv/disk", "pvc/plain"), workers, strict=True):
            await volumes.kubelet.crash(worker, "404 Not Found")
            await blocked_at(kube, subject, "Source", HTTP["http"]["url"], "404")


async def test_explain_names_the_consumer_or_the_source_that_a_plain_clone_waits_for(site):
    kube = site.kube
    lazy = await site.driver.storage_class("copy", volumeBindingMode="WaitForFirstConsumer")
    await kube.create(VolumeCloneSource, "golden", spec={"source": {"kind": Claim.kind.name, "name": "absent"}})
    await kube.claim("disk", spec=naming(VolumeCloneSource, "golden", lazy))
    async with site.running(kubelet=False):
        await site.volumes.noted("disk", {names.CLONE_PHASE: "Pending"})
        ((*_, reason),) = await rows(kube)
        assert "waits for a first consumer" in reason
        await kube.annotate(Claim, "disk", {names.BIND_IMMEDIATELY: "true"})
        await blocked_at(kube, "pvc/disk", Claim.kind.name, "absent", "doesn't exist")


@pytest.mark.parametrize("sender", ["curl", "cdi-async upload"])
async def test_an_upload_names_the_target_and_ends_once_that_is_bound(site, sender, tmp_path):
    kube, volumes, fast = site.kube, site.volumes, await site.driver.storage_class("copy")
    (tmp_path / "raw").write_bytes(DISK)

    async def send():
        if sender == "curl":
            assert await uploads.send(io.BytesIO(DISK)) == (200, "")
        else:
            route = RouteOptions(url=uploads.url, ca_file=uploads.public.bundle)
            wish = Upload(path=tmp_path / "raw", name="disk", namespace=kube.namespace, route=route)
            async with uploads.aggregated_api():
                await upload(kube.client, wish, print)
        assert (await kube.get(Claim, "disk"))["status"]["phase"] == "Bound"

    async with site.clones.uploads as uploads, site.running(kubelet=False):
        await volumes.data_volume("disk", {"upload": {}}, pvc=storage("1Gi", storageClassName=fast))
        prime = await site.prime_of("disk")
        await volumes.kubelet.run(f"cdi-upload-{prime}")
        # What virtctl checks before it sends.
        assert annotations(await volumes.phase("disk", "UploadReady"))[names.USE_POPULATOR] == "true"
        assert (await kube.get(Claim, "disk"))["status"]["phase"] == "Pending"
        assert names.UPLOAD_TARGET in annotations(await kube.get(Claim, prime))
        assert await rows(kube) == [("dv/disk", "upload", "UploadReady", "")]
        async with uploads.pod(prime, make_claim=False, recorded=False) as pod, asyncio.TaskGroup() as tasks:
            tasks.create_task(send())
            await pod.outcome()
            await volumes.kubelet.finish(f"cdi-upload-{prime}")
        assert uploads.disk(prime).read_bytes() == DISK.ljust(8 * MIB, b"\0")


async def test_a_target_without_a_prime_awaits_what_its_source_says(site):
    await site.kube.create(VolumeUploadSource, "files", spec={"contentType": "archive"})
    await site.kube.claim("disk", spec=naming(VolumeUploadSource, "files", "any"))
    assert await awaits_upload(site.kube.client, Key(site.kube.namespace, "disk"), archive=True, verbatim=False)
