"""Restores from exported manifests, in the orders that the manual describes."""

import pytest

from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.storage.receipt import receipt_in
from tests.support.kube import annotations, condition
from tests.support.volumes import uid

MARKS = {DataVolume: {names.PRE_POPULATED: "disk"}, Claim: {names.POPULATED_FOR: "disk"}}


class Backup:
    def __init__(self, kube, saved):
        self._kube, self.saved = kube, saved

    async def restore(self, kind, *, marked):
        item = self.saved[kind]
        kept = {
            "labels": item["metadata"].get("labels"),
            "annotations": annotations(item) | (MARKS[kind] if marked else {}),
        }
        restored = await self._kube.create(kind, "disk", spec=item["spec"], **kept)
        return await self._kube.bind("disk") if kind is Claim else restored


@pytest.fixture
async def backup(volumes):
    kube = volumes.kube
    async with volumes.running():
        await volumes.data_volume("disk")
        await kube.bind("disk")
        await volumes.kubelet.finish("importer-disk")
        await volumes.phase("disk", "Succeeded")
        await kube.gone(Pod, "importer-disk")
        saved = {kind: await kube.get(kind, "disk") for kind in MARKS}
        for kind in MARKS:
            await kube.delete(kind, "disk")
            await kube.gone(kind, "disk")
        yield Backup(kube, saved)


@pytest.mark.parametrize("order", [(DataVolume, Claim), (Claim, DataVolume)], ids=["DataVolume first", "claim first"])
async def test_marked_objects_are_restored_in_any_order(volumes, backup, order):
    for kind in order:
        await backup.restore(kind, marked=True)
        await volumes.kube.until(kind, "disk", lambda it: it["status"])
    await volumes.phase("disk", "Succeeded")
    receipt = receipt_in(annotations(await volumes.kube.get(Claim, "disk")))
    assert receipt == receipt_in(annotations(backup.saved[Claim])) != {}
    assert not await volumes.kube.list(Pod)


async def test_an_unmarked_data_volume_that_comes_first_imports_afresh(volumes, backup):
    await backup.restore(DataVolume, marked=False)
    await volumes.kube.bind("disk")
    await volumes.kubelet.released("importer-disk")
    await volumes.phase("disk", "ImportScheduled")


async def test_an_unmarked_claim_that_comes_first_is_untouched_until_it_may_be_adopted(volumes, backup):
    kube, claim = volumes.kube, await backup.restore(Claim, marked=False)
    await backup.restore(DataVolume, marked=False)
    await kube.until(DataVolume, "disk", lambda it: condition(it, "Bound")["reason"] == "ErrResourceExists")
    await kube.annotate(DataVolume, "disk", {names.ALLOW_CLAIM_ADOPTION: "true"})
    await volumes.phase("disk", "Succeeded")
    assert uid(await kube.get(Claim, "disk")) == uid(claim)
    assert not await kube.list(Pod)
