import dataclasses
from functools import partial

import pytest

from cdi_async.api import names
from cdi_async.api.storage import PersistentVolume, StorageClass, VolumeSnapshotClass
from cdi_async.api.storageprofile import StorageProfile
from cdi_async.reconcilers.operator import rbac
from cdi_async.reconcilers.storageprofile import controller
from cdi_async.runtime import Source, WatchTiming
from cdi_async.transfer.settings import Settings
from tests.support.cluster_wide import Scratch, kubeconfig_holding
from tests.support.kube import annotations, condition, idle, unique, writes
from tests.support.structs import modes

PROFILES = controller(Settings())


@pytest.fixture
async def scratch(kube):
    async with Scratch(kube) as scratch:
        yield scratch


@pytest.fixture
def name(scratch):
    chosen = unique("class")
    scratch.remove_later(StorageProfile, chosen)
    return chosen


@pytest.fixture
async def running(kube, tmp_path):
    kubeconfig = await kubeconfig_holding(kube, rbac.CONTROLLER, tmp_path / "controller")
    return partial(kube.running, kubeconfig=kubeconfig, timing=WatchTiming(probe=0.2))


async def shows(kube, name, **fields):
    return await kube.until(StorageProfile, name, lambda it: {key: it["status"].get(key) for key in fields} == fields)


async def test_an_unknown_provisioner_gets_no_modes_until_the_admin_says_otherwise(kube, scratch, name, running):
    async with running(PROFILES):
        await scratch.create(StorageClass, name, provisioner="rancher.io/local-path")
        profile = await shows(kube, name, claimPropertySets=None, cloneStrategy="copy")
        assert "ownerReferences" not in profile["metadata"]
        assert condition(profile, "Recognized")["status"] == "False"
        assert "assumed" in condition(profile, "Recognized")["message"]

        # Earlier releases wrote their assumption there.
        await kube.set_status(StorageProfile, name, claimPropertySets=modes("ReadWriteOnce Filesystem"))
        await shows(kube, name, claimPropertySets=None)

        await kube.delete(StorageProfile, name)
        await kube.until(StorageProfile, name, lambda it: it["status"])
        spec = {"claimPropertySets": modes("ReadWriteMany Block"), "cloneStrategy": "csi-clone"}
        await kube.patch(StorageProfile, name, {"spec": spec})
        assert (await shows(kube, name, **spec))["spec"] == spec

    async with running(PROFILES) as manager:
        await idle(manager)
        assert writes(manager) == 0
        await kube.delete(StorageClass, name)
        await kube.gone(StorageProfile, name)


async def test_snapshot_classes_may_come_later_and_the_admins_minimum_stays(kube, scratch, name, running):
    driver = "pd.csi.storage.gke.io"
    await scratch.create(StorageClass, name, provisioner=driver, parameters={"type": "hyperdisk-balanced"})
    async with running(PROFILES):
        profile = await shows(kube, name, provisioner=driver, cloneStrategy="copy", dataImportCronSourceFormat="pvc")
        assert annotations(profile) == {names.MINIMUM_CLAIM_SIZE: "4Gi", names.CRON_READ_WRITE_ONCE: "true"}
        await kube.annotate(StorageProfile, name, {names.MINIMUM_CLAIM_SIZE: "7Gi"})

        await scratch.install(VolumeSnapshotClass)
        await kube.create(VolumeSnapshotClass, "images", driver=driver, parameters={"snapshot-type": "images"})
        profile = await shows(kube, name, snapshotClass="images", dataImportCronSourceFormat="snapshot")
        assert annotations(profile)[names.CRON_SNAPSHOT_CLASS] == "images"

        await kube.delete(VolumeSnapshotClass, "images")
        profile = await shows(kube, name, snapshotClass=None, cloneStrategy="copy")
        assert annotations(profile) == {names.MINIMUM_CLAIM_SIZE: "7Gi", names.CRON_READ_WRITE_ONCE: "true"}


async def test_a_class_without_a_provisioner_follows_its_volumes(kube, scratch, name, running):
    spec = {"storageClassName": name, "capacity": {"storage": "1Gi"}, "csi": {"driver": "d", "volumeHandle": "h"}}
    await scratch.create(StorageClass, name, provisioner="kubernetes.io/no-provisioner")
    async with running(PROFILES):
        await scratch.create(PersistentVolume, f"{name}-a", spec=spec | modes("ReadWriteOnce Block")[0])
        await shows(kube, name, claimPropertySets=modes("ReadWriteOnce Block"))
        await scratch.create(PersistentVolume, f"{name}-b", spec=spec | modes("ReadWriteMany Filesystem")[0])
        await shows(kube, name, claimPropertySets=modes("ReadWriteMany Filesystem", "ReadWriteOnce Block"))
        await kube.delete(PersistentVolume, f"{name}-a")
        await shows(kube, name, claimPropertySets=modes("ReadWriteMany Filesystem"))


async def test_a_leftover_of_cdi_goes_but_a_profile_that_an_admin_made_stays(kube, scratch, name, running):
    await scratch.create(StorageProfile, leftover := unique("gone"), labels={"app": names.APP}, spec={})
    await kube.create(StorageProfile, name, spec={"cloneStrategy": "csi-clone"})
    async with running(PROFILES):
        await kube.gone(StorageProfile, leftover)
        await scratch.create(StorageClass, name, provisioner="example.com/disk")
        await shows(kube, name, storageClass=name, cloneStrategy="csi-clone")
        await kube.delete(StorageClass, name)
    async with running(PROFILES) as manager:
        await idle(manager)
    assert await kube.get(StorageProfile, name)


async def test_a_class_that_only_the_cache_lacks_keeps_its_profile(kube, scratch, name, running):
    await scratch.create(StorageClass, name, provisioner="example.com/disk")
    await kube.create(StorageProfile, name, labels={"app": names.APP}, spec={})
    async with running(dataclasses.replace(PROFILES, source=Source(StorageClass, labels="matches=none"))) as manager:
        await idle(manager)
    assert await kube.get(StorageProfile, name)


async def test_a_dry_run_makes_no_profile(kube, scratch, name, running, caplog):
    caplog.set_level("INFO", "cdi_async")
    await scratch.create(StorageClass, name, provisioner="rbd.csi.ceph.com")
    async with running(PROFILES, dry_run=True) as manager:
        await idle(manager)
    said = [each.getMessage() for each in caplog.records if vars(each).get("object") == name]
    assert said == ["Would create", "Would patch"]
    assert not await kube.get(StorageProfile, name)
