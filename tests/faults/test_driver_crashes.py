"""The controllers crash after each single write of a clone that a storage driver makes, or it is deleted there."""

import pytest

from cdi_async.api import names
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim, PersistentVolume, VolumeSnapshot, VolumeSnapshotContent
from tests.faults.clone_tokens import clone_token, signing_key
from tests.faults.trials import COMPANIONS, Trial, crash_at_each_write
from tests.support.clones import pvc, snapshot, storage
from tests.support.crashes import install_fuses
from tests.support.csi import open_driver
from tests.support.kube import annotations
from tests.support.stand_in import StandIn
from tests.support.volumes import uid

GIB = 2**30


class DriverClone(Trial):
    """The source has 1 GiB."""

    claims, writers = 2, 0
    strategy, binding = "snapshot", "Immediate"
    of_snapshot, mode, size = False, "Filesystem", GIB
    class_name, deleted = None, False

    async def begin(self):
        driver, here, there = self.stand_in.driver, self.here.kube, self.there.kube
        self.golden = await driver.filled_claim(there, "golden", self.class_name, self.mode)
        if self.of_snapshot:
            await driver.snapshot(there, "kept", of="golden")
            await there.until(VolumeSnapshot, "kept", lambda it: it["status"]["readyToUse"])
        self.before = await self.all_storage()
        source = snapshot(there) if self.of_snapshot else pvc(there)
        token = clone_token(await signing_key(self.here.home), source, here, "disk") if self.cross_namespace else None
        wish = storage(str(self.size), storageClassName=self.class_name, volumeMode=self.mode)
        await self.here.data_volume("disk", source, annotations=token, pvc=wish)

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
            assert annotations(claim)[names.CLONE_TYPE] == self.strategy
            assert driver.ledger.disks[uid(claim)].size == self.size, self.fuse
            assert driver.ledger.data(uid(claim)) == uid(self.golden), self.fuse
            made = (uid(claim), uid(await kube.get(PersistentVolume, claim["spec"]["volumeName"])))
        assert {key: each for key, each in (await self.all_storage()).items() if key not in made} == self.before
        handles = [each["status"].get("snapshotHandle") for each in self.before.values()]
        assert set(filter(None, handles)) <= driver.snapshots.keys(), self.fuse
        return True

    async def delete(self):
        self.deleted = True
        await self.here.kube.delete(DataVolume, "disk")


class CsiCloneThatGrows(DriverClone):
    strategy, size = "csi-clone", 2 * GIB


class SnapshotClone(DriverClone):
    pass


class LateSnapshotCloneFromAbroadThatGrows(DriverClone):
    cross_namespace, binding, size = True, "WaitForFirstConsumer", 2 * GIB


class BlockRestoreThatGrows(DriverClone):
    of_snapshot, mode, size = True, "Block", 2 * GIB


class RestoreFromAbroad(DriverClone):
    of_snapshot, cross_namespace = True, True


class DeletionOfWaitingClone(DriverClone):
    """Only the writes that clear it away count."""

    cross_namespace, binding, armed = True, "WaitForFirstConsumer", False

    async def begin(self):
        await super().begin()
        await self.here.phase("disk", "WaitForFirstConsumer")
        self.armed = True
        await self.delete()


@pytest.fixture
def crash(volumes, monkeypatch):
    async def run(kind, *, collect=False, **changes):
        install_fuses(monkeypatch)
        await signing_key(volumes.home)
        stand_in = StandIn()
        async with open_driver(volumes, stand_in.ledger, stand_in.namespaces) as stand_in.driver:
            changes["class_name"] = await stand_in.driver.storage_class(kind.strategy, volumeBindingMode=kind.binding)
            async with volumes.kube.running(*stand_in.controllers(collect=collect)):
                assert await crash_at_each_write(volumes, stand_in, type(kind.__name__, (kind,), changes)) >= 4

    return run


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "kind",
    [CsiCloneThatGrows, SnapshotClone, LateSnapshotCloneFromAbroadThatGrows, BlockRestoreThatGrows, RestoreFromAbroad],
)
async def test_it_converges_after_a_crash_at_any_write(crash, kind):
    await crash(kind)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("kind", [CsiCloneThatGrows, LateSnapshotCloneFromAbroadThatGrows, BlockRestoreThatGrows])
async def test_nothing_is_left_of_one_that_is_deleted_after_any_write(crash, kind):
    await crash(kind, collect=True, meanwhile=kind.delete)


async def test_a_deletion_is_completed_after_a_crash_at_any_write(crash, volumes):
    await volumes.configure(featureGates=[names.HONOR_WAIT_FOR_FIRST_CONSUMER])
    await crash(DeletionOfWaitingClone, collect=True)
