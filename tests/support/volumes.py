"""Runs the controllers that fill volumes under their real rights, and plays the kubelet's part."""

import json
import logging
from contextlib import asynccontextmanager, suppress

from cdi_async.api import names
from cdi_async.api.cdiconfig import CDIConfig
from cdi_async.api.core import Event, Pod, Secret
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim, StorageClass
from cdi_async.api.storageprofile import StorageProfile
from cdi_async.protocol.jobs import JOB_VARIABLE
from cdi_async.reconcilers import datavolume, storageprofile
from cdi_async.reconcilers.operator import rbac
from cdi_async.reconcilers.pvc import imports, upload
from cdi_async.runtime import Kind, NotFoundError
from cdi_async.transfer.settings import Settings
from tests.support.cluster_wide import Scratch, kubeconfig_holding
from tests.support.garbage_collector import collector
from tests.support.kube import annotations, condition, idle, unique
from tests.support.waiting import eventually

QUOTA = Kind("v1", "ResourceQuota", "resourcequotas")
HTTP = {"http": {"url": "https://images.example.com/disk.qcow2"}}
IMAGEIO = {"imageio": {"url": "https://engine.example.com", "diskId": "1", "secretRef": "s", "certConfigMap": "c"}}
COMPLETE = {"result": "complete", "message": "Import Complete"}
RESTRICTED = {"pod-security.kubernetes.io/enforce": "restricted"}


def size(amount):
    return {"resources": {"requests": {"storage": amount}}}


def checkpoints(*snapshots):
    """A full copy at the first snapshot, and a delta for each of the others."""
    return [{"previous": a, "current": b} for a, b in zip(("", *snapshots), snapshots, strict=False)]


def uid(item):
    return item["metadata"]["uid"]


def job_of(pod):
    variables = {each["name"]: each["value"] for each in pod["spec"]["containers"][0]["env"]}
    return json.loads(variables[JOB_VARIABLE].replace("$$", "$"))


def _completed(outcome):
    return {"terminated": {"exitCode": 0, "reason": "Completed", "message": json.dumps(outcome) if outcome else ""}}


class Kubelet:
    def __init__(self, kube):
        self._kube = kube

    async def released(self, name):
        """The pod, once no scheduling gate holds it."""
        return await self._kube.until(Pod, name, lambda pod: "schedulingGates" not in pod["spec"])

    async def report(self, name, phase, state, **details):
        return await self._report_on(await self.released(name), phase, state, **details)

    async def _report_on(self, pod, phase, state, *, ready=False, restarts=0, last=None):
        name, container = pod["metadata"]["name"], pod["spec"]["containers"][0]
        status = {
            "name": container["name"],
            "image": container["image"],
            "imageID": "",
            "ready": ready,
            "restartCount": restarts,
            "state": state,
            "lastState": last or {},
        }
        return await self._kube.set_status(Pod, name, phase=phase, containerStatuses=[status])

    async def run(self, name, *, ready=True, restarts=0):
        return await self.report(name, "Running", {"running": {}}, ready=ready, restarts=restarts)

    async def finish(self, name, outcome=COMPLETE):
        return await self.report(name, "Succeeded", _completed(outcome))

    async def finish_if_there(self, name, outcome):
        """For a pod that the controller may delete at any moment."""
        if pod := await self._kube.get(Pod, name):
            with suppress(NotFoundError):
                await self._report_on(pod, "Succeeded", _completed(outcome))

    async def crash(self, name, message, *, restarts=1, reason=""):
        outcome = {"result": "retry", "reason": reason, "message": message}
        ended = {"exitCode": 1, "reason": "Error", "message": json.dumps(outcome)}
        waiting = {"waiting": {"reason": "CrashLoopBackOff", "message": "back-off 10s"}}
        return await self.report(name, "Running", waiting, restarts=restarts, last={"terminated": ended})

    async def fail_to_mount(self, name, message, *, lasting=False):
        """Give a pod a node that cannot start it. With `lasting`, that was long ago."""
        kube = self._kube
        await self.released(name)
        binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": "node"}}
        await kube.client.request("POST", Pod.kind.path(kube.namespace, name, "binding"), binding)
        await self.report(name, "Pending", {"waiting": {"reason": "ContainerCreating"}})
        if lasting:
            placed = {"type": "PodScheduled", "status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z"}
            await kube.set_status(Pod, name, conditions=[placed])
        await self.record(name, "Warning", "FailedMount", message)

    async def record(self, name, type_, reason, message):
        kube = self._kube
        about = {"kind": "Pod", "namespace": kube.namespace, "name": name, "uid": uid(await kube.get(Pod, name))}
        event_name = f"{name}.{reason.lower()}"
        await kube.create(Event, event_name, involvedObject=about, type=type_, reason=reason, message=message)

    async def evict(self, name, message):
        await self.released(name)
        return await self._kube.set_status(Pod, name, phase="Failed", reason="Evicted", message=message)

    async def replaced(self, old):
        await self._kube.until(Pod, old["metadata"]["name"], lambda pod: uid(pod) != uid(old))
        return await self.released(old["metadata"]["name"])


class Volumes:
    """`kube` is a tenant's namespace, and `home` the install namespace."""

    def __init__(self, kube, home, cluster_wide, kubeconfig):
        self.kube, self.home, self.cluster_wide, self.kubeconfig = kube, home, cluster_wide, kubeconfig
        self.kubelet = Kubelet(kube)
        self.default_annotations = {}  # Of every DataVolume.
        self.settings = Settings(home.namespace, "registry.example.com/cdi-async:1", "Never")

    def running(self, *modules, **options):
        controllers = [
            module.controller(self.settings) for module in modules or (datavolume, imports, upload, storageprofile)
        ]
        return self.kube.running(*controllers, kubeconfig=self.kubeconfig, **options)

    async def configure(self, status=None, **spec):
        await self.cluster_wide.create(CDIConfig, names.CONFIG, spec=spec, status=status or {})

    async def storage_class(self, name=None, provisioner="example.com/disks", **fields):
        name = name or unique("class")
        self.cluster_wide.remove_later(StorageProfile, name)
        await self.cluster_wide.create(StorageClass, name, provisioner=provisioner, **fields)
        return name

    async def data_volume(self, name, source=HTTP, *, annotations=None, labels=None, **spec):
        if "storage" not in spec:
            spec = {"pvc": {"accessModes": ["ReadWriteOnce"], **size("1Gi")}, **spec}
        spec = {"source": source, **spec} if source else spec
        annotations = self.default_annotations | (annotations or {})
        return await self.kube.create(DataVolume, name, annotations=annotations, labels=labels, spec=spec)

    async def phase(self, name, phase):
        return await self.kube.until(DataVolume, name, lambda it: it["status"].get("phase", "") == phase)

    async def says(self, name, type_, reason, text=""):
        """Wait until a DataVolume has this in a condition and in an Event."""

        def holds(volume):
            return condition(volume, type_)["reason"] == reason and text in condition(volume, type_)["message"]

        volume = await self.kube.until(DataVolume, name, holds)
        await self.kube.event(name, reason, text)
        return volume

    async def noted(self, name, wanted):
        """Wait until a claim has these annotations."""
        return await self.kube.until(
            Claim, name, lambda it: {key: annotations(it).get(key) for key in wanted} == wanted
        )

    async def quota(self, hard, used):
        await self.kube.create(QUOTA, "quota", spec={"hard": hard})
        await self.kube.set_status(QUOTA, "quota", hard=hard, used=used)

    async def foreign_pod(self, name, claim=None, **metadata):
        locked = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
        spec = {
            "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [{"name": "it", "image": "it", "securityContext": locked}],
            "volumes": [{"name": "disk", "persistentVolumeClaim": {"claimName": claim}}] if claim else [],
        }
        return await self.kube.create(Pod, name, spec=spec, **metadata)

    async def versions(self, *kinds):
        found = [item for kind in kinds for item in await self.kube.list(kind)]
        return {uid(item): item["metadata"]["resourceVersion"] for item in found}

    async def until_a_restart_would_write_nothing(self, running, caplog):
        """Call it while the controllers run. Other tests leave work behind, so only this namespace counts."""

        async def nothing_is_due():
            due = await writes_due(running(dry_run=True), caplog)
            assert not [each for each in due if f"{self.kube.namespace}/" in each]
            return True

        await eventually(nothing_is_due)


async def writes_due(dry_run, caplog):
    """What a fresh start would write. A dry run cannot mend what the running controllers have missed."""
    caplog.clear()
    with caplog.at_level(logging.INFO, "cdi_async.runtime.client"):
        async with dry_run as manager:
            await idle(manager)
    return [str(vars(record)) for record in caplog.records if record.getMessage().startswith("Would")]


@asynccontextmanager
async def open_volumes(home, directory):
    kube = await home.elsewhere(RESTRICTED)
    kubeconfig = await kubeconfig_holding(home, rbac.CONTROLLER, directory / "controller")
    async with Scratch(home) as cluster_wide, home.running(collector(Secret, [Pod]), drain=0):
        try:
            yield Volumes(kube, home, cluster_wide, kubeconfig)
        finally:  # Or every later test's controllers would work on them.
            for kind in (DataVolume, Claim, Pod):
                await kube.client.request("DELETE", kind.kind.path(kube.namespace))
