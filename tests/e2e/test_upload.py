"""Uploads through the installed token API and proxy, into a `restricted` namespace."""

import tarfile
from datetime import UTC, datetime, timedelta

import pytest

from cdi_async.api import names
from cdi_async.pki.certificates import Identity, bundle_pem, issue_authority, issue_leaf, new_ec_key
from tests.e2e.harness.cluster import CommandError, eventually
from tests.e2e.harness.disks import assert_holds, make_disk
from tests.e2e.harness.uploads import PHASE
from tests.e2e.harness.volumes import IMMEDIATE, MIB
from tests.support.uploads import sha256


@pytest.mark.parametrize("mode", ["Filesystem", "Block"])
def test_every_format_arrives_as_the_same_raw_disk(cdi, namespace, volumes, uploads, tmp_path, mode):
    formats = ("raw", "qcow2", "vmdk")
    for name in formats:
        volumes.add(mode, mib=48)
        uploads.create_claim(name, mode)
    for seed, name in enumerate(formats):
        disk, content = make_disk(tmp_path, name, seed=seed)
        uploads.send(name, disk, route="upload-async" if seed % 2 else "upload")
        assert_holds(volumes.read(namespace, name), content)
    eventually(lambda: not cdi.cluster.list("pods,services,secrets", "-n", namespace), "the upload servers to go")


@pytest.mark.parametrize("populator", [False, True], ids=["direct", "populator"])
def test_the_command_makes_a_data_volume_whose_running_pod_honours_later_annotations(
    cdi, node, namespace, volumes, dynamic_volumes, uploads, tmp_path, populator
):
    (first, _), (second, content) = (make_disk(tmp_path, "qcow2", seed=seed) for seed in (1, 2))
    with tarfile.open(archive := tmp_path / "disks.tar", "w") as tar:
        for path in (first, second):
            tar.add(path, path.name)
    digest, storage = sha256(archive.read_bytes()), dynamic_volumes if populator else volumes
    if not populator:
        volumes.add(mib=48)
    new = ("--data-volume", "--volume-mode=Filesystem", f"--storage-class={IMMEDIATE if populator else 'local'}")
    refused = uploads.command(archive, "disk", *new, f"--member={first.name}", "--checksum", sha256(b""), check=False)
    assert "checksum mismatch" in refused.stderr

    node.kubectl("annotate", "datavolume", "disk", "-n", namespace, f"{names.IMPORT_MEMBER}={second.name}")
    node.kubectl("annotate", "pvc", "disk", "-n", namespace, f"{names.IMPORT_CHECKSUM}={digest}")
    eventually(lambda: names.IMPORT_MEMBER in node.get("pvc", "disk", namespace)["metadata"]["annotations"], "a member")
    with tarfile.open(other := tmp_path / "other.tar", "w") as tar:
        tar.add(second, second.name)
    assert f"checksum mismatch: expected {digest}" in uploads.command(other, "disk", check=False).stderr
    uploads.command(archive, "disk")

    claim = node.get("pvc", "disk", namespace)
    assert (claim["metadata"]["annotations"][names.SOURCE_DIGEST], "dataSourceRef" in claim["spec"]) == (
        digest,
        populator,
    )
    node.wait("datavolume", "disk", namespace, ".status.phase", "Succeeded")
    assert_holds(storage.read(namespace, "disk"), content)


def test_an_upload_that_was_answered_200_survives_its_pod(cdi, cluster, namespace, volumes, uploads, tmp_path):
    disk, content = make_disk(tmp_path)
    volumes.add()
    uploads.create_claim("disk")
    uploads.wait_until_ready("disk")
    with uploads.streaming("disk") as body:
        body.write(disk.read_bytes())
    cluster.kubectl("delete", "pods", "--all", "-n", namespace, "--force", "--ignore-not-found")
    assert cluster.kubectl("get", "pvc", "disk", "-n", namespace, "-o", f"jsonpath={{{PHASE}}}") == "Succeeded"
    assert_holds(volumes.read(namespace, "disk"), content)


def test_only_a_user_with_rights_gets_a_token(cdi, cluster, namespace, uploads):
    cluster.kubectl("create", "rolebinding", "viewer", "-n", namespace, "--clusterrole=view", "--user=viewer")
    cluster.kubectl("create", "rolebinding", "editor", "-n", namespace, "--clusterrole=edit", "--user=editor")
    assert uploads.token("disk", "--as=editor").count(".") == 2
    with pytest.raises(CommandError, match="forbidden"):
        uploads.token("disk", "--as=viewer")
    with pytest.raises(AssertionError, match="401"), uploads.streaming("disk", token="made.up.token"):
        pass


def test_uploads_go_on_while_every_certificate_is_renewed(cdi, cluster, namespace, volumes, uploads, tmp_path):
    def certificates():
        secrets = cluster.list("secrets", "-n", cdi.namespace, "-l", "app.kubernetes.io/managed-by=cdi-operator")
        return {secret["data"]["tls.crt"] for secret in secrets if "tls.crt" in secret["data"]}

    disk, content = make_disk(tmp_path)
    for name in ("slow", "waiting"):
        volumes.add()
        uploads.create_claim(name)
    uploads.wait_until_ready("slow")
    uploads.wait_until_ready("waiting")
    before = certificates()
    with uploads.streaming("slow") as body:
        body.write(content[: 4 * MIB])
        # New lifetimes renew all seven at once, and these renew the servers' again and again.
        lifetimes = {"ca": {"duration": "47h"}, "server": {"duration": "1h", "renewBefore": "59m50s"}}
        cdi.install({"cdi": {"spec": {"certConfig": lifetimes | {"client": {"duration": "23h"}}}}})
        eventually(lambda: not before & certificates(), "every certificate to be renewed")
        first = uploads.proxy_certificate()
        eventually(lambda: uploads.proxy_certificate() != first, "the proxy to serve a newer certificate")
        body.write(content[4 * MIB :])
    uploads.wait_until_done("slow")
    uploads.send("waiting", disk)

    for name in ("slow", "waiting"):
        assert_holds(volumes.read(namespace, name), content)
    assert not any(container["restartCount"] for pod in cdi.pods() for container in pod["status"]["containerStatuses"])


def test_the_proxy_serves_the_admins_certificate_and_its_renewal(cdi, cluster, namespace, volumes, uploads, tmp_path):
    host = "disks.example.test"

    def issue():
        now = datetime.now(UTC)
        authority = issue_authority("admin", new_ec_key(), timedelta(days=1), now)
        files = issue_leaf(Identity(host, (host,)), new_ec_key(), authority, timedelta(days=1), now).files()
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "own", "namespace": cdi.namespace}}
        cluster.apply(secret | {"type": "kubernetes.io/tls", "stringData": {k: v.decode() for k, v in files.items()}})
        return bundle_pem([authority.certificate]), cluster.get("secret", "own", cdi.namespace)

    def proxies():
        return cluster.list("pods", "-n", cdi.namespace, "-l", "cdi.kubevirt.io=cdi-uploadproxy")

    disk, content = make_disk(tmp_path)
    volumes.add()
    uploads.create_claim("disk")
    authority, _ = issue()
    cdi.install({"uploadProxy": {"tlsSecretName": "own", "ingress": {"enabled": True, "host": host}}})
    cluster.wait("cdiconfig", "config", "default", ".status.uploadProxyURL", host)
    uploads.send("disk", disk, host=host, ca=authority)
    assert_holds(volumes.read(namespace, "disk"), content)

    (pod,) = eventually(lambda: [pod for pod in proxies() if "deletionTimestamp" not in pod["metadata"]], "the proxy")
    authority, secret = issue()
    eventually(lambda: uploads.proxy_is_trusted(host, authority), "the renewed certificate")
    assert (
        cluster.get("pod", pod["metadata"]["name"], cdi.namespace)["status"]["containerStatuses"][0]["restartCount"]
        == 0
    )
    assert cluster.get("secret", "own", cdi.namespace) == secret
