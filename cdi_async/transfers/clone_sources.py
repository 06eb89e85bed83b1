"""A claim as the source of a clone: whether it can be read now, and the pod that reads it."""

import copy
from collections.abc import Sequence

from cdi_async.api import names
from cdi_async.api.conditions import Why
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim, PersistentVolume
from cdi_async.policy.clone_source import CloneSource
from cdi_async.protocol import jobs
from cdi_async.runtime import Client, Context, Key
from cdi_async.storage.config import Config
from cdi_async.storage.requests import has_failed, is_archive, is_unfinished
from cdi_async.transfer.blockers import BlockedError
from cdi_async.transfer.claim_users import in_use_message, may_write, users_of
from cdi_async.transfer.pod import Mount, PodPlan, Program, claim_mount

NOT_READY = "CloneSourceNotReady"

_PROVISIONER_WAS_ASKED = {"volume.kubernetes.io/storage-provisioner", "volume.beta.kubernetes.io/storage-provisioner"}
_CHOSEN_BY_THE_BINDER = "pv.kubernetes.io/bound-by-controller"


def missing(source: CloneSource) -> Why:
    message = f"The source {source.kind} {source.key.name} doesn't exist in namespace {source.key.namespace}."
    return Why("CloneWithoutSource", f"{message} Create it, and the clone starts by itself.")


def _unready(context: Context, source: Claim) -> str:
    volume = context.cache.get(DataVolume, source.key)
    if source.terminating:
        return "it is being deleted"
    if names.TEMPORARY_FOR in source.annotations:  # A restored snapshot, which may wait for the pod that reads it.
        return ""
    if source.controller and source.controller.kind == DataVolume.kind.name:
        phase = volume.status.phase if volume and volume.controls(source) else ""
        if phase != "Succeeded":
            return f"its DataVolume is in phase {phase or 'Pending'}"
    elif is_unfinished(source):
        return "it is still being filled"
    return "" if source.bound else "it is not bound"


async def require_readable(context: Context, source: Claim) -> None:
    """Raises `BlockedError` unless it is whole and nothing writes to it. DataVolumes and WORKER_PODS must be cached."""
    if (has_failed(source) or source.status.phase == "Lost") and not source.terminating:
        cause = "filling it has failed for good" if has_failed(source) else "its volume is lost"
        remedy = "Create the source anew, and the clone starts by itself."
        raise BlockedError(Why(NOT_READY, f"The source pvc {source.key} cannot be cloned: {cause}. {remedy}"))
    if cause := _unready(context, source):
        message = f"The source pvc {source.key} is not ready: {cause}. The clone starts by itself when it is."
        raise BlockedError(Why(NOT_READY, message))
    await require_undisturbed(context, source)


async def require_provisioned(client: Client, claim: Claim) -> None:
    """For a bound claim with a `dataSource`, which is ignored if Kubernetes finds it a volume that exists."""
    volume = await client.get(PersistentVolume, Key("", claim.spec.volume_name))
    if (
        not (volume and _PROVISIONER_WAS_ASKED & claim.annotations.keys())
        or _CHOSEN_BY_THE_BINDER in volume.annotations
    ):
        remedy = "It is made anew once it has gone." if claim.terminating else "Delete that PVC, and it is made anew."
        message = (
            f"PVC {claim.key} was bound to PersistentVolume {claim.spec.volume_name}, which existed already and does "
            f"not hold the source's data. {remedy}"
        )
        raise BlockedError(Why("ErrVolumeNotCloned", message))


async def require_undisturbed(context: Context, source: Claim) -> None:
    """What must hold for as long as it is read: nothing writes to it, and a restored snapshot has its data."""
    if source.bound and names.TEMPORARY_FOR in source.annotations:
        await require_provisioned(context.client, source)
    for pod in await users_of(context, source):
        if may_write(pod, source):
            raise BlockedError(Why("CloneSourceInUse", in_use_message(pod, source)))


def volume_of(source: Claim) -> jobs.Volume:
    return jobs.Volume(path=claim_mount(source).path, block=source.spec.block, archive=is_archive(source))


def reader_plan(source: Claim, worker: str, job: jobs.Message, config: Config, more: Sequence[Mount] = ()) -> PodPlan:
    role, mounts = names.CLONE_SOURCE_ROLE, (claim_mount(source, read_only=True), *more)
    program = Program(name=role, command=("cdi-async", "worker", worker), job=job, mounts=mounts)
    labels = {names.CLONE_SOURCE_LABEL: source.metadata.uid}
    # Most volumes attach to one node at a time, so readers on another would have to wait their turn.
    together = {"labelSelector": {"matchLabels": labels}, "topologyKey": "kubernetes.io/hostname"}
    affinity = copy.deepcopy(dict(config.cdi.workload.affinity or {}))
    preferred = affinity.setdefault("podAffinity", {}).setdefault("preferredDuringSchedulingIgnoredDuringExecution", [])
    preferred.append({"weight": 100, "podAffinityTerm": together})
    return PodPlan(role=role, programs=(program,), labels=labels, extra={"affinity": affinity})
