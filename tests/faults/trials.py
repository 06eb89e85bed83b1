"""Crashes the controllers after each single write of a transfer.

Each crash point has a namespace of its own, where the controllers' writes stop at that point. When all have got there
the manager is killed, and a fresh one has to finish every transfer.
"""

import asyncio
import itertools
from dataclasses import dataclass

from cdi_async.api.core import ConfigMap, Pod, Secret, Service
from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.api.datasource import DataSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim, PersistentVolume, VolumeSnapshotContent
from cdi_async.reconcilers import dataimportcron, datasource, datavolume, populator
from cdi_async.reconcilers.pvc import host_clone, imports, upload
from tests.support.crashes import Fuse, mortal
from tests.support.kube import condition
from tests.support.stand_in import StandIn
from tests.support.volumes import RESTRICTED, Volumes, uid
from tests.support.waiting import eventually

SIDE_BY_SIDE = 8
COMPANIONS = (Pod, Service, Secret, ConfigMap)


@dataclass
class Trial:
    """A subclass says how it begins."""

    fuse: Fuse
    here: Volumes
    there: Volumes  # Where the source of a clone is.
    stand_in: StandIn

    cross_namespace = False  # Whether `there` is another namespace.
    armed = True  # Whether writes count.
    claims = 1  # How many stay.
    writers = 1  # None if a deletion may have made the work start over.

    def counts(self, _body):
        return self.armed

    async def everything(self, *kinds):
        places = {each.kube.namespace: each.kube for each in (self.here, self.there)}.values()
        return [item for place in places for kind in kinds for item in await place.list(kind)]

    async def converged(self):
        found = await self.everything(DataVolume)
        assert [condition(volume, "Ready").get("status") for volume in found] == ["True"], (self.fuse, found)
        assert not await self.everything(*COMPANIONS), self.fuse
        claims = await self.everything(Claim)
        assert len(claims) == self.claims, self.fuse
        assert not [each for each in (*found, *claims) if "finalizers" in each["metadata"]], self.fuse
        claim = await self.here.kube.get(Claim, found[0]["metadata"]["name"])
        disk = self.stand_in.ledger.disks[uid(claim)]
        assert disk.whole, self.fuse
        assert self.writers in (None, len(disk.writers)), self.fuse
        return True

    async def crashed_or_converged(self):
        return self.fuse.blown or await self.converged()

    async def meanwhile(self):
        """What happens while no controller runs."""


async def crash_at_each_write(volumes, stand_in, kind):
    """Returns the number of crash points. Fuses must be installed, and the stand-in running."""
    by_place, points, trials = {}, itertools.count(1), []

    async def place():
        kube = await volumes.kube.elsewhere(RESTRICTED)
        stand_in.namespaces.add(kube.namespace)
        volumes.cluster_wide.push_async_callback(_clear, kube)
        return Volumes(kube, volumes.home, volumes.cluster_wide, volumes.kubeconfig)

    async def begin(fuse):
        here = await place()
        trial = kind(fuse, here, await place() if kind.cross_namespace else here, stand_in)
        by_place[here.kube.namespace] = by_place[trial.there.kube.namespace] = trial
        await trial.begin()
        return trial

    def running():
        return volumes.running(datavolume, imports, upload, host_clone, dataimportcron, datasource, populator, drain=0)

    def judge(method, path, body):
        where = path.partition("/namespaces/")[2].partition("/")[0] or path.rpartition("/")[2]
        if method == "POST" and where == VolumeSnapshotContent.kind.plural:  # It has no namespace, and goes by name.
            where = body["metadata"]["name"]
            by_place[where] = by_place.get(body["spec"]["volumeSnapshotRef"]["namespace"])
        elif path.startswith(PersistentVolume.kind.path()):
            where = body["spec"]["claimRef"]["namespace"]
        return trial.fuse if (trial := by_place.get(where)) and trial.counts(body or {}) else None

    crashes = 0
    while all(trial.fuse.blown for trial in trials):  # Until one has had fewer writes than it was allowed.
        async with mortal(running(), judge):
            trials = await asyncio.gather(*(begin(Fuse(each)) for each in itertools.islice(points, SIDE_BY_SIDE)))
            for trial in trials:
                await eventually(trial.crashed_or_converged)
        crashes += sum(trial.fuse.blown for trial in trials)
        await asyncio.gather(*(trial.meanwhile() for trial in trials))
        async with running():
            for trial in trials:
                await eventually(trial.converged)
    assert not stand_in.ledger.violations, stand_in.ledger.violations
    return crashes


async def _clear(kube):
    for kind in (DataImportCron, DataSource, DataVolume, Claim, Pod):
        await kube.client.request("DELETE", kind.kind.path(kube.namespace))
