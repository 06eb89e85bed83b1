"""Pods that run once and are not restarted: a clone's source pod, size probe and preparation pod, and a poller."""

import math
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from msgspec.structs import replace

from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.runtime import Json, Key, ObjectMeta, Resource
from cdi_async.storage.config import Config
from cdi_async.transfer import blockers, pod_resources
from cdi_async.transfer.context import WorkerContext
from cdi_async.transfer.event_lookup import age
from cdi_async.transfer.pod import DATA_VOLUME, PodPlan, worker_pod
from cdi_async.transfer.pod_status import PodReport
from cdi_async.transfer.settings import Settings


class Run(NamedTuple):
    pod: Pod
    observed: PodReport
    retrying: bool = False  # It ended without completing, and has just been deleted.


def manifest(key: Key, plan: PodPlan, owner: Resource, config: Config, settings: Settings) -> Json:
    """Build the pod. Outside its owner's namespace it inherits no metadata, since a tenant can write that."""
    if key.namespace == owner.namespace:
        body = worker_pod(key.name, plan, owner, config, settings)
    else:
        priority = {names.POD_PRIORITY_CLASS: plan.priority_class}
        bare = ObjectMeta(namespace=key.namespace, uid=owner.metadata.uid, annotations=priority)
        body = worker_pod(key.name, plan, replace(owner, metadata=bare), config, settings)
        del body["metadata"]["ownerReferences"]
    body["spec"]["restartPolicy"] = "Never"
    if any(volume["name"] == DATA_VOLUME for volume in body["spec"]["volumes"]):
        del body["spec"]["securityContext"]["fsGroup"]  # Some drivers apply it even to a read-only mount.
    return body


async def run_once(
    context: WorkerContext,
    owner: Resource,
    key: Key,
    plan: Callable[[], Awaitable[PodPlan]],
    *,
    is_ours: Callable[[Pod], bool] | None = None,
    is_current: Callable[[Pod], bool] = lambda _: True,
    retry_after: float = math.inf,
) -> Run | None:
    """Create the pod from `plan` if it is missing, and report on it. Raises `BlockedError`.

    An existing pod must pass `is_ours`; by default, `owner` must control it. It is deleted, so that a later call
    creates the next, if it is not current (the result is then None) or has ended without completing and is
    `retry_after` seconds old.
    """
    client = context.client
    if not (pod := context.cache.get(Pod, key) or await client.get(Pod, key)):
        planned = await plan()
        body = manifest(key, planned, owner, context.config, context.settings)
        pod = await pod_resources.create_pod(client, body, planned.secrets)
    elif not (is_ours or owner.controls)(pod):
        raise blockers.taken(Pod, key)
    elif not is_current(pod):
        await delete_once(context, pod)
        return None
    observed = await context.report_on(pod)
    retrying = pod.finished and not observed.complete and max(age(pod, context.now()), 0) >= retry_after
    if retrying:
        await delete_once(context, pod)
    return Run(pod, observed, retrying)


async def delete_once(context: WorkerContext, item: Resource) -> None:
    if not item.terminating:
        await context.client.delete(item)
