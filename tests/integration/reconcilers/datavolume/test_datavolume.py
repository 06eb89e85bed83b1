import pytest

from cdi_async.api import names
from cdi_async.api.core import Event, Pod
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim, PersistentVolume, StorageClass
from cdi_async.reconcilers import datavolume
from cdi_async.reconcilers.pvc import imports
from tests.support.kube import annotations, condition, idle, unique
from tests.support.volumes import HTTP, QUOTA, job_of, size, uid

ADOPT = {names.ALLOW_CLAIM_ADOPTION: "true"}
RWO = {"accessModes": ["ReadWriteOnce"]}


async def succeeded(volumes, **spec):
    await volumes.data_volume("disk", **spec)
    await volumes.kube.bind("disk")
    await volumes.kubelet.finish("importer-disk")
    await volumes.kube.gone(Pod, "importer-disk")
    return await volumes.phase("disk", "Succeeded")


async def test_storage_with_only_a_size_waits_for_a_class_and_then_gets_safe_defaults(volumes):
    name = unique("class")
    async with volumes.running():
        forged = {names.POD_PHASE: "Succeeded", names.UPLOAD_TARGET: "", names.POPULATED_FOR: "disk"}
        storage = {**size("1Gi"), "storageClassName": name}
        await volumes.data_volume("disk", storage=storage, labels={"team": "a"}, annotations={"note": "b", **forged})
        volume = await volumes.says("disk", "Bound", "ErrClaimNotValid", f"StorageClass {name} does not exist")
        await volumes.says("disk", "Ready", "ErrClaimNotValid", "no storageClass to choose profile")
        await volumes.data_volume("labelled", storage=storage, labels={names.APPLY_STORAGE_PROFILE_LABEL: "true"})
        labelled = await volumes.says("labelled", "Bound", "NotFound", f"StorageClass {name} does not exist")
        assert not condition(labelled, "Ready").get("reason")
        assert "phase" not in volume["status"]
        assert "create the DataVolume anew" in condition(volume, "Bound")["message"]
        assert annotations(volume)[names.USE_POPULATOR] == "false"
        await volumes.storage_class(name, "rancher.io/local-path")
        claim = await volumes.noted("disk", {"note": "b", names.POD_PHASE: "Pending", names.CONTENT_TYPE: "kubevirt"})
        await volumes.kube.event("disk", "StorageModesAssumed", "ReadWriteOnce and Filesystem were assumed")
    assert claim["spec"] == {**RWO, **size("1138166334"), "storageClassName": name, "volumeMode": "Filesystem"}
    assert claim["metadata"]["labels"].items() >= {"team": "a", names.FILLING_UP_ALERT_LABEL: "disabled"}.items()
    assert not annotations(claim).keys() & {names.UPLOAD_TARGET, names.POPULATED_FOR}


async def test_a_profile_that_is_not_there_yet_is_not_an_error_for_virtctl(volumes):
    name = await volumes.storage_class()
    async with volumes.running(datavolume):
        await volumes.data_volume("disk", {"upload": {}}, storage={**size("1Gi"), "storageClassName": name})
        await volumes.says("disk", "Bound", "StorageProfilePending")
    async with volumes.running():
        await volumes.kube.bind("disk")
        await volumes.phase("disk", "UploadScheduled")
        await volumes.kubelet.run("cdi-upload-disk")
        await volumes.phase("disk", "UploadReady")
        await volumes.kubelet.finish("cdi-upload-disk", {"result": "complete", "message": "Upload Complete"})
        assert (await volumes.phase("disk", "Succeeded"))["status"]["progress"] == "N/A"
        await volumes.kube.event("disk", "UploadSucceeded", "Successfully uploaded into disk")
    assert "ErrClaimNotValid" not in {event["reason"] for event in await volumes.kube.list(Event)}


async def test_it_waits_for_a_first_consumer_until_told_not_to(volumes):
    await volumes.configure(featureGates=[names.HONOR_WAIT_FOR_FIRST_CONSUMER])
    name = await volumes.storage_class(volumeBindingMode="WaitForFirstConsumer")
    async with volumes.running():
        await volumes.data_volume("disk", storage={**size("1Gi"), "storageClassName": name})
        volume = await volumes.says("disk", "Bound", "Pending", "waiting for a first consumer")
        assert (volume["status"]["phase"], await volumes.kube.list(Pod)) == ("WaitForFirstConsumer", [])
        await volumes.kube.annotate(DataVolume, "disk", {names.BIND_IMMEDIATELY: ""})
        await volumes.kube.until(Pod, "importer-disk")
        await volumes.phase("disk", "Pending")


async def test_an_unbound_claim_is_explained_by_its_provisioner(volumes):
    kube = volumes.kube
    async with volumes.running():
        await volumes.data_volume("disk", storage={**size("1Gi"), "storageClassName": await volumes.storage_class()})
        claim = await kube.until(Claim, "disk")
        about = {"kind": Claim.kind.name, "namespace": kube.namespace, "name": "disk", "uid": uid(claim)}
        await kube.create(Event, "full", involvedObject=about, reason="ProvisioningFailed", message="the pool is full")
        await volumes.says("disk", "Bound", "Pending", "target PVC disk Pending and the pool is full")


async def test_quota_says_how_much_more_is_needed(volumes):
    await volumes.quota({"requests.storage": "5Gi"}, {"requests.storage": "4608Mi"})
    async with volumes.running():
        await volumes.data_volume("disk")
        volume = await volumes.says("disk", "Bound", "ErrExceededQuota", "512Mi more is needed")
        assert volume["status"]["phase"] == "Pending"
        await volumes.kube.delete(QUOTA, "quota")
        await volumes.kube.until(Claim, "disk")


async def test_an_unsupported_source_fails_without_a_claim(volumes):
    source = {"registry": {"url": "oci-archive:/images/disk.tar"}}
    async with volumes.running():
        await volumes.data_volume("disk", source)
        volume = await volumes.says("disk", "Running", "UnsupportedSource", "oci-archive is not supported yet")
    assert (volume["status"]["phase"], await volumes.kube.list(Claim)) == ("Failed", [])


@pytest.mark.parametrize("owned", [False, True], ids=["not asked to adopt", "has another controller"])
async def test_a_claim_that_is_not_ours_is_never_touched(volumes, owned):
    owner = {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db", "uid": "1", "controller": True}
    theirs = await volumes.kube.claim("disk", metadata={"ownerReferences": [owner] if owned else []})
    async with volumes.running() as manager:
        await volumes.data_volume("disk", annotations=ADOPT if owned else None)
        volume = await volumes.says("disk", "Bound", "ErrResourceExists", "is not managed by DataVolume")
        await idle(manager)
    assert volume["status"]["phase"] == "Pending"
    assert (await volumes.kube.get(Claim, "disk"), await volumes.kube.list(Pod)) == (theirs, [])


async def test_an_adopted_claim_is_taken_as_it_is(volumes):
    await volumes.kube.claim("disk", size="512Mi", bound=True)
    async with volumes.running() as manager:
        volume = await volumes.data_volume("disk", annotations=ADOPT)
        await volumes.phase("disk", "Succeeded")
        await idle(manager)
    claim = await volumes.kube.get(Claim, "disk")
    assert claim["metadata"]["ownerReferences"][0]["uid"] == uid(volume)
    assert (claim["spec"]["resources"], await volumes.kube.list(Pod)) == (size("512Mi")["resources"], [])


async def test_neither_our_own_empty_claim_nor_one_being_filled_counts_as_adopted(volumes):
    await volumes.kube.claim("theirs", annotations={names.UPLOAD_TARGET: ""}, bound=True)
    async with volumes.running(datavolume):
        await volumes.data_volume("theirs", annotations=ADOPT)
        await volumes.data_volume("ours", annotations=ADOPT)
        await volumes.kube.bind("ours")
        await volumes.phase("theirs", "UploadScheduled")
        await volumes.phase("ours", "ImportScheduled")


async def test_a_restored_claim_is_waited_for_and_never_filled(volumes):
    kube = volumes.kube
    async with volumes.running() as manager:
        await volumes.data_volume("disk", annotations={names.PRE_POPULATED: "disk"})
        await volumes.says("disk", "Bound", "NotFound", "to be restored")
        assert await kube.list(Claim) == []
        await kube.claim("disk", annotations={names.POPULATED_FOR: "disk", names.IMPORT_ENDPOINT: "http://old/disk"})
        await volumes.phase("disk", "Succeeded")
        await kube.annotate(DataVolume, "disk", {names.PRE_POPULATED: None})
        await kube.bind("disk")
        await kube.until(DataVolume, "disk", lambda it: annotations(it)[names.PRE_POPULATED] == "disk")
        await idle(manager)
    assert await kube.list(Pod) == []


async def test_a_reserved_volume_is_taken_with_its_data(volumes):
    kube, name = volumes.kube, unique("volume")
    spec = {**RWO, "capacity": {"storage": "1Gi"}, "hostPath": {"path": "/x"}}
    await volumes.cluster_wide.create(
        PersistentVolume, name, spec={**spec, "claimRef": {"namespace": kube.namespace, "name": "disk"}}
    )
    await kube.set_status(PersistentVolume, name, phase="Available")
    async with volumes.running():
        await volumes.data_volume("disk", annotations={names.CHECK_STATIC_VOLUME: "true"})
        first = await volumes.noted("disk", {names.STATIC_VOLUMES: f'["{name}"]'})
        await kube.patch(Claim, "disk", {"spec": {"volumeName": "another"}})
        await kube.bind("disk")
        await kube.until(Claim, "disk", lambda it: uid(it) != uid(first))
        await kube.patch(Claim, "disk", {"spec": {"volumeName": name}})
        await kube.bind("disk")
        await volumes.phase("disk", "Succeeded")
    assert await kube.list(Pod) == []


async def test_a_claim_with_a_data_source_succeeds_when_it_is_bound(volumes):
    filled_by = {"dataSourceRef": {"apiGroup": "example.com", "kind": "Backup", "name": "b"}}
    filled_by["storageClassName"] = await volumes.storage_class(volumeBindingMode="WaitForFirstConsumer")
    async with volumes.running():
        await volumes.data_volume("disk", None, pvc={**RWO, **size("1Gi"), **filled_by})
        volume = await volumes.phase("disk", "WaitForFirstConsumer")
        assert names.BIND_IMMEDIATELY not in condition(volume, "Bound")["message"]  # It would bind nothing.
        await volumes.kube.bind("disk")
        await volumes.phase("disk", "Succeeded")
        await volumes.kube.event("disk", "ExternalPopulationSucceeded")


async def test_a_deleted_claim_is_filled_again_and_never_counts_as_filled_meanwhile(volumes):
    kube = volumes.kube
    async with volumes.running():
        await succeeded(volumes)
        await kube.delete(Claim, "disk")
        await kube.until(Claim, "disk")
        assert (await kube.get(DataVolume, "disk"))["status"]["phase"] == "Pending"
        await kube.until(Pod, "importer-disk")


async def test_a_lost_claim_fails_the_volume(volumes):
    async with volumes.running():
        await succeeded(volumes)
        await volumes.kube.set_status(Claim, "disk", phase="Lost")
        assert condition(await volumes.phase("disk", "Failed"), "Bound")["reason"] == "ClaimLost"
        await volumes.kube.event("disk", "ErrClaimLost", "PVC disk lost")


async def test_a_finished_volume_grows_once_its_class_allows_it(volumes):
    kube, name = volumes.kube, await volumes.storage_class()
    async with volumes.running():
        await succeeded(volumes, storage={**size("1Gi"), "storageClassName": name})
        await kube.patch(DataVolume, "disk", {"spec": {"storage": size("2Gi")}})
        await volumes.says("disk", "Resized", "ExpansionRefused", f"StorageClass {name} does not allow it")
        await kube.patch(StorageClass, name, {"allowVolumeExpansion": True})
        await kube.until(Claim, "disk", lambda it: it["spec"]["resources"] == size("2276332667")["resources"])
        volume = await kube.until(DataVolume, "disk", lambda it: not condition(it, "Resized"))
    assert (volume["status"]["phase"], await kube.list(Pod)) == ("Succeeded", [])


async def test_a_claim_that_was_stripped_of_its_request_says_so(volumes):
    async with volumes.running():
        await volumes.data_volume("disk", {"blank": {}})
        await volumes.kube.bind("disk")
        await volumes.kube.annotate(Claim, "disk", {names.IMPORT_SOURCE: None})
        volume = await volumes.says("disk", "Running", "ErrRequestRemoved", "Delete the PVC")
        assert volume["status"]["phase"] == "PVCBound"
        await volumes.kube.patch(Claim, "disk", {"metadata": {"finalizers": ["example.com/hold"]}})
        await volumes.kube.delete(Claim, "disk")
        await volumes.says("disk", "Running", "ErrResourceMarkedForDeletion")
    await volumes.kube.patch(Claim, "disk", {"metadata": {"finalizers": None}})


async def test_a_detached_claim_stays_detached(volumes):
    kube, finished = volumes.kube, ("disk", "adopted", "restored")
    await kube.claim("adopted", bound=True)
    await kube.claim("restored", annotations={names.POPULATED_FOR: "restored"}, bound=True)
    async with volumes.running():
        await succeeded(volumes, annotations=ADOPT)
        for name in ("adopted", "restored", "unfinished"):
            await volumes.data_volume(name, annotations=ADOPT)
        await kube.until(Claim, "unfinished")
        for name in finished:
            await volumes.phase(name, "Succeeded")
        for name in (*finished, "unfinished"):
            await kube.patch(Claim, name, {"metadata": {"ownerReferences": None}})
            await kube.patch(DataVolume, name, {"spec": {"pvc": size("2Gi")}})
        await volumes.says("unfinished", "Bound", "ClaimDetached", "the PVC stays")
        for name in finished:
            volume = await volumes.says(name, "Resized", "ExpansionRefused", "was detached")
            assert volume["status"]["phase"] == "Succeeded"
    assert [claim["metadata"].get("ownerReferences") for claim in await kube.list(Claim)] == [None] * 4


async def test_a_backup_of_its_own_claim_is_not_taken_for_a_detached_one(volumes):
    volume = await volumes.data_volume("disk", annotations={names.PRE_POPULATED: "disk"})
    notes = {names.CREATED_FOR_DATA_VOLUME: uid(volume), names.ADOPTED_BY_DATA_VOLUME: f"{uid(volume)} earlier"}
    await volumes.kube.claim("disk", annotations={**notes, names.POPULATED_FOR: "disk"})
    async with volumes.running(datavolume):
        await volumes.phase("disk", "Succeeded")


async def test_an_edited_endpoint_is_put_back_and_never_fetched(volumes):
    kube, url, edit = volumes.kube, HTTP["http"]["url"], {names.IMPORT_ENDPOINT: "https://example.com/other"}
    async with volumes.running(datavolume):
        await volumes.data_volume("disk")
        await kube.bind("disk")
    await kube.annotate(Claim, "disk", {**edit, names.IMPORT_FORMAT: "qcow2"})
    async with volumes.running(imports):
        await volumes.noted("disk", {f"{names.RUNNING_CONDITION}.reason": "ErrRequestEdited"})
        assert not await kube.list(Pod)
        async with volumes.running(datavolume):
            await kube.event("disk", "ErrRequestEdited", names.IMPORT_ENDPOINT)
            pod = await volumes.kubelet.run("importer-disk")
            assert (job_of(pod)["origin"]["url"], job_of(pod)["volume"]["format"]) == (url, "qcow2")
            await kube.annotate(Claim, "disk", edit)
            await volumes.noted("disk", {names.IMPORT_ENDPOINT: url})
            await kube.annotate(DataVolume, "disk", {names.IMPORT_FORMAT: "raw"})
            await volumes.noted("disk", {names.IMPORT_FORMAT: "raw"})
    assert uid(await kube.get(Pod, "importer-disk")) == uid(pod)


async def test_a_worker_that_was_made_from_an_edited_claim_does_not_finish(volumes):
    kube = volumes.kube
    async with volumes.running(datavolume):
        await volumes.data_volume("disk")
        owners = (await kube.bind("disk"))["metadata"]["ownerReferences"]
    edit = {"annotations": {names.IMPORT_ENDPOINT: "https://example.com/other"}, "ownerReferences": None}
    await kube.patch(Claim, "disk", {"metadata": edit})
    async with volumes.running(imports):
        wrong = await volumes.kubelet.run("importer-disk")
    await kube.patch(Claim, "disk", {"metadata": {"ownerReferences": owners}})
    async with volumes.running(datavolume, imports):
        assert job_of(await volumes.kubelet.replaced(wrong))["origin"]["url"] == HTTP["http"]["url"]
