from contextlib import asynccontextmanager

import pytest

from cdi_async.api import names
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.populators import SOURCE_KINDS
from cdi_async.api.storage import Claim, PersistentVolume
from cdi_async.reconcilers import populator
from cdi_async.reconcilers.pvc import imports
from cdi_async.runtime import Key
from tests.support.clones import open_clones, storage
from tests.support.csi import SNAPSHOTS, open_driver
from tests.support.kube import annotations
from tests.support.stand_in import StandIn
from tests.support.volumes import uid
from tests.support.waiting import eventually


class Site:
    """Two namespaces on a CSI driver's storage."""

    def __init__(self, clones, stand_in):
        self.clones, self.stand_in, self.driver = clones, stand_in, stand_in.driver
        self.kube, self.images, self.volumes = clones.kube, clones.images, clones.volumes

    @asynccontextmanager
    async def running(self, *, kubelet=True, **options):
        """Without `kubelet`, the test plays the workers."""
        others = self.stand_in.controllers(collect=True) if kubelet else self.driver.controllers()
        async with self.kube.running(*others), self.clones.running(populator, imports, **options) as manager:
            yield manager

    async def prime_of(self, name):
        target = await self.kube.until(Claim, name, lambda it: annotations(it)[names.PRIME_NAME])
        return annotations(target)[names.PRIME_NAME]

    async def filled(self, name):
        """The claim, once it says that it is filled and the ledger agrees."""
        claim = await self.volumes.noted(name, {names.POD_PHASE: "Succeeded"})
        assert claim["status"]["phase"] == "Bound"
        assert self.driver.ledger.data(uid(claim))
        volume = await self.kube.client.get_json(PersistentVolume.kind, Key("", claim["spec"]["volumeName"]))
        assert volume["spec"]["claimRef"]["uid"] == uid(claim)
        return claim

    async def only_these_claims_remain(self, *expected):
        async def look():
            found = [each["metadata"]["name"] for kube in (self.kube, self.images) for each in await kube.list(Claim)]
            assert sorted(found) == sorted(expected)
            return True

        await eventually(look)
        await self.clones.nothing_is_left(*SNAPSHOTS, *SOURCE_KINDS)


@pytest.fixture
async def site(kube, tmp_path):
    async with open_clones(kube, tmp_path) as clones:
        stand_in = StandIn(clones.kube.namespace, clones.images.namespace, patience=0)
        async with open_driver(
            clones.volumes, stand_in.ledger, stand_in.namespaces, populators=True
        ) as stand_in.driver:
            yield Site(clones, stand_in)
    assert not stand_in.ledger.violations


class Import:
    """The DataVolume `disk`, filled directly or through a populator. The test plays its workers."""

    def __init__(self, site, class_name, *, populated):
        self.site, self.populated, self._class_name = site, populated, class_name

    async def create(self, source, annotations=None, **spec):
        annotations = {names.USE_POPULATOR: str(self.populated).lower(), **(annotations or {})}
        wish = storage("1Gi", storageClassName=self._class_name)
        await self.site.volumes.data_volume("disk", source, annotations=annotations, pvc=wish, **spec)
        self.written = await self.site.prime_of("disk") if self.populated else "disk"

    async def edit(self, **spec):
        return await self.site.kube.patch(DataVolume, "disk", {"spec": spec})

    def worker(self, checkpoint=""):
        return f"importer-{self.written}" + (f"-checkpoint-{checkpoint}" if checkpoint else "")


@pytest.fixture(params=["directly", "through a populator"])
async def disk(site, request):
    return Import(site, await site.driver.storage_class("copy"), populated=request.param != "directly")
