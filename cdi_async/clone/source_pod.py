"""The pod that reads a clone's source and sends it to the target's upload server, for one run of that server."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.core import Pod
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.clone import authorization, temporary_objects
from cdi_async.clone.context import invalid
from cdi_async.clone.request import (
    RESTORED_PREFIX,
    CloneRequest,
    CloneSource,
    copied_from,
    expected_annotation,
    populator_request_of,
    request_of,
)
from cdi_async.clone.source import NOT_READY, missing, require_readable, require_unmodified
from cdi_async.protocol import jobs
from cdi_async.runtime import Json, Key
from cdi_async.storage import object_names
from cdi_async.storage.config import Config
from cdi_async.storage.data_volume_request import edited_request
from cdi_async.storage.prime import target_of
from cdi_async.storage.requests import count, is_archive
from cdi_async.transfer import pod_resources
from cdi_async.transfer.blockers import BlockedError
from cdi_async.transfer.claim_users import claims_of
from cdi_async.transfer.context import WorkerContext
from cdi_async.transfer.one_shot import delete_once, run_once
from cdi_async.transfer.pod import Container, Mount, PodPlan, claim_mount
from cdi_async.transfer.pod_status import RUNNING, report, retry_delay
from cdi_async.transfer.upload_server import tls_mount

SOURCE_PODS = temporary_objects.TemporaryObjects(Claim, Pod)


def client_name(target: Claim) -> str:
    return f"clone-source-{target.metadata.uid}"


def server_name(target: Claim) -> str:
    """The name in the target's certificate. No upload's certificate can have it, whatever its claim is called."""
    return f"{target.metadata.uid}.clone-target.{names.GROUP}"


async def keep_running(context: WorkerContext, target: Claim, server: Pod) -> tuple[Reason, dict[str, str]]:
    """Keep a source pod running. Returns its state and more annotations for the target. Raises `BlockedError`.

    We restart it instead of the kubelet, so that authorization and writers are checked before every attempt.
    """
    source = _requested_source(target)
    key = Key(source.namespace, object_names.clone_source_pod(target.metadata.uid))
    server_run = f"{server.metadata.uid} {server.status.pod_ip} {report(server).restarts}"
    failures = count(target.annotations.get(names.POD_RESTARTS))

    def is_current(pod: Pod) -> bool:
        reads_another = any(each != source for each in claims_of(pod))
        return not (pod.terminating or reads_another) and pod.annotations.get(names.CLONE_RECEIVER) == server_run

    async def plan() -> PodPlan:
        planned = await _plan(context, target, key, server)
        await SOURCE_PODS.add_finalizer(context, target, key)
        return temporary_objects.marked(replace(planned, annotations={names.CLONE_RECEIVER: server_run}), target)

    delay = retry_delay(failures)
    run = await run_once(context, target, key, plan, is_ours=is_source_pod, is_current=is_current, retry_after=delay)
    if not run:
        return Reason(), {}
    pod, observed = run.pod, run.observed
    if observed.complete:
        return RUNNING, {}  # Only the target's pod can report success.
    if not pod.finished:
        await _stop_if_modified(context, pod)
    if pod.status.phase == "Pending" and await pod_resources.lacks_secret(context, pod, pod.name):
        await pod_resources.create_secret(context.client, pod, await _secret(context, target, pod.key))
        return Reason(), {}
    name, message = observed.reason
    reason = Reason(name, f"Source pod {key}: {message}" if observed.trouble else message)
    return reason, {names.POD_RESTARTS: str(failures + 1)} if run.retrying else {}


def is_source_pod(pod: Pod) -> bool:
    """Whether a pod with a source pod's name is ours to replace. One that CDI left has only the app label."""
    return pod.labels.get(names.APP_LABEL) == names.APP or temporary_objects.is_temporary(pod)


def _requested_source(target: Claim) -> Key:
    if not (key := copied_from(target)):
        raise invalid(f"The annotation {names.CLONE_REQUEST} must name a PVC, as <namespace>/<name>.")
    return key


async def readable_source(context: WorkerContext, target: Claim) -> Claim:
    """The claim to copy. Raises `BlockedError` unless the target may read it, and it can be read now."""
    key, volume = _requested_source(target), _data_volume(context, target)
    if key.namespace != target.namespace:
        await _authorize(context, target, volume, key)
    if volume and (edited := edited_request(volume, target, expected_annotation(request_of(volume), target))):
        raise BlockedError(edited)
    if not (source := context.cache.get(Claim, key)):
        if key.name.startswith(RESTORED_PREFIX):
            message = f"The source snapshot is yet to be restored to PVC {key}. The copy starts by itself then."
            raise BlockedError(Reason(NOT_READY, message))
        raise BlockedError(missing(CloneSource(key)))
    if is_archive(source) != is_archive(target) or (is_archive(target) and source.spec.block != target.spec.block):
        raise invalid("An archive can only be cloned to an archive of the same volume mode, and a disk to a disk.")
    await require_readable(context, source)
    return source


def _data_volume(context: WorkerContext, target: Claim) -> DataVolume | None:
    return context.cache.get(DataVolume, target_of(context.cache, target).key)


async def _authorize(context: WorkerContext, target: Claim, volume: DataVolume | None, key: Key) -> None:
    """Authorize a copy from another namespace by the DataVolume's token. A tenant can forge anything on a claim."""
    final = target_of(context.cache, target)
    request: CloneRequest[Any] | None
    request = request_of(volume) if volume and volume.controls(final) and not volume.terminating else None
    # A clone that CDI began has no pin, but its token names the source just as well.
    source = request and (request.source or (CloneSource(key) if request.data_source else None))
    if request and source and final is not target:
        request = populator_request_of(final, source, "", request)
    if not (request and source) or key != request.claim_to_copy(source):
        message = (
            f"Only a DataVolume can clone from another namespace, and none of the name {final.name} asks for "
            f"{key}. Create one in place of this PVC."
        )
        raise BlockedError(Reason(authorization.NOT_AUTHORIZED, message))
    await authorization.require(context.client, request, source, context.settings.namespace)


async def _plan(context: WorkerContext, target: Claim, key: Key, server: Pod) -> PodPlan:
    source, volume = await readable_source(context, target), _data_volume(context, target)
    job = jobs.SendJob(
        volume=volume_of(source),
        host=server.status.pod_ip,
        server_name=server_name(target),
        disk_only=target.spec.block,
    )
    plan = reader_plan(source, "send", job, context.config, [tls_mount(key.name)])
    priority_class = volume.spec.priority_class_name if volume else ""
    return replace(plan, priority_class=priority_class, secrets=[await _secret(context, target, key)])


async def _secret(context: WorkerContext, target: Claim, key: Key) -> Json:
    from cdi_async.pki.certificates import Identity
    from cdi_async.transfer import authorities

    servers, clients, lifetimes = await authorities.obtain(context)
    leaf = clients.issue_for_pod(Identity(client_name(target)), lifetimes.client, context.now())
    files = leaf.files() | {"ca.crt": servers.bundle_pem.encode()}
    return {"metadata": temporary_objects.metadata(key, target), "data": files}


async def _stop_if_modified(context: WorkerContext, pod: Pod) -> None:
    try:
        for source in filter(None, (context.cache.get(Claim, key) for key in claims_of(pod))):
            await require_unmodified(context, source)
    except BlockedError:
        await delete_once(context, pod)  # What it reads from now on would not match what it has read.
        raise


def volume_of(source: Claim) -> jobs.Volume:
    return jobs.Volume(path=claim_mount(source).path, block=source.spec.block, archive=is_archive(source))


def reader_plan(source: Claim, worker: str, job: jobs.Message, config: Config, more: Sequence[Mount] = ()) -> PodPlan:
    role, mounts = names.CLONE_SOURCE_ROLE, (claim_mount(source, read_only=True), *more)
    container = Container(name=role, command=("cdi-async", "worker", worker), job=job, mounts=mounts)
    labels = {names.CLONE_SOURCE_LABEL: source.metadata.uid}
    # Most volumes attach to one node at a time, so readers on another would have to wait their turn.
    together = {"labelSelector": {"matchLabels": labels}, "topologyKey": "kubernetes.io/hostname"}
    affinity = copy.deepcopy(dict(config.cdi.workload.affinity or {}))
    preferred = affinity.setdefault("podAffinity", {}).setdefault("preferredDuringSchedulingIgnoredDuringExecution", [])
    preferred.append({"weight": 100, "podAffinityTerm": together})
    return PodPlan(role=role, containers=(container,), labels=labels, extra={"affinity": affinity})
