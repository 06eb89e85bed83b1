"""What CDI's populators leave unfinished, as its source shows it."""

import pytest

from cdi_async.admin.upstream_populators import take_over_populators
from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.populators import VolumeCloneSource, VolumeImportSource
from cdi_async.api.storage import Claim, VolumeSnapshot
from tests.faults.clone_tokens import clone_token, signing_key
from tests.integration.reconcilers.operator.test_uninstall import CLONING, owned_by
from tests.integration.reconcilers.populator.test_filling import naming
from tests.support.clones import pvc, storage
from tests.support.volumes import HTTP, Volumes, uid

POPULATED = {names.USE_POPULATOR: "true"}


async def target_of(kube, volume, source, class_name, annotations=None, finalizers=()):
    kind = VolumeCloneSource if source["kind"] == "VolumeCloneSource" else VolumeImportSource
    return await kube.claim(
        "disk",
        spec=naming(kind, source["metadata"]["name"], class_name),
        annotations={**POPULATED, names.CREATED_FOR_DATA_VOLUME: uid(volume), **(annotations or {})},
        metadata=owned_by(volume) | {"finalizers": list(finalizers)},
    )


async def test_the_prime_of_an_import_is_finished(site):
    kube, fast = site.kube, await site.driver.storage_class("copy")
    volume = await site.volumes.data_volume("disk", pvc=storage("1Gi", storageClassName=fast), annotations=POPULATED)
    name = f"volume-import-source-{uid(volume)}"
    source = await kube.create(VolumeImportSource, name, spec={"source": HTTP}, metadata=owned_by(volume))
    target = await target_of(kube, volume, source, fast)
    request = {names.IMPORT_SOURCE: "http", names.IMPORT_ENDPOINT: HTTP["http"]["url"], names.BIND_IMMEDIATELY: ""}
    prime = await kube.claim(
        f"prime-{uid(target)}",
        spec={"storageClassName": fast},
        annotations={names.POPULATOR_KIND: "VolumeImportSource", **request},
        metadata=owned_by(target),
    )
    await take_over_populators(kube.client, pytest.fail)
    async with site.running():
        await site.volumes.phase("disk", "Succeeded")
        assert (await site.filled("disk"))["spec"]["volumeName"] == f"pvc-{uid(prime)}"
        await site.only_these_claims_remain("disk")
        assert not await kube.list(VolumeImportSource)


@pytest.mark.parametrize("phase", ["PrepClaim", "Rebind"])
async def test_a_clone_starts_over_unless_its_prime_is_whole_and_nothing_stays(site, phase):
    kube, images, fast = site.kube, site.images, await site.driver.storage_class("snapshot")
    golden = await site.driver.filled_claim(images, "golden", fast)
    token = clone_token(await signing_key(site.volumes.home), pvc(images), kube, "disk")
    spec = {
        "sourceRef": {"kind": "DataSource", "namespace": images.namespace, "name": "os"},
        "pvc": storage("1Gi", storageClassName=fast),
    }
    held = {"finalizers": [names.DATA_VOLUME_FINALIZER]}
    volume = await kube.create(DataVolume, "disk", annotations=POPULATED | token, metadata=held, spec=spec)
    cloned = {"source": {"kind": Claim.kind.name, "name": "golden"}}
    source = await images.create(VolumeCloneSource, f"volume-clone-source-{uid(volume)}", spec=cloned)
    state = {names.CLONE_PHASE: phase, names.DATA_SOURCE_NAMESPACE: images.namespace}
    target = uid(await target_of(kube, volume, source, fast, state, [CLONING]))
    theirs = {"cdi.kubevirt.io/OwnedByUID": target}
    marks = {names.POPULATOR_KIND: "VolumeCloneSource", names.PRIME_TARGET: f"{kube.namespace}/disk"}
    prime = await images.claim(f"tmp-pvc-{target}", spec={"storageClassName": fast}, labels=theirs, annotations=marks)
    async with site.driver.running("provisioner"):
        await images.until(Claim, f"tmp-pvc-{target}", lambda it: it["status"]["phase"] == "Bound")
    disk = site.driver.ledger.disks[uid(prime)]
    disk.whole, disk.origin = True, uid(golden)
    await images.claim(f"tmp-source-pvc-{target}", labels=theirs)
    await images.claim("bystander", labels=theirs)
    await Volumes(images, images, None, None).foreign_pod(f"prep-{target}", labels=theirs)
    await site.driver.snapshot(images, f"tmp-snapshot-{target}", "golden")
    await images.label(VolumeSnapshot, f"tmp-snapshot-{target}", theirs)

    await take_over_populators(kube.client, print)
    async with site.running():
        await site.volumes.phase("disk", "Succeeded")
        claim = await site.filled("disk")
        assert site.driver.ledger.data(uid(claim)) == uid(golden)
        assert (claim["spec"]["volumeName"] == f"pvc-{uid(prime)}") == (phase == "Rebind")
        await site.only_these_claims_remain("golden", "bystander", "disk")
    assert not [each for kind in (Pod, VolumeSnapshot, VolumeCloneSource) for each in await images.list(kind)]
