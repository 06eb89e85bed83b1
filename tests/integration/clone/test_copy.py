import base64

from cryptography import x509

from cdi_async.api import names
from cdi_async.api.core import Pod, Secret
from cdi_async.api.datasource import DataSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.clone import concurrency
from tests.support.clones import CLONED, pvc, storage
from tests.support.kube import annotations, condition, idle
from tests.support.volumes import QUOTA, job_of, size, uid
from tests.support.waiting import eventually

SERVER = "cdi-upload-copy"
PREFERENCE = {"instancetype.kubevirt.io/default-preference": "linux"}


def certificate(secret):
    return x509.load_pem_x509_certificate(base64.b64decode(secret["data"]["tls.crt"]))


def requested(claim):
    return claim["spec"]["resources"]["requests"]["storage"]


async def running_says(kube, name, reason, text=""):
    def holds(volume):
        return condition(volume, "Running")["reason"] == reason and text in condition(volume, "Running")["message"]

    return await kube.until(DataVolume, name, holds)


async def test_a_copy_from_start_to_end(clones, caplog):
    kube, volumes = clones.kube, clones.volumes
    golden = await kube.claim("golden", bound=True, labels=PREFERENCE)
    async with clones.running():
        await volumes.data_volume("copy", pvc(kube))
        name = await clones.start_server("copy")
        sender, server = await kube.until(Pod, name), await kube.get(Pod, SERVER)
        assert (await kube.get(DataVolume, "copy"))["status"]["phase"] != "CloneInProgress"
        assert sender["spec"]["volumes"][0]["persistentVolumeClaim"] == {"claimName": "golden", "readOnly": True}
        assert sender["spec"]["containers"][0]["volumeMounts"][0]["readOnly"]
        assert "fsGroup" not in sender["spec"]["securityContext"]

        theirs, ours = certificate(await kube.until(Secret, name)), certificate(await kube.get(Secret, SERVER))
        hosts = ours.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        claim = await kube.get(Claim, "copy")
        assert hosts.get_values_for_type(x509.DNSName) == [job_of(sender)["serverName"]]
        assert theirs.subject.rfc4514_string() == f"CN={job_of(server)['clientName']}"
        assert all(uid(claim) in each for each in (job_of(sender)["serverName"], job_of(server)["clientName"]))
        assert job_of(sender)["host"] == "192.0.2.1"

        await volumes.kubelet.run(name)
        await volumes.phase("copy", "CloneInProgress")
        await volumes.kubelet.finish(name, CLONED)
        await volumes.kubelet.finish(SERVER, CLONED)
        volume = await volumes.phase("copy", "Succeeded")
        await kube.event("copy", "CloneSucceeded", f"cloned from {kube.namespace}/golden into {kube.namespace}/copy")
        await kube.event("copy", "NoPopulator", "no StorageClass with a CSI driver")
        await clones.nothing_is_left()
        await volumes.until_a_restart_would_write_nothing(clones.running, caplog)
    for item in (volume, claim):
        assert annotations(item)[names.CLONE_TYPE] == "copy"
        assert annotations(item)[names.CLONE_FALLBACK_REASON] == "In tree storage class does not support snapshot/clone"
        assert PREFERENCE.items() <= item["metadata"]["labels"].items()
    assert volume["status"]["progress"] == "100.0%"
    assert await kube.get(Claim, "golden") == golden


async def test_a_source_is_waited_for_and_named_until_it_can_be_read(clones):
    kube, volumes = clones.kube, clones.volumes
    name = "a." + "b" * 251
    async with clones.running():
        await volumes.data_volume(name, None, sourceRef={"kind": "DataSource", "name": "linux"})
        await volumes.data_volume("direct", pvc(kube))
        await volumes.says(name, "Bound", "DataSourceNotFound", "linux")
        await kube.create(DataSource, "linux", spec={"source": pvc(kube)})
        for type_ in ("Bound", "Ready"):
            await volumes.says(name, type_, "CloneWithoutSource", "The source pvc golden doesn't exist")
        await volumes.says("direct", "Bound", "CloneWithoutSource", "The source pvc golden doesn't exist")
        await volumes.data_volume("golden", {"blank": {}})
        await kube.bind("golden")
        await volumes.says("direct", "Bound", "CloneSourceNotReady", "phase ImportScheduled")
        await volumes.says(name, "Bound", "DataSourceNotReady", "phase ImportScheduled")
        await kube.delete(DataVolume, "direct")

        await volumes.foreign_pod("guest", "golden")
        await kube.annotate(Claim, "golden", {names.POD_PHASE: "Succeeded"})
        waiting = await volumes.says(name, "Bound", "CloneSourceInUse", f"pod {kube.namespace}/guest using")
        assert waiting["status"]["phase"] == "CloneScheduled"
        assert annotations(waiting)[names.CLONE_SOURCE] == f"pvc {kube.namespace}/golden"
        assert not await kube.get(Claim, name)

        await kube.patch(DataSource, "linux", {"spec": {"source": pvc(kube, "later")}})
        await kube.delete(Pod, "guest")
        sender = await clones.copy(name, kube)
        await volumes.phase(name, "Succeeded")
    assert sender["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"] == "golden"


async def test_sizes_are_measured_when_they_must_be(clones):
    kube, volumes = clones.kube, clones.volumes
    golden = await kube.claim("golden", size="5Gi", bound=True)
    await kube.claim("device", spec={"volumeMode": "Block"}, bound=True)
    await kube.claim("files", annotations={names.CONTENT_TYPE: "archive"}, bound=True)
    async with clones.running():
        await volumes.data_volume("from-device", pvc(kube, "device"), storage=storage())
        await volumes.data_volume("tight", pvc(kube, "device"), pvc=storage("512Mi"))
        await volumes.data_volume("disk", pvc(kube, "files"))
        await volumes.data_volume("sizeless", pvc(kube), storage=storage(volumeMode="Block"))
        await volumes.data_volume("small", pvc(kube), storage=storage("1Gi"))
        assert requested(await kube.until(Claim, "from-device")) == "1138166334"
        await volumes.says("tight", "Bound", "CloneValidationFailed", "Raise the DataVolume's size to 1086Mi")
        await volumes.says("disk", "Bound", "CloneValidationFailed", "Source contentType (archive)")

        async def measured():
            outcome = {"result": "complete", "diskBytes": 2**31}
            await volumes.kubelet.finish_if_there(f"size-detection-{uid(golden)}", outcome)
            both = [await kube.get(DataVolume, name) for name in ("sizeless", "small")]
            return all(names.CLONE_DISK_SIZE in annotations(volume) for volume in both)

        await eventually(measured)
        assert requested(await kube.until(Claim, "sizeless")) == str(2**31)
        await volumes.says("small", "Bound", "ErrIncompatiblePVC", "Raise the DataVolume's size to 2Gi")
        await kube.gone(Pod, f"size-detection-{uid(golden)}")
        assert not await kube.get(Claim, "small")
        await kube.patch(DataVolume, "small", {"spec": {"storage": size("2Gi")}})
        await kube.until(Claim, "small")


async def test_the_pods_that_read_the_source_are_retained_on_request(clones):
    kube, volumes = clones.kube, clones.volumes
    golden, retain = await kube.claim("golden", bound=True), {names.RETAIN_POD: "true"}
    async with clones.running() as manager:
        volume = await volumes.data_volume("copy", pvc(kube), storage=storage(), annotations=retain)
        measuring = f"size-detection-{uid(golden)}-{uid(volume)[:8]}"
        await volumes.kubelet.finish(measuring, {"result": "complete", "diskBytes": 2**20})
        sender = await clones.copy("copy", kube)
        await volumes.phase("copy", "Succeeded")
        await idle(manager)
    kept = {pod["metadata"]["name"] for pod in await kube.list(Pod) if "deletionTimestamp" not in pod["metadata"]}
    assert kept == {measuring, sender["metadata"]["name"], SERVER}


async def test_a_source_that_cannot_be_mounted_for_measuring_says_so(clones):
    kube, volumes = clones.kube, clones.volumes
    golden = await kube.claim("golden", bound=True)
    async with clones.running():
        await volumes.data_volume("sizeless", pvc(kube), storage=storage(volumeMode="Block"))
        pod = await kube.until(Pod, f"size-detection-{uid(golden)}")
        await volumes.kubelet.fail_to_mount(pod["metadata"]["name"], "Multi-Attach error", lasting=True)
        await volumes.says("sizeless", "Bound", "FailedMount", "is measuring the source's disk. Multi-Attach error")


async def test_the_source_pod_is_replaced_when_it_fails_or_its_target_or_a_writer_interrupts(clones):
    kube, volumes = clones.kube, clones.volumes
    await kube.claim("golden", bound=True)
    async with clones.running():
        await volumes.data_volume("copy", pvc(kube))
        name = await clones.start_server("copy")
        first = await kube.until(Pod, name)
        ended = {"exitCode": 1, "reason": "Error", "message": '{"result": "retry", "message": "Cannot read disk.img"}'}
        await volumes.kubelet.report(name, "Failed", {"terminated": ended})
        await kube.event("copy", "Error", f"Source pod {kube.namespace}/{name}: Cannot read disk.img")
        second = await volumes.kubelet.replaced(first)
        await kube.until(DataVolume, "copy", lambda it: it["status"]["restartCount"] == 1)

        await kube.set_status(Pod, SERVER, podIP="192.0.2.2", podIPs=[{"ip": "192.0.2.2"}])
        assert job_of(await volumes.kubelet.replaced(second))["host"] == "192.0.2.2"

        await volumes.kubelet.run(name)
        await volumes.foreign_pod("guest", "golden")
        await kube.annotate(Claim, "copy", {"wake": "up"})  # No watch reports a stranger's pod.
        await running_says(kube, "copy", "CloneSourceInUse", "guest")
        await kube.gone(Pod, name)
        await kube.gone(Secret, name)


async def test_copies_take_turns_and_the_younger_gives_way_when_there_is_no_room(clones, monkeypatch):
    monkeypatch.setattr(concurrency, "AT_ONCE", 2)
    monkeypatch.setattr(concurrency, "GIVING_WAY_SECONDS", 600)
    kube, volumes = clones.kube, clones.volumes
    no_room = [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "Insufficient cpu"}]
    await kube.claim("golden", bound=True)
    async with clones.running():
        senders = []
        for name in ("a", "b"):
            await volumes.data_volume(name, pvc(kube))
            senders.append(await clones.start_server(name))
        await volumes.data_volume("c", pvc(kube))
        await running_says(kube, "c", "CloneQueued", "in line")
        assert not await kube.get(Pod, "cdi-upload-c")

        for name in senders:
            await kube.until(Pod, name)
            await kube.set_status(Pod, name, conditions=no_room)
        await running_says(kube, "b", "CloneQueued", "an older clone goes first")
        await kube.gone(Pod, "cdi-upload-b")
        await kube.gone(Pod, senders[1])
        await running_says(kube, "a", "Unschedulable", "Insufficient cpu")
        await volumes.kubelet.finish("cdi-upload-a", CLONED)
        await kube.until(Pod, "cdi-upload-c")


async def test_a_source_pod_without_its_secret_says_the_real_cause(clones):
    kube, volumes = clones.kube, clones.volumes
    await kube.claim("golden", bound=True)
    await volumes.quota({"secrets": "1"}, {"secrets": "0"})
    async with clones.running():
        await volumes.data_volume("copy", pvc(kube))
        name = await clones.start_server("copy")
        await kube.event("copy", "ErrExceededQuota", f"Secret {name}")
        await kube.delete(QUOTA, "quota")
        await kube.until(Secret, name)


async def test_a_bare_claim_can_ask_for_a_copy_within_its_namespace(clones):
    kube = clones.kube
    await kube.claim("golden", bound=True)
    async with clones.running():
        await kube.claim("copy", annotations={names.CLONE_REQUEST: f"{kube.namespace}/golden"})
        await kube.claim("odd", annotations={names.CLONE_REQUEST: "golden"})
        await clones.copy("copy", kube)
        await kube.event("odd", "CloneValidationFailed", "<namespace>/<name>")
        await clones.nothing_is_left()
