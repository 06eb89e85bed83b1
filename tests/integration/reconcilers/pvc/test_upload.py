import base64
import json

import pytest
from cryptography import x509

from cdi_async.api import names
from cdi_async.api.cdi import CDI
from cdi_async.api.core import ConfigMap, Event, Pod, Secret, Service
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.reconcilers import datavolume
from cdi_async.reconcilers.pvc import upload
from cdi_async.runtime import Client
from tests.support.kube import annotations, idle
from tests.support.volumes import QUOTA, job_of, size, uid
from tests.support.waiting import eventually

ASKS = {names.UPLOAD_TARGET: ""}
POD = "cdi-upload-disk"
RUNNING = names.RUNNING_CONDITION
DONE = {"result": "complete", "message": "Upload Complete", "preallocationApplied": True}


def phase(value):
    return {names.POD_PHASE: value, names.LEGACY_UPLOAD_POD_PHASE: value}


async def all_gone(kube, name=POD):
    for kind in (Pod, Service, Secret):
        await kube.gone(kind, name)


async def test_an_upload_from_start_to_end(volumes):
    kube = volumes.kube
    async with volumes.running(upload):
        claim = await kube.claim("disk", annotations=ASKS, labels={"team": "a"})
        pod, service, secret = [await kube.until(kind, POD) for kind in (Pod, Service, Secret)]
        for made, owner in ((pod, claim), (service, claim), (secret, pod)):
            assert [(it["uid"], it["controller"]) for it in made["metadata"]["ownerReferences"]] == [(uid(owner), True)]
            assert made["metadata"]["labels"]["cdi.kubevirt.io"] == "cdi-upload-server"
            assert annotations(made)[names.CREATED_BY_UPLOAD_CONTROLLER] == "yes"
        assert service["spec"]["clusterIP"] == "None"
        assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
        assert pod["metadata"]["labels"]["team"] == "a"
        assert pod["spec"]["automountServiceAccountToken"] is False
        container = pod["spec"]["containers"][0]
        assert (container["image"], container["imagePullPolicy"]) == ("registry.example.com/cdi-async:1", "Never")
        assert job_of(pod)["volume"] == {"requestedBytes": 2**30, "overhead": 0.06}

        leaf = x509.load_pem_x509_certificate(base64.b64decode(secret["data"]["tls.crt"]))
        bundle = await volumes.home.get(ConfigMap, "cdi-uploadserver-signer-bundle")
        leaf.verify_directly_issued_by(x509.load_pem_x509_certificate(bundle["data"]["ca-bundle.crt"].encode()))
        hosts = leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        assert f"{POD}.{kube.namespace}.svc" in hosts.get_values_for_type(x509.DNSName)

        unbound = {names.BOUND_CONDITION: "false", f"{names.BOUND_CONDITION}.reason": "Pending"}
        await volumes.noted(
            "disk", {**phase("Pending"), **unbound, names.POD_READY: "false", names.UPLOAD_POD_NAME: POD}
        )
        await kube.bind("disk")
        await volumes.kubelet.run(POD, restarts=2)
        running = {RUNNING: "true", f"{RUNNING}.reason": "Pod is running", names.BOUND_CONDITION: None}
        await volumes.noted("disk", {**phase("Running"), **running, names.POD_READY: "true", names.POD_RESTARTS: "2"})
        await volumes.kubelet.finish(POD, DONE)
        ended = {names.POD_READY: "false", names.POD_RESTARTS: "2", names.PREALLOCATION_APPLIED: "true"}
        await volumes.noted("disk", {**phase("Succeeded"), **ended})
        await all_gone(kube)
        await kube.event("disk", "UploadSucceeded", "Upload Successful")


async def test_the_pod_carries_the_configured_resources_placement_and_pull_secrets(volumes):
    resources = {"limits": {"cpu": "2", "memory": "1G"}, "requests": {"cpu": "1", "memory": "100M"}}
    await volumes.configure({"defaultPodResourceRequirements": resources, "imagePullSecrets": [{"name": "pull"}]})
    workload = {"nodeSelector": {"disks": "fast"}, "tolerations": [{"key": "storage", "operator": "Exists"}]}
    await volumes.cluster_wide.create(CDI, "cdi", spec={"workload": workload})
    await volumes.kube.claim("disk", annotations=ASKS, spec={"volumeMode": "Block"})
    async with volumes.running(upload):
        spec = (await volumes.kube.until(Pod, POD))["spec"]
    assert spec["containers"][0]["resources"] == resources
    assert spec["containers"][0]["volumeDevices"] == [{"name": "cdi-data-vol", "devicePath": "/dev/cdi-block-volume"}]
    assert (spec["imagePullSecrets"], spec["nodeSelector"]) == ([{"name": "pull"}], {"disks": "fast"})
    assert workload["tolerations"][0] in spec["tolerations"]


async def test_what_is_deleted_returns(volumes):
    kube = volumes.kube
    async with volumes.running(upload):
        await kube.claim("disk", annotations=ASKS, bound=True)
        pod = await volumes.kubelet.run(POD)
        await volumes.noted("disk", {names.POD_READY: "true"})
        service = await kube.get(Service, POD)
        await kube.delete(Secret, POD)
        await kube.delete(Service, POD)
        await kube.until(Service, POD, lambda it: uid(it) != uid(service))
        await kube.until(Secret, POD)
        await kube.delete(Pod, POD)
        await volumes.kubelet.replaced(pod)
        await volumes.noted("disk", {**phase("Pending"), names.POD_READY: "false"})


@pytest.mark.parametrize("ending", ["annotation removed", "claim deleted", "claim terminating"])
async def test_it_cleans_up_when_the_upload_is_called_off(volumes, ending):
    kube = volumes.kube
    async with volumes.running(upload):
        held = ["example.com/hold"] if ending == "claim terminating" else []
        await kube.claim("disk", annotations=ASKS, metadata={"finalizers": held})
        await volumes.kubelet.run(POD)
        await volumes.noted("disk", {names.POD_READY: "true"})
        if ending == "annotation removed":
            await kube.annotate(Claim, "disk", {names.UPLOAD_TARGET: None})
            await volumes.noted("disk", {names.POD_READY: "false"})
        else:
            await kube.delete(Claim, "disk")
        await all_gone(kube)


@pytest.mark.parametrize("outcome", [DONE, {"message": "Upload Complete"}, None], ids=["ours", "CDI's", "no message"])
async def test_an_upload_that_ended_while_the_controller_was_down_is_not_started_again(volumes, outcome):
    async with volumes.running(upload):
        await volumes.kube.claim("disk", annotations=ASKS)
        await volumes.kubelet.run(POD)
    await volumes.kubelet.finish(POD, outcome)
    async with volumes.running(upload):
        await volumes.noted("disk", phase("Succeeded"))
        await all_gone(volumes.kube)
    before = await volumes.versions(Claim, Pod, Service)
    async with volumes.running(upload) as manager:
        await idle(manager)
    assert await volumes.versions(Claim, Pod, Service) == before


async def test_the_older_spelling_of_success_counts_and_the_other_is_filled_in(volumes):
    await volumes.kube.claim("disk", annotations={**ASKS, names.LEGACY_UPLOAD_POD_PHASE: "Succeeded"})
    async with volumes.running(upload):
        await volumes.noted("disk", phase("Succeeded"))
    assert await volumes.kube.list(Pod) == []


async def test_a_retained_pod_stays_and_its_service_goes(volumes):
    async with volumes.running(upload):
        await volumes.kube.claim("disk", annotations={**ASKS, names.RETAIN_POD: "true"})
        await volumes.kubelet.finish(POD, DONE)
        await volumes.kube.gone(Service, POD)
    assert await volumes.kube.get(Pod, POD)


@pytest.mark.parametrize("kind", [Pod, Service])
async def test_a_strangers_object_of_the_same_name_is_left_alone(volumes, kind):
    kube, labels = volumes.kube, {"app": names.APP, names.ROLE_LABEL: names.UPLOAD_SERVER_ROLE}
    earlier = {"apiVersion": "v1", "kind": Claim.kind.name, "name": "disk", "uid": "another", "controller": True}
    marks = {"labels": labels, "metadata": {"ownerReferences": [earlier]}}
    fields = {"spec": {"ports": [{"port": 80}]}} if kind is Service else {}
    theirs = await (volumes.foreign_pod(POD, **marks) if kind is Pod else kube.create(kind, POD, **marks, **fields))
    await kube.claim("disk", annotations=ASKS)
    async with volumes.running(upload) as manager:
        event = await kube.event("disk", "ErrResourceExists", f"{kind.kind.name} {kube.namespace}/{POD}")
        assert event["type"] == "Warning"
        assert len(await kube.list(Pod)) == (kind is Pod)
        await kube.annotate(Claim, "disk", {names.UPLOAD_TARGET: None})
        if kind is not Service:
            await kube.gone(Service, POD)
        await idle(manager)
    assert await kube.get(kind, POD) == theirs


async def test_a_strangers_secret_of_the_same_name_is_neither_used_nor_touched(volumes):
    kube = volumes.kube
    theirs = await kube.create(Secret, POD)
    async with volumes.running(upload):
        await kube.claim("disk", annotations=ASKS)
        pod = await volumes.kubelet.released(POD)
        (ours,) = (each["secret"]["secretName"] for each in pod["spec"]["volumes"] if "secret" in each)
        assert "tls.key" in (await kube.get(Secret, ours))["data"]
        await volumes.kubelet.finish(POD, DONE)
        await kube.gone(Secret, ours)
    assert [each["metadata"] for each in await kube.list(Secret)] == [theirs["metadata"]]


async def test_a_secret_that_a_quota_refuses_is_named_and_made_once_there_is_room(volumes):
    kube = volumes.kube
    await volumes.quota({"secrets": "1"}, {"secrets": "1"})
    async with volumes.running(upload):
        await kube.claim("disk", annotations=ASKS)
        await kube.event("disk", "ErrExceededQuota", f"Secret {POD}")
        pod = await volumes.kubelet.released(POD)
        (name,) = (each["secret"]["secretName"] for each in pod["spec"]["volumes"] if "secret" in each)
        await volumes.kubelet.fail_to_mount(POD, f'secret "{name}" not found')
        await volumes.noted("disk", {f"{RUNNING}.reason": "ErrExceededQuota"})
        await kube.set_status(QUOTA, "quota", hard={"secrets": "1"}, used={"secrets": "0"})
        await kube.until(Secret, name)


async def test_long_and_dotted_names_work(volumes):
    claims = ["a.b", "x" * 63, "y" * 252 + "1", "y" * 252 + "2", "z" * 235 + "." + "z" * 17]
    async with volumes.running(upload):
        for name in claims:
            await volumes.kube.claim(name, annotations={**ASKS, names.REQUIRES_SCRATCH: "true"})
        for name in claims:
            claim = await volumes.noted(name, phase("Pending"))
            await volumes.kubelet.released(annotations(claim)[names.UPLOAD_POD_NAME])
    assert [len(await volumes.kube.list(kind)) for kind in (Pod, Service, Secret, Claim)] == [5, 5, 5, 10]


async def test_it_waits_for_a_consumer_unless_told_not_to(volumes):
    kube = volumes.kube
    await volumes.configure(featureGates=[names.HONOR_WAIT_FOR_FIRST_CONSUMER])
    claim = await kube.claim("disk", annotations=ASKS)
    about = {"kind": Claim.kind.name, "namespace": kube.namespace, "name": "disk", "uid": uid(claim)}
    await kube.create(Event, "waits", involvedObject=about, reason="WaitForFirstConsumer", message="no consumer yet")
    async with volumes.running(upload):
        await kube.claim("eager", annotations={**ASKS, names.BIND_IMMEDIATELY: "false"})
        await kube.until(Pod, "cdi-upload-eager")
        await volumes.noted("disk", {f"{names.BOUND_CONDITION}.message": "no consumer yet"})
        assert not await kube.get(Pod, POD)
        await kube.bind("disk")
        await kube.until(Pod, POD)


async def test_it_waits_for_a_pod_that_uses_the_claim(volumes):
    kube = volumes.kube
    await volumes.foreign_pod("machine", claim="disk")
    async with volumes.running(upload):
        await kube.claim("disk", annotations=ASKS)
        await kube.event("disk", "UploadTargetInUse", f"pod {kube.namespace}/machine using PersistentVolumeClaim disk")
        assert not await kube.get(Pod, POD)
        await kube.set_status(Pod, "machine", phase="Succeeded")
        await kube.until(Pod, POD)
        await volumes.noted("disk", {f"{RUNNING}.reason": ""})


async def test_a_ready_pod_is_replaced_when_it_is_given_more_room(volumes):
    kube, roomy = volumes.kube, await volumes.storage_class(allowVolumeExpansion=True)
    async with volumes.running(upload):
        await kube.claim("disk", annotations=ASKS, spec={"storageClassName": roomy}, bound=True)
        first = await volumes.kubelet.run(POD)
        await kube.patch(Claim, "disk", {"spec": size("3Gi")})
        assert job_of(await volumes.kubelet.replaced(first))["volume"]["requestedBytes"] == 3 << 30
        second = await volumes.kubelet.run(POD)
        await kube.annotate(Claim, "disk", {names.REQUIRES_SCRATCH: "true", names.SCRATCH_SIZE: str(1 << 30)})
        assert "disk-scratch" in str((await volumes.kubelet.replaced(second))["spec"]["volumes"])


@pytest.fixture
def worker_log(monkeypatch):
    """The lines that any worker's log holds. `reads` counts how often it was read."""

    class Log(list):
        reads = 0

    request, log = Client.request, Log()

    async def serve_logs(client, method, path, *arguments, **options):
        if not path.endswith("/log"):
            return await request(client, method, path, *arguments, **options)
        log.reads += 1
        return "".join(f"2030-01-01T00:00:00Z {json.dumps(line)}\n" for line in log).encode()

    monkeypatch.setattr(Client, "request", serve_logs)
    monkeypatch.setattr(upload, "_IN_FLIGHT_SECONDS", 0)
    return log


async def test_a_pod_that_converts_is_not_replaced_for_more_room_until_that_has_failed(volumes, worker_log):
    kube, roomy = volumes.kube, await volumes.storage_class(allowVolumeExpansion=True)
    worker_log.append({"progress": 100})
    async with volumes.running(upload) as manager:
        await kube.claim("disk", annotations=ASKS, spec={"storageClassName": roomy}, bound=True)
        busy = await volumes.kubelet.run(POD)
        await volumes.noted("disk", {names.POD_READY: "true"})
        await kube.patch(Claim, "disk", {"spec": size("3Gi")})
        await eventually(lambda: worker_log.reads)
        await idle(manager)
        assert uid(await kube.get(Pod, POD)) == uid(busy)
        worker_log.append({"message": "The upload failed: the image is too large"})
        await volumes.kubelet.replaced(busy)
        await volumes.noted("disk", {**phase("Pending"), names.UPLOAD_LAST_FAILURE: None})


async def test_a_pod_that_does_not_know_the_newest_client_authority_is_replaced(volumes, worker_log):
    bundle = f"{names.UPLOAD_CLIENT_SIGNER}-bundle"
    async with volumes.running(upload) as manager:
        await volumes.kube.claim("disk", annotations=ASKS, bound=True)
        first = await volumes.kubelet.run(POD)
        await volumes.noted("disk", {names.POD_READY: "true"})
        await volumes.home.delete(Secret, names.UPLOAD_CLIENT_SIGNER)
        await volumes.kube.claim("other", annotations=ASKS)  # It has a new authority made.
        second = await volumes.kubelet.replaced(first)
        await volumes.kubelet.run(POD)
        await volumes.noted("disk", {names.POD_READY: "true", names.UPLOAD_LAST_FAILURE: None})
        await idle(manager)
    assert uid(await volumes.kube.get(Pod, POD)) == uid(second)
    (secret,) = (each["secret"]["secretName"] for each in second["spec"]["volumes"] if "secret" in each)
    trusted = base64.b64decode((await volumes.kube.get(Secret, secret))["data"]["ca.crt"]).decode()
    assert trusted == (await volumes.home.get(ConfigMap, bundle))["data"]["ca-bundle.crt"]
    assert trusted.count("BEGIN") == 2


async def test_a_ready_pod_that_is_lost_leaves_a_warning_until_an_upload_succeeds(volumes):
    kube, kubelet = volumes.kube, volumes.kubelet

    async def lost(cause):
        await kube.until(Claim, "disk", lambda it: cause in annotations(it).get(names.UPLOAD_LAST_FAILURE, ""))

        async def warned():
            events = [each for each in await kube.list(Event) if each["reason"] == "UploadInterrupted"]
            told = [each for each in events if cause in each["message"] and each["type"] == "Warning"]
            return {each["involvedObject"]["kind"] for each in told} == {Claim.kind.name, DataVolume.kind.name}

        await eventually(warned)

    async with volumes.running(datavolume, upload):
        await volumes.data_volume("disk", {"upload": {}})
        await kube.bind("disk")
        pod = await kubelet.run(POD)
        await volumes.phase("disk", "UploadReady")
        await kube.delete(Pod, POD)
        await lost("The upload pod was deleted")
        await kubelet.replaced(pod)
        await kubelet.run(POD)
        await volumes.noted("disk", {names.POD_READY: "true"})
        killed = {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}
        await kubelet.report(POD, "Running", {"running": {}}, ready=True, restarts=1, last=killed)
        await lost("ran out of memory")
        await kubelet.finish(POD, DONE)
        await volumes.noted("disk", {**phase("Succeeded"), names.UPLOAD_LAST_FAILURE: None})


async def test_a_claim_that_cannot_be_written_says_so_and_goes_on_when_it_can(volumes):
    async with volumes.running(upload):
        await volumes.kube.claim("disk", annotations={**ASKS, "example.com/notes": "x" * 262_000})
        event = await volumes.kube.event("disk", "ErrUpdatingClaim", "Shorten its annotations")
        assert event["type"] == "Warning"
        await volumes.kube.annotate(Claim, "disk", {"example.com/notes": None})
        await volumes.kubelet.released(POD)


async def test_a_pod_whose_deadline_passed_is_replaced_and_is_no_success(volumes):
    async with volumes.running(upload):
        await volumes.kube.claim("disk", annotations=ASKS)
        pod = await volumes.kubelet.finish(POD, {"message": "Deadline Passed", "deadlinePassed": True})
        await volumes.kubelet.replaced(pod)
        await volumes.noted("disk", phase("Pending"))


async def test_an_evicted_pod_is_replaced_at_once_but_the_next_one_after_a_pause(volumes):
    async with volumes.running(upload) as manager:
        await volumes.kube.claim("disk", annotations=ASKS)
        await volumes.kube.until(Pod, POD)
        second = await volumes.kubelet.replaced(await volumes.kubelet.evict(POD, "The node was low on memory."))
        assert annotations(second)[names.POD_REPLACEMENTS] == "1"
        await volumes.kube.annotate(Pod, POD, {names.POD_REPLACEMENTS: "6"})  # A pause that outlasts any test.
        await volumes.kubelet.evict(POD, "The node was low again.")
        await volumes.noted("disk", {**phase("Failed"), f"{RUNNING}.message": "The node was low again."})
        await idle(manager)
        assert uid(await volumes.kube.get(Pod, POD)) == uid(second)


async def test_a_dry_run_creates_nothing(volumes, caplog):
    caplog.set_level("INFO", "cdi_async")
    await volumes.kube.claim("disk", annotations=ASKS)
    before = await volumes.versions(Claim, Pod, Service, Secret)
    mine = f"{volumes.kube.namespace}/{POD}"

    def announced():
        return {record.kind for record in caplog.records if getattr(record, "object", "") == mine}

    async with volumes.running(upload, dry_run=True):  # It is never idle: other tests' claims wait for pods too.
        await eventually(lambda: announced() == {"Pod", "Service", "Secret"})
    assert await volumes.versions(Claim, Pod, Service, Secret) == before
    assert await volumes.home.list(Secret) == []
