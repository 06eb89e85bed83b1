from cdi_async.api.core import Pod
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from tests.support.clones import snapshot, storage
from tests.support.csi import open_driver
from tests.support.ledger import Ledger
from tests.support.volumes import size


async def test_a_filesystem_too_small_for_a_devices_snapshot_is_told_the_size_before_any_copying(clones):
    kube, volumes = clones.kube, clones.volumes
    async with open_driver(volumes, Ledger(), {kube.namespace}) as driver:
        fast = await driver.storage_class("snapshot")
        await driver.filled_claim(kube, "golden", fast, "Block")
        await driver.snapshot(kube, "kept", of="golden")
        async with clones.running(), driver.running():
            await volumes.data_volume("small", snapshot(kube, "kept"), storage=storage("512Mi", storageClassName=fast))
            await volumes.says("small", "Bound", "CloneValidationFailed", "Raise the DataVolume's size to 1Gi")
            assert [claim["metadata"]["name"] for claim in await kube.list(Claim)] == ["golden"]
            assert not await kube.list(Pod)
            await kube.patch(DataVolume, "small", {"spec": {"storage": size("1Gi")}})
            assert (await kube.until(Claim, "small"))["spec"]["resources"]["requests"] == {"storage": "1138166334"}
