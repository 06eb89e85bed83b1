"""The controller's metrics, from the real controllers with their real rights."""

import json
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from cdi_async import create_manager
from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim, CSIDriver, StorageClass
from cdi_async.monitoring import crons
from cdi_async.monitoring import volumes as volume_metrics
from tests.support.kube import LEASE, unique
from tests.support.metrics import reports, series
from tests.support.volumes import COMPLETE, HTTP, open_volumes, size
from tests.support.waiting import eventually

UNFINISHED = ("cdi_unfinished_volumes", "state", "reason")
IMPORT = {names.IMPORT_ENDPOINT: HTTP["http"]["url"]}


@pytest.fixture
async def volumes(kube, tmp_path):
    async with open_volumes(kube, tmp_path) as volumes:
        yield volumes


def running(volumes, controllers="datavolume,import,storageprofile"):
    return create_manager(controllers, kubeconfig=volumes.kubeconfig, namespace=volumes.home.namespace).running()


async def test_a_volume_is_followed_from_its_start_to_its_end(volumes):
    kube, kubelet = volumes.kube, volumes.kubelet
    async with running(volumes) as manager:

        async def stands(*standing):
            await reports({standing: 1} if standing else {}, manager.registry, *UNFINISHED, namespace=kube.namespace)

        await volumes.data_volume("disk")
        await stands("waiting", "Starting")
        await kube.bind("disk")
        await kubelet.crash("importer-disk", "Cannot reach images.example.com")
        await stands("blocked", "Error")
        await kubelet.crash("importer-disk", "From inside the worker", reason="Invented123")
        await stands("blocked", "Other")
        await kubelet.run("importer-disk")
        await stands("running", "")

        times = {"startedAt": "2030-01-01T00:00:00Z", "finishedAt": "2030-01-01T00:01:30Z"}
        ended = {"exitCode": 0, "message": json.dumps(COMPLETE | {"transferredBytes": 5000}), **times}
        await kubelet.report("importer-disk", "Succeeded", {"terminated": ended})
        await kube.gone(Pod, "importer-disk")
        await stands()
        of_imports = partial(series, manager.registry, kind="import")
        assert series(manager.registry, "cdi_transfers_total", "result", kind="import") == {
            ("succeeded",): 1,
            ("failed",): 0,
        }
        assert of_imports("cdi_transferred_bytes_total") == {(): 5000}
        assert of_imports("cdi_transfer_duration_seconds_sum") == {(): 90}


async def test_a_forged_outcome_cannot_take_from_a_counter(volumes):
    async with running(volumes) as manager:
        await volumes.kube.claim("disk", annotations=IMPORT, bound=True)
        await volumes.kubelet.finish("importer-disk", {"result": "fatal", "message": "No", "transferredBytes": -5})
        await reports({("failed", "Error"): 1}, manager.registry, *UNFINISHED, namespace=volumes.kube.namespace)
        await reports({(): 1}, manager.registry, "cdi_transfers_total", kind="import", result="failed")
        assert series(manager.registry, "cdi_transferred_bytes_total", kind="import") == {(): 0}


async def test_a_populated_volume_counts_once_and_waits_by_design(volumes):
    kube, driver = volumes.kube, unique("csi")
    await volumes.configure(featureGates=[names.HONOR_WAIT_FOR_FIRST_CONSUMER])
    await volumes.cluster_wide.create(CSIDriver, driver, spec={})
    lazy = await volumes.storage_class(provisioner=driver, volumeBindingMode="WaitForFirstConsumer")
    async with running(volumes) as manager:
        await volumes.data_volume("lazy", storage={"storageClassName": lazy, **size("1Gi")})
        await volumes.data_volume(
            "eager", storage={"storageClassName": lazy, **size("1Gi")}, annotations={names.BIND_IMMEDIATELY: "true"}
        )

        async def primes():
            return [each for each in await kube.list(Claim) if each["metadata"]["name"].startswith("prime-")]

        await eventually(primes)
        expected = {("waiting", "WaitForFirstConsumer"): 1, ("waiting", "Starting"): 1}
        await reports(expected, manager.registry, *UNFINISHED, namespace=kube.namespace)


async def test_ages_and_volumes_without_a_class(volumes):
    collector, later = volume_metrics.collector(), datetime.now(UTC) + timedelta(hours=2)
    async with volumes.kube.running(tasks=[collector.task], clock=lambda: later) as manager:
        manager.registry.register(collector)
        (before,) = (await eventually(lambda: series(manager.registry, "kubevirt_cdi_datavolume_pending"))).values()
        await volumes.data_volume("named", storage={"storageClassName": "absent", **size("1Gi")})
        first = await volumes.kube.get(DataVolume, "named")
        await volumes.data_volume("unnamed")
        await reports({("blocked", "NotStarted"): 2}, manager.registry, *UNFINISHED, namespace=volumes.kube.namespace)
        assert series(manager.registry, "kubevirt_cdi_datavolume_pending") == {(): before + 1}
        ages = series(manager.registry, "cdi_oldest_unfinished_volume_age_seconds", namespace=volumes.kube.namespace)
        assert ages == {(): (later - datetime.fromisoformat(first["metadata"]["creationTimestamp"])).total_seconds()}


async def test_a_standby_reports_no_object_until_it_leads(volumes):
    home = volumes.home
    held = {"holderIdentity": "another", "leaseDurationSeconds": 3600}
    await home.create(LEASE, names.CONTROLLER_LEASE, spec=held)
    await volumes.data_volume("disk")
    async with running(volumes) as standby:
        await reports({(): 0}, standby.registry, "leader_election_master_status")
        assert (
            series(standby.registry, *UNFINISHED) == series(standby.registry, "kubevirt_cdi_datavolume_pending") == {}
        )
        await home.patch(LEASE, names.CONTROLLER_LEASE, {"spec": {"holderIdentity": ""}})
        await reports({("waiting", "Starting"): 1}, standby.registry, *UNFINISHED, namespace=volumes.kube.namespace)


async def test_storage_profiles(volumes):
    ceph = "rbd.csi.ceph.com"
    await volumes.cluster_wide.create(CSIDriver, ceph, spec={})
    able = await volumes.storage_class(provisioner=ceph, annotations={names.DEFAULT_VIRT_CLASS: "true"})
    unknown = await volumes.storage_class(annotations={names.DEFAULT_CLASS: "true"})
    flags = ("provisioner", "complete", "default", "virtdefault", "rwx", "smartclone", "degraded")
    async with running(volumes, "storageprofile") as manager:

        async def has(storage_class, labels):
            expected = {tuple(labels.split()): 1} if labels else {}
            await reports(
                expected, manager.registry, "kubevirt_cdi_storageprofile_info", *flags, storageclass=storage_class
            )

        await has(able, f"{ceph} true false true true true false")
        await has(unknown, "example.com/disks false true false false false true")
        await volumes.kube.delete(CSIDriver, ceph)
        await has(able, f"{ceph} true false true true false true")
        await volumes.kube.delete(StorageClass, able)
        await has(able, "")


async def test_each_live_cron_has_one_series(volumes):
    kube, collector = volumes.kube, crons.collector()
    for name, storage in {"named": {"storageClassName": "fast"}, "unnamed": {}}.items():
        template = {
            "spec": {"source": {"registry": {"url": "docker://example.com/a"}}, "storage": storage | size("1Gi")}
        }
        await kube.create(DataImportCron, name, spec={"schedule": "", "managedDataSource": name, "template": template})
    async with kube.running(tasks=[collector.task]) as manager:
        manager.registry.register(collector)

        async def outdated(expected):
            name = "kubevirt_cdi_dataimportcron_outdated"
            await reports(expected, manager.registry, name, "cron_name", "pending", namespace=kube.namespace)

        await outdated({("named", "false"): 1, ("unnamed", "true"): 1})
        await volumes.storage_class(annotations={names.DEFAULT_CLASS: "true"})
        await kube.patch(DataImportCron, "named", {"status": {"conditions": [{"type": "UpToDate", "status": "True"}]}})
        await outdated({("named", "false"): 0, ("unnamed", "false"): 1})
        for name in ("named", "unnamed"):
            await kube.delete(DataImportCron, name)
        await outdated({})
