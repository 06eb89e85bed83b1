"""Volume populators, on dynamically provisioned volumes of two nodes. A wrong rebind destroys the disk here."""

import pytest

from tests.e2e.harness.cluster import eventually
from tests.e2e.harness.disks import assert_holds, make_disk
from tests.e2e.harness.imports import Imports, http, pvc
from tests.e2e.harness.pods import Consumer
from tests.e2e.harness.volumes import IMMEDIATE, WAITING

GROUP = "cdi.kubevirt.io"
SOURCE_KINDS = "volumeimportsources,volumeuploadsources,volumeclonesources"
MODES = {"file": "Filesystem", "device": "Block"}


@pytest.fixture
def volumes(dynamic_volumes):
    return dynamic_volumes


def populated_by(imports, name):
    return imports.get(name, "pvc")["spec"]["dataSourceRef"]["kind"]


def assert_only_these_stay(imports, volumes, namespace, claims, content, sources=()):
    """The bytes are compared last, when all that could take a volume with it has gone."""
    imports.leaves_only(*claims)
    eventually(lambda: imports.names(SOURCE_KINDS) == set(sources), "the DataVolumes' source objects to go")
    eventually(lambda: volumes.claims(namespace) == sorted(claims), "each claim to have one volume, and no more")
    for name in claims:
        assert imports.get(name, "pvc")["status"]["phase"] == "Bound"
        assert_holds(volumes.read(namespace, name), content)


def test_data_volumes_and_a_plain_claim_on_an_immediate_class(cdi, imports, node, namespace, volumes, web, tmp_path):
    path, content = make_disk(tmp_path, "qcow2")
    source = http(web.put(f"{namespace}/disk", path))
    reference = {"dataSourceRef": {"apiGroup": GROUP, "kind": "VolumeImportSource", "name": "golden"}}
    node.apply(
        imports.manifest(
            "PersistentVolumeClaim", "plain", spec=imports.claim_spec(storage_class=IMMEDIATE) | reference
        ),
        *(imports.data_volume(name, source, mode=mode, storage_class=IMMEDIATE) for name, mode in MODES.items()),
    )
    early = Consumer(cdi, namespace, "plain", content, node=node.name)
    for name in MODES:
        imports.holds(name, content)
        assert populated_by(imports, name) == "VolumeImportSource"

    assert imports.get("plain", "pvc")["status"]["phase"] == "Pending"  # Its source does not exist yet.
    node.apply(imports.manifest("VolumeImportSource", "golden", f"{GROUP}/v1beta1", spec={"source": source}))
    assert early.saw_the_content()
    assert_only_these_stay(imports, volumes, namespace, ["plain", *MODES], content, sources=["golden"])


def test_an_import_is_pending_until_its_consumer_picks_a_node(
    cdi, imports, node, second_node, namespace, volumes, web, tmp_path
):
    path, content = make_disk(tmp_path, "vmdk")  # It needs scratch space, which must come on the same node.
    source = http(web.put(f"{namespace}/disk", path))
    node.apply(*(imports.data_volume(name, source, mode=mode, storage_class=WAITING) for name, mode in MODES.items()))
    for name in MODES:
        imports.reaches(name, "PendingPopulation")
    assert not volumes.claims(namespace)
    assert not imports.names("pods")

    places = {"file": second_node.name, "device": node.name}
    consumers = {name: Consumer(cdi, namespace, name, content, node=places[name], mode=MODES[name]) for name in MODES}
    for name, consumer in consumers.items():
        assert consumer.saw_the_content()
        assert volumes.node_of(namespace, name) == places[name]
    imports.succeed(*MODES)
    assert_only_these_stay(imports, volumes, namespace, MODES, content)


def test_an_upload_names_the_claim_and_reaches_its_consumers_node(
    cdi, imports, node, second_node, namespace, volumes, uploads, tmp_path
):
    path, content = make_disk(tmp_path, "qcow2")
    node.apply(imports.data_volume("disk", {"upload": {}}, storage_class=WAITING))
    imports.reaches("disk", "PendingPopulation")
    assert populated_by(imports, "disk") == "VolumeUploadSource"
    consumer = Consumer(cdi, namespace, "disk", content, node=second_node.name)
    imports.reaches("disk", "UploadReady")
    uploads.send("disk", path)

    assert consumer.saw_the_content()
    assert volumes.node_of(namespace, "disk") == second_node.name
    imports.succeed("disk")
    assert_only_these_stay(imports, volumes, namespace, ["disk"], content)


def test_a_clone_into_another_namespace_on_another_node(
    cdi, imports, node, second_node, namespace, other_namespace, volumes, web, tmp_path
):
    path, content = make_disk(tmp_path)
    tenant = Imports(cdi, other_namespace, volumes)
    node.apply(
        imports.data_volume("golden", http(web.put(f"{namespace}/disk", path)), storage_class=IMMEDIATE),
        tenant.data_volume("copy", pvc(namespace, "golden"), storage_class=WAITING),
    )
    imports.succeed("golden")
    tenant.reaches("copy", "PendingPopulation")
    assert populated_by(tenant, "copy") == "VolumeCloneSource"

    assert Consumer(cdi, other_namespace, "copy", content, node=second_node.name).saw_the_content()
    assert volumes.node_of(namespace, "golden") == node.name
    assert volumes.node_of(other_namespace, "copy") == second_node.name
    tenant.succeed("copy")
    assert_only_these_stay(imports, volumes, namespace, ["golden"], content)

    node.kubectl("delete", "datavolume", "golden", "-n", namespace)
    eventually(lambda: not volumes.claims(namespace), "the source's volume to go")
    assert_only_these_stay(tenant, volumes, other_namespace, ["copy"], content)
