"""Workers that were made for what their claim no longer asks: an earlier source, or another stage.

A pod carries the annotations that identify its claim's request. One whose annotations differ from the claim's is not
let through its scheduling gate, its outcome is never recorded, and its successor starts only once it has stopped.
"""

from collections.abc import Sequence

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.core import Pod
from cdi_async.api.storage import Claim
from cdi_async.runtime import Context, Key, Resource
from cdi_async.storage import stages
from cdi_async.storage.requests import is_filled, is_true
from cdi_async.transfer.claim_users import in_use_message, is_about_to_end
from cdi_async.transfer.pod_status import report

_IDENTITY = (names.REQUEST_HASH, names.CURRENT_CHECKPOINT, names.PREVIOUS_CHECKPOINT)


def request_identity(item: Resource) -> dict[str, str]:
    return {key: value for key in _IDENTITY if (value := item.annotations.get(key))}


def is_superseded(pod: Pod, claim: Claim) -> bool:
    return request_identity(pod) != request_identity(claim)


def has_stopped(pod: Pod, claim: Claim) -> bool:
    """Whether this is an earlier worker that writes no more, although a sidecar may keep its pod running."""
    return claim.controls(pod) and is_superseded(pod, claim) and report(pod).outcome is not None


def _is_retained(pod: Pod, claim: Claim) -> bool:
    """Whether the pod copied an earlier stage, and the user wants its log."""
    stage = pod.annotations.get(names.CURRENT_CHECKPOINT, "")
    recorded = is_filled(claim) or stages.is_copied(claim, stage)
    wanted = is_true(claim.annotations.get(names.RETAIN_POD)) and not claim.terminating
    return wanted and recorded and report(pod).complete


async def delete(context: Context, claim: Claim, pods: Sequence[Pod]) -> None:
    """Delete those of the claim's pods that are superseded."""
    for pod in pods:
        if is_superseded(pod, claim) and not (pod.terminating or _is_retained(pod, claim)):
            await context.client.verify_current(claim, unchanged=True)  # It may be the claim that is out of date.
            await context.client.delete(pod)


async def last_worker(context: Context, claim: Claim, name: str) -> Pod | None:
    """The importer that the claim names, if that is not `name` and may still write. The cache may not have it yet."""
    recorded = claim.annotations.get(names.IMPORT_POD_NAME) or name
    pod = await context.client.get(Pod, Key(claim.namespace, recorded)) if recorded != name else None
    return pod if pod and claim.controls(pod) and not report(pod).outcome else None


def waiting_for(context: Context, pod: Pod, claim: Claim) -> Reason:
    """Why the next worker does not start. It is routine, and has no message, until the pod is slow to go."""
    return Reason("ImportTargetInUse", "" if is_about_to_end(pod, context.now()) else in_use_message(pod, claim))
