"""The controllers crash after each single write of a transfer that pods make."""

import pytest

from cdi_async.api.core import ConfigMap
from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.api.datasource import DataSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from tests.faults.clone_tokens import clone_token, signing_key
from tests.faults.trials import Trial, crash_at_each_write
from tests.support.clones import pvc, storage
from tests.support.crashes import install_fuses
from tests.support.crons import cron_spec
from tests.support.kube import condition
from tests.support.stand_in import FATE, NEEDS_SCRATCH, StandIn
from tests.support.volumes import IMAGEIO, checkpoints, uid


class Import(Trial):
    async def begin(self):
        await self.here.data_volume("disk")


class ImportThatNeedsScratch(Trial):
    writers = 2

    async def begin(self):
        await self.here.data_volume("disk", labels={FATE: NEEDS_SCRATCH})


class ImportInStages(Trial):
    writers = 2

    async def begin(self):
        await self.here.data_volume("disk", IMAGEIO, checkpoints=checkpoints("a", "b"), finalCheckpoint=True)

    async def converged(self):
        await super().converged()
        disk = self.stand_in.ledger.disks[uid(await self.here.kube.get(Claim, "disk"))]
        assert disk.checkpoints == ["a", "b"], self.fuse
        return True


class Upload(Trial):
    async def begin(self):
        await self.here.data_volume("disk", {"upload": {}})


class Copy(Trial):
    claims = 2

    async def begin(self):
        self.stand_in.ledger.protect(uid(await self.there.kube.claim("golden", bound=True)))
        source = pvc(self.there.kube)
        token = (
            clone_token(await signing_key(self.here.home), source, self.here.kube, "disk")
            if self.cross_namespace
            else None
        )
        await self.here.data_volume("disk", source, annotations=token, pvc=storage("2Gi"))


class CopyFromAbroad(Copy):
    cross_namespace = True


class CronImport(Trial):
    async def begin(self):
        await self.here.kube.create(DataImportCron, "cron", spec=cron_spec())

    async def converged(self):
        await super().converged()
        kube = self.here.kube
        cron, (volume,) = await kube.get(DataImportCron, "cron"), await kube.list(DataVolume)
        assert condition(cron, "UpToDate").get("status") == "True", (self.fuse, cron)
        offered = await kube.get(DataSource, cron["spec"]["managedDataSource"])
        assert offered["spec"]["source"]["pvc"]["name"] == volume["metadata"]["name"], self.fuse
        return True


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "kind", [Import, ImportThatNeedsScratch, ImportInStages, Upload, Copy, CopyFromAbroad, CronImport]
)
async def test_it_converges_after_a_crash_at_any_write(volumes, monkeypatch, kind):
    install_fuses(monkeypatch)
    await volumes.home.create(ConfigMap, "our-ca", data={"ca.pem": "text"})  # So that importers have a companion.
    await volumes.configure({"importProxy": {"trustedCAProxy": "our-ca"}})
    await signing_key(volumes.home)
    stand_in = StandIn()
    # With no garbage collector: what is left over is the controllers' fault.
    async with volumes.kube.running(*stand_in.controllers()):
        assert await crash_at_each_write(volumes, stand_in, kind) >= 8
