"""Clones through a prime claim."""

import pytest

from cdi_async.api import names
from cdi_async.api.populators import VolumeCloneSource
from cdi_async.api.storage import Claim
from tests.support.clones import pvc, snapshot, storage
from tests.support.kube import annotations, idle
from tests.support.volumes import uid

REFERENCE = {"apiGroup": names.GROUP, "kind": "VolumeCloneSource", "name": "golden"}
GOLDEN = {"source": {"kind": Claim.kind.name, "name": "golden"}}


@pytest.mark.parametrize("strategy", ["copy", "csi-clone", "snapshot"])
async def test_each_strategy_crosses_namespaces_with_late_binding(site, strategy):
    volumes = site.volumes
    await volumes.configure(featureGates=[names.HONOR_WAIT_FOR_FIRST_CONSUMER])
    lazy = await site.driver.storage_class(strategy, volumeBindingMode="WaitForFirstConsumer")
    golden = await site.driver.filled_claim(site.images, "golden", lazy)
    async with site.clones.webhook(), site.running():
        sizes = {"larger": "2Gi", "sizeless": None}
        for name, amount in sizes.items():
            await volumes.data_volume(name, pvc(site.images), storage=storage(amount, storageClassName=lazy))
        for name in sizes:
            await volumes.phase(name, "PendingPopulation")
            await volumes.foreign_pod(name, claim=name)
        for name in sizes:
            assert annotations(await volumes.phase(name, "Succeeded"))[names.CLONE_TYPE] == strategy
            claim = await site.filled(name)
            assert strategy == "copy" or site.driver.ledger.data(uid(claim)) == uid(golden)
        await site.only_these_claims_remain("golden", *sizes)
    assert await site.images.get(Claim, "golden") == golden


@pytest.mark.parametrize("populated", ["true", "false"])
async def test_a_clone_as_large_as_a_source_that_was_rounded_up_is_the_drivers(site, populated):
    kube, volumes, fast = site.kube, site.volumes, await site.driver.storage_class("snapshot")
    golden = await site.driver.filled_claim(kube, "golden", fast)
    await kube.set_status(Claim, "golden", capacity={"storage": "2Gi"})
    spec, mode = storage("1Gi", storageClassName=fast), {names.USE_POPULATOR: populated}
    async with site.running():
        await volumes.data_volume("disk", pvc(kube), pvc=spec, annotations=mode)
        assert annotations(await volumes.phase("disk", "Succeeded"))[names.CLONE_TYPE] == "snapshot"
    claim = await kube.get(Claim, "disk")
    assert site.driver.ledger.data(uid(claim)) == uid(golden)
    assert claim["status"]["capacity"] == {"storage": str(2 * 2**30)}


async def test_a_target_that_is_too_small_is_told_the_size_in_its_own_terms(site):
    kube, volumes, fast = site.kube, site.volumes, await site.driver.storage_class("csi-clone")
    await site.driver.filled_claim(kube, "golden", fast, "Block")
    await kube.create(VolumeCloneSource, "golden", spec=GOLDEN)
    await kube.claim("plain", size="512Mi", spec={"storageClassName": fast, "dataSourceRef": REFERENCE})
    async with site.running():
        await volumes.data_volume("disk", pvc(kube), storage=storage("512Mi", storageClassName=fast))
        await volumes.says("disk", "Running", "CloneValidationFailed", "Raise the DataVolume's size to 1Gi")
        await kube.event("plain", "CloneValidationFailed", "Create the PVC anew with 1086Mi")


async def test_a_snapshot_in_another_namespace_is_restored_and_copied(site):
    fast = await site.driver.storage_class("snapshot")
    await site.driver.filled_claim(site.images, "golden", fast)
    await site.driver.snapshot(site.images, "kept", "golden")
    async with site.clones.webhook(), site.running():
        spec = storage("2Gi", storageClassName=fast, volumeMode="Block")
        await site.volumes.data_volume("disk", snapshot(site.images), storage=spec)
        assert annotations(await site.volumes.phase("disk", "Succeeded"))[names.CLONE_TYPE] == "copy"
        await site.filled("disk")
        await site.only_these_claims_remain("golden", "disk")


async def test_a_plain_claim_clones_within_its_namespace_only(site):
    kube, fast = site.kube, await site.driver.storage_class("csi-clone")
    golden = await site.driver.filled_claim(kube, "golden", fast)
    await site.driver.filled_claim(site.images, "golden", fast)
    spec = {"storageClassName": fast, "dataSourceRef": REFERENCE}
    for where in (kube, site.images):
        await where.create(VolumeCloneSource, "golden", spec=GOLDEN)
    await kube.claim("near", spec=spec)
    await kube.claim("far", spec=spec, annotations={names.DATA_SOURCE_NAMESPACE: site.images.namespace})
    async with site.running() as manager:
        assert site.driver.ledger.data(uid(await site.filled("near"))) == uid(golden)
        await kube.event("far", "CloneNotAuthorized")
        await idle(manager)
        await site.only_these_claims_remain("golden", "golden", "near", "far")


async def test_the_target_exists_while_the_source_is_in_use(site):
    volumes, fast = site.volumes, await site.driver.storage_class("csi-clone")
    await site.driver.filled_claim(site.kube, "golden", fast)
    await volumes.foreign_pod("machine", claim="golden")
    async with site.running():
        await volumes.data_volume("disk", pvc(site.kube), storage=storage("2Gi", storageClassName=fast))
        await volumes.says("disk", "Running", "CloneSourceInUse", "machine")
        assert (await volumes.phase("disk", "CloneScheduled"))["status"]["claimName"] == "disk"
