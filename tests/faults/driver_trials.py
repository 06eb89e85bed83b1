"""Crash trials on a CSI driver's storage."""

from cdi_async.api import names
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim, PersistentVolume, VolumeSnapshot, VolumeSnapshotContent
from tests.faults.clone_tokens import clone_token, signing_key
from tests.faults.trials import COMPANIONS, Trial, crash_at_each_write
from tests.support.clones import pvc, snapshot, storage
from tests.support.csi import open_driver
from tests.support.kube import annotations
from tests.support.stand_in import StandIn
from tests.support.volumes import uid

GIB = 2**30


class DriverTrial(Trial):
    """A clone of 1 GiB, unless it has another `source`."""

    claims, writers = 2, 0
    strategy, binding = "snapshot", "Immediate"
    of_snapshot, mode, size = False, "Filesystem", GIB
    source, class_name, deleted, populators = None, None, False, False
    stages = ()

    async def begin(self):
        driver, here, there = self.stand_in.driver, self.here.kube, self.there.kube
        self.golden = await driver.filled_claim(there, "golden", self.class_name, self.mode)
        if self.of_snapshot:
            await driver.snapshot(there, "kept", of="golden")
            await there.until(VolumeSnapshot, "kept", lambda it: it["status"]["readyToUse"])
        self.before = await self.all_storage()
        source = self.source or (snapshot(there) if self.of_snapshot else pvc(there))
        token = clone_token(await signing_key(self.here.home), source, here, "disk") if self.cross_namespace else None
        wish = storage(str(self.size), storageClassName=self.class_name, volumeMode=self.mode)
        mode = {names.USE_POPULATOR: str(self.populators).lower()}
        staged = {"checkpoints": self.stages, "finalCheckpoint": True} if self.stages else {}
        await self.here.data_volume("disk", source, annotations=mode | (token or {}), pvc=wish, **staged)

    async def all_storage(self):
        """In both namespaces, by UID."""
        kube, places = self.here.kube, (self.here.kube.namespace, self.there.kube.namespace)
        found = await self.everything(Claim, VolumeSnapshot)
        for kind, field in ((PersistentVolume, "claimRef"), (VolumeSnapshotContent, "volumeSnapshotRef")):
            found += [each for each in await kube.list(kind) if each["spec"][field]["namespace"] in places]
        return {uid(each): each for each in found}

    async def converged(self):
        kube, driver = self.here.kube, self.stand_in.driver
        if self.deleted:
            assert not await self.everything(DataVolume, *COMPANIONS), self.fuse
            made = ()
        else:
            await super().converged()
            claim = await kube.get(Claim, "disk")
            assert self.source or annotations(claim)[names.CLONE_TYPE] == self.strategy
            assert driver.ledger.disks[uid(claim)].size == self.size, self.fuse
            assert self.strategy == "copy" or driver.ledger.data(uid(claim)) == uid(self.golden), self.fuse
            made = (uid(claim), uid(await kube.get(PersistentVolume, claim["spec"]["volumeName"])))
        assert {key: each for key, each in (await self.all_storage()).items() if key not in made} == self.before
        handles = [each["status"].get("snapshotHandle") for each in self.before.values()]
        assert set(filter(None, handles)) <= driver.snapshots.keys(), self.fuse
        return True

    async def delete(self):
        self.deleted = True
        await self.here.kube.delete(DataVolume, "disk")


async def crash_on_a_driver(volumes, kind, *, collect=False, **changes):
    """`changes` replace attributes of the trial. Fuses must be installed."""
    await signing_key(volumes.home)
    stand_in = StandIn()
    async with open_driver(
        volumes, stand_in.ledger, stand_in.namespaces, populators=kind.populators
    ) as stand_in.driver:
        changes["class_name"] = await stand_in.driver.storage_class(kind.strategy, volumeBindingMode=kind.binding)
        async with volumes.kube.running(*stand_in.controllers(collect=collect)):
            assert await crash_at_each_write(volumes, stand_in, type(kind.__name__, (kind,), changes)) >= 4
