"""DataVolumes that another project's populator fills."""

from tests.support.clones import storage


async def test_with_late_binding_on_csi_storage_a_virtual_machine_may_wait_for_the_populator(site):
    volumes = site.volumes
    lazy = await site.driver.storage_class("copy", volumeBindingMode="WaitForFirstConsumer")
    backup = {"apiGroup": "example.com", "kind": "Backup", "name": "monday"}
    async with site.running():
        await volumes.data_volume("disk", None, pvc=storage("1Gi", storageClassName=lazy, dataSourceRef=backup))
        await volumes.says("disk", "Bound", "Pending", "waiting for a first consumer")
        await volumes.phase("disk", "PendingPopulation")
