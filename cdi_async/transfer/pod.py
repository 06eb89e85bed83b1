"""The pod in which data moves, for every kind of transfer. It passes the `restricted` Pod Security level."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from cdi_async.api import names, quantity
from cdi_async.api.storage import Claim
from cdi_async.protocol import jobs
from cdi_async.runtime import Json, Resource
from cdi_async.storage import import_source
from cdi_async.storage.config import Config
from cdi_async.storage.requests import is_archive, is_true
from cdi_async.transfer.settings import Settings

DATA_VOLUME = "cdi-data-vol"
SCRATCH_VOLUME = "cdi-scratch-vol"
SPOOL_BYTES = 2 << 30  # The most that a worker spools on the node's own disk.
_SPOOL_MARGIN = 64 << 20  # So that the worker notices before the kubelet evicts it.
_QEMU_USER = 107
NETWORK_ANNOTATIONS = {
    "sidecar.istio.io/inject": "false",
    "linkerd.io/inject": "disabled",
    "k8s.v1.cni.cncf.io/networks": None,
    "v1.multus-cni.io/default-network": None,
}


class Mount(NamedTuple):
    name: str
    path: str
    source: Json  # As in a pod's `volumes`, less the name.
    read_only: bool = False
    device: bool = False


@dataclass(frozen=True, kw_only=True)
class Container:
    """One container of a worker pod. Without an `image`, it runs the worker image."""

    name: str
    command: Sequence[str]
    job: jobs.Message | None = None
    mounts: Sequence[Mount] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    image: str = ""
    extra: Json = field(default_factory=dict)  # More fields of the container.


@dataclass(frozen=True, kw_only=True)
class PodPlan:
    """What sets one worker pod apart from the others. The outcome is that of the first of `containers`."""

    role: str
    containers: Sequence[Container]
    init_containers: Sequence[Container] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)
    node_selector: Mapping[str, str] = field(default_factory=dict)
    priority_class: str = ""  # For a pod in another namespace than its owner's.
    extra: Json = field(default_factory=dict)  # More fields of the pod's spec.
    secrets: Sequence[Json] = field(default=(), repr=False)  # Created after the pod, which owns them.


def claim_mount(claim: Claim, *, read_only: bool = False) -> Mount:
    source = {"persistentVolumeClaim": {"claimName": claim.name, "readOnly": read_only}}
    path = jobs.BLOCK_DEVICE if claim.spec.block else jobs.DATA_DIRECTORY
    return Mount(DATA_VOLUME, path, source, read_only, device=claim.spec.block)


def volume_of(claim: Claim, config: Config) -> jobs.Volume:
    preallocate = claim.annotations.get(names.PREALLOCATION_REQUESTED)
    return jobs.Volume(
        path=claim_mount(claim).path,
        block=claim.spec.block,
        archive=is_archive(claim),
        requested_bytes=claim.spec.requested_bytes,
        overhead=config.overhead(claim.spec.storage_class_name, block=claim.spec.block),
        preallocate=bool(config.spec.preallocation) if preallocate is None else is_true(preallocate),
        format=import_source.image_format(claim.annotations),
        member=import_source.archive_member(claim.annotations),
    )


def spool_of(claim: Claim, scratch_claim: str | None) -> tuple[jobs.Scratch, Mount]:
    """A worker's temporary space: the scratch claim if there is one, else an emptyDir with a size limit."""
    if scratch_claim:
        source: Json = {"persistentVolumeClaim": {"claimName": scratch_claim}}
        return jobs.Scratch(), Mount(SCRATCH_VOLUME, jobs.SCRATCH_DIRECTORY, source)
    try:
        limit = max(0, min(SPOOL_BYTES, quantity.to_bytes(claim.annotations.get(names.SPOOL_LIMIT, SPOOL_BYTES))))
    except quantity.QuantityError:
        limit = SPOOL_BYTES
    source = {"emptyDir": {"sizeLimit": quantity.from_bytes(limit + _SPOOL_MARGIN)}}
    return jobs.Scratch(limit_bytes=limit), Mount(SCRATCH_VOLUME, jobs.SCRATCH_DIRECTORY, source)


def owned_metadata(name: str, owner: Resource, role: str) -> Json:
    """The metadata of a worker pod, or of one of its resources, in its owner's namespace."""
    return {
        "name": name,
        "namespace": owner.namespace,
        "labels": {**names.CONTROLLER_LABELS, names.ROLE_LABEL: role, names.OWNER_UID_LABEL: owner.metadata.uid},
        "ownerReferences": [owner.as_owner()],
    }


def worker_pod(name: str, plan: PodPlan, owner: Resource, config: Config, settings: Settings) -> Json:
    """Build the pod's manifest, with the labels, networks, priority class and service account of `owner`."""
    annotations, placement = owner.annotations, config.cdi.workload
    metadata = owned_metadata(name, owner, plan.role)
    networks = {key: annotations.get(key, default) for key, default in NETWORK_ANNOTATIONS.items()}
    mounts = {
        mount.name: mount for container in (*plan.init_containers, *plan.containers) for mount in container.mounts
    }
    spec = {
        "restartPolicy": "OnFailure",
        "enableServiceLinks": False,
        "automountServiceAccountToken": False,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _QEMU_USER,
            "fsGroup": _QEMU_USER,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "initContainers": [_container(container, config, settings) for container in plan.init_containers],
        "containers": [_container(container, config, settings) for container in plan.containers],
        "volumes": [{"name": mount.name, **mount.source} for mount in mounts.values()],
        "nodeSelector": {**placement.node_selector, **plan.node_selector},
        "affinity": placement.affinity or None,
        "tolerations": placement.tolerations,
        "imagePullSecrets": config.status.image_pull_secrets,
        "priorityClassName": annotations.get(names.POD_PRIORITY_CLASS, ""),
        "serviceAccountName": annotations.get(names.POD_SERVICE_ACCOUNT, ""),
        **plan.extra,
    }
    return {
        "metadata": {
            **metadata,
            "labels": {**owner.labels, **metadata["labels"], **plan.labels},
            "annotations": {**{key: value for key, value in networks.items() if value}, **plan.annotations},
        },
        "spec": spec,
    }


def _container(container: Container, config: Config, settings: Settings) -> Json:
    environment = dict(container.environment)
    if container.job:
        environment[jobs.JOB_VARIABLE] = msgspec.json.encode(container.job).decode()
    return {
        "name": container.name,
        "image": container.image or settings.worker_image,
        "imagePullPolicy": "" if container.image else settings.worker_pull_policy,
        "command": [_literal(word) for word in container.command],
        "env": [{"name": name, "value": _literal(value)} for name, value in environment.items()],
        "resources": {"requests": config.pod_resources.requests, "limits": config.pod_resources.limits},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _QEMU_USER,
            "runAsGroup": _QEMU_USER,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "volumeMounts": [
            {"name": mount.name, "mountPath": mount.path, "readOnly": mount.read_only}
            for mount in container.mounts
            if not mount.device
        ],
        "volumeDevices": [{"name": mount.name, "devicePath": mount.path} for mount in container.mounts if mount.device],
        **container.extra,
    }


def _literal(text: str) -> str:
    # The kubelet expands $(NAME), and turns $$ into $.
    return text.replace("$", "$$")
