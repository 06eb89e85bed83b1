"""What users stored and started with the last release survives `helm upgrade` to the checkout."""

import json

import pytest

from cdi_async.installation import CRD_VERSION
from tests.e2e.harness.cluster import eventually, run
from tests.e2e.harness.disks import assert_holds, make_disk
from tests.e2e.harness.imports import Imports, backing, condition, http, pvc
from tests.e2e.harness.node import ROOT
from tests.e2e.harness.release import RELEASED, Release
from tests.e2e.harness.uploads import Uploads
from tests.e2e.harness.volumes import MIB

API = "cdi.kubevirt.io/v1beta1"


@pytest.fixture(scope="session")
def released_source(tmp_path_factory):
    source = tmp_path_factory.mktemp("released")
    archive = run("git", "-C", ROOT, "archive", RELEASED, check=False, text=False)
    if archive.returncode:
        pytest.fail(
            f"The release to upgrade from, commit {RELEASED[:7]}, cannot be read: {archive.stderr.decode().strip()}. "
            "Run this in a git clone; in a shallow one, run `git fetch --unshallow` first.",
            pytrace=False,
        )
    run("tar", "-x", "-C", source, stdin=archive.stdout, text=False)
    return source


@pytest.fixture
def released(released_source, release, node):
    """The last release in place of the shared installation, which the `cdi` fixture brings back by upgrading."""
    old = Release(node, node.build(released_source), released_source)
    # What an uninstall keeps would be the checkout's, and the upgrade would not have to make it.
    release.uninstall()
    node.kubectl("delete", "crds", "-l", CRD_VERSION, "--timeout=120s")
    node.kubectl("delete", "namespace", release.namespace, "--ignore-not-found", "--timeout=120s")
    old.install()
    return old


@pytest.fixture
def topology_class(node, namespace):
    """A StorageClass whose claims are bound only once a pod uses them."""
    name = f"topology-{namespace}"
    fields = {"provisioner": "kubernetes.io/no-provisioner", "volumeBindingMode": "WaitForFirstConsumer"}
    node.apply({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": name}, **fields})
    yield name
    node.kubectl("delete", "storageclass", name)


def bind_as_kubevirt_does(node, imports, namespace, claim):
    """A pod that uses the claim until it is bound."""
    confined = {
        "runAsUser": 107,
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    spec = {
        "containers": [{"name": "pause", "image": "localhost/pause:1", "securityContext": confined}],
        "volumes": [{"name": "disk", "persistentVolumeClaim": {"claimName": claim}}],
    }
    node.apply(imports.manifest("Pod", "consumer", spec=spec))
    node.wait("pvc", claim, namespace, ".status.phase", "Bound")
    node.kubectl("delete", "pod", "consumer", "-n", namespace, "--wait=false")


def identities(node, *namespaces):
    kinds = "persistentvolumeclaims,datavolumes,datasources,dataimportcrons"
    found = (each for namespace in namespaces for each in node.list(kinds, "-n", namespace))
    return {(each["kind"], each["metadata"]["name"], each["metadata"]["uid"]) for each in found}


def test_an_upgrade_from_the_last_release_keeps_every_disk_and_finishes_all_work(
    released_source, released, release, node, namespace, other_namespace, topology_class, volumes, web, tmp_path
):
    images, tenant = (Imports(release, each, volumes) for each in (namespace, other_namespace))
    uploads = Uploads(release, namespace)
    files, disks = {}, {}
    for seed, name in enumerate(("finished", "running", "uploaded", "unconsumed", "golden", "next-golden", "streamed")):
        files[name], disks[name] = make_disk(tmp_path, mib=16 if name == "running" else 4, seed=seed)

    def served(name, folder=namespace):
        return http(web.put(f"{folder}/{name}", files[name].read_bytes()))

    def offered():
        status = (images.get("golden", "datasource") or {}).get("status", {})
        return condition({"status": status}, "Ready").get("status") == "True" and status["source"]["pvc"]["name"]

    def phase(imports, name):
        return imports.get(name).get("status", {}).get("phase")

    # With the last release: what is finished, and what waits for its user.
    storage = images.claim_spec(mib=4, storage_class=f"cron-{namespace}")
    del storage["selector"]  # Each version takes another volume of the class.
    template = {"spec": {"source": served("golden"), "storage": storage}}
    cron = {"schedule": "@every 24h", "managedDataSource": "golden", "template": template}
    streamed = images.data_volume("streamed", {"upload": {}}, mib=4)
    node.apply(
        streamed,
        images.data_volume("finished", served("finished"), mib=4),
        images.data_volume("finished-device", served("finished"), mode="Block", mib=4),
        images.data_volume("uploaded", {"upload": {}}, mib=4),
        images.data_volume("unconsumed", served("unconsumed"), mib=4, storage_class=topology_class),
        images.manifest("DataImportCron", "golden", API, spec=cron),
    )
    images.succeed("finished", "finished-device")
    golden = eventually(offered, "the cron's first import", 150)
    stored = {name: volumes.read(namespace, name) for name in ("finished", "finished-device", golden)}
    for name, disk in zip(stored, ("finished", "finished", "golden"), strict=True):
        assert_holds(stored[name], disks[disk])
    for name in ("uploaded", "streamed"):
        uploads.wait_until_ready(name)

    # An import that is under way. It is frozen, so that it outlasts the upgrade however long that takes.
    node.apply(images.data_volume("running", served("running", f"slow/{namespace}")))
    images.until("running", lambda volume: "%" in volume.get("status", {}).get("progress", ""), "to show progress")
    importer = images.get("importer-running", "pod")
    images.kill(importer, "SIGSTOP")

    # A tenant's clones: one lacks only its volume, one its source, and one has a token for a DataSource not yet Ready.
    node.apply(images.manifest("DataSource", "linux", API, spec={"source": pvc(namespace, "running")}))
    images.until("linux", lambda it: condition(it, "Ready").get("status") == "False", "to be seen", kind="datasource")
    for where, role in ((other_namespace, "edit"), (namespace, "cdi.kubevirt.io:clone-sourcer")):
        node.kubectl("create", "rolebinding", "alice", "-n", where, f"--clusterrole={role}", "--user=alice")
    late_class = f"late-{namespace}"
    unbound = storage | {"storageClassName": late_class, "resources": {"requests": {"storage": "8Mi"}}}
    reference = {"sourceRef": {"kind": "DataSource", "namespace": namespace, "name": "linux"}}
    clones = [
        tenant.manifest("DataVolume", "unbound", API, spec={"source": pvc(namespace, "finished"), "pvc": unbound}),
        tenant.data_volume("early", pvc(namespace, "running")),
        tenant.manifest("DataVolume", "referring", API, spec={**reference, "storage": tenant.claim_spec()}),
    ]
    node.kubectl(
        "create", "--as=alice", "-f", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": clones})
    )
    eventually(lambda: tenant.get("unbound", "pvc"), "the claim of the clone that lacks a volume")
    eventually(
        lambda: all(condition(tenant.get(name), "Bound") for name in ("early", "referring")), "the clones to wait"
    )

    waiting = {"running": "ImportInProgress", "uploaded": "UploadReady", "unconsumed": "WaitForFirstConsumer"}
    eventually(lambda: {name: phase(images, name) for name in waiting} == waiting, f"the phases {waiting}")
    upload_token = uploads.token("uploaded")
    before = identities(node, namespace, other_namespace)

    def only_the_checkout_runs():
        # An old upload proxy may stay on to finish its uploads, but it takes no new ones.
        staying = (pod for pod in release.pods() if "deletionTimestamp" not in pod["metadata"])
        return {pod["spec"]["containers"][0]["image"] for pod in staying} == {release.image}

    with uploads.streaming("streamed") as body:
        body.write(disks["streamed"][: 2 * MIB])
        eventually(lambda: "disk.img" in node.run("ls", "-A", volumes.path(backing(streamed))).stdout, "the upload")
        release.upgrade_reusing_values()
        eventually(only_the_checkout_runs, "every component to be replaced")
        assert {name: phase(images, name) for name in waiting} == waiting
        assert "Succeeded" not in {phase(tenant, name) for name in ("unbound", "early", "referring")}
        # The new controller has been at work once this upload is on record.
        uploads.send("uploaded", files["uploaded"], token=upload_token)
        body.write(disks["streamed"][2 * MIB :])

    # The others get what they waited for.
    assert importer["spec"]["containers"][0]["image"] == released.image
    assert images.get("importer-running", "pod")["metadata"]["uid"] == importer["metadata"]["uid"]
    assert images.get("unconsumed", "pvc")["status"]["phase"] == "Pending"
    assert offered() == golden
    images.kill(importer, "SIGCONT")
    volumes.add(mib=16, storage_class=late_class)
    volumes.add(mib=16, storage_class=storage["storageClassName"])
    bind_as_kubevirt_does(node, images, namespace, "unconsumed")
    web.put(f"{namespace}/golden", files["next-golden"].read_bytes())
    node.kubectl("annotate", "dataimportcron/golden", "-n", namespace, "cdi.kubevirt.io/storage.import.nextCronTime-")

    for name in (*waiting, "streamed"):
        images.holds(name, disks[name])
    for name, source in {"unbound": "finished", "early": "running", "referring": "running"}.items():
        tenant.holds(name, disks[source])
    eventually(lambda: offered() not in (False, golden), "the cron to offer the next version", 150)
    images.holds(offered(), disks["next-golden"])

    assert before <= identities(node, namespace, other_namespace)
    for name, content in stored.items():
        assert phase(images, name) == "Succeeded"
        assert_holds(now := volumes.read(namespace, name), content)
        assert len(now) == len(content)
    assert len(web.requests(f"{namespace}/finished")) == 2, "a finished disk was imported again"
    eventually(lambda: not (images.names("pods") or tenant.names("pods")), "the workers of both versions to go")
