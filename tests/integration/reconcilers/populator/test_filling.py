"""Imports and uploads through a prime claim."""

import pytest

from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.populators import VolumeImportSource, VolumeUploadSource
from cdi_async.api.storage import Claim, PersistentVolume
from cdi_async.reconcilers import populator
from cdi_async.runtime import Key
from tests.support.clones import storage
from tests.support.gateway import gateway_to
from tests.support.kube import annotations, idle, total
from tests.support.volumes import HTTP, job_of, size, uid
from tests.support.waiting import eventually


def naming(kind, name, class_name):
    return {
        "storageClassName": class_name,
        "dataSourceRef": {"apiGroup": names.GROUP, "kind": kind.kind.name, "name": name},
    }


async def test_a_data_volume_waits_for_its_consumers_node_and_is_filled_there(site):
    kube, volumes = site.kube, site.volumes
    await volumes.configure(featureGates=[names.HONOR_WAIT_FOR_FIRST_CONSUMER])
    lazy = await site.driver.storage_class("copy", volumeBindingMode="WaitForFirstConsumer")
    async with site.running():
        made = await volumes.data_volume("disk", storage=storage("1Gi", storageClassName=lazy), labels={"team": "a"})
        waiting = await volumes.phase("disk", "PendingPopulation")
        assert annotations(waiting)[names.USE_POPULATOR] == "true"
        (target,) = await kube.list(Claim)
        assert names.IMPORT_ENDPOINT not in annotations(target)
        source = await kube.get(VolumeImportSource, target["spec"]["dataSourceRef"]["name"])
        assert (source["metadata"]["name"], source["spec"]) == (f"volume-import-source-{uid(made)}", {"source": HTTP})

        await volumes.foreign_pod("machine", claim="disk")
        done = await volumes.phase("disk", "Succeeded")
        assert (
            done["status"]["progress"] == annotations(await site.filled("disk"))[names.POPULATOR_PROGRESS] == "100.0%"
        )
        await kube.event("disk", "ImportSucceeded")
        await site.only_these_claims_remain("disk")


@pytest.mark.parametrize(("kind", "spec"), [(VolumeImportSource, {"source": HTTP}), (VolumeUploadSource, {})])
async def test_one_source_fills_many_plain_claims_once_it_exists(site, kind, spec):
    fast = await site.driver.storage_class("copy")
    async with site.running():
        for name in ("one", "two"):
            await site.kube.claim(name, spec=naming(kind, "image", fast))
        await site.kube.event("one", "PopulatorSourceNotFound", f"{kind.kind.name} {site.kube.namespace}/image")
        await site.kube.create(kind, "image", spec=spec)
        for name in ("one", "two"):
            await site.filled(name)
        await site.only_these_claims_remain("one", "two")
    assert await site.kube.get(kind, "image")


async def test_a_data_volume_can_decline_and_does_so_when_a_volume_is_waiting(site):
    fast = await site.driver.storage_class("copy")
    spec = storage("1Gi", storageClassName=fast)
    async with site.running():
        await site.volumes.data_volume("declined", storage=spec, annotations={names.USE_POPULATOR: "false"})
        await site.volumes.phase("declined", "Succeeded")
    await site.driver.spare_volume(fast)
    async with site.running():
        await site.volumes.data_volume("static", storage=spec)
        for name in ("declined", "static"):
            assert annotations(await site.volumes.phase(name, "Succeeded"))[names.USE_POPULATOR] == "false"
            assert "dataSourceRef" not in (await site.filled(name))["spec"]


async def test_a_failing_worker_shows_on_the_data_volume_and_a_larger_size_starts_over(site):
    kube, volumes = site.kube, site.volumes
    fixed = await site.driver.storage_class("copy", allowVolumeExpansion=False)
    async with site.running(kubelet=False):
        await volumes.data_volume("disk", pvc=storage("1Gi", storageClassName=fixed), labels={"team": "a"})
        first = await site.prime_of("disk")
        pod = await volumes.kubelet.crash(f"importer-{first}", "DataVolume too small to contain image")
        assert pod["metadata"]["labels"]["team"] == "a"
        assert "team" not in (await kube.get(Claim, first))["metadata"]["labels"]
        assert (await volumes.says("disk", "Running", "Error", "too small"))["status"]["restartCount"] == 1

        await kube.patch(DataVolume, "disk", {"spec": {"pvc": size("2Gi")}})
        await kube.gone(Claim, first)
        pod = await volumes.kubelet.released(f"importer-{await site.prime_of('disk')}")
        assert job_of(pod)["volume"]["requestedBytes"] == 2 << 30


@pytest.mark.parametrize(
    ("key", "edit", "right"),
    [
        (names.IMPORT_ENDPOINT, "https://example.com/other", HTTP["http"]["url"]),
        (names.CONTENT_TYPE, "archive", "kubevirt"),
    ],
)
async def test_an_edited_prime_is_made_anew(site, key, edit, right):
    async with site.running(kubelet=False):
        await site.volumes.data_volume(
            "disk", pvc=storage("1Gi", storageClassName=await site.driver.storage_class("copy"))
        )
        name = await site.prime_of("disk")
        edited = await site.kube.annotate(Claim, name, {key: edit})
        prime = await site.kube.until(Claim, name, lambda it: uid(it) != uid(edited))
        assert annotations(prime)[key] == right


async def test_a_volume_that_binds_the_target_empty_is_named_and_is_no_success(site):
    kube, volumes = site.kube, site.volumes
    fast = await site.driver.storage_class("copy")
    async with site.running(kubelet=False) as manager:
        await volumes.data_volume("disk", pvc=storage("1Gi", storageClassName=fast))
        prime = await site.prime_of("disk")
        await volumes.kubelet.run(f"importer-{prime}")
        await volumes.phase("disk", "ImportInProgress")
        stray = (await site.driver.spare_volume(fast))["metadata"]["name"]
        await kube.annotate(Claim, "disk", {"example.com/wake": "the binder"})
        await volumes.says("disk", "Running", "ErrVolumeNotPopulated", stray)
        await volumes.kubelet.finish(f"importer-{prime}")
        await volumes.says(
            "disk", "Running", "ErrVolumeNotPopulated", f"the data stays in PVC {kube.namespace}/{prime}"
        )
        await idle(manager)
        assert (await kube.get(DataVolume, "disk"))["status"]["phase"] == "Pending"


async def test_a_claim_with_the_primes_name_is_no_prime(site):
    kube, fast = site.kube, await site.driver.storage_class("copy")
    await kube.create(VolumeImportSource, "image", spec={"source": HTTP})
    target = await kube.claim("disk", spec=naming(VolumeImportSource, "image", fast))
    name = f"prime-{uid(target)}"
    marks = {
        names.POPULATOR_KIND: "VolumeImportSource",
        names.PRIME_TARGET: f"{kube.namespace}/disk",
        names.POD_PHASE: "Succeeded",
    }
    for where in (kube, site.images):
        await site.driver.filled_claim(where, name, fast)
        await where.annotate(Claim, name, marks)
    await site.images.label(Claim, name, {names.OWNER_UID_LABEL: uid(target)})
    async with site.running(kubelet=False) as manager:
        await kube.event("disk", "ErrResourceExists", name)
        await idle(manager)
    for where in (kube, site.images):
        volume = await kube.client.get(PersistentVolume, Key("", (await where.get(Claim, name))["spec"]["volumeName"]))
        assert volume.spec.claim_ref.name == name


async def test_a_prime_that_the_watch_has_not_shown_yet_is_not_called_a_strangers(site):
    kube, fast = site.kube, await site.driver.storage_class("copy")
    await kube.claim("disk", spec=naming(VolumeImportSource, "image", fast))
    async with gateway_to(kube.sandbox) as gateway:
        kubeconfig = gateway.kubeconfig_like(site.volumes.kubeconfig)
        async with kube.running(populator.controller(site.volumes.settings), kubeconfig=kubeconfig) as manager:
            await kube.event("disk", "PopulatorSourceNotFound")
            gateway.hold(Claim.kind.plural)
            await kube.create(VolumeImportSource, "image", spec={"source": HTTP})
            await kube.event("disk", "CreatedPVCPrimeSuccessfully")
            await kube.label(VolumeImportSource, "image", {"reconcile": "again"})
            await eventually(lambda: total(manager, "rest_client_requests_total", method="POST", code="409"))
            await idle(manager)
            assert "ErrResourceExists" not in annotations(await kube.get(Claim, "disk")).values()


async def test_a_prime_that_was_made_much_larger_than_its_target_is_not_handed_over(site):
    kube, volumes = site.kube, site.volumes
    async with site.running(kubelet=False):
        await volumes.data_volume("disk", pvc=storage("1Gi", storageClassName=await site.driver.storage_class("copy")))
        name = await site.prime_of("disk")
        await kube.until(Claim, name, lambda it: it["status"]["phase"] == "Bound")
        await volumes.kubelet.run(f"importer-{name}")
        await kube.patch(Claim, name, {"spec": size("1Ti")})
        await volumes.kubelet.finish(f"importer-{name}")
        await volumes.says("disk", "Running", "ErrClaimNotValid", "size of PVC disk")


async def test_a_retained_prime_stays_with_its_pod(site):
    spec = storage("1Gi", storageClassName=await site.driver.storage_class("copy"))
    async with site.running():
        await site.volumes.data_volume("disk", storage=spec, annotations={names.RETAIN_POD: "true"})
        name = f"prime-{uid(await site.filled('disk'))}"
        await site.kube.event(name, "RetainedPVCPrime")
        await site.kube.until(
            Claim, name, lambda it: it["status"]["phase"] == "Lost" and "finalizers" not in it["metadata"]
        )
        assert await site.kube.get(Pod, f"importer-{name}")


async def test_a_target_that_is_to_bind_at_once_needs_no_consumer(site):
    lazy = await site.driver.storage_class("copy", volumeBindingMode="WaitForFirstConsumer")
    async with site.running():
        wish = storage("1Gi", storageClassName=lazy)
        await site.volumes.data_volume("disk", pvc=wish, annotations={names.BIND_IMMEDIATELY: ""})
        assert names.SELECTED_NODE not in annotations(await site.filled("disk"))
