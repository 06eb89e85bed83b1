"""Volumes for claims to bind to, and the bytes on them."""

import json
import os
import stat
import uuid

from tests.e2e.harness.cluster import run

MIB = 2**20
STORAGE_CLASS = {
    "apiVersion": "storage.k8s.io/v1",
    "kind": "StorageClass",
    "metadata": {"name": "local", "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}},
    "provisioner": "kubernetes.io/no-provisioner",
}


class LocalVolumes:
    """`local` PersistentVolumes on the built-in node, which has no provisioner: add one before its claim is made."""

    def __init__(self, node):
        self._node = node
        self._paths = {}

    def add(self, mode="Filesystem", mib=128, storage_class="local", *, forbidden=False):
        """A real ext4 file system with its lost+found, or a block device that is full of an earlier user's data.

        Only root may open a `forbidden` device.
        """
        name = f"local-{uuid.uuid4().hex[:8]}"
        backing = self._node.directory / f"volumes/{name}.img"
        backing.parent.mkdir(exist_ok=True)
        if mode == "Block":
            backing.write_bytes(b"\xa5" * (mib * MIB))
            path = run("losetup", "--find", "--show", backing).stdout.strip()
        else:
            path = str(backing.with_suffix(""))
            # Without a journal and with few inodes, a small volume loses no more to its metadata than a large one.
            run("mkfs.ext4", "-q", "-m0", "-b4096", "-N256", "-O", "^has_journal,^resize_inode", backing, f"{mib}M")
            self._node.run("mount", "--mkdir", "-o", "loop", backing, path)
        if forbidden:  # A second name for the device, so that the machine's own keeps its mode.
            os.mknod(alias := backing.with_suffix(""), stat.S_IFBLK, os.stat(path).st_rdev)
            path = str(alias)
        self._paths[name] = (mode, path, backing)
        here = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}
        spec = {
            "capacity": {"storage": f"{mib}Mi"},
            "accessModes": ["ReadWriteOnce"],
            "volumeMode": mode,
            "storageClassName": storage_class,
            "local": {"path": path},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [here]}},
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


class ProvisionedVolumes:
    """The volumes of a cluster's own default StorageClass, read through a pod."""

    def __init__(self, cluster, image):
        self._cluster = cluster
        self._image = image

    def add(self, mode="Filesystem", mib=128, storage_class=None):
        """The provisioner makes volumes when they are claimed."""

    def read(self, namespace, claim, file="disk.img"):
        name = f"read-{uuid.uuid4().hex[:8]}"
        if self._cluster.get("pvc", claim, namespace)["spec"]["volumeMode"] == "Block":
            path, use = "/dev/volume", {"volumeDevices": [{"name": "volume", "devicePath": "/dev/volume"}]}
        else:
            path, use = f"/volume/{file}", {"volumeMounts": [{"name": "volume", "mountPath": "/volume"}]}
        confined = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
        container = {"name": "read", "image": self._image, "command": ["sleep", "600"], "securityContext": confined}
        user = {"runAsUser": 107, "runAsGroup": 107, "fsGroup": 107, "runAsNonRoot": True}
        spec = {
            "containers": [container | use],
            "securityContext": user | {"seccompProfile": {"type": "RuntimeDefault"}},
            "terminationGracePeriodSeconds": 1,
            "volumes": [{"name": "volume", "persistentVolumeClaim": {"claimName": claim}}],
        }
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
        self._cluster.kubectl("create", "-n", namespace, "-f", "-", stdin=json.dumps(pod))
        try:
            self._cluster.wait("pod", name, namespace, ".status.phase", "Running")
            return self._cluster.kubectl("exec", "-n", namespace, name, "--", "cat", path, text=False)
        finally:
            self._cluster.kubectl("delete", "pod", "-n", namespace, name)

    def close(self):
        """The volumes go with their claims."""
