"""Copies between real pods. The node has no CSI driver, so the other strategies are in tests/integration."""

import json
import uuid

import pytest

from tests.e2e.harness.cluster import eventually
from tests.e2e.harness.disks import assert_holds, make_disk
from tests.e2e.harness.imports import Imports, condition, container_disk, http, pvc
from tests.e2e.harness.volumes import MIB

API = "cdi.kubevirt.io/v1beta1"
RESTRICTED = {"pod-security.kubernetes.io/enforce": "restricted"}


@pytest.fixture
def tenant(cdi, node, volumes):
    """A second namespace, in which the user `alice` may edit."""
    name = f"e2e-{uuid.uuid4().hex[:8]}"
    node.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": RESTRICTED}})
    node.kubectl("create", "rolebinding", "alice", "-n", name, "--clusterrole=edit", "--user=alice")
    tenant = Imports(cdi, name, volumes)
    tenant.namespace = name
    yield tenant
    node.kubectl("delete", "namespace", name, "--wait=false")


def sizeless(volume):
    del volume["spec"]["storage"]["resources"]
    return volume


def as_alice(node, manifest):
    return node.run("kubectl", "create", "--as=alice", "-f", "-", stdin=json.dumps(manifest), check=False)


def let_alice_clone(node, namespace):
    node.kubectl(
        "create", "rolebinding", "clone", "-n", namespace, "--clusterrole=cdi.kubevirt.io:clone-sourcer", "--user=alice"
    )


def nothing_is_left(node, *namespaces):
    def is_clean(namespace):
        found = node.list("pods,secrets,datavolumes,persistentvolumeclaims", "-n", namespace)
        held = [name for each in found for name in each["metadata"].get("finalizers", ()) if name.startswith("cdi.")]
        return not held and all(each["kind"] not in ("Pod", "Secret") for each in found)

    eventually(lambda: all(map(is_clean, namespaces)), "the clones' pods, Secrets and finalizers to go")


def test_every_pair_of_volume_modes_and_a_source_that_stays_as_it_was(imports, node, namespace, volumes, web, tmp_path):
    path, content = make_disk(tmp_path, "qcow2")
    source = http(web.put("modes.qcow2", path))
    node.apply(
        imports.data_volume("file", source, mib=8),
        imports.data_volume("device", source, mode="Block", mib=8, volume_mib=8),
        imports.data_volume("file-to-file", pvc(namespace, "file"), mib=12),
        sizeless(imports.data_volume("file-to-device", pvc(namespace, "file"), mode="Block", mib=8)),
        sizeless(imports.data_volume("device-to-file", pvc(namespace, "device"), mib=8)),
        imports.data_volume("device-to-device", pvc(namespace, "device"), mode="Block", mib=8),
        imports.data_volume("small", pvc(namespace, "device"), mib=4),
    )
    imports.succeed("file")
    root = node.get("pv", imports.get("file", "pvc")["spec"]["volumeName"])["spec"]["local"]["path"]

    def listing():
        return node.run("find", root, "-printf", "%p %m %U %G %s %T@ %C@\n").stdout

    before = listing()
    for name in ("file-to-device", "device-to-file", "device-to-device"):
        imports.holds(name, content)
    imports.succeed("file-to-file")
    assert volumes.read(namespace, "file-to-file") == volumes.read(namespace, "file")
    assert listing() == before
    assert imports.get("file-to-device", "pvc")["spec"]["resources"]["requests"]["storage"] == str(8 * MIB)
    assert imports.get("device-to-file", "pvc")["spec"]["resources"]["requests"]["storage"] == "8891925"
    assert imports.get("file-to-file")["metadata"]["annotations"]["cdi.kubevirt.io/cloneType"] == "copy"
    imports.says("small", "CloneValidationFailed", "Raise the DataVolume's size to 8Mi", type_="Bound")
    assert not imports.get("small", "pvc")
    assert not [text for _, text in imports.events("device-to-file") if "Secret" in text]
    nothing_is_left(node, namespace)


def test_twenty_clones_into_another_namespace_by_a_user_who_was_given_the_right(
    imports, tenant, node, namespace, volumes, web, tmp_path
):
    path, content = make_disk(tmp_path, mib=4)
    node.apply(imports.data_volume("golden", http(web.put("golden.raw", path)), mib=4))
    clones = [tenant.data_volume(f"vm-{index}", pvc(namespace, "golden"), mib=4) for index in range(20)]
    refused = as_alice(node, clones[0])
    assert f"User alice has insufficient permissions in clone source namespace {namespace}" in refused.stderr

    let_alice_clone(node, namespace)
    created = as_alice(node, {"apiVersion": "v1", "kind": "List", "items": clones})
    assert not created.returncode, created.stderr
    tenant.succeed(*(f"vm-{index}" for index in range(20)), timeout=300)
    for index in range(20):
        assert_holds(volumes.read(tenant.namespace, f"vm-{index}"), content)
    nothing_is_left(node, namespace, tenant.namespace)


def test_clones_follow_a_cron_through_its_data_source(imports, tenant, node, namespace, registry, tmp_path):
    old, new = (make_disk(tmp_path, mib=4, seed=seed)[1] for seed in (1, 2))
    imports.configure(config={"insecureRegistries": [registry.plain]})
    let_alice_clone(node, namespace)

    def clone(name):
        volume = sizeless(tenant.data_volume(name, None, mib=4))
        volume["spec"]["sourceRef"] = {"kind": "DataSource", "namespace": namespace, "name": "linux"}
        del volume["spec"]["source"]
        created = as_alice(node, volume)
        assert not created.returncode, created.stderr

    def current_import():
        data_source = imports.get("linux", "datasource")
        return condition(data_source, "Ready").get("status") == "True" and data_source["status"]["source"]["pvc"]

    clone("first")
    tenant.says("first", "DataSourceNotFound", f"{namespace}/linux", type_="Bound")
    pin = "cdi.kubevirt.io/storage.clone.source"
    node.kubectl("annotate", "--as=alice", "-n", tenant.namespace, "datavolume/first", f"{pin}=pvc {namespace}/private")
    eventually(lambda: pin not in tenant.get("first")["metadata"]["annotations"], "the tenant's pin to be dropped")
    registry.push("golden:latest", old)
    storage_class = f"cron-{namespace}"
    storage, _ = (imports.claim_spec(mib=4, storage_class=storage_class) for _ in range(2))
    del storage["selector"]
    template = {"spec": {"source": container_disk(f"{registry.plain}/golden:latest"), "storage": storage}}
    spec = {"schedule": "@every 5s", "managedDataSource": "linux", "template": template}
    node.apply(imports.manifest("DataImportCron", "linux", API, spec=spec))
    tenant.holds("first", old)

    before = current_import()
    registry.push("golden:latest", new)
    eventually(lambda: current_import() not in (False, before), "the DataSource to move", 150)
    clone("second")
    tenant.holds("second", new)
    tenant.holds("first", old)
