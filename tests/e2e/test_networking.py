"""A locked-down cluster: a default deny in every namespace, a pinned image, and a proxy that wants a login."""

import re
import sys
from pathlib import Path

import pytest
import yaml

from tests.e2e.harness import firewall
from tests.e2e.harness.cluster import eventually
from tests.e2e.harness.disks import make_disk
from tests.e2e.harness.imports import Imports, condition, http, pvc
from tests.e2e.harness.node import ROOT
from tests.e2e.harness.sources import answers, ports, serving

NODE_PORT = 30443
USER, PASSWORD = "ann@example.com", "hunter2 :/@%41$(HOME)#"
DENY = {
    "apiVersion": "networking.k8s.io/v1",
    "kind": "NetworkPolicy",
    "metadata": {"name": "default-deny"},
    "spec": {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]},
}


def in_namespace(namespace, *manifests):
    return [each | {"metadata": each["metadata"] | {"namespace": namespace}} for each in manifests]


def tenant_policies(install_namespace):
    """As the manual gives them."""
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/networking.md").read_text(), re.DOTALL)
    (block,) = (each for each in blocks if "kind: NetworkPolicy" in each)
    return list(yaml.safe_load_all(block.replace("metadata.name: cdi}", f"metadata.name: {install_namespace}}}")))


@pytest.fixture
def digest(node, image):
    (listed,) = node.run("ctr", "-n", "k8s.io", "images", "list", f"name=={image}").stdout.splitlines()[1:]
    digest = listed.split()[2]
    node.run("ctr", "-n", "k8s.io", "images", "tag", "--force", image, f"{image.rpartition(':')[0]}@{digest}")
    return digest


@pytest.fixture
def proxy(node, tmp_path):
    """Its URL. It serves the files of `tmp_path`, whatever the host."""
    script, port = Path(__file__).parent / "harness/login_proxy.py", next(ports)
    url = f"http://{node.address}:{port}"
    command = (sys.executable, "-I", script, node.address, port, tmp_path, f"{USER}:{PASSWORD}")
    with serving(node, tmp_path, command, lambda: answers(node, url)):
        yield url


@pytest.fixture
def default_deny(cdi, node, namespace, other_namespace):
    for each in (namespace, other_namespace):
        node.apply(*in_namespace(each, DENY, *tenant_policies(cdi.namespace)))
    node.apply(*in_namespace(cdi.namespace, DENY))
    try:
        with firewall.enforcing(node):
            yield
    finally:
        node.kubectl("delete", "-n", cdi.namespace, "networkpolicy/default-deny", "secret/login", "--ignore-not-found")


def connects(node, source, target, port=8443):
    """Whether one pod reaches a port of another."""
    where = ("-n", source["metadata"]["namespace"], source["metadata"]["name"])
    address = (target["status"]["podIP"], port)
    probe = f"import socket; s = socket.socket(); s.settimeout(2); print(s.connect_ex({address}))"
    return node.kubectl("exec", *where, "--", "python", "-c", probe).strip() == "0"


def test_everything_works_under_a_default_deny(
    cdi, node, namespace, other_namespace, volumes, uploads, digest, proxy, default_deny, tmp_path
):
    images, tenant = (Imports(cdi, each, volumes) for each in (namespace, other_namespace))
    disk, content = make_disk(tmp_path, mib=4)
    source = http(f"http://only-by-proxy.invalid/{disk.name}")
    scraper = {"podSelector": {"matchLabels": {"cdi.kubevirt.io": "cdi-apiserver"}}}
    api_server = {"to": [{"ipBlock": {"cidr": f"{node.address}/32"}}]}
    cdi.install(
        {
            "image": {"repository": cdi.image.rpartition(":")[0], "tag": "no-such-tag", "digest": digest},
            "networkPolicy": {"enabled": True, "kubeApiServer": api_server, "metricsFrom": [scraper]},
            "uploadProxy": {"replicas": 2, "service": {"type": "NodePort", "nodePort": NODE_PORT}},
            "cdi": {"spec": {"config": {"importProxy": {"HTTPProxy": proxy, "secretRef": "login"}}}},
        }
    )
    assert answers(node, f"https://{node.address}:{NODE_PORT}/healthz")
    node.wait("poddisruptionbudget", "cdi-uploadproxy", cdi.namespace, ".status.disruptionsAllowed", 1)

    def log_in(password):
        node.apply(*in_namespace(cdi.namespace, images.secret("login", {"username": USER, "password": password})))

    log_in("hunter2, mistyped")
    node.apply(
        images.data_volume("imported", source, mib=4),
        images.data_volume("uploaded", {"upload": {}}, mib=4),
        tenant.data_volume("cloned", pvc(namespace, "imported"), mib=4),
    )
    images.says("imported", "Error", "407")
    shown = node.describe([namespace]) + node.kubectl("get", "pods,pvc,cdi,cdiconfig", "-n", namespace, "-o", "yaml")
    assert "hunter2" not in shown
    log_in(PASSWORD)
    template = {"spec": {"source": source, "storage": images.claim_spec(mib=4)}}
    cron = {"schedule": "@every 24h", "managedDataSource": "golden", "template": template}
    node.apply(images.manifest("DataImportCron", "golden", "cdi.kubevirt.io/v1beta1", spec=cron))

    uploads.wait_until_ready("uploaded")
    pods = {
        pod["metadata"]["labels"]["cdi.kubevirt.io"]: pod
        for pod in cdi.pods()
        if not pod["metadata"].get("deletionTimestamp")
    }
    server = images.get("cdi-upload-uploaded", "pod")
    assert all(pod["spec"]["containers"][0]["image"].endswith(f"@{digest}") for pod in (*pods.values(), server))
    assert connects(node, pods["cdi-uploadproxy"], server)
    assert not connects(node, pods["cdi-deployment"], server)
    assert not connects(node, server, pods["cdi-apiserver"])

    # Let out anywhere, our API server stands in for Prometheus, and shows what the policies let in.
    everywhere = {"podSelector": scraper["podSelector"], "policyTypes": ["Egress"], "egress": [{}]}
    node.apply(*in_namespace(cdi.namespace, DENY | {"metadata": {"name": "scraper"}, "spec": everywhere}))
    try:
        for name in ("cdi-operator", "cdi-deployment", "cdi-uploadproxy"):
            eventually(lambda name=name: connects(node, pods["cdi-apiserver"], pods[name]), f"a scrape of {name}")
        assert not connects(node, pods["cdi-apiserver"], pods["cdi-deployment"], 8444)
        assert not connects(node, pods["cdi-apiserver"], server)
    finally:
        node.kubectl("delete", "-n", cdi.namespace, "networkpolicy/scraper")

    uploads.send("uploaded", disk)
    images.holds("uploaded", content)
    images.holds("imported", content)
    tenant.holds("cloned", content)
    images.until(
        "golden", lambda it: condition(it or {}, "Ready").get("status") == "True", "to be ready", kind="datasource"
    )
    eventually(lambda: not images.names("secrets"), "the copies of the login to go")

    cdi.uninstall()
    assert not node.list("cdis")
