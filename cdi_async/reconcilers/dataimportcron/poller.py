"""Runs a cron's polls. A source on the network is polled by a pod in the cron's namespace."""

from datetime import datetime
from functools import partial
from typing import NamedTuple

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.core import ConfigMap, Pod, Secret
from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.clone.authorization import denial, may_clone, service_account
from cdi_async.protocol.outcomes import Version
from cdi_async.reconcilers.dataimportcron import image_streams, manifests, polls
from cdi_async.reconcilers.dataimportcron.queue import ASK_AGAIN_SECONDS, PollQueue
from cdi_async.reconcilers.dataimportcron.status import NOT_AUTHORIZED
from cdi_async.runtime import Client, Context, Key
from cdi_async.storage import object_names
from cdi_async.storage.claim_state import Annotations
from cdi_async.storage.config import Config
from cdi_async.transfer import blockers, pod_resources, proxy_login
from cdi_async.transfer.context import WorkerContext
from cdi_async.transfer.event_lookup import age, look_again
from cdi_async.transfer.one_shot import delete_once, run_once
from cdi_async.transfer.pod import PodPlan
from cdi_async.transfer.pod_status import PodReport
from cdi_async.transfer.source_access import access

_POD_RECHECK_SECONDS = 30.0


class Poll(NamedTuple):
    annotations: Annotations  # For the cron.
    wait: float  # Seconds until it needs another look.
    succeeded: bool = False  # The source has answered just now.
    queued: bool = False


async def authorize(client: Client, cron: DataImportCron) -> None:
    """Check that the cron's account may clone its PVC source. Admission sees only the controller's rights."""
    if not (claim := manifests.source_of(cron).pvc):
        return
    source = claim.key(cron.namespace)
    user = service_account(cron.namespace, cron.spec.service_account_name)
    if not await may_clone(client, user, source, cron.namespace):
        message = f"{NOT_AUTHORIZED.message}: {denial(user, source.namespace)}"
        raise blockers.BlockedError(NOT_AUTHORIZED._replace(message=message))


async def advance(context: WorkerContext, queue: PollQueue, cron: DataImportCron, volume: DataVolume | None) -> Poll:
    """Start or follow a poll. Its pod is deleted only after the result is recorded, so a crash loses nothing."""
    now, key = context.now(), Key(cron.namespace, manifests.poller_name(cron))
    if (pod := context.cache.get(Pod, key)) and cron.controls(pod):
        if _is_current(cron, pod):
            return await _run(context, cron, key)
        await stop(context, cron)
        return Poll({}, _POD_RECHECK_SECONDS)
    if (left := (polls.due(cron, volume) - now).total_seconds()) > 0:
        return Poll({}, left)
    try:
        if reference := manifests.source_of(cron).pvc:
            await authorize(context.client, cron)
            return _finished_poll(cron, _claim_version(context, reference.key(cron.namespace)), now)
        if stream := manifests.image_stream(cron):
            image = await image_streams.newest_image(context.client, cron.namespace, stream)
            poll = _finished_poll(cron, Version(digest=image.digest), now)
            return poll._replace(annotations=poll.annotations | {names.IMAGE_STREAM_REFERENCE: image.reference})
        return await _start(context, queue, cron, key)
    except blockers.BlockedError as blocked:
        queue.release(key)
        return _finished_poll(cron, blocked.reason.message, now)


async def stop(context: WorkerContext, cron: DataImportCron) -> None:
    """Delete the cron's poller, if it has one."""
    pod = context.cache.get(Pod, Key(cron.namespace, manifests.poller_name(cron)))
    if pod and cron.controls(pod) and not pod.terminating:
        copy = Key(pod.namespace, object_names.proxy_authorities(pod.name))
        await pod_resources.remove_cluster_authorities(context, copy, cron.metadata.uid)
        await delete_once(context, pod)


async def _start(context: WorkerContext, queue: PollQueue, cron: DataImportCron, key: Key) -> Poll:
    if cron.key not in queue and (missing := await _missing_mount(context.client, cron, context.config)):
        return Poll({names.POLL_ERROR: missing}, look_again(cron, context.now()).after)
    # An error without a failure count was about a missing mount, which exists now.
    cleared: Annotations = {} if names.POLL_FAILURES in cron.annotations else {names.POLL_ERROR: None}
    if not queue.admit(context.cache, cron.key, key):
        return Poll(cleared, ASK_AGAIN_SECONDS, queued=True)
    poll = await _run(context, cron, key)
    return poll._replace(annotations=cleared | poll.annotations)


def _is_current(cron: DataImportCron, pod: Pod) -> bool:
    edited = any(pod.annotations.get(key, value) != value for key, value in manifests.spec_hashes(cron).items())
    return pod.annotations.get(names.POLL_ID) == polls.poll_id(cron) and not (edited or pod.terminating)


async def _run(context: WorkerContext, cron: DataImportCron, key: Key) -> Poll:
    now, pulled_by_node = context.now(), manifests.pulled_by_node(cron)

    async def plan() -> PodPlan:
        name = object_names.proxy_authorities(key.name)
        copy = (
            None
            if pulled_by_node
            else await pod_resources.copy_cluster_authorities(context, cron, name, names.POLLER_ROLE)
        )
        return await proxy_login.add_to(
            context, cron, manifests.poller(cron, polls.poll_id(cron), copy, context.config)
        )

    if not (
        run := await run_once(context, manifests.as_pod_owner(cron), key, plan, is_current=partial(_is_current, cron))
    ):
        return Poll({}, _POD_RECHECK_SECONDS)
    late = age(run.pod, now) > manifests.poll_seconds(cron)
    found = polls.answer(run.pod, run.observed, pulled_by_node=pulled_by_node, late=late)
    if isinstance(found, PodReport):
        return Poll({names.POLL_ERROR: found.reason.message} if found.trouble else {}, look_again(run.pod, now).after)
    return _finished_poll(cron, found, now)


def _finished_poll(cron: DataImportCron, found: Version | str, now: datetime) -> Poll:
    annotations = polls.failed(cron, found, now) if isinstance(found, str) else polls.succeeded(cron, found, now)
    wait = (polls.parse_time(annotations[names.NEXT_POLL]) - now).total_seconds()
    return Poll(annotations, wait, succeeded=isinstance(found, Version))


def _claim_version(context: Context, key: Key) -> Version:
    if not (claim := context.cache.get(Claim, key)):
        message = f"PVC {key.name} does not exist in namespace {key.namespace}. Create it."
        raise blockers.BlockedError(Reason(message=message))
    return Version(digest=f"uid:{claim.metadata.uid}")


async def _missing_mount(client: Client, cron: DataImportCron, config: Config) -> str | None:
    """A message if a Secret or ConfigMap is missing. The kubelet would take two minutes to notice its arrival."""
    if client.dry_run:
        return None
    for mount in access(manifests.claim_annotations(cron), config, None).mounts:
        secret = mount.source.get("secret")
        kind: pod_resources.Mountable = Secret if secret else ConfigMap
        name = secret["secretName"] if secret else mount.source["configMap"]["name"]
        if not await pod_resources.exists(client, kind, Key(cron.namespace, name)):
            return (
                f"{kind.kind.name} {name} does not exist in namespace {cron.namespace}. "
                "Create it, and the poll goes on by itself."
            )
    return None
