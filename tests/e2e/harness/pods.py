"""Pods that use a claim, as a virtual machine's would."""

import hashlib


def disk_path(mode, file="disk.img"):
    """Where a `pod_with_claim` finds the disk."""
    return "/dev/volume" if mode == "Block" else f"/volume/{file}"


def pod_with_claim(name, namespace, image, command, claim, mode, **spec):
    """A manifest that passes in a `restricted` namespace."""
    if mode == "Block":
        use = {"volumeDevices": [{"name": "volume", "devicePath": disk_path(mode)}]}
    else:
        use = {"volumeMounts": [{"name": "volume", "mountPath": "/volume"}]}
    confined = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    user = {"runAsUser": 107, "runAsGroup": 107, "fsGroup": 107, "runAsNonRoot": True}
    spec |= {
        "containers": [{"name": "main", "image": image, "command": command, "securityContext": confined, **use}],
        "securityContext": user | {"seccompProfile": {"type": "RuntimeDefault"}},
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "volumes": [{"name": "volume", "persistentVolumeClaim": {"claimName": claim}}],
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "namespace": namespace}, "spec": spec}


class Consumer:
    """A pod that the scheduler must put on one node. It reads its claim once, as soon as it starts."""

    def __init__(self, release, namespace, claim, content, *, node, mode="Filesystem"):
        self._cluster, self._namespace, self._name = release.cluster, namespace, f"consumer-{claim}"
        self._digest = hashlib.sha256(content).hexdigest()
        command = ["sh", "-c", f"head -c {len(content)} {disk_path(mode)} | sha256sum"]
        place = {"nodeSelector": {"kubernetes.io/hostname": node}}
        self._cluster.apply(pod_with_claim(self._name, namespace, release.image, command, claim, mode, **place))

    def saw_the_content(self):
        """Waits for the pod to end, and deletes it."""
        self._cluster.wait("pod", self._name, self._namespace, ".status.phase", "Succeeded", timeout=150)
        log = self._cluster.kubectl("logs", "-n", self._namespace, self._name)
        self._cluster.kubectl("delete", "pod", "-n", self._namespace, self._name)
        return log.startswith(self._digest)
