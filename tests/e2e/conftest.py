"""The fixtures of the end-to-end tests; README.md describes them."""

import os
import uuid
from pathlib import Path

import pytest

from tests.e2e.harness.cluster import Cluster
from tests.e2e.harness.imports import Imports
from tests.e2e.harness.node import Node, SecondNode, running_node
from tests.e2e.harness.release import Release
from tests.e2e.harness.sources import Authority, ObjectStore, Registry, Web
from tests.e2e.harness.uploads import Uploads
from tests.e2e.harness.volumes import DynamicVolumes, LocalVolumes, ProvisionedVolumes

OWN_KUBECONFIG = os.environ.get("CDI_E2E_KUBECONFIG")
NAMESPACE_FIXTURES = ("namespace", "other_namespace")


def pytest_collection_modifyitems(config, items):
    ours = [item for item in items if item.path.is_relative_to(Path(__file__).parent)]
    for item in ours:
        # The first test also waits for the image to be built, which has a limit of its own.
        item.add_marker(pytest.mark.timeout(420, func_only=True))
    if OWN_KUBECONFIG:
        need_the_node = [item for item in ours if "node" in item.fixturenames]
        items[:] = [item for item in items if item not in need_the_node]
        config.hook.pytest_deselected(items=need_the_node)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    fixtures = getattr(item, "funcargs", {})
    if report.failed and "cluster" in fixtures:
        namespaces = [Release.namespace, *(fixtures[name] for name in NAMESPACE_FIXTURES if name in fixtures)]
        report.sections.append(("cluster", fixtures["cluster"].describe(namespaces)))
    return report


@pytest.fixture(scope="session")
def cluster():
    if OWN_KUBECONFIG:
        yield Cluster(Path(OWN_KUBECONFIG).resolve(strict=True))
    else:
        with running_node(keep_in=os.environ.get("CDI_E2E_NODE")) as node:
            yield node


@pytest.fixture(scope="session")
def node(cluster):
    assert isinstance(cluster, Node)
    return cluster


@pytest.fixture(scope="session")
def image(cluster):
    if isinstance(cluster, Node):
        return cluster.build()
    return os.environ.get("CDI_E2E_IMAGE") or pytest.exit("Set CDI_E2E_IMAGE to a NAME:TAG that your cluster can pull.")


@pytest.fixture(scope="session")
def cordoned_second_node(node, image):
    second = SecondNode(node)
    second.join(image)
    return second


@pytest.fixture
def second_node(cordoned_second_node):
    with cordoned_second_node.schedulable() as second:
        yield second


@pytest.fixture(scope="session")
def release(cluster, image):
    release = Release(cluster, image)
    # On a kept cluster, a run that was interrupted leaves Helm believing that it is still at work.
    unfinished = f"owner=helm,name={release.name},status in (pending-install,pending-upgrade)"
    cluster.kubectl("delete", "secrets", "-n", release.namespace, "-l", unfinished)
    yield release
    if OWN_KUBECONFIG:
        release.uninstall()


@pytest.fixture
def cdi(release):
    release.install()
    return release


def _new_namespace(cluster):
    name = f"e2e-{uuid.uuid4().hex[:8]}"
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    cluster.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
    yield name
    cluster.kubectl("delete", "namespace", name, "--wait=false", "--ignore-not-found")


@pytest.fixture
def namespace(cluster):
    yield from _new_namespace(cluster)


@pytest.fixture
def other_namespace(cluster):
    yield from _new_namespace(cluster)


@pytest.fixture
def volumes(cluster, image):
    volumes = LocalVolumes(cluster) if isinstance(cluster, Node) else ProvisionedVolumes(cluster, image)
    yield volumes
    volumes.close()


@pytest.fixture(scope="session")
def dynamic_volumes(node):
    with DynamicVolumes(node).provisioning() as volumes:
        yield volumes


@pytest.fixture
def uploads(release, namespace):
    return Uploads(release, namespace)


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="session")
def web(node, authority, tmp_path_factory):
    with Web(tmp_path_factory.mktemp("web")).running(node, authority) as server:
        yield server


@pytest.fixture(scope="session")
def registry(node, authority, tmp_path_factory):
    with Registry(tmp_path_factory.mktemp("registry")).running(node, authority) as server:
        yield server


@pytest.fixture(scope="session")
def object_store(node, authority, tmp_path_factory):
    with ObjectStore(tmp_path_factory.mktemp("s3")).running(node, authority) as server:
        yield server


@pytest.fixture
def imports(cdi, node, namespace, volumes):
    imports = Imports(cdi, namespace, volumes)
    yield imports
    imports.restore_settings()
