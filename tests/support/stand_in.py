"""Plays the kubelet, the volume binder and the garbage collector, and keeps a ledger of what workers write."""

import json
import time
from contextlib import suppress
from functools import partial

from cdi_async.api import names
from cdi_async.api.core import ConfigMap, Pod, Secret, Service
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim, StorageClass
from cdi_async.runtime import ConflictError, Controller, Key, NotFoundError, Requeue, Watch, same_name, via
from cdi_async.storage.requests import is_filled
from cdi_async.transfer.claim_users import by_mounted_claim, claims_of
from cdi_async.transfer.pod import DATA_VOLUME, SCRATCH_VOLUME
from tests.support.garbage_collector import collector
from tests.support.ledger import Ledger

FATE = "example.com/fate"  # A label, which a worker inherits from its DataVolume or claim.
NEEDS_SCRATCH, FATAL, ENDLESS, REAL = "needs-scratch", "fatal", "endless", "real"
DIGEST = f"sha256:{'1' * 64}"  # What every poll finds.
_GRACE_SECONDS = 0.3
_SOON = Requeue(0.2)


def _claim_volume(pod, name):
    return next((each.persistent_volume_claim for each in pod.spec.volumes if each.name == name), None)


def _idles(pod):
    return pod.labels.get(names.ROLE_LABEL) == names.CLONE_PREPARATION_ROLE


def _is_spool(volume):
    return volume.name == SCRATCH_VOLUME and not volume.persistent_volume_claim


def _status(pod, phase, state):
    fields = {"imageID": "", "ready": phase == "Running", "restartCount": 0, "state": state}
    containers = [{"name": each.name, "image": each.image, **fields} for each in pod.spec.containers]
    return {"status": {"phase": phase, "containerStatuses": containers, "podIP": "192.0.2.1"}}


def _ended(pod, **outcome):
    return _status(pod, "Succeeded", {"terminated": {"exitCode": 0, "message": json.dumps(outcome)}})


class StandIn:
    """It works in `namespaces`. A worker ends once its volume says that it runs, or else after `patience` seconds."""

    def __init__(self, *namespaces, patience=2.0):
        self.namespaces, self.ledger, self._patience = set(namespaces), Ledger(), patience
        self.driver = None  # A `csi.Driver`, which binds the claims of its own classes.
        self.real_worker = None  # For the fate REAL: gives a pod's outcome, or None while it runs.
        self._started, self._sent_to, self._stopping = {}, set(), {}

    def controllers(self, *, collect=False):
        """With `collect`, objects go when their owner has gone. A pod's Secrets always do."""
        of_claim, of_pod = via(by_mounted_claim), lambda _, pod: claims_of(pod)
        on_node = [Watch(Claim, of_claim), Watch(DataVolume, of_claim)]
        controller = partial(Controller, when=lambda item: item.namespace in self.namespaces)
        collected = (Claim, Pod, Service, Secret, ConfigMap) if collect else (Secret,)
        return [
            controller(Pod, self._run, name="kubelet", watches=on_node, reads=[Service] if self.real_worker else []),
            controller(Claim, self._bind, name="binder", watches=[Watch(Pod, of_pod)], reads=[StorageClass]),
            controller(Claim, self._audit, name="auditor", watches=[Watch(DataVolume, same_name)]),
            *(collector(kind, where=self.namespaces.__contains__) for kind in collected),
            *(self.driver.controllers() if self.driver else ()),
        ]

    def _get(self, context, kind, key):
        found = context.cache.get(kind, key) if key.namespace in self.namespaces else None
        return found if found and not found.terminating else None

    async def _bind(self, context, key):
        if not (claim := self._get(context, Claim, key)) or claim.bound:
            return
        storage_class = context.cache.get(StorageClass, Key("", claim.spec.storage_class_name or ""))
        if self.driver and storage_class and storage_class.provisioner == self.driver.name:
            return
        if not (storage_class and storage_class.waits_for_consumer) or context.cache.lookup(by_mounted_claim, key):
            status = {"phase": "Bound", "capacity": {"storage": str(claim.spec.requested_bytes)}}
            await context.client.patch(claim, {"status": status}, subresource="status")

    async def _run(self, context, key):
        pod = context.cache.get(Pod, key) if key.namespace in self.namespaces else None
        if not pod or pod.labels.get(names.APP_LABEL) != names.APP:
            return None
        if pod.terminating:  # Also one without a node whose delete was interrupted, as Kubernetes' PodGC does.
            return await self._stop(context, pod)
        if pod.finished or pod.spec.scheduling_gates:
            return None
        mounted = {each.name: self._get(context, Claim, each) for each in claims_of(pod)}
        if pod.status.phase == "Running":  # A real cluster keeps a deleted scratch claim until the pod has ended.
            spool = _claim_volume(pod, SCRATCH_VOLUME)
            mounted.pop(spool and spool.claim_name, None)
        if not all(claim and claim.bound for claim in mounted.values()):
            return None
        if any(claim.capacity_bytes < claim.spec.requested_bytes for claim in mounted.values()) and _idles(pod):
            return None  # A volume is grown as it is mounted.
        data = None if _idles(pod) else _claim_volume(pod, DATA_VOLUME)
        target = mounted[data.claim_name] if data and not data.read_only else None
        if data and data.read_only:
            self.ledger.read(pod, mounted[data.claim_name])
        if target and pod.controller and pod.controller.name == target.name and not target.controls(pod):
            return None  # It was made for an earlier claim of this name, and is the collector's.
        if target and not pod.spec.node_name:  # With a node, it stays after a delete until its kubelet has stopped it.
            binding = {"metadata": {"name": pod.name, "uid": pod.metadata.uid}, "target": {"name": "node"}}
            await context.client.request("POST", Pod.kind.path(*pod.key, "binding"), binding)
            return None
        step = self._start if pod.status.phase == "Pending" else self._finish
        patch = await step(context, pod, target)
        if not isinstance(patch, dict):
            return patch
        await context.client.patch(pod, patch, subresource="status")
        return None

    async def _stop(self, context, pod):
        """A worker that has been told to stop goes on writing for a moment."""
        if pod.status.phase == "Running":
            left = self._stopping.setdefault(pod.metadata.uid, time.monotonic()) + _GRACE_SECONDS - time.monotonic()
            if left > 0:
                return Requeue(left)
            live = (await context.client.get_json(Pod.kind, pod.key) or {}).get("metadata", {})
            # A forced delete gives up the right to be waited for, and so does that of a pod without a node, which
            # writes nothing. The API server takes two steps for either, and may be slow or interrupted between them.
            if live.get("uid") == pod.metadata.uid and live["deletionGracePeriodSeconds"]:
                self.ledger.write(pod, pod.controller.uid)
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": pod.metadata.uid}}
        with suppress(NotFoundError, ConflictError):
            await context.client.request("DELETE", Pod.kind.path(*pod.key), options)
        return None

    async def _start(self, context, pod, target):
        for volume in pod.spec.volumes:
            name = volume.secret.secret_name if volume.secret else ""
            if volume.name == "tls-config" and not await context.client.get(Secret, Key(pod.namespace, name)):
                return _SOON
        if target:
            self.ledger.begin(pod, target)
        return _status(pod, "Running", {"running": {}})

    async def _finish(self, context, pod, target):
        if not target:  # It sends a clone, measures a source or polls one; each reader of the outcome takes its part.
            self._sent_to.add(pod.annotations.get(names.CLONE_RECEIVER, "").partition(" ")[0])
            return _ended(pod, result="complete", diskBytes=1 << 20, version={"digest": DIGEST})
        fate = pod.labels.get(FATE)
        if fate == ENDLESS:
            return None
        if fate == REAL:
            outcome = await self.real_worker(context, pod, target)
            return _ended(pod, **outcome) if outcome else _SOON
        left = self._started.setdefault(pod.metadata.uid, time.monotonic()) + self._patience - time.monotonic()
        if left > 0 and not _says_that_it_runs(context.cache, target):
            return Requeue(left)
        if names.CLONE_REQUEST in target.annotations:
            if pod.metadata.uid not in self._sent_to:
                return _SOON
        elif (name := pod.labels.get("service")) and not await context.client.get(Service, Key(pod.namespace, name)):
            return _SOON  # Nothing can be sent to it.
        if fate == NEEDS_SCRATCH and any(_is_spool(each) for each in pod.spec.volumes):
            return _ended(pod, result="needsScratch")
        if fate == FATAL:
            return _ended(pod, result="fatal", reason="ChecksumError", message="checksum mismatch")
        self.ledger.complete(pod, target)
        return _ended(pod, result="complete", message="Complete")

    async def _audit(self, context, key):
        if not (claim := self._get(context, Claim, key)):
            return
        if is_filled(claim):
            self.ledger.reported(claim, claim)
        if not _vouches_for(volume := context.cache.get(DataVolume, key), claim):
            return
        if not self.ledger.is_whole(claim):  # The two caches may be of different moments.
            volume, still = await context.client.get(DataVolume, key), await context.client.get(Claim, key)
            if not (_vouches_for(volume, claim) and still and still.metadata.uid == claim.metadata.uid):
                return
        self.ledger.reported(volume, claim)


def _vouches_for(volume, claim):
    return bool(volume and volume.controls(claim) and volume.status.phase == "Succeeded")


def _says_that_it_runs(cache, claim):
    volume = cache.get(DataVolume, claim.key)
    shown = not volume or volume.status.phase in ("ImportInProgress", "CloneInProgress", "UploadReady")
    return shown and claim.annotations.get(names.POD_READY) == "true"
