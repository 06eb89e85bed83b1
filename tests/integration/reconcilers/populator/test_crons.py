"""A DataImportCron on CSI storage."""

from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.reconcilers import dataimportcron
from tests.support.clones import storage
from tests.support.crons import Crons, named


async def test_a_cron_imports_through_a_populator_and_collects_what_is_outdated(site):
    crons = Crons(site.volumes)
    fast = await site.driver.storage_class("copy")
    await crons.create(schedule="", importsToKeep=1, storage=storage("1Gi", storageClassName=fast))
    try:
        async with site.running(), site.volumes.running(dataimportcron):
            for version in (1, 2):
                await crons.want(version)
                await crons.offers(version)
                assert (await site.filled(named(version)))["spec"]["dataSourceRef"]["kind"] == "VolumeImportSource"
            await site.only_these_claims_remain(named(2))
    finally:
        await site.kube.delete(DataImportCron, "cron")
