"""DataVolumes that decline populators, on dynamically provisioned volumes of two nodes."""

import pytest

from tests.e2e.harness.cluster import eventually
from tests.e2e.harness.disks import make_disk
from tests.e2e.harness.imports import http, pvc
from tests.e2e.harness.pods import Consumer, pod_with_claim
from tests.e2e.harness.volumes import IMMEDIATE, SELECTED_NODE, WAITING

DIRECT = {"cdi.kubevirt.io/storage.usePopulator": "false"}
MODES = {"file": "Filesystem", "device": "Block"}


@pytest.fixture
def volumes(dynamic_volumes):
    return dynamic_volumes


def test_an_import_on_an_immediate_class_and_its_volume_goes_with_it(imports, node, namespace, volumes, web, tmp_path):
    path, content = make_disk(tmp_path, "qcow2")
    source = http(web.put(f"{namespace}/disk", path))
    foreign = {"dataSourceRef": {"apiGroup": "example.test", "kind": "Backup", "name": "monday"}}
    node.apply(
        imports.manifest(
            "PersistentVolumeClaim", "foreign", spec=imports.claim_spec(storage_class=IMMEDIATE) | foreign
        ),
        *(
            imports.data_volume(name, source, mode=mode, storage_class=IMMEDIATE, annotations=DIRECT)
            for name, mode in MODES.items()
        ),
    )
    for name in MODES:
        imports.holds(name, content)
        assert "dataSourceRef" not in imports.get(name, "pvc")["spec"]
    imports.leaves_only("foreign", *MODES)
    eventually(lambda: volumes.claims(namespace) == sorted(MODES), "only the DataVolumes to have volumes")

    deleted = imports.get("file", "pvc")["spec"]["volumeName"]
    assert volumes.has_data(deleted)
    node.kubectl("delete", "datavolume", "file", "-n", namespace)
    eventually(lambda: volumes.claims(namespace) == ["device"], "the released volume to go")
    assert not volumes.has_data(deleted)


def test_an_import_waits_for_its_consumer_and_follows_it(
    cdi, imports, node, second_node, namespace, volumes, web, tmp_path
):
    path, content = make_disk(tmp_path, "vmdk")  # It needs scratch space, which must come on the same node.
    source = http(web.put(f"{namespace}/disk", path))
    node.apply(imports.data_volume("disk", source, storage_class=WAITING, annotations=DIRECT))
    imports.reaches("disk", "WaitForFirstConsumer")
    assert not volumes.claims(namespace)
    assert not imports.names("pods")

    # As KubeVirt does: a pod that only picks the node, and the real one once the disk is there.
    place = {"nodeSelector": {"kubernetes.io/hostname": second_node.name}}
    node.apply(pod_with_claim("placeholder", namespace, cdi.image, ["true"], "disk", "Filesystem", **place))
    node.wait("pod", "placeholder", namespace, ".status.phase", "Succeeded")
    node.kubectl("delete", "pod", "placeholder", "-n", namespace)
    imports.holds("disk", content)
    assert volumes.node_of(namespace, "disk") == second_node.name
    assert Consumer(cdi, namespace, "disk", content, node=second_node.name).saw_the_content()
    imports.leaves_only("disk")


def test_a_clone_to_another_node_and_back(imports, node, second_node, namespace, volumes, web, tmp_path):
    path, content = make_disk(tmp_path)

    def on(where, name, source, mode):
        annotations = DIRECT | {SELECTED_NODE: where.name}
        return imports.data_volume(name, source, mode=mode, mib=8, storage_class=IMMEDIATE, annotations=annotations)

    node.apply(
        on(node, "golden", http(web.put(f"{namespace}/disk", path)), "Filesystem"),
        on(second_node, "there", pvc(namespace, "golden"), "Block"),
        on(node, "back", pvc(namespace, "there"), "Filesystem"),
    )
    for name, where in {"golden": node, "there": second_node, "back": node}.items():
        imports.holds(name, content)
        assert volumes.node_of(namespace, name) == where.name
    imports.leaves_only("golden", "there", "back")
