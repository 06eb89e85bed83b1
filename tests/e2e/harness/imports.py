"""Creates DataVolumes on the built-in node, many at a time, and follows them."""

import json
import sys

from tests.e2e.harness.cluster import eventually
from tests.e2e.harness.disks import assert_holds


def http(url, **more):
    return {"http": {"url": url, **more}}


def container_disk(image, **more):
    return {"registry": {"url": f"docker://{image}", **more}}


def pvc(namespace, name):
    return {"pvc": {"namespace": namespace, "name": name}}


def backing(data_volume):
    """The name of the PersistentVolume that was made for it."""
    return data_volume["spec"]["storage"]["selector"]["matchLabels"]["volume"]


def condition(volume, type_):
    return next((each for each in volume.get("status", {}).get("conditions", ()) if each["type"] == type_), {})


def _agrees(said, reason, texts):
    return said[0] == reason and all(text in said[1] for text in texts)


class Imports:
    def __init__(self, release, namespace, volumes):
        self._release, self._cluster, self._volumes = release, release.cluster, volumes
        self._namespace = namespace
        self._original_settings = None

    def manifest(self, kind, name, api_version="v1", annotations=None, **fields):
        metadata = {"name": name, "namespace": self._namespace, "annotations": annotations or {}}
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}

    def claim_spec(self, mode="Filesystem", mib=16, storage_class="local", volume_mib=None, **volume):
        """It selects a new volume, so that no claim takes another's.

        With `volumeName`, two of the binder's workers would race, and the loser wait up to 15 s for its next round.
        """
        name = self._volumes.add(mode, volume_mib or mib * 5 // 4 + 4, storage_class, **volume)
        return {
            "accessModes": ["ReadWriteOnce"],
            "volumeMode": mode,
            "storageClassName": storage_class,
            "selector": name and {"matchLabels": {"volume": name}},
            "resources": {"requests": {"storage": f"{mib}Mi"}},
        }

    def data_volume(self, name, source, *, api="storage", annotations=None, spec=None, **claim):
        spec = {"source": source, api: self.claim_spec(**claim), **(spec or {})}
        return self.manifest("DataVolume", name, "cdi.kubevirt.io/v1beta1", annotations, spec=spec)

    def secret(self, name, content, **fields):
        return self.manifest("Secret", name, stringData=content, **fields)

    def authorities(self, name, authority, key="ca.pem"):
        return self.manifest("ConfigMap", name, data={key: authority.pem})

    def get(self, name, kind="datavolume"):
        return self._cluster.get(kind, name, self._namespace)

    def names(self, kind):
        return {each["metadata"]["name"] for each in self._cluster.list(kind, "-n", self._namespace)}

    def events(self, name):
        events = self._cluster.list("events", "-n", self._namespace, "--field-selector=involvedObject.kind=DataVolume")
        return [(each["reason"], each["message"]) for each in events if each["involvedObject"]["name"] == name]

    def until(self, name, check, what, timeout=120, kind="datavolume"):
        return eventually(lambda: check(volume := self.get(name, kind)) and volume, f"{name} {what}", timeout)

    def succeed(self, *names, timeout=150):
        waited = (f"datavolume/{name}" for name in names)
        self._cluster.kubectl("wait", *waited, "-n", self._namespace, "--for=condition=Ready", f"--timeout={timeout}s")

    def holds(self, name, content):
        """The DataVolume succeeds, and its volume starts with these bytes."""
        self.succeed(name)
        assert_holds(self._volumes.read(self._namespace, name), content)

    def reaches(self, name, phase):
        self._cluster.wait("datavolume", name, self._namespace, ".status.phase", phase)

    def leaves_only(self, *claims):
        """Nothing stays in the namespace but these claims and their DataVolumes, free of our finalizers."""
        kinds = "pods,services,secrets,persistentvolumeclaims,datavolumes"

        def is_clean():
            found = self._cluster.list(kinds, "-n", self._namespace)
            finalizers = [name for each in found for name in each["metadata"].get("finalizers", ())]
            kept = {(each["kind"], each["metadata"]["name"]) for each in found if each["kind"] != "DataVolume"}
            return kept == {("PersistentVolumeClaim", claim) for claim in claims} and not any(
                name.startswith("cdi.") for name in finalizers
            )

        eventually(is_clean, f"everything but {claims} to leave {self._namespace}")

    def says(self, name, reason, *texts, type_="Running"):
        """A condition comes to say this, and so does an Event."""

        def in_condition(volume):
            found = condition(volume, type_)
            return _agrees((found.get("reason"), found.get("message", "")), reason, texts)

        volume = self.until(name, in_condition, f"to say {reason}: {texts}")
        self.has_said(name, reason, *texts)
        return volume

    def has_said(self, name, reason, *texts):
        """An Event says this. It outlasts the condition of a worker that is restarted at once."""
        eventually(lambda: any(_agrees(it, reason, texts) for it in self.events(name)), f"an Event on {name}: {texts}")

    def command(self, *arguments):
        """What `cdi-async` prints for this namespace."""
        return self._cluster.run(sys.executable, "-m", "cdi_async", *arguments, "-n", self._namespace).stdout

    def kill(self, pod, signal="SIGKILL"):
        """Signal a pod's first container. By default that ends it as the kernel would."""
        container = pod["status"]["containerStatuses"][0]["containerID"].partition("://")[2]
        self._cluster.run("ctr", "-n", "k8s.io", "tasks", "kill", "--signal", signal, container)

    def configure(self, **spec):
        """Lay these over the spec of the CDI resource until the test ends. It is quicker than `helm upgrade`."""
        self._original_settings = self._original_settings or self._cluster.get("cdi", "cdi")["spec"]
        self._cluster.patch("cdi", "cdi", {"spec": spec})
        self._wait_for_settings()

    def restore_settings(self):
        if self._original_settings:
            patch = json.dumps([{"op": "replace", "path": "/spec", "value": self._original_settings}])
            self._cluster.kubectl("patch", "cdi", "cdi", "--type=json", "-p", patch)
            self._wait_for_settings()

    def _wait_for_settings(self):
        wanted = self._cluster.get("cdi", "cdi")["spec"]["config"]
        eventually(lambda: self._cluster.get("cdiconfig", "config")["spec"] == wanted, "the settings to take effect")
