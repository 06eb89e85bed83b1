"""Receipts, with and without a populator."""

from contextlib import nullcontext

import pytest

from cdi_async.api import names
from cdi_async.api.storage import Claim, VolumeSnapshot
from cdi_async.storage.receipt import KEYS, receipt_in
from tests.support.clones import CLONED, pvc, snapshot, storage
from tests.support.kube import annotations
from tests.support.volumes import COMPLETE, Kubelet

DIGEST = f"sha256:{'a' * 64}"
GOLDEN = {
    names.SOURCE_DIGEST: DIGEST,
    names.SOURCE_ORIGIN: "https://images.example.com/disk",
    names.SOURCE_FORMAT: "qcow2",
    names.SOURCE_SIZE: "1048576",
    names.SOURCE_TIME: "2020-01-01T00:00:00Z",
}
STALE = dict.fromkeys(KEYS, "stale")


async def receipt(site, name):
    await site.volumes.phase(name, "Succeeded")
    found = annotations(await site.kube.get(Claim, name))
    assert names.CLONE_RECEIPT not in found
    return receipt_in(found)


async def test_an_import_records_its_receipt_in_place_of_a_copied_one(site):
    kube, volumes, fast = site.kube, site.volumes, await site.driver.storage_class("copy")
    source = {"http": {"url": "https://me:hidden@images.example.com/disk?token=hidden"}}
    outcome = COMPLETE | {"receipt": {"digest": DIGEST, "format": "qcow2", "diskBytes": 1 << 20}}
    async with site.running(kubelet=False):
        for name in ("true", "false"):
            mode = STALE | {names.USE_POPULATOR: name}
            made = await volumes.data_volume(name, source, pvc=storage("1Gi", storageClassName=fast), annotations=mode)
            assert not receipt_in(annotations(await kube.until(Claim, name)))
            await volumes.kubelet.finish(f"importer-{await site.prime_of(name) if name == 'true' else name}", outcome)
            found = await receipt(site, name)
            assert found[names.SOURCE_TIME] >= made["metadata"]["creationTimestamp"]
            assert found == GOLDEN | {names.SOURCE_TIME: found[names.SOURCE_TIME]}

        await kube.claim("bare", annotations=STALE | {names.IMPORT_SOURCE: "none"}, bound=True)
        await volumes.kubelet.finish("importer-bare")  # As a worker of the first release, which reports none.
        found = receipt_in(annotations(await volumes.noted("bare", {names.POD_PHASE: "Succeeded"})))
    assert found.keys() == {names.SOURCE_ORIGIN, names.SOURCE_TIME}
    assert "stale" not in found.values()


@pytest.mark.parametrize(
    ("strategy", "kind"),
    [("copy", "pvc"), ("csi-clone", "pvc"), ("snapshot", "pvc"), ("copy", "snapshot"), ("snapshot", "snapshot")],
)
async def test_clones_inherit_it_and_add_their_parent(site, strategy, kind):
    home = site.images if strategy == "copy" else site.kube
    fast, modes = await site.driver.storage_class(strategy), ("true", "false")
    await site.driver.filled_claim(home, "golden", fast)
    await home.annotate(Claim, "golden", GOLDEN)
    await site.driver.snapshot(home, "golden", "golden")
    source = (pvc if kind == "pvc" else snapshot)(home, "golden")
    # Into another volume mode, even a snapshot is copied.
    spec = storage("2Gi", storageClassName=fast, volumeMode="Block" if strategy == "copy" else "Filesystem")
    async with site.clones.webhook() if home is site.images else nullcontext(), site.running():
        for name in modes:
            await site.volumes.data_volume(name, source, pvc=spec, annotations=STALE | {names.USE_POPULATOR: name})
        for name in modes:
            assert await receipt(site, name) == GOLDEN | {names.SOURCE_PARENT: f"{kind} {home.namespace}/golden"}
            assert annotations(await site.kube.get(Claim, name))[names.CLONE_TYPE] == strategy


async def test_a_snapshot_speaks_for_itself_and_not_for_a_later_namesake_of_its_claim(site):
    kube, fast = site.kube, await site.driver.storage_class("snapshot")
    await site.driver.filled_claim(kube, "golden", fast)
    await kube.annotate(Claim, "golden", dict.fromkeys(GOLDEN, "2999-01-01T00:00:00Z"))
    for name in ("plain", "of-a-cron"):
        await site.driver.snapshot(kube, name, "golden")
    await kube.annotate(VolumeSnapshot, "of-a-cron", GOLDEN)
    async with site.running():
        for name in ("plain", "of-a-cron"):
            await site.volumes.data_volume(name, snapshot(kube, name), pvc=storage("1Gi", storageClassName=fast))
        assert (await receipt(site, "plain")).keys() == {names.SOURCE_PARENT, names.SOURCE_TIME}
        assert await receipt(site, "of-a-cron") == GOLDEN | {
            names.SOURCE_PARENT: f"snapshot {kube.namespace}/of-a-cron"
        }


async def test_naming_another_namespaces_claim_at_the_last_moment_reveals_nothing(site):
    kube, images = site.kube, site.images
    await images.claim("private", annotations=GOLDEN, bound=True)
    await kube.claim("own", bound=True)
    await kube.claim("copy", annotations={names.CLONE_REQUEST: f"{kube.namespace}/own"})
    async with site.running(kubelet=False):
        await Kubelet(kube).run(await site.clones.start_server("copy"))
    await kube.annotate(Claim, "copy", {names.CLONE_REQUEST: f"{images.namespace}/private"})
    await site.volumes.kubelet.finish("cdi-upload-copy", CLONED)
    async with site.running(kubelet=False):
        found = annotations(await site.volumes.noted("copy", {names.POD_PHASE: "Succeeded"}))
    assert receipt_in(found).keys() == {names.SOURCE_PARENT, names.SOURCE_TIME}
