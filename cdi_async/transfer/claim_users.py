"""Finds the pods that use a claim. Our own come from the cache, and all others from the API server."""

from collections.abc import Iterable
from datetime import datetime, timedelta

from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.storage import Claim
from cdi_async.runtime import Index, Key, Source
from cdi_async.transfer.context import WorkerContext
from cdi_async.transfer.event_lookup import age

OURS = f"{names.APP_LABEL}={names.APP}"
WORKER_PODS = Source(Pod, labels=OURS)
_ONLY_BINDS = "kubevirt.io/ephemeral-provisioning"
_BINDING_SECONDS = 120
_SLOW_TO_STOP = timedelta(seconds=30)


def claims_of(pod: Pod) -> Iterable[Key]:
    sources = (volume.persistent_volume_claim for volume in pod.spec.volumes)
    return [Key(pod.namespace, source.claim_name) for source in sources if source]


by_mounted_claim = Index(Pod, claims_of)


async def users_of(context: WorkerContext, claim: Claim) -> list[Pod]:
    """The unfinished pods that use a claim, by name. The controller must cache WORKER_PODS."""
    others = await context.pod_lookup.others(context.client, claim.namespace)
    ours = (context.cache.get(Pod, key) for key in context.cache.lookup(by_mounted_claim, claim.key))
    users = (pod for pod in (*others, *ours) if pod and not pod.finished and claim.key in claims_of(pod))
    return sorted(users, key=lambda pod: pod.name)


def is_about_to_end(pod: Pod, now: datetime) -> bool:
    """Whether this is a pod of ours that is stopping, or a recent one with which KubeVirt only gets a claim bound."""
    if pod.terminating and pod.labels.get(names.ROLE_LABEL) in (names.IMPORTER_ROLE, names.CLONE_PREPARATION_ROLE):
        return now < datetime.fromisoformat(pod.metadata.deletion_timestamp) + _SLOW_TO_STOP  # Past its grace period.
    return _ONLY_BINDS in pod.annotations and age(pod, now) < _BINDING_SECONDS


def may_write(pod: Pod, claim: Claim) -> bool:
    writable = {
        volume.name
        for volume in pod.spec.volumes
        if (source := volume.persistent_volume_claim) and source.claim_name == claim.name and not source.read_only
    }
    uses = [use for each in pod.spec.containers for use in (*each.volume_mounts, *each.volume_devices)]
    read_only = {use.name for use in uses if use.read_only} - {use.name for use in uses if not use.read_only}
    return bool(writable - read_only)


def in_use_message(pod: Pod, claim: Claim) -> str:
    return f"pod {pod.key} using PersistentVolumeClaim {claim.name}"
