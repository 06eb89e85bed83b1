"""Installing, repairing, upgrading and removing cdi-async."""

import json

import pytest

from cdi_async.version import __version__
from tests.e2e.harness.cluster import CommandError, eventually
from tests.e2e.harness.disks import assert_holds, make_disk
from tests.e2e.harness.imports import http
from tests.e2e.harness.volumes import MIB

NEXT_VERSION = "99.0.0"
OURS_CLUSTER_WIDE = "apiservices,mutatingwebhookconfigurations,validatingwebhookconfigurations"


def test_helm_returns_once_everything_is_deployed(cdi, cluster):
    status = cluster.get("cdi", "cdi")["status"]
    assert (status["phase"], status["observedVersion"]) == ("Deployed", __version__)
    assert cluster.get("cdiconfig", "config")["status"]["filesystemOverhead"]
    assert "uploadtokenrequests" in cluster.kubectl("api-resources", "--api-group", "upload.cdi.kubevirt.io")
    containers = [container for pod in cdi.pods() for container in pod["status"]["containerStatuses"]]
    assert sorted((each["name"], each["ready"], each["restartCount"]) for each in containers) == [
        (name, True, 0) for name in ("cdi-apiserver", "cdi-deployment", "cdi-operator", "cdi-uploadproxy")
    ]
    # The pods would pass in a `restricted` namespace.
    label = "pod-security.kubernetes.io/enforce=restricted"
    assert cluster.run("kubectl", "label", "namespace", cdi.namespace, label, "--dry-run=server").stderr == ""


def test_drift_is_repaired(cdi, cluster, uploads):
    cluster.kubectl("delete", "-n", cdi.namespace, "service/cdi-api", "secret/cdi-apiserver-server-cert")
    cluster.kubectl("delete", "apiservice/v1beta1.upload.cdi.kubevirt.io", "clusterrolebinding/cdi-apiserver")
    cluster.kubectl("scale", "-n", cdi.namespace, "deployment/cdi-uploadproxy", "--replicas=0")

    def works():
        try:
            return uploads.token("disk") and uploads.proxy_is_trusted()
        except CommandError:
            return False

    eventually(works, "tokens and the proxy to work again")
    cluster.kubectl("wait", "cdi/cdi", "--for=condition=Degraded=false", "--timeout=90s")


def test_a_component_that_cannot_start_is_named_with_the_reason(cdi, cluster):
    patch = {"spec": {"template": {"spec": {"nodeSelector": {"no-such": "node"}}}}}
    entry = {
        "resourceType": "Deployment",
        "resourceName": "cdi-uploadproxy",
        "type": "merge",
        "patch": json.dumps(patch),
    }
    values = {"cdi": {"spec": {"customizeComponents": {"patches": [entry]}}}, "hooks": {"timeoutSeconds": 5}}
    with pytest.raises(CommandError):
        cdi.install(values)
    log = cluster.kubectl("logs", "-n", cdi.namespace, "job/cdi-async-deploy")
    assert "Deployment cdi-uploadproxy is not ready" in log
    assert "Unschedulable" in log


def test_an_upgrade_renews_the_crds_and_spares_a_running_upload(cdi, node, namespace, volumes, uploads, tmp_path):
    _, content = make_disk(tmp_path)
    volumes.add()
    uploads.create_claim("disk")
    uploads.wait_until_ready("disk")
    worker = node.get("pod", "cdi-upload-disk", namespace)["metadata"]["uid"]
    image = node.build_version(NEXT_VERSION)
    try:
        with uploads.streaming("disk") as body:
            body.write(content[: 4 * MIB])
            cdi.install(image=image)
            assert node.get("pod", "cdi-upload-disk", namespace)["metadata"]["uid"] == worker
            body.write(content[4 * MIB :])
        uploads.wait_until_done("disk")
        assert_holds(volumes.read(namespace, "disk"), content)

        assert node.get("cdi", "cdi")["status"]["observedVersion"] == NEXT_VERSION
        for deployment in node.list("deployments", "-n", cdi.namespace):
            assert deployment["spec"]["template"]["spec"]["containers"][0]["image"] == image
        crds = node.list("crds", "-l", f"operator.cdi.kubevirt.io/cdiAsyncVersion={NEXT_VERSION}")
        assert "datavolumes.cdi.kubevirt.io" in [crd["metadata"]["name"] for crd in crds]
    finally:
        # Going back is refused, and an older operator leaves newer CRDs alone.
        cdi.uninstall()
        node.kubectl("label", "crds", "--all", "operator.cdi.kubevirt.io/cdiAsyncVersion-")


def test_uninstalling_keeps_volumes_and_a_reinstall_picks_them_up(
    cdi, cluster, imports, namespace, volumes, uploads, web, tmp_path
):
    disk, content = make_disk(tmp_path)
    for name in ("filled", "waiting"):
        volumes.add()
        uploads.create_claim(name)
    uploads.send("filled", disk)
    uploads.wait_until_ready("waiting")
    cluster.apply(imports.data_volume("finished", http(web.put(f"{namespace}/disk", disk))))
    imports.holds("finished", content)

    def identities():
        return [imports.get("finished", kind)["metadata"]["uid"] for kind in ("datavolume", "pvc")]

    def assert_untouched():
        assert identities() == before
        assert imports.get("finished")["status"]["phase"] == "Succeeded"
        assert_holds(volumes.read(namespace, "finished"), content)
        assert len(web.requests(f"{namespace}/disk")) == 1
        assert "importer-finished" not in imports.names("pods")

    def wait_for_the_controller():
        eventually(lambda: cluster.get("pod", "cdi-upload-waiting", namespace), "the upload server to come back")
        cluster.kubectl("wait", "-n", namespace, "pod/cdi-upload-waiting", "--for=condition=Ready", "--timeout=90s")

    before = identities()

    cluster.patch("cdi", "cdi", {"spec": {"uninstallStrategy": "BlockUninstallIfWorkloadsExist"}})
    blocked = ("kubectl", "delete", "cdi", "cdi", "--dry-run=server")
    eventually(lambda: "DataVolumes present" in cluster.run(*blocked, check=False).stderr, "the guard to refuse")
    cluster.patch("cdi", "cdi", {"spec": {"uninstallStrategy": None}})

    resource = cluster.get("cdi", "cdi")
    eventually(lambda: not cluster.run(*blocked, check=False).returncode, "the guard to go")
    cluster.kubectl("delete", "cdi", "cdi", "--timeout=120s")
    eventually(lambda: not cluster.list("pods", "-n", namespace), "the worker pods to go")
    assert_untouched()
    kept = {key: value for key, value in resource["metadata"].items() if key in ("name", "labels", "annotations")}
    cluster.apply({key: resource[key] for key in ("apiVersion", "kind", "spec")} | {"metadata": kept})
    wait_for_the_controller()
    assert_untouched()

    cdi.uninstall()
    assert not cluster.list(OURS_CLUSTER_WIDE, "-l", "cdi.kubevirt.io")
    assert not cluster.list("cdis")
    eventually(lambda: not cluster.list("pods", "-n", namespace), "the worker pods to go")
    cluster.kubectl("delete", "namespace", cdi.namespace, "--timeout=120s")
    eventually(lambda: not cluster.list("clusterroles,clusterrolebindings", "-l", "cdi.kubevirt.io"), "the roles to go")
    assert_untouched()

    cdi.install()
    wait_for_the_controller()
    uploads.send("waiting", disk)
    assert_untouched()
    assert not cluster.get("pod", "cdi-upload-filled", namespace)
    for name in ("filled", "waiting"):
        assert_holds(volumes.read(namespace, name), content)
