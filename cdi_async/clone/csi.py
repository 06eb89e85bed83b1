"""What a storage driver does for a clone once the target's claim exists: fill and grow it, or restore a snapshot."""

from collections.abc import Callable
from typing import Any

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.storage import Claim, VolumeSnapshot, VolumeSnapshotContent
from cdi_async.clone import snapshots
from cdi_async.clone.context import SOURCE_UID, Clone
from cdi_async.clone.request import CloneRequest, CloneSource, copied_from, is_driver_clone
from cdi_async.clone.source import NOT_READY, missing, ready_content, require_provisioned
from cdi_async.clone.strategy import Original
from cdi_async.protocol import sizes
from cdi_async.runtime import ApiError, Key, metadata_patch
from cdi_async.runtime.objects import R
from cdi_async.storage.claim_state import waits_for_binding
from cdi_async.storage.requests import count, is_filled
from cdi_async.transfer.blockers import BlockedError, is_refusal, refusal
from cdi_async.transfer.one_shot import delete_once
from cdi_async.transfer.pod import Container, PodPlan, claim_mount


def _copied_snapshot(request: CloneRequest[Any], claim: Claim) -> CloneSource | None:
    source = request.source
    return source if source and source.snapshot and copied_from(claim) == request.claim_to_copy(source) else None


def has_work(request: CloneRequest[Any], claim: Claim) -> bool:
    """For the target's claim. Without work, the clone needs no temporary object."""
    if is_filled(claim) or claim.terminating:
        return False
    return is_driver_clone(claim) or bool(_copied_snapshot(request, claim))


async def advance(clone: Clone[Any], claim: Claim) -> tuple[Claim, Reason | None]:
    """The claim as it is afterwards, and what is in the way."""
    try:
        if source := _copied_snapshot(clone.request, claim):
            await _restore(clone, source, claim)
            return claim, None
        return await _finish(clone, claim) if claim.bound else (claim, await _bind(clone, claim))
    except BlockedError as stop:
        return claim, stop.reason


async def _restore(clone: Clone[Any], source: CloneSource, claim: Claim) -> None:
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
    if not claim.spec.volume_name and await cannot_be_filled(clone, claim):
        await clone.context.client.delete(claim, if_unchanged=True)  # It holds nothing, and the clone starts over.
        return None
    if leaving := source_is_leaving(clone, claim):
        return leaving
    storage_class = clone.storage.storage_class(claim.spec.storage_class_name)
    forced = storage_class and storage_class.waits_for_consumer and not waits_for_binding(claim, clone.storage.config)
    return await _mount(clone, claim) if forced else None


async def _finish(clone: Clone[Any], claim: Claim) -> tuple[Claim, Reason | None]:
    client, size = clone.context.client, count(claim.annotations[names.CLONE_SIZE])
    await require_provisioned(client, claim)
    if await may_hold_other_data(clone, claim):
        await client.delete(claim, if_unchanged=True)  # Nobody was told that it is filled, and the clone starts over.
        return claim, None
    vouched_for: dict[str, str | None] = {SOURCE_UID: None}  # What becomes of the source no longer matters.
    if claim.capacity_bytes >= size:
        done = vouched_for | {names.POD_PHASE: "Succeeded", names.CLONE_OF: "true"}
        return await client.patch(claim, metadata_patch(claim, annotations=done)), None
    if claim.spec.requested_bytes < size:
        larger = {"spec": {"resources": {"requests": {"storage": str(size)}}}}
        try:
            return await client.patch(claim, metadata_patch(claim, annotations=vouched_for) | larger), None
        except ApiError as error:
            if not is_refusal(error):
                raise
            return claim, refusal(f"Growing PVC {claim.name} to {sizes.readable(size)}", error, "ExpansionRefused")
    needs_node = any(each.type == "FileSystemResizePending" for each in claim.status.conditions)
    return claim, await _mount(clone, claim) if needs_node else None


async def _mount(clone: Clone[Any], claim: Claim) -> Reason | None:
    """Binding and the last step of growing both wait for a pod, so run one that does nothing."""
    role = names.CLONE_PREPARATION_ROLE
    plan = PodPlan(role=role, containers=(Container(name=role, command=("true",), mounts=(claim_mount(claim),)),))
    key = Key(claim.namespace, f"prep-{clone.owner.metadata.uid}")
    pod, observed, _ = await clone.run_pod(key, plan, retry_after=0)
    return observed.reason if observed.trouble and not pod.finished else None


async def _is_lost(clone: Clone[Any], kind: type[R], key: Key, usable: Callable[[R], bool]) -> bool:
    if (cached := clone.context.cache.get(kind, key)) and usable(cached):
        return False
    return not ((live := await clone.context.client.get(kind, key)) and usable(live))


def _named(claim: Claim) -> tuple[Key, bool]:
    """Its `dataSource`, and whether that is a claim."""
    assert claim.spec.data_source
    return Key(claim.namespace, claim.spec.data_source.name), claim.spec.data_source.kind == Claim.kind.name


async def cannot_be_filled(clone: Clone[Any], claim: Claim) -> bool:
    """For a claim that has no volume yet. The provisioner would refuse it for ever, or take the wrong data."""
    (named, of_claim), uid = _named(claim), claim.annotations.get(SOURCE_UID)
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


def source_is_leaving(clone: Clone[Any], claim: Claim) -> Reason | None:
    """The claim is kept all the same: a driver that has begun may finish, and it would hold the last of the data."""
    (named, of_claim), cache = _named(claim), clone.context.cache
    source = cache.get(Claim, named) if of_claim else cache.get(VolumeSnapshot, named)
    if not (source and source.terminating):
        return None
    message = (
        f"The source {source.kind.name} {named} is being deleted, and the storage driver begins no clone from it now. "
        f"If PVC {claim.name} stays Pending, delete this DataVolume, which lets the source go."
    )
    return Reason(NOT_READY, message)


async def may_hold_other_data(clone: Clone[Any], claim: Claim) -> bool:
    """For a bound claim. Another claim has taken its source's name, maybe before the driver looked."""
    named, of_claim = _named(claim)
    if not (of_claim and (uid := claim.annotations.get(SOURCE_UID))):
        return False
    source = await clone.context.client.get(Claim, named)
    return bool(source and source.metadata.uid != uid)
