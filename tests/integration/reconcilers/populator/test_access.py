"""Nothing that a tenant can write makes a populator read another namespace."""

from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.populators import SOURCE_KINDS, VolumeCloneSource, VolumeImportSource
from cdi_async.api.storage import Claim, PersistentVolume, VolumeSnapshot
from cdi_async.reconcilers import populator
from tests.integration.clone.test_access import REFUSED, TOKEN, token_from_a_made_up_review
from tests.integration.reconcilers.populator.test_cloning import GOLDEN
from tests.integration.reconcilers.populator.test_filling import naming
from tests.support.clones import pvc, storage
from tests.support.kube import annotations
from tests.support.volumes import HTTP, uid


async def test_no_token_annotation_prime_or_source_object_opens_another_namespace(site):
    kube, images, clones = site.kube, site.images, site.clones
    fast = await site.driver.storage_class("csi-clone")
    golden = await site.driver.filled_claim(images, "golden", fast)
    await images.create(VolumeCloneSource, "golden", spec=GOLDEN)
    await kube.create(VolumeImportSource, "image", spec={"source": HTTP})

    async def theirs():
        found = [each for kind in (Claim, Pod, VolumeSnapshot, *SOURCE_KINDS) for each in await images.list(kind)]
        return found, await kube.get(PersistentVolume, golden["spec"]["volumeName"])

    async with clones.webhook(), clones.user() as user:
        before = await theirs()

        async def target(name, **metadata):
            token = await token_from_a_made_up_review(clones, name)
            marks = {
                TOKEN: token,
                f"{names.GROUP}/storage.extended.clone.token": token,
                names.DATA_SOURCE_NAMESPACE: images.namespace,
                names.CLONE_SOURCE: f"pvc {images.namespace}/golden",
                names.CLONE_REQUEST: f"{images.namespace}/golden",
                names.POPULATED_VOLUME: golden["spec"]["volumeName"],
                names.CREATED_FOR_DATA_VOLUME: uid(volume),
            }
            spec = naming(VolumeCloneSource, "golden", fast)
            return await user.claim(name, spec=spec, annotations=marks, metadata=metadata)

        def owner(item):
            fields = {key: item[key] for key in ("apiVersion", "kind")}
            return {
                "ownerReferences": [{**fields, "name": item["metadata"]["name"], "uid": uid(item), "controller": True}]
            }

        async def prime(of, prefix, marks, **spec):
            marks = {names.POPULATOR_KIND: "VolumeCloneSource", **marks}
            spec["storageClassName"] = fast
            return await user.claim(f"{prefix}-{uid(of)}", spec=spec, annotations=marks, metadata=owner(of))

        # With this annotation a DataVolume is admitted, but without a token.
        waived = {names.CHECK_STATIC_VOLUME: "true", TOKEN: await token_from_a_made_up_review(clones, "owned")}
        spec = {"source": pvc(images), "pvc": storage("1Gi", storageClassName=fast)}
        volume = await user.create(DataVolume, "owned", spec=spec, annotations=waived)
        assert TOKEN not in annotations(volume)
        await target("owned", **owner(volume))
        await target("plain")
        copying = await prime(await target("copy"), "tmp-pvc", {names.CLONE_REQUEST: f"{images.namespace}/golden"})
        thief = await user.claim("thief", spec=naming(VolumeImportSource, "image", fast))
        naming_theirs = await prime(
            thief, "prime", {names.POD_PHASE: "Succeeded"}, volumeName=golden["spec"]["volumeName"]
        )

    async with clones.running(populator):
        await kube.event("owned", REFUSED, "no clone token")
        for name in ("plain", copying["metadata"]["name"]):
            await kube.event(name, REFUSED, "Only a DataVolume can clone")
        await kube.until(Claim, naming_theirs["metadata"]["name"], lambda it: uid(it) != uid(naming_theirs))
    assert await theirs() == before
