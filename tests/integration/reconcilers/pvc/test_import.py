import pytest

from cdi_async.api import names
from cdi_async.api.cdiconfig import CDIConfig
from cdi_async.api.core import ConfigMap, Event, Pod
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.reconcilers import datavolume
from cdi_async.reconcilers.pvc import imports, progress
from cdi_async.runtime import Client
from tests.support.kube import annotations, condition, idle
from tests.support.volumes import QUOTA, job_of, uid

POD = "importer-disk"


def summary(volume):
    found = [condition(volume, name) for name in ("Bound", "Ready", "Running")]
    return [(each["status"], each.get("reason", ""), each.get("message", "")) for each in found]


async def started(volumes, *arguments, **spec):
    await volumes.data_volume("disk", *arguments, **spec)
    await volumes.kube.bind("disk")
    return await volumes.kube.until(Pod, POD)


async def test_an_import_from_start_to_end(volumes):
    kube, bound = volumes.kube, ("True", "Bound", "PVC disk Bound")
    source = {"url": "https://example.com/$(HOME)/$$.img", "secretRef": "login", "extraHeaders": ["A: 1", "B: 2"]}
    async with volumes.running():
        volume = await volumes.data_volume("disk", {"http": source}, annotations={names.USE_POPULATOR: "true"})
        claim = await kube.bind("disk")
        assert claim["metadata"]["ownerReferences"][0]["uid"] == uid(volume)
        pod = await kube.until(Pod, POD)
        origin = job_of(pod)["origin"]
        assert (origin["url"], origin["headers"]) == (source["url"], source["extraHeaders"])
        assert "$$(HOME)" in pod["spec"]["containers"][0]["env"][0]["value"]
        assert annotations(await volumes.phase("disk", "ImportScheduled"))[names.USE_POPULATOR] == "false"

        await volumes.kubelet.run(POD, restarts=1)
        volume = await volumes.phase("disk", "ImportInProgress")
        assert summary(volume) == [bound, ("False", "TransferRunning", ""), ("True", "Pod is running", "")]
        assert volume["status"].items() >= {"progress": "N/A", "restartCount": 1, "claimName": "disk"}.items()

        preference = {"instancetype.kubevirt.io/default-preference": "fedora"}
        labels = {**preference, names.CRON_LABEL: "theirs", "kubevirt.io/bad": "not a value"}
        await volumes.kubelet.finish(POD, {"result": "complete", "message": "Import Complete", "labels": labels})
        volume = await volumes.phase("disk", "Succeeded")
        assert summary(volume) == [bound, ("True", "", ""), ("False", "Completed", "Import Complete")]
        assert (volume["status"]["progress"], volume["metadata"]["labels"]) == ("100.0%", preference)
        assert (await kube.get(Claim, "disk"))["metadata"]["labels"].keys() & labels.keys() == preference.keys()
        await kube.gone(Pod, POD)
        await kube.event("disk", "ImportInProgress", "Import into disk in progress")
        await kube.event("disk", "ImportSucceeded", "Successfully imported into PVC disk")
        await kube.event("disk", "ImportSucceeded", "Import Successful")
    before = await volumes.versions(DataVolume, Claim, Pod, Event)
    async with volumes.running() as manager:
        await idle(manager)
    assert await volumes.versions(DataVolume, Claim, Pod, Event) == before


async def test_the_annotations_work_on_a_plain_claim(volumes):
    async with volumes.running(imports):
        await volumes.kube.claim("disk", annotations={names.IMPORT_ENDPOINT: "http://example.com/a.img"})
        assert job_of(await volumes.kubelet.finish(POD))["origin"] == {
            "kind": "http",
            "url": "http://example.com/a.img",
        }
        await volumes.noted("disk", {names.POD_PHASE: "Succeeded", names.LEGACY_UPLOAD_POD_PHASE: None})


async def test_a_worker_that_ends_well_without_a_result_is_run_again(volumes):
    async with volumes.running():
        await started(volumes)
        await volumes.kubelet.replaced(await volumes.kubelet.finish(POD, None))
        await volumes.phase("disk", "ImportScheduled")


async def test_a_failing_worker_is_explained_until_it_runs_again(volumes):
    async with volumes.running():
        await started(volumes)
        await volumes.kubelet.crash(POD, "The server answered 404.", restarts=3)
        volume = await volumes.says("disk", "Running", "Error", "The server answered 404.")
        assert (volume["status"]["phase"], volume["status"]["restartCount"]) == ("ImportInProgress", 3)
        await volumes.kube.event("disk", "ErrImportFailed", "404")
        await volumes.kubelet.run(POD, restarts=4)
        await volumes.kube.until(DataVolume, "disk", lambda it: summary(it)[2] == ("True", "Pod is running", ""))


async def test_a_checksum_mismatch_is_final(volumes):
    async with volumes.running() as manager:
        await started(volumes)
        await volumes.kubelet.finish(
            POD, {"result": "fatal", "reason": "ChecksumError", "message": "checksum mismatch"}
        )
        volume = await volumes.says("disk", "Running", "ChecksumError", "checksum mismatch")
        assert volume["status"]["phase"] == "Failed"
        await volumes.kube.event("disk", "ImportFailed", "Failed to import into PVC disk")
        await volumes.kube.gone(Pod, POD)
        await idle(manager)
    assert await volumes.kube.list(Pod) == []


async def test_a_stuck_worker_is_replaced_when_a_setting_changes_but_a_running_one_is_not(volumes):
    await volumes.configure()
    async with volumes.running():
        await volumes.data_volume("busy")
        busy = await volumes.kubelet.run("importer-busy")
        await started(volumes)
        killed = {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}
        pod = await volumes.kubelet.report(POD, "Running", killed)
        await volumes.says("disk", "Running", "OOMKilled", "podResourceRequirements.limits.memory")
        more = {"defaultPodResourceRequirements": {"limits": {"memory": "2G"}}}
        await volumes.kube.patch(CDIConfig, names.CONFIG, {"status": more})
        pod = await volumes.kubelet.replaced(pod)
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {"memory": "2G"}
    assert uid(await volumes.kube.get(Pod, "importer-busy")) == uid(busy)


@pytest.mark.parametrize(
    ("warning", "lasting", "told"),
    [
        ('SetUp failed for volume "credentials" : secret "login" not found', False, "Secret login does not exist in"),
        ("MountDevice failed: wrong fs type", True, "wrong fs type"),
    ],
)
async def test_what_keeps_the_kubelet_from_starting_a_worker_is_told_until_it_ends(volumes, warning, lasting, told):
    async with volumes.running():
        await started(volumes)
        await volumes.kubelet.fail_to_mount(POD, warning, lasting=lasting)
        await volumes.says("disk", "Running", "FailedMount", told)
        await volumes.kubelet.record(POD, "Normal", "Pulling", "Pulling image")
        await volumes.kube.until(
            DataVolume, "disk", lambda it: condition(it, "Running")["reason"] == "ContainerCreating"
        )


async def test_a_pod_that_quota_refuses_is_explained_and_made_later(volumes):
    await volumes.quota({"pods": "0"}, {"pods": "0"})
    async with volumes.running():
        await volumes.data_volume("disk")
        await volumes.kube.bind("disk")
        volume = await volumes.says("disk", "Running", "ErrExceededQuota", "Pod importer-disk was refused")
        assert volume["status"]["phase"] == "ImportScheduled"
        await volumes.kube.delete(QUOTA, "quota")
        await volumes.kube.until(Pod, POD)
        await volumes.kube.until(DataVolume, "disk", lambda it: summary(it)[2] == ("False", "", ""))


@pytest.mark.parametrize("cause", ["the worker asks", "the spool is evicted"])
async def test_a_scratch_claim_is_made_only_on_demand_and_removed_afterwards(volumes, cause):
    kube = volumes.kube
    async with volumes.running():
        pod = await started(volumes)
        assert len(await kube.list(Claim)) == 1
        if cause == "the worker asks":
            await volumes.kubelet.finish(POD, {"result": "needsScratch", "scratchBytes": 100 << 20})
        else:
            await volumes.kubelet.evict(POD, 'Usage of EmptyDir volume "cdi-scratch-vol" exceeds the limit "2Gi".')
        pod = await volumes.kubelet.replaced(pod)
        assert {"name": "cdi-scratch-vol", "persistentVolumeClaim": {"claimName": "disk-scratch"}} in pod["spec"][
            "volumes"
        ]
        assert "limitBytes" not in job_of(pod).get("scratch", {})
        request = (await kube.get(Claim, "disk-scratch"))["spec"]["resources"]["requests"]["storage"]
        assert int(request) == (140 if cause == "the worker asks" else 1024) << 20
        await volumes.says("disk", "Bound", "CreatingScratchSpace", "Creating scratch space")
        await kube.bind("disk-scratch")
        await volumes.kubelet.finish(POD)
        assert "restartCount" not in (await volumes.phase("disk", "Succeeded"))["status"]
        await kube.gone(Claim, "disk-scratch")


async def test_a_users_claim_is_never_used_as_scratch(volumes):
    theirs = await volumes.kube.claim("disk-scratch")
    async with volumes.running():
        await volumes.data_volume("disk", annotations={names.REQUIRES_SCRATCH: "true"})
        await volumes.says("disk", "Running", "ErrResourceExists", "disk-scratch already exists")
    assert (await volumes.kube.list(Pod), await volumes.kube.get(Claim, "disk-scratch")) == ([], theirs)


@pytest.mark.parametrize("reason", ["Error", "ImagePullFailed"])
async def test_the_clusters_proxy_and_authorities_reach_the_pod(volumes, reason):
    kube = volumes.kube
    await volumes.configure({"importProxy": {"HTTPSProxy": "http://proxy:3128", "trustedCAProxy": "our-ca"}})
    async with volumes.running():
        await volumes.data_volume("disk")
        await volumes.says("disk", "Running", "ErrStartingPod", f"does not exist in namespace {volumes.home.namespace}")
        await volumes.home.create(ConfigMap, "our-ca", data={"ca.pem": "text"})
        pod = await kube.until(Pod, POD)
        assert {"name": "https_proxy", "value": "http://proxy:3128"} in pod["spec"]["containers"][0]["env"]
        assert job_of(pod)["origin"]["authorityDirectories"] == ["/etc/cdi/cluster-authorities"]
        assert (await kube.get(ConfigMap, "import-proxy-cm-disk"))["data"] == {"ca.pem": "text"}
        await volumes.home.patch(ConfigMap, "our-ca", {"data": {"ca.pem": "mended"}})
        await volumes.kubelet.crash(
            POD, "The TLS certificate of https://images.example.com is not trusted", reason=reason
        )
        await kube.until(ConfigMap, "import-proxy-cm-disk", lambda copy: copy["data"] == {"ca.pem": "mended"})
        await volumes.kubelet.finish(POD)
        await kube.gone(ConfigMap, "import-proxy-cm-disk")


async def test_a_volume_that_has_succeeded_is_never_written_again(volumes):
    async with volumes.running():
        await started(volumes)
        await volumes.kubelet.finish(POD)
        await volumes.phase("disk", "Succeeded")
        await volumes.kube.gone(Pod, POD)
        await volumes.kube.annotate(Claim, "disk", {names.POD_PHASE: None})
        await volumes.kube.event("disk", "ErrAlreadyPopulated")
    assert await volumes.kube.list(Pod) == []
    await volumes.phase("disk", "Succeeded")


async def test_progress_comes_from_the_log_and_an_unreadable_log_blocks_nothing(volumes, monkeypatch):
    # There is no kubelet to serve logs, so this one request is answered here.
    request, log = Client.request, [b'{"progress": 12.0}\n{"progress": 45.337}\nnot JSON\n']

    async def answer(client, method, path, *arguments, **options):
        if path.endswith(f"/{POD}/log"):
            return log[0] if log else await request(client, "GET", "/api/v1/nodes/none/proxy")
        return await request(client, method, path, *arguments, **options)

    monkeypatch.setattr(Client, "request", answer)
    monkeypatch.setattr(progress, "_INTERVAL_SECONDS", 0.1)
    async with volumes.running(datavolume, imports, progress):
        await started(volumes)
        await volumes.kubelet.run(POD)
        await volumes.kube.until(DataVolume, "disk", lambda it: it["status"]["progress"] == "45.34%")
        log.clear()
        await volumes.kube.event("disk", "ProgressUnavailable")
        await volumes.kubelet.finish(POD)
        assert (await volumes.phase("disk", "Succeeded"))["status"]["progress"] == "100.0%"
