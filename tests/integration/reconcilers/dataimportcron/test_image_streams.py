"""Crons that follow an ImageStream, with a stand-in for OpenShift's API."""

from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.imagestream import ImageStream
from tests.support.crons import digest, named


def tag(name, *versions):
    items = [{"image": digest(each), "dockerImageReference": f"example.com/os@{digest(each)}"} for each in versions]
    return {"tag": name, "items": items or None}


async def test_a_cron_follows_a_tag_and_says_what_is_missing(crons):
    async def polled():
        await kube.annotate(DataImportCron, "cron", {names.NEXT_POLL: None})

    async def source_of(version):
        return (await kube.until(DataVolume, named(version)))["spec"]["source"]["registry"]

    kube = crons.kube
    await crons.volumes.cluster_wide.install(ImageStream)
    async with crons.running():
        await crons.create(source={"registry": {"imageStream": "os:stable", "pullMethod": "node"}})
        await crons.says("UpToDate", "NoDigest", "ImageStream os does not exist")
        await kube.create(ImageStream, "os")
        refused = {"conditions": [{"type": "ImportSuccess", "status": "False", "message": "unauthorized"}]}
        for tags, text in (
            ([tag("beta", 9)], "has no tag stable. Name one of beta"),
            ([tag("stable") | refused], "has no image. unauthorized"),
        ):
            await kube.patch(ImageStream, "os", {"status": {"tags": tags}})
            await polled()
            await crons.says("UpToDate", "NoDigest", text)

        await kube.patch(ImageStream, "os", {"status": {"tags": [tag("beta", 9), tag("stable", 2, 1)]}})
        await polled()
        assert await source_of(2) == {"url": f"docker://example.com/os@{digest(2)}", "pullMethod": "node"}
        await crons.imported(2)

        local = {"tags": [{"name": "beta", "referencePolicy": {"type": "Local"}}]}
        await kube.patch(ImageStream, "os", {"spec": local, "status": {"dockerImageRepository": "registry:5000/ns/os"}})
        untagged = {"template": {"spec": {"source": {"registry": {"imageStream": "os"}}}}}
        await kube.patch(DataImportCron, "cron", {"spec": untagged})
        assert (await source_of(9))["url"] == f"docker://registry:5000/ns/os@{digest(9)}"
    assert not await crons.names(Pod)
