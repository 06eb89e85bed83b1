"""The controllers crash after each single write of a populator's work, and an object may be deleted meanwhile.

A deletion strikes one kind of object at each crash point, in turn. With CRASH_EXHAUSTIVELY, every kind is tried at
every write of every transfer, which takes many minutes.
"""

import os

import pytest

from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.populators import SOURCE_KINDS
from cdi_async.api.storage import Claim, VolumeSnapshot
from tests.faults.driver_trials import GIB, DriverTrial
from tests.support.kube import annotations
from tests.support.volumes import HTTP, IMAGEIO, checkpoints

EXHAUSTIVE = bool(os.environ.get("CRASH_EXHAUSTIVELY"))
VICTIMS = {
    "prime": ((Claim,), ("prime-", "tmp-pvc-", "tmp-source-pvc-")),
    "target": ((Claim,), "disk"),
    "DataVolume": ((DataVolume,), "disk"),
    "source object": (SOURCE_KINDS, ""),
    "worker": ((Pod,), ""),
    "snapshot": ((VolumeSnapshot,), "tmp-"),
}


class Populated(DriverTrial):
    populators, victims, filled = True, (), None

    def counts(self, body):
        """Unless it is armed from the start, the first write that counts is the one that calls the prime filled."""
        written = body.get("metadata", {}).get("annotations") or {}
        self.armed = self.armed or written.get(names.POD_PHASE) == "Succeeded"
        return self.armed

    async def meanwhile(self):
        victim = self.victims[self.fuse.point % len(self.victims)] if self.victims else None
        self.fuse.writes.append(f"and then the deletion of the {victim}")
        for claim in await self.everything(Claim):
            between_stages = names.CURRENT_CHECKPOINT in annotations(claim)
            if annotations(claim).get(names.POD_PHASE) == "Succeeded" and victim != "target" and not between_stages:
                self.filled = claim["spec"]["volumeName"]
        if victim:
            kinds, prefixes = VICTIMS[victim]
            self.deleted, self.writers = victim == "DataVolume", None
            for place, kind in ((place.kube, kind) for place in (self.here, self.there) for kind in kinds):
                for each in await place.list(kind):
                    if each["metadata"]["name"].startswith(prefixes):
                        await place.delete(kind, each["metadata"]["name"])

    async def converged(self):
        await super().converged()
        assert not await self.everything(*SOURCE_KINDS), self.fuse
        if not self.deleted:
            spec = (await self.here.kube.get(Claim, "disk"))["spec"]
            assert spec["dataSourceRef"]["apiGroup"] == names.GROUP
            assert self.filled in (None, spec["volumeName"]), f"A filled volume was lost to {self.fuse}"
        return True


class Import(Populated):
    source, strategy, writers = HTTP, "copy", 1


class ImportInStages(Import):
    source, stages, writers = IMAGEIO, checkpoints("a", "b"), 2


class Upload(Import):
    source = {"upload": {}}


class Copy(Populated):
    strategy, writers, cross_namespace = "copy", 1, True


class CsiClone(Populated):
    strategy, cross_namespace, size = "csi-clone", True, 2 * GIB


class SnapshotClone(Populated):
    cross_namespace = True


class Restore(Populated):
    of_snapshot, size = True, 2 * GIB


KINDS = (Import, ImportInStages, Upload, Copy, CsiClone, SnapshotClone, Restore)
CASES = {
    # What comes before the rebind is the ordinary transfer, whose writes have tests of their own.
    "the rebind of an import": (Import, False, ()),
    "the rebind of an upload, without its prime": (Upload, False, ("prime",)),
    "the rebind of a copy": (Copy, False, (None, "source object", "worker")),
    "all of a CSI clone": (CsiClone, True, ("prime", "target", "DataVolume")),
    "all of a snapshot clone": (SnapshotClone, True, ("snapshot", "prime", "target", "DataVolume")),
}
if EXHAUSTIVE:
    CASES = {f"{kind.__name__}-{victim}": (kind, True, (victim,)) for kind in KINDS for victim in (None, *VICTIMS)}


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("kind", "armed", "victims"), CASES.values(), ids=CASES)
async def test_no_filled_volume_is_lost_and_nothing_is_left(crash, kind, armed, victims):
    await crash(kind, collect=bool(victims), armed=armed, victims=victims)
