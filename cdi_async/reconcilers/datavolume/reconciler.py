"""Reconciles a DataVolume: creates or adopts its claim, then reports on that claim."""

from collections.abc import Iterable
from dataclasses import replace

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.core import Pod
from cdi_async.api.datavolume import DataVolume, DataVolumeStatus
from cdi_async.api.populators import SOURCE_KINDS
from cdi_async.api.storage import (
    Claim,
    ClaimSpec,
    VolumeSnapshot,
    VolumeSnapshotContent,
)
from cdi_async.clone import csi
from cdi_async.clone.context import Clone
from cdi_async.clone.request import is_clone, is_driver_clone, request_of
from cdi_async.clone.source import find
from cdi_async.clone.target import TargetPlan, plan_target
from cdi_async.clone.temporary_objects import TemporaryObjects
from cdi_async.reconcilers.datavolume import edits, events, ownership, populators, resize, status
from cdi_async.reconcilers.datavolume.claim import (
    NO_CLAIM,
    claim_manifest,
    claim_spec,
    not_rendered,
    request_annotations,
    reserved_claim_spec,
    static_volumes,
)
from cdi_async.runtime import Key, Requeue, find_condition
from cdi_async.storage.data_volume_request import was_made_for
from cdi_async.storage.prime import has_driver
from cdi_async.storage.rendering import RenderingError, Storage
from cdi_async.storage.requests import populator_request
from cdi_async.transfer import blockers
from cdi_async.transfer.blockers import BlockedError
from cdi_async.transfer.claim_updates import ClaimUpdateRefusedError, warn
from cdi_async.transfer.context import WorkerContext
from cdi_async.transfer.event_lookup import look_again

TEMPORARY_OBJECTS = TemporaryObjects(DataVolume, Pod, Claim, VolumeSnapshot, VolumeSnapshotContent, *SOURCE_KINDS)


async def reconcile(context: WorkerContext, key: Key) -> Requeue | None:
    claim = context.cache.get(Claim, key)
    in_progress = _needs_temporary_objects(context.cache.get(DataVolume, key), claim)
    volume = await TEMPORARY_OBJECTS.clean_up(context, key, in_progress=in_progress)
    if not volume or volume.terminating:
        return None
    storage = context.storage
    if claim and ownership.is_detached(volume, claim) and volume.status.phase == "Succeeded":
        await _follow_detached(context, volume, claim, storage)
        return None
    if not (claim and volume.controls(claim)):
        if volume.status.claim_name or volume.status.phase == "Succeeded":
            return await _start_over(context, volume)
        volume = await _update_metadata(context, volume, None)
    clone = Clone(context, request_of(volume), storage, TEMPORARY_OBJECTS)  # Its owner is the volume as last written.
    try:
        if not claim:
            claim = await _create_claim(clone)
        elif not volume.controls(claim):
            adoption = ownership.adoption_patch(volume, claim, storage.config)
            await context.client.verify_current(volume, unchanged=True)  # A deleted owner would take the claim with it.
            claim = await context.client.patch(claim, adoption)
        return await _follow_claim(clone, claim)
    except BlockedError as blocked:
        volume = clone.owner
        new = status.while_blocked(volume, blocked, context.now())
        await _report(context, volume, new, events.on_blocked(volume.status, new, blocked))
        return None if blocked.watched else look_again(volume, context.now())
    except ClaimUpdateRefusedError as refused:
        warn(context, refused.claim, refused.reason)
        return Requeue(30)


async def _update_metadata(context: WorkerContext, volume: DataVolume, claim: Claim | None) -> DataVolume:
    mode = populators.mode_annotations(context, volume, claim)
    return await context.client.patch(volume, ownership.volume_patch(volume, claim, mode))


async def _start_over(context: WorkerContext, volume: DataVolume) -> Requeue | None:
    """Reset the status of a DataVolume whose claim is gone, or the next, empty claim would count as filled."""
    live = await context.client.get(Claim, volume.key)
    if live and volume.controls(live):
        return Requeue(1)
    await _report(context, volume, status.while_blocked(volume, BlockedError(NO_CLAIM), context.now()), ())
    return None


async def _create_claim(clone: Clone[DataVolume]) -> Claim:
    context, storage = clone.context, clone.storage
    if names.PRE_POPULATED in clone.owner.annotations:
        message = f"No PVC found. It is to be restored with its data, as the annotation {names.PRE_POPULATED} says."
        raise BlockedError(NO_CLAIM._replace(message=message), routine=True, watched=True)
    try:
        spec, annotations, fallback, _ = await _plan_claim(clone)
    except RenderingError as error:
        raise not_rendered(clone.owner, error) from error
    volume = clone.owner
    # Had it succeeded since, an empty claim would count as filled.
    await context.client.verify_current(volume, unchanged=True)
    body = claim_manifest(volume, spec, annotations, storage)
    claim = await blockers.create(context.client, Claim, body, "ErrCreatingPVC")
    if assumed := _assumption(volume, spec, storage):
        context.events.normal(volume, *assumed)
    if fallback:
        context.events.warning(claim, *fallback)
    return claim


async def _plan_claim(clone: Clone[DataVolume]) -> TargetPlan:
    volume, storage = clone.owner, clone.storage
    reserved = static_volumes(volume, storage)
    populate = populators.is_wanted(volume) and not reserved
    if not is_clone(volume):
        annotations, spec = request_annotations(volume) | reserved, claim_spec(volume, storage)
        if populate and populators.suits(clone, spec):
            return await populators.target_plan(clone, spec)
        return TargetPlan(spec, annotations)
    if reserved:
        return TargetPlan(reserved_claim_spec(volume, storage), reserved)
    try:
        if populate and populators.suits(clone, spec := (await plan_target(clone, spec_only=True)).spec):
            return await populators.target_plan(clone, spec)
        return await plan_target(clone)
    except BlockedError as blocked:
        raise replace(blocked, phase=blocked.phase or "CloneScheduled") from blocked


async def _follow_claim(clone: Clone[DataVolume], claim: Claim) -> Requeue | None:
    context, volume, storage = clone.context, clone.owner, clone.storage
    client, now = context.client, context.now()
    bound_elsewhere = ownership.bound_to_reserved_volume(claim) is False
    if bound_elsewhere and was_made_for(volume, claim) and not ownership.holds_data(volume, claim):
        if not claim.terminating:
            await client.delete(claim, if_unchanged=True)  # Nothing was written to it.
        return None
    if await edits.discard_if_wrongly_pinned(clone, claim):
        return None
    unpinned = clone.request.data_source and not clone.request.source
    if unpinned and populators.is_own_target(volume, claim) and not (claim.spec.volume_name or claim.terminating):
        await find(clone)  # The populator waits for a pin. CDI writes none, and `kubectl replace` removes ours.
    claim = await edits.follow_spec(clone, claim)
    claim, volume = await edits.restore_request(clone, claim), clone.owner
    if patch := ownership.claim_patch(volume, claim):
        await client.verify_current(volume, unchanged=True)
        claim = await client.patch(claim, patch)
    clone.owner = volume = await _update_metadata(context, volume, claim)
    not_grown = obstacle = None
    if _needs_driver(volume, claim):
        claim, obstacle = await csi.advance(clone, claim)
        volume = clone.owner
    if await resize.start_over_if_too_small(context, volume, claim):
        return None
    if resize.size_was_raised(volume, claim):
        claim, not_grown = await resize.grow(client, volume, claim, storage)
    unbound = claim.status.phase != "Lost" and not claim.bound and volume.status.phase != "Succeeded"
    unbound = unbound and not populator_request(claim)  # The populator looks for the cause, and annotates the claim.
    growing = claim.bound and is_driver_clone(claim) and _needs_driver(volume, claim)
    event = await context.latest_event(claim) if unbound or growing else None
    if growing and event and event.type == "Warning":
        obstacle = obstacle or Reason(event.reason, event.message)
    storage_class = storage.storage_class(claim.spec.storage_class_name)
    observed = status.Observed(
        claim=claim,
        config=storage.config,
        storage_class=storage_class,
        has_driver=has_driver(context.cache, storage_class),
        event_message=event.message if event else "",
        not_grown=not_grown,
        obstacle=obstacle,
    )
    new = status.from_claim(volume, observed, now)
    if new.phase == "Succeeded" != volume.status.phase:
        await client.verify_current(claim)  # An empty one may have taken its place.
    elif volume.status.phase == "Succeeded" != new.phase:
        await client.verify_current(claim, unchanged=True)  # The cached one may be from before it was filled.
    await _report(context, volume, new, events.on_progress(volume.status, new, claim))
    return (
        look_again(claim, now)
        if unbound or growing or not_grown or obstacle or resize.is_too_small(volume, claim)
        else None
    )


def _needs_driver(volume: DataVolume, claim: Claim) -> bool:
    return volume.status.phase != "Succeeded" and csi.has_work(request_of(volume), claim)


async def _follow_detached(context: WorkerContext, volume: DataVolume, claim: Claim, storage: Storage) -> None:
    """Report on a detached claim, without writing to it. Virtual machines still read the DataVolume's status."""
    volume = await _update_metadata(context, volume, None)
    observed = status.Observed(
        claim=claim, config=storage.config, not_grown=resize.detached_resize_refusal(volume, claim)
    )
    new = status.from_claim(volume, observed, context.now())
    await _report(context, volume, new, events.on_progress(volume.status, new, claim))


def _needs_temporary_objects(volume: DataVolume | None, claim: Claim | None) -> bool:
    if not volume or volume.terminating:
        return False
    if not claim:
        return names.PRE_POPULATED not in volume.annotations
    populating = populator_request(claim) and volume.status.phase != "Succeeded"
    return volume.controls(claim) and bool(populating or (is_clone(volume) and _needs_driver(volume, claim)))


async def _report(
    context: WorkerContext, volume: DataVolume, new: DataVolumeStatus, pending: Iterable[events.PendingEvent]
) -> None:
    if volume.status == new:
        return
    await context.client.patch_status(volume, new)
    for reason, warning in pending:
        (context.events.warning if warning else context.events.normal)(volume, *reason)


def _assumption(volume: DataVolume, spec: ClaimSpec, storage: Storage) -> Reason | None:
    profile, given = storage.profile(spec.storage_class_name), volume.spec.claim
    if volume.spec.pvc or given.access_modes or not profile or profile.spec.claim_property_sets:
        return None
    recognized = find_condition(profile.status.conditions, "Recognized")
    if not recognized or recognized.holds or profile.status.provisioner == "kubernetes.io/no-provisioner":
        return None
    return Reason(
        "StorageModesAssumed",
        f"The provisioner {profile.status.provisioner} is not known, so {', '.join(spec.access_modes)} and "
        f"{spec.volume_mode} were assumed. Set spec.claimPropertySets in StorageProfile {profile.name} to choose.",
    )
