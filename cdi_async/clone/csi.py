"""Follows a clone that the CSI driver works on, once the target claim exists.

The driver either fills the claim, which is then expanded, or restores a snapshot to a temporary claim for copying.
"""

from collections.abc import Callable
from typing import Any

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.core import Pod
from cdi_async.api.storage import Claim, VolumeSnapshot, VolumeSnapshotContent
from cdi_async.clone import receipts, snapshots
from cdi_async.clone.context import SOURCE_UID, Clone
from cdi_async.clone.request import CloneRequest, CloneSource, copied_from, is_driver_clone
from cdi_async.clone.source import NOT_READY, missing, ready_content, requester, require_provisioned
from cdi_async.clone.strategy import Original
from cdi_async.clone.temporary_objects import is_temporary
from cdi_async.runtime import Key, metadata_patch
from cdi_async.runtime.objects import R
from cdi_async.storage.claim_state import waits_for_binding
from cdi_async.storage.receipt import replacing
from cdi_async.storage.requests import count, is_filled
from cdi_async.transfer.blockers import BlockedError
from cdi_async.transfer.claim_updates import expand_claim
from cdi_async.transfer.claim_users import in_use_message, is_about_to_end
from cdi_async.transfer.one_shot import delete_once
from cdi_async.transfer.pod import Container, PodPlan, claim_mount


def has_work(request: CloneRequest[Any], claim: Claim) -> bool:
    """Whether `advance` has anything to do for the target claim. If not, no temporary object is needed."""
    if is_filled(claim) or claim.terminating:
        return False
    return is_driver_clone(claim) or bool(_copied_snapshot(request, claim))


async def advance(clone: Clone[Any], claim: Claim) -> tuple[Claim, Reason | None]:
    """Take the next step. Returns the updated claim, and the reason if the clone is blocked."""
    try:
        if source := _copied_snapshot(clone.request, claim):
            await _restore(clone, source, claim)
            return claim, None
        return await _finish(clone, claim) if claim.bound else (claim, await _bind(clone, claim))
    except BlockedError as stop:
        return claim, stop.reason


def _copied_snapshot(request: CloneRequest[Any], claim: Claim) -> CloneSource | None:
    source = request.source
    return source if source and source.snapshot and copied_from(claim) == request.claim_to_copy(source) else None


async def _restore(clone: Clone[Any], source: CloneSource, claim: Claim) -> None:
    """Restore the source snapshot to the temporary claim that is then copied."""
    cache = clone.context.cache
    await clone.authorize(source)
    restored = cache.get(Claim, clone.request.restored_claim(source.key))
    if restored and restored.spec.data_source and restored.spec.data_source.name != source.key.name:
        await delete_once(clone.context, restored)  # The pin has changed since.
        return
    if restored and restored.bound:
        await require_provisioned(clone.context.client, restored)
        return
    if not (snapshot := cache.get(VolumeSnapshot, source.key)):
        raise BlockedError(missing(source))
    original = Original.of_snapshot(snapshot, await ready_content(clone, snapshot))
    if not restored:
        await snapshots.restore_for_copy(clone, snapshot, original, claim.spec)


async def _bind(clone: Clone[Any], claim: Claim) -> Reason | None:
    """Help an unbound claim to bind, or delete it if it never can."""
    if not claim.spec.volume_name and await _cannot_be_filled(clone, claim):
        await clone.context.client.delete(claim, if_unchanged=True)  # It holds nothing, and the clone starts over.
        return None
    if leaving := _source_terminating(clone, claim):
        return leaving
    storage_class = clone.storage.storage_class(claim.spec.storage_class_name)
    forced = storage_class and storage_class.waits_for_consumer and not waits_for_binding(claim, clone.storage.config)
    return await _mount(clone, claim) if forced and names.SELECTED_NODE not in claim.annotations else None


async def _cannot_be_filled(clone: Clone[Any], claim: Claim) -> bool:
    """Whether the provisioner would refuse this unbound claim for ever, or fill it with the wrong data."""
    (named, of_claim), uid = _data_source(claim), claim.annotations.get(SOURCE_UID)
    if of_claim:
        size = claim.spec.requested_bytes
        return await _is_lost(
            clone, Claim, named, lambda it: it.metadata.uid == uid and it.spec.requested_bytes <= size
        )
    if named.name != clone.request.snapshot_name:
        return await _is_lost(clone, VolumeSnapshot, named, lambda it: it.metadata.uid == uid)
    # A deleted snapshot stays while a claim waits for it, and is no longer restored.
    if await _is_lost(clone, VolumeSnapshot, named, lambda it: not it.terminating):
        return True
    if not (source := clone.request.source):
        return False
    mirrored = source.key.namespace != claim.namespace
    if mirrored and await _is_lost(clone, VolumeSnapshotContent, Key("", named.name), lambda it: not it.terminating):
        return True
    # A mirror goes on saying that it is ready when its original, and with that the data, has gone.
    original = source.key if source.snapshot else Key(source.key.namespace, named.name)
    return await _is_lost(clone, VolumeSnapshot, original, lambda it: it.metadata.uid == uid and not it.terminating)


async def _is_lost(clone: Clone[Any], kind: type[R], key: Key, usable: Callable[[R], bool]) -> bool:
    if (cached := clone.context.cache.get(kind, key)) and usable(cached):
        return False
    return not ((live := await clone.context.client.get(kind, key)) and usable(live))


def _source_terminating(clone: Clone[Any], claim: Claim) -> Reason | None:
    """The reason to report if the source is being deleted. The claim stays: a running clone may still finish."""
    (named, of_claim), cache = _data_source(claim), clone.context.cache
    source = cache.get(Claim, named) if of_claim else cache.get(VolumeSnapshot, named)
    if not (source and source.terminating):
        return None
    message = (
        f"The source {source.kind.name} {named} is being deleted, and the storage driver begins no clone from it now. "
        f"If PVC {claim.name} stays Pending, delete this {requester(clone)}, which lets the source go."
    )
    return Reason(NOT_READY, message)


async def _finish(clone: Clone[Any], claim: Claim) -> tuple[Claim, Reason | None]:
    """Check a bound claim, expand it to the requested size, and mark it as filled."""
    client, size = clone.context.client, count(claim.annotations[names.CLONE_SIZE])
    await require_provisioned(client, claim)
    if await _may_hold_other_data(clone, claim):
        await client.delete(claim, if_unchanged=True)  # Nobody was told that it is filled, and the clone starts over.
        return claim, None
    verified: dict[str, str | None] = {SOURCE_UID: None}  # What becomes of the source no longer matters.
    if claim.capacity_bytes >= size:
        pod = clone.context.cache.get(Pod, _mounting_pod(clone, claim))
        if pod and is_temporary(pod) and not pod.finished:
            # If the volume is rebound while the kubelet mounts it, that mount fails for ever and holds up all others.
            await delete_once(clone.context, pod)
            lingers = pod.terminating and not is_about_to_end(pod, clone.context.now())
            return claim, Reason("CloneTargetInUse", in_use_message(pod, claim)) if lingers else None
        done = verified | {names.POD_PHASE: "Succeeded", names.CLONE_OF: "true", names.CLONE_RECEIPT: None}
        done |= replacing(receipts.of_driver_clone(claim), clone.context.now())
        return await client.patch(claim, metadata_patch(claim, annotations=done)), None
    if claim.spec.requested_bytes < size:
        return await expand_claim(client, claim, size, verified)
    needs_node = any(each.type == "FileSystemResizePending" for each in claim.status.conditions)
    return claim, await _mount(clone, claim) if needs_node else None


async def _may_hold_other_data(clone: Clone[Any], claim: Claim) -> bool:
    """Whether another claim has taken the source's name, so that the driver may have cloned the wrong one."""
    named, of_claim = _data_source(claim)
    if not (of_claim and (uid := claim.annotations.get(SOURCE_UID))):
        return False
    source = await clone.context.client.get(Claim, named)
    return bool(source and source.metadata.uid != uid)


async def _mount(clone: Clone[Any], claim: Claim) -> Reason | None:
    """Run a pod that only mounts the claim. Late binding and filesystem expansion both need one."""
    role = names.CLONE_PREPARATION_ROLE
    plan = PodPlan(role=role, containers=(Container(name=role, command=("true",), mounts=(claim_mount(claim),)),))
    pod, observed, _ = await clone.run_pod(_mounting_pod(clone, claim), plan, retry_after=0)
    return observed.reason if observed.trouble and not pod.finished else None


def _mounting_pod(clone: Clone[Any], claim: Claim) -> Key:
    return Key(claim.namespace, f"prep-{clone.owner.metadata.uid}")


def _data_source(claim: Claim) -> tuple[Key, bool]:
    """The key of the claim's `dataSource`, and whether that is a claim rather than a snapshot."""
    assert claim.spec.data_source
    return Key(claim.namespace, claim.spec.data_source.name), claim.spec.data_source.kind == Claim.kind.name
