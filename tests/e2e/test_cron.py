"""Golden images from real servers: a new version is imported, the DataSource moves, and the old import goes."""

from tests.e2e.harness.cluster import eventually
from tests.e2e.harness.disks import make_disk
from tests.e2e.harness.imports import condition, container_disk, http
from tests.e2e.harness.sources import LOGIN
from tests.support.archives import zipped

CDI = "cdi.kubevirt.io"
CLASS = "golden"  # Of these volumes only, so that no other claim takes one.


class Crons:
    def __init__(self, imports, cluster, namespace, volumes):
        self._imports, self._cluster, self._namespace, self._volumes = imports, cluster, namespace, volumes

    def manifest(self, name, source, versions=2, member=None):
        for _ in range(versions):
            self._volumes.add(mib=24, storage_class=CLASS)
        size = {"requests": {"storage": "16Mi"}}
        storage = {"storageClassName": CLASS, "accessModes": ["ReadWriteOnce"], "resources": size}
        template = {"spec": {"source": source, "storage": storage}}
        if member:
            template["metadata"] = {"annotations": {f"{CDI}/storage.import.member": member}}
        spec = {"schedule": "@every 24h", "managedDataSource": name, "importsToKeep": 1, "template": template}
        return self._imports.manifest("DataImportCron", name, f"{CDI}/v1beta1", spec=spec)

    def says(self, name, text):
        def message():
            return condition(self._imports.get(name, "dataimportcron"), "UpToDate").get("message", "")

        eventually(lambda: text in message(), f"cron {name} to say {text}")

    def poll_now(self, *names):
        due = f"{CDI}/storage.import.nextCronTime-"
        self._cluster.kubectl("annotate", "dataimportcron", *names, "-n", self._namespace, due)

    def offers(self, name, content, instead_of=None):
        """The claim that the DataSource comes to offer, which holds these bytes."""

        def claim():
            status = (self._imports.get(name, "datasource") or {}).get("status", {})
            found = status.get("source", {}).get("pvc", {}).get("name")
            return found != instead_of and found

        found = eventually(claim, f"DataSource {name} to move", 150)
        self._imports.holds(found, content)
        return found


def test_golden_images_follow_their_sources(
    imports, cluster, namespace, volumes, web, object_store, registry, authority, tmp_path
):
    crons = Crons(imports, cluster, namespace, volumes)
    trusted = {"secretRef": "login", "certConfigMap": "ca"}
    sources = {
        "pod": container_disk(f"{registry.secure}/golden/disk:latest", **trusted),
        "web": http(web.url("private/golden.zip"), secretRef="login"),
        "s3": {"s3": {"url": object_store.url("golden"), "secretRef": "login"}},
    }

    members = {"web": "boot.qcow2"}

    def publish(seed):
        path, raw = make_disk(tmp_path, "qcow2", mib=4, seed=seed)
        web.put("private/golden.zip", zipped(("data.img", bytes(512)), ("boot.qcow2", path.read_bytes())))
        object_store.put("golden", path.read_bytes())
        return registry.push("golden/disk:latest", path.read_bytes()).removeprefix("sha256:")[:12], raw

    digest, first = publish(seed=71)
    cluster.apply(
        imports.secret("login", LOGIN),
        *(crons.manifest(name, source, member=members.get(name)) for name, source in sources.items()),
        crons.manifest("node", container_disk(f"{registry.local}/golden/disk", pullMethod="node"), versions=1),
        crons.manifest("lost", http(web.url("absent.qcow2")), versions=0),
    )
    crons.says("pod", f"ConfigMap ca does not exist in namespace {namespace}")
    cluster.apply(imports.authorities("ca", authority))
    crons.says("lost", "HTTP 404")
    cluster.kubectl("delete", "dataimportcron", "lost", "-n", namespace)
    old = {name: crons.offers(name, first) for name in (*sources, "node")}
    assert (old["pod"], old["node"]) == (f"pod-{digest}", f"node-{digest}")

    digest, second = publish(seed=72)
    crons.poll_now(*sources)
    new = {name: crons.offers(name, second, instead_of=old[name]) for name in sources}
    assert new["pod"] == f"pod-{digest}"
    kept = {*new.values(), old["node"]}
    eventually(lambda: imports.names("datavolumes") == imports.names("pvc") == kept, "the old imports to go")
    eventually(lambda: not imports.names("pods"), "the pollers to go")
    for name in sources:
        crons.says(name, "Latest import is up to date")
