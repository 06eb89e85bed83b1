"""The CSI and snapshot strategies, against a stand-in for the driver."""

import pytest

from cdi_async.api import names
from cdi_async.api.core import Event, Pod
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim, PersistentVolume, VolumeSnapshot, VolumeSnapshotClass, VolumeSnapshotContent
from tests.support.clones import pvc, snapshot, storage
from tests.support.csi import SNAPSHOT_CLASS, SNAPSHOTS, open_driver
from tests.support.kube import annotations, condition
from tests.support.ledger import Ledger
from tests.support.volumes import size, uid
from tests.support.waiting import eventually


@pytest.fixture
async def driver(clones):
    namespaces = {clones.kube.namespace, clones.images.namespace}
    async with open_driver(clones.volumes, Ledger(), namespaces) as driver:
        yield driver
    assert not driver.ledger.violations


async def cloned(clones, driver, name, source, strategy):
    volume = await clones.volumes.phase(name, "Succeeded")
    claim = await clones.kube.get(Claim, name)
    assert driver.ledger.data(uid(claim)) == uid(source)
    assert annotations(volume)[names.CLONE_TYPE] == annotations(claim)[names.CLONE_TYPE] == strategy
    return claim


async def test_a_csi_clone_succeeds_only_once_it_is_bound_and_grown(clones, driver):
    kube, volumes = clones.kube, clones.volumes
    fast = await driver.storage_class("csi-clone")
    golden = await driver.filled_claim(kube, "golden", fast)
    async with clones.running():
        await volumes.data_volume("same", pvc(kube), storage=storage(storageClassName=fast))
        await volumes.data_volume("larger", pvc(kube), pvc=storage("3Gi", storageClassName=fast))
        for name in ("same", "larger"):
            await volumes.phase(name, "CSICloneInProgress")
        async with driver.running("provisioner"):
            same = await cloned(clones, driver, "same", golden, "csi-clone")
            await volumes.phase("larger", "PrepClaimInProgress")
        assert names.CLONE_FALLBACK_REASON not in annotations(same)
        running = condition(await kube.get(DataVolume, "same"), "Running")
        assert (running["reason"], running["message"]) == ("Completed", "Clone Complete")
        about = {"kind": Claim.kind.name, "namespace": kube.namespace, "uid": uid(await kube.get(Claim, "larger"))}
        failure = {"type": "Warning", "reason": "VolumeResizeFailed", "message": "the pool is full"}
        await kube.create(Event, "resizer", involvedObject=about, **failure)
        await volumes.says("larger", "Running", "VolumeResizeFailed", "the pool is full")
        async with driver.running():
            larger = await cloned(clones, driver, "larger", golden, "csi-clone")
        assert larger["status"]["capacity"] == {"storage": str(3 * 2**30)}
        await kube.event("larger", "CSICloneInProgress", f"(for pvc {kube.namespace}/golden)")
        await kube.event("larger", "CloneSucceeded")
        await clones.nothing_is_left(*SNAPSHOTS)
    assert await kube.get(Claim, "golden") == golden


async def test_a_snapshot_crosses_namespaces_by_a_mirror_and_is_kept_until_the_claim_is_bound(clones, driver):
    kube, images, volumes = clones.kube, clones.images, clones.volumes
    await volumes.configure(featureGates=[names.HONOR_WAIT_FOR_FIRST_CONSUMER])
    lazy = await driver.storage_class("csi-clone", volumeBindingMode="WaitForFirstConsumer")
    golden = await driver.filled_claim(images, "golden", lazy)
    async with clones.webhook(), clones.running():
        for name in ("copy", "abandoned"):
            await volumes.data_volume(name, pvc(images), storage=storage(storageClassName=lazy))
            await volumes.says(name, "Bound", "SnapshotForSmartCloneInProgress", f"(for pvc {images.namespace}/golden)")
        async with driver.running():
            for name in ("copy", "abandoned"):
                waiting = await volumes.phase(name, "WaitForFirstConsumer")
            assert waiting["metadata"]["finalizers"] == [names.DATA_VOLUME_FINALIZER]
            assert "cannot leave its namespace" in annotations(waiting)[names.CLONE_FALLBACK_REASON]
            assert (len(await kube.list(VolumeSnapshot)), len(driver.snapshots)) == (2, 2)
            assert not await kube.list(Pod)

            await kube.delete(DataVolume, "abandoned")
            await kube.delete(Claim, "abandoned")  # As the garbage collector would.
            await kube.annotate(DataVolume, "copy", {names.BIND_IMMEDIATELY: "true"})
            await cloned(clones, driver, "copy", golden, "snapshot")
            await clones.nothing_is_left(*SNAPSHOTS)
            await eventually(lambda: not driver.snapshots)


async def test_a_snapshot_source_is_restored_or_else_copied_and_is_never_removed(clones, driver):
    kube, images, volumes = clones.kube, clones.images, clones.volumes
    fast = await driver.storage_class("snapshot")
    golden = await driver.filled_claim(images, "golden", fast, "Block")
    source = snapshot(images)
    async with clones.webhook(), clones.running():
        await volumes.data_volume("restored", source, storage=storage(storageClassName=fast, volumeMode="Block"))
        await volumes.data_volume("copied", source, storage=storage(storageClassName=fast))
        await volumes.says("restored", "Bound", "CloneWithoutSource", "The source snapshot kept doesn't exist")
        await driver.snapshot(images, "kept", of="golden")
        await volumes.says("restored", "Bound", "CloneSourceNotReady", "not ready to use")
        async with driver.running():
            await cloned(clones, driver, "restored", golden, "snapshot")
            await kube.event("restored", "CloneSucceeded", f"from {images.namespace}/kept")

            await kube.event("copied", "IncompatibleVolumeModes")
            temporary = f"tmp-source-pvc-{uid(await kube.get(DataVolume, 'copied'))}"
            restored = await images.until(Claim, temporary, lambda it: it["status"]["phase"] == "Bound")
            assert driver.ledger.data(uid(restored)) == uid(golden)
            sender = await clones.copy("copied", images)
            assert sender["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"] == temporary
            await volumes.phase("copied", "Succeeded")
            await clones.nothing_is_left(*SNAPSHOTS)
    assert (await kube.get(Claim, "copied"))["spec"]["resources"]["requests"] == {"storage": "1138166334"}
    assert len(driver.snapshots) == len(await images.list(VolumeSnapshot)) == 1


async def test_a_snapshot_that_fails_is_reported_and_one_that_is_deleted_is_taken_again(clones, driver):
    kube, volumes = clones.kube, clones.volumes
    await volumes.configure(featureGates=[names.HONOR_WAIT_FOR_FIRST_CONSUMER])
    lazy = await driver.storage_class("snapshot", volumeBindingMode="WaitForFirstConsumer")
    golden = await driver.filled_claim(kube, "golden", lazy)
    async with clones.running():
        volume = await volumes.data_volume("copy", pvc(kube), storage=storage(storageClassName=lazy))
        name = f"tmp-snapshot-{uid(volume)}"
        await kube.until(VolumeSnapshot, name)
        await kube.patch(VolumeSnapshot, name, {"status": {"error": {"message": "the pool is full"}}})
        await volumes.says("copy", "Bound", "ErrSnapshotFailed", "the pool is full")
        async with driver.running():
            assert "finalizers" not in (await volumes.phase("copy", "WaitForFirstConsumer"))["metadata"]
            first = await kube.get(Claim, "copy")
            await kube.delete(VolumeSnapshot, name)
            await kube.until(Claim, "copy", lambda it: uid(it) != uid(first))
            await volumes.foreign_pod("guest", "copy")
            await cloned(clones, driver, "copy", golden, "snapshot")
            await clones.nothing_is_left(*SNAPSHOTS)


async def test_a_mirror_whose_original_is_deleted_is_made_anew(clones, driver):
    kube, images, volumes = clones.kube, clones.images, clones.volumes
    await volumes.configure(featureGates=[names.HONOR_WAIT_FOR_FIRST_CONSUMER])
    lazy = await driver.storage_class("snapshot", volumeBindingMode="WaitForFirstConsumer")
    golden = await driver.filled_claim(images, "golden", lazy)
    await driver.snapshot(images, "kept", of="golden")
    sources = {"of-claim": pvc(images), "of-snapshot": snapshot(images)}
    async with clones.webhook(), driver.running():
        async with clones.running():
            for name, source in sources.items():
                await volumes.data_volume(name, source, storage=storage(storageClassName=lazy))
                await volumes.phase(name, "WaitForFirstConsumer")
        await kube.client.request("DELETE", VolumeSnapshot.kind.path(images.namespace))
        await images.gone(VolumeSnapshot, "kept")
        await eventually(lambda: not driver.snapshots)
        await driver.snapshot(images, "kept", of="golden")
        async with clones.running():
            for name in sources:
                await volumes.foreign_pod(name, name)
                await cloned(clones, driver, name, golden, "snapshot")
            await clones.nothing_is_left(*SNAPSHOTS)


async def kept_abroad(clones, driver, class_name):
    golden = await driver.filled_claim(clones.images, "golden", class_name)
    await driver.snapshot(clones.images, "kept", of="golden")
    async with driver.running("snapshotter"):
        await clones.images.until(VolumeSnapshot, "kept", lambda it: it["status"]["readyToUse"])
    return golden


async def test_a_mirror_that_is_deleted_half_bound_leaves_nothing(clones, driver):
    kube, fast = clones.kube, await driver.storage_class("snapshot")
    await kept_abroad(clones, driver, fast)
    async with clones.webhook(), clones.running():
        volume = await clones.volumes.data_volume(
            "copy", snapshot(clones.images), storage=storage(storageClassName=fast)
        )
        name = f"tmp-snapshot-{uid(volume)}"
        await driver.begin_binding(kube, name)
        await kube.delete(DataVolume, "copy")
        await kube.gone(DataVolume, "copy")
        async with driver.running():
            await clones.nothing_is_left(*SNAPSHOTS)
    assert len(driver.snapshots) == 1


async def test_an_unbound_mirror_is_made_anew_when_its_snapshot_is(clones):
    kube, images, served = clones.kube, clones.images, {clones.images.namespace}
    async with open_driver(clones.volumes, Ledger(), served) as driver, clones.webhook(), clones.running():
        fast = await driver.storage_class("snapshot")
        golden = await driver.filled_claim(images, "golden", fast)
        volume = await clones.volumes.data_volume("copy", pvc(images), storage=storage(storageClassName=fast))
        name = f"tmp-snapshot-{uid(volume)}"
        async with driver.running():
            await kube.until(VolumeSnapshot, name)
            first = await images.get(VolumeSnapshot, name)
            await images.delete(VolumeSnapshot, name)
            await images.until(VolumeSnapshot, name, lambda it: uid(it) != uid(first))
            await eventually(lambda: f"snapcontent-{uid(first)}" not in driver.snapshots)
        served.add(kube.namespace)
        async with driver.running():
            await cloned(clones, driver, "copy", golden, "snapshot")
            await clones.nothing_is_left(*SNAPSHOTS)


async def test_a_mirror_outlives_the_snapshot_class_and_is_made_anew_without_its_content(clones, driver):
    kube, volumes = clones.kube, clones.volumes
    await volumes.configure(featureGates=[names.HONOR_WAIT_FOR_FIRST_CONSUMER])
    lazy = await driver.storage_class("snapshot", volumeBindingMode="WaitForFirstConsumer")
    golden = await kept_abroad(clones, driver, lazy)
    async with clones.webhook(), clones.running():
        volume = await volumes.data_volume("copy", snapshot(clones.images), storage=storage(storageClassName=lazy))
        name = f"tmp-snapshot-{uid(volume)}"
        content = await kube.until(VolumeSnapshotContent, name)
        assert content["spec"]["volumeSnapshotClassName"] == SNAPSHOT_CLASS
        await kube.delete(VolumeSnapshotClass, SNAPSHOT_CLASS)
        async with driver.running():
            await volumes.phase("copy", "WaitForFirstConsumer")
            first = await kube.get(Claim, "copy")
            await kube.delete(VolumeSnapshotContent, name)
            await kube.until(Claim, "copy", lambda it: uid(it) != uid(first))
            await volumes.foreign_pod("guest", "copy")
            await cloned(clones, driver, "copy", golden, "snapshot")
            await clones.nothing_is_left(*SNAPSHOTS)


@pytest.mark.parametrize(
    ("strategy", "volume_spec"),
    [
        ("csi-clone", {"csi": None, "nfs": {"server": "example.com", "path": "/golden"}}),
        ("snapshot", {"csi": {"driver": "another", "volumeHandle": "golden"}}),
    ],
)
async def test_a_volume_that_only_has_the_name_of_the_drivers_class_is_copied(clones, driver, strategy, volume_spec):
    kube, fast = clones.kube, await driver.storage_class(strategy)
    await driver.filled_claim(kube, "golden", fast, **volume_spec)
    async with clones.running(), driver.running():
        await clones.volumes.data_volume("copy", pvc(kube), storage=storage("1Gi", storageClassName=fast))
        await kube.event("copy", "IncompatibleProvisioners")
        await clones.copy("copy", kube)
        await clones.volumes.phase("copy", "Succeeded")


@pytest.mark.parametrize(
    ("strategy", "phase"), [("csi-clone", "CSICloneInProgress"), ("snapshot", "SnapshotForSmartCloneInProgress")]
)
async def test_a_source_that_was_replaced_unseen_is_not_cloned_half_filled(clones, driver, strategy, phase):
    kube, volumes = clones.kube, clones.volumes
    fast = await driver.storage_class(strategy)
    await driver.filled_claim(kube, "golden", fast)
    async with clones.running():
        volume = await volumes.data_volume("copy", pvc(kube), storage=storage(storageClassName=fast))
        await volumes.phase("copy", phase)
    await kube.delete(Claim, "golden")
    importing = {names.IMPORT_ENDPOINT: "http://example.com/a.img"}
    second = await kube.claim("golden", spec={"storageClassName": fast}, annotations=importing, bound=True)
    async with driver.running():
        if strategy == "snapshot":
            await kube.until(VolumeSnapshot, f"tmp-snapshot-{uid(volume)}", lambda it: it["status"]["readyToUse"])
        else:
            await kube.until(Claim, "copy", lambda it: it["status"]["phase"] == "Bound")
        async with clones.running():
            await volumes.says("copy", "Bound", "CloneSourceNotReady", "still being filled")
            driver.ledger.protect(uid(second))
            await kube.annotate(Claim, "golden", {names.POD_PHASE: "Succeeded"})
            await cloned(clones, driver, "copy", second, strategy)


async def test_a_csi_clone_follows_a_source_that_grows_and_names_one_that_is_being_deleted(clones, driver):
    kube, volumes = clones.kube, clones.volumes
    fast = await driver.storage_class("csi-clone")
    golden = await driver.filled_claim(kube, "golden", fast, "Block")
    wish = storage(storageClassName=fast, volumeMode="Block")
    async with clones.running():
        await volumes.data_volume("copy", pvc(kube), storage=wish)
        await volumes.phase("copy", "CSICloneInProgress")
        await kube.patch(Claim, "golden", {"spec": size("2Gi"), "metadata": {"finalizers": ["example.com/hold"]}})
        async with driver.running():
            await cloned(clones, driver, "copy", golden, "csi-clone")

        await volumes.data_volume("late", pvc(kube), storage=wish)
        await volumes.phase("late", "CSICloneInProgress")
        await kube.delete(Claim, "golden")
        await volumes.says("late", "Running", "CloneSourceNotReady", "is being deleted")
        await kube.patch(Claim, "golden", {"metadata": {"finalizers": None}})
        await volumes.says("late", "Bound", "CloneWithoutSource")


async def test_a_volume_that_exists_already_is_copied_into_and_never_passes_for_a_clone(clones, driver):
    kube, volumes = clones.kube, clones.volumes
    fast = await driver.storage_class("csi-clone")
    await driver.filled_claim(kube, "golden", fast)
    async with clones.running():
        await volumes.data_volume("surprised", pvc(kube), storage=storage(storageClassName=fast))
        await volumes.phase("surprised", "CSICloneInProgress")
        spare = await driver.spare_volume(fast)
        await volumes.data_volume("warned", pvc(kube), storage=storage("1Gi", storageClassName=fast))
        await kube.event("warned", "ExistingVolume", spare["metadata"]["name"])
        await driver.spare_volume(fast)
        async with driver.running():
            await volumes.says("surprised", "Running", "ErrVolumeNotCloned", "existed already")
            await clones.copy("warned", kube)
            await volumes.phase("warned", "Succeeded")
    assert (await kube.get(DataVolume, "surprised"))["status"]["phase"] != "Succeeded"


async def test_a_volume_that_exists_already_is_not_read_in_place_of_a_snapshot(clones, driver):
    kube, volumes = clones.kube, clones.volumes
    fast, plain = await driver.storage_class("snapshot"), await volumes.storage_class()
    await driver.filled_claim(kube, "golden", fast)
    await driver.snapshot(kube, "kept", of="golden")
    spare = (await driver.spare_volume(fast))["metadata"]["name"]
    async with clones.running(), driver.running("snapshotter"):
        volume = await volumes.data_volume("copy", snapshot(kube), pvc=storage("1Gi", storageClassName=plain))
        await volumes.says("copy", "Running", "CloneValidationFailed", spare)
        await kube.delete(PersistentVolume, spare)
        restored = f"tmp-source-pvc-{uid(volume)}"
        sender = await clones.start_server("copy")
        await kube.until(Pod, sender)
        await driver.spare_volume(fast)
        async with driver.running("provisioner"):
            await kube.until(Claim, restored, lambda it: it["status"]["phase"] == "Bound")
        await volumes.says("copy", "Running", "ErrVolumeNotCloned", restored)
        await kube.gone(Pod, sender)
