"""A DataImportCron on CSI storage."""

from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.api.populators import VolumeCloneSource
from cdi_async.api.storage import Claim
from cdi_async.reconcilers import dataimportcron
from cdi_async.reconcilers.dataimportcron import garbage_collection
from tests.integration.reconcilers.populator.test_filling import naming
from tests.support.clones import storage
from tests.support.crons import Crons, named


async def test_a_cron_imports_through_a_populator_and_collects_what_is_outdated(site, monkeypatch):
    monkeypatch.setattr(garbage_collection, "RETRY_SECONDS", 0.1)
    crons = Crons(site.volumes)
    fast = await site.driver.storage_class("copy")
    await crons.create(schedule="", importsToKeep=1, storage=storage("1Gi", storageClassName=fast))
    await site.kube.create(VolumeCloneSource, "first", spec={"source": {"kind": Claim.kind.name, "name": named(1)}})
    await site.kube.claim("waiting", spec=naming(VolumeCloneSource, "first", "absent"))
    try:
        async with site.running(), site.volumes.running(dataimportcron):
            for version in (1, 2, 3):
                await crons.want(version)
                await crons.offers(version)
                assert (await site.filled(named(version)))["spec"]["dataSourceRef"]["kind"] == "VolumeImportSource"
            await site.only_these_claims_remain("waiting", named(1), named(3))
            await site.kube.delete(Claim, "waiting")
            await site.only_these_claims_remain(named(3))
    finally:
        await site.kube.delete(DataImportCron, "cron")
