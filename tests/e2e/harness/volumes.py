"""Volumes for claims to bind to, and the bytes on them."""

import os
import stat
import sys
import uuid
from contextlib import contextmanager

from tests.e2e.harness.cluster import run
from tests.e2e.harness.node import ROOT
from tests.e2e.harness.pods import disk_path, pod_with_claim

MIB = 2**20
STORAGE_CLASS = {
    "apiVersion": "storage.k8s.io/v1",
    "kind": "StorageClass",
    "metadata": {"name": "local", "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}},
    "provisioner": "kubernetes.io/no-provisioner",
}
DRIVER = "loop.cdi-async.test"
IMMEDIATE, WAITING = "loop-immediate", "loop-wait"  # The driver's classes.
SELECTED_NODE = "volume.kubernetes.io/selected-node"


def make_backing(path, mode, mib):
    """A real ext4 file system with its lost+found, or a block device that is full of an earlier user's data."""
    path.parent.mkdir(exist_ok=True)
    if mode == "Block":
        path.write_bytes(b"\xa5" * (mib * MIB))
    else:
        # Without a journal and with few inodes, a small volume loses no more to its metadata than a large one.
        run("mkfs.ext4", "-q", "-m0", "-b4096", "-N256", "-O", "^has_journal,^resize_inode", path, f"{mib}M")


def affinity_for(node_name):
    there = {"key": "kubernetes.io/hostname", "operator": "In", "values": [node_name]}
    return {"required": {"nodeSelectorTerms": [{"matchExpressions": [there]}]}}


class LocalVolumes:
    """`local` PersistentVolumes of the default class, on the first node: add one before its claim is made."""

    def __init__(self, node):
        self._node = node
        self._paths = {}

    def add(self, mode="Filesystem", mib=128, storage_class="local", *, forbidden=False):
        """Only root may open a `forbidden` device."""
        name = f"local-{uuid.uuid4().hex[:8]}"
        backing = self._node.directory / f"volumes/{name}.img"
        make_backing(backing, mode, mib)
        if mode == "Block":
            path = run("losetup", "--find", "--show", backing).stdout.strip()
        else:
            path = str(backing.with_suffix(""))
            self._node.run("mount", "--mkdir", "-o", "loop", backing, path)
        if forbidden:  # A second name for the device, so that the machine's own keeps its mode.
            os.mknod(alias := backing.with_suffix(""), stat.S_IFBLK, os.stat(path).st_rdev)
            path = str(alias)
        self._paths[name] = (mode, path, backing)
        spec = {
            "capacity": {"storage": f"{mib}Mi"},
            "accessModes": ["ReadWriteOnce"],
            "volumeMode": mode,
            "storageClassName": storage_class,
            "local": {"path": path},
            "nodeAffinity": affinity_for(self._node.name),
        }
        metadata = {"name": name, "labels": {"volume": name}}
        self._node.apply(
            STORAGE_CLASS, {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec}
        )
        return name

    def path(self, volume):
        """Where the node has it."""
        return self._paths[volume][1]

    def fill(self, volume):
        """Take all the free space of a file system, with a file that workers leave alone. Returns its path."""
        ballast = f"{self.path(volume)}/lost+found/ballast"
        self._node.run("dd", "if=/dev/zero", f"of={ballast}", "bs=64K", check=False)
        return ballast

    def read(self, namespace, claim, file="disk.img"):
        """The whole device of a Block claim, or one file of a Filesystem claim."""
        mode, path, _ = self._paths[self._node.get("pvc", claim, namespace)["spec"]["volumeName"]]
        return self._node.run("cat", path if mode == "Block" else f"{path}/{file}", text=False).stdout

    def close(self):
        if self._paths:
            self._node.kubectl("delete", "pv", "--wait=false", "--ignore-not-found", *self._paths)
        for mode, path, backing in self._paths.values():
            # Both take effect once the last pod has let go.
            self._node.run(*(("losetup", "--detach") if mode == "Block" else ("umount", "--lazy")), path)
            backing.unlink()


class DynamicVolumes:
    """The volumes that provisioner.py makes, for claims of the classes IMMEDIATE and WAITING."""

    def __init__(self, node):
        self._node = node
        self._directory = node.directory / "provisioned"

    @contextmanager
    def provisioning(self):
        """Install the driver and its classes, and run the provisioner for the length of the block."""

        def manifest(kind, name, **fields):
            return {"apiVersion": "storage.k8s.io/v1", "kind": kind, "metadata": {"name": name}, **fields}

        self._node.apply(
            manifest("CSIDriver", DRIVER, spec={"attachRequired": False}),
            manifest("StorageClass", IMMEDIATE, provisioner=DRIVER, volumeBindingMode="Immediate"),
            manifest("StorageClass", WAITING, provisioner=DRIVER, volumeBindingMode="WaitForFirstConsumer"),
        )
        command = (sys.executable, "-m", "tests.e2e.harness.provisioner", self._directory)
        with (
            (self._node.directory / "log/provisioner.log").open("ab") as log,
            self._node.background(*command, cwd=ROOT, stdout=log, stderr=log),
        ):
            yield self

    def add(self, mode="Filesystem", mib=128, storage_class=None):
        """The provisioner makes volumes when they are claimed."""

    def read(self, namespace, claim, file="disk.img"):
        """The whole device of a Block claim, or one file of a Filesystem claim, which need not be mounted."""
        volume = self._volume(namespace, claim)["spec"]
        if volume["volumeMode"] == "Block":
            return run("cat", volume["local"]["path"], text=False).stdout
        done = run("debugfs", "-R", f'cat "{file}"', volume["local"]["path"], text=False)
        _version, *errors = done.stderr.splitlines()  # It exits with 0 whatever happens.
        assert not errors
        return done.stdout

    def node_of(self, namespace, claim):
        (term,) = self._volume(namespace, claim)["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"]
        return term["matchExpressions"][0]["values"][0]

    def claims(self, *namespaces):
        """The name of the claim of each PersistentVolume that was given to these namespaces, in order."""
        references = (volume["spec"].get("claimRef", {}) for volume in self._node.list("pv"))
        return sorted(each["name"] for each in references if each.get("namespace") in namespaces)

    def has_data(self, volume):
        return (self._directory / volume).exists()

    def _volume(self, namespace, claim):
        return self._node.get("pv", self._node.get("pvc", claim, namespace)["spec"]["volumeName"])


class ProvisionedVolumes:
    """The volumes of a cluster's own default StorageClass, read through a pod."""

    def __init__(self, cluster, image):
        self._cluster = cluster
        self._image = image

    def add(self, mode="Filesystem", mib=128, storage_class=None):
        """The provisioner makes volumes when they are claimed."""

    def read(self, namespace, claim, file="disk.img"):
        name = f"read-{uuid.uuid4().hex[:8]}"
        mode = self._cluster.get("pvc", claim, namespace)["spec"]["volumeMode"]
        self._cluster.apply(pod_with_claim(name, namespace, self._image, ["sleep", "600"], claim, mode))
        try:
            self._cluster.wait("pod", name, namespace, ".status.phase", "Running")
            return self._cluster.kubectl("exec", "-n", namespace, name, "--", "cat", disk_path(mode, file), text=False)
        finally:
            self._cluster.kubectl("delete", "pod", "-n", namespace, name)

    def close(self):
        """The volumes go with their claims."""
