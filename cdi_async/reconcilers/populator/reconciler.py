"""Reconciles a populator's target: creates its prime claim, and follows that until it is filled."""

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.core import Pod
from cdi_async.api.storage import Claim, VolumeSnapshot, VolumeSnapshotContent
from cdi_async.clone import csi
from cdi_async.clone.context import Clone
from cdi_async.clone.request import expected_annotation, is_driver_clone
from cdi_async.clone.target import TargetPlan, plan_target
from cdi_async.clone.temporary_objects import TemporaryObjects
from cdi_async.reconcilers.populator import handover, manifests, primes
from cdi_async.reconcilers.populator.reporting import annotate, record_blocker
from cdi_async.reconcilers.populator.sources import Content, requested_content
from cdi_async.runtime import AlreadyExistsError, Context, Key, Requeue, finalizer
from cdi_async.storage import stages
from cdi_async.storage.data_volume_request import asks_for
from cdi_async.storage.prime import can_populate, prime_name, prime_spec, waits_for_node
from cdi_async.storage.requests import Request, is_archive, is_filled, populator_request
from cdi_async.transfer import blockers, spec_changes
from cdi_async.transfer.blockers import BlockedError
from cdi_async.transfer.claim_updates import ClaimUpdateRefusedError, update_claim, warn
from cdi_async.transfer.context import WorkerContext
from cdi_async.transfer.event_lookup import look_again

TEMPORARY_OBJECTS = TemporaryObjects(Claim, Pod, Claim, VolumeSnapshot, VolumeSnapshotContent)

_CDI_FINALIZER = f"{names.GROUP}/clonePopulator"


async def reconcile(context: WorkerContext, key: Key) -> Requeue | None:
    claim = context.cache.get(Claim, key)
    target = claim if claim and populator_request(claim) else None
    if target and not (target.terminating or is_filled(target) or target.status.phase == "Lost"):
        try:
            return await _populate(context, target)
        except ClaimUpdateRefusedError as refused:
            warn(context, target, refused.reason)
            return Requeue(30)
    for prime in primes.candidates(context.cache, key):
        await primes.discard(context, prime, target)
    if claim and not target and names.CLONE_REQUEST in claim.annotations:
        return None  # Its temporary objects are the host-assisted clone's.
    if claim := await TEMPORARY_OBJECTS.clean_up(context, key, in_progress=False):
        await context.client.remove_finalizer(claim, _CDI_FINALIZER)
    return None


async def _populate(context: WorkerContext, target: Claim) -> Requeue | None:
    content, missing = None, BlockedError(Reason())
    try:
        content = requested_content(context.cache, target)
    except BlockedError as blocked:
        missing = blocked  # A prime that exists is finished all the same, if it can be.
    prime = await primes.select(context, target, content)

    async def rescue(_: Context, deleted: Claim) -> None:
        if is_filled(deleted) and not target.spec.volume_name:  # Or its volume would go with it.
            await handover.hand_over(context, target, deleted, content)

    released = prime and prime.terminating and not primes.is_held(prime)
    if prime and not released and not (prime := await finalizer(context, prime, names.PRIME_FINALIZER, rescue)):
        return None
    if target.spec.volume_name:
        await handover.conclude(context, target, prime)
        return None
    if await handover.is_reserved(context, target):
        return look_again(target, context.now())  # Kubernetes binds it next.
    if prime and prime.terminating:
        message = f"PVC {prime.key} is being deleted. It is made anew once no pod uses it and its finalizers have gone."
        missing = BlockedError(Reason("ErrResourceMarkedForDeletion", message), watched=True)
    elif prime and is_filled(prime):
        await handover.hand_over(context, target, prime, content)
        return look_again(target, context.now())
    elif prime:
        return await _follow(context, target, prime, content, missing.reason)
    elif content:
        if names.PRIME_NAME in target.annotations:  # What it shows is a prime's that has gone.
            await annotate(context, target, manifests.without_prime(target, Reason()))
            return None
        return await _create_prime(context, target, content)
    return await record_blocker(context, target, missing)


async def _create_prime(context: WorkerContext, target: Claim, content: Content) -> Requeue | None:
    clone = content.clone and Clone(context, content.clone, context.storage, TEMPORARY_OBJECTS)
    try:
        _require_class(context, target)
        plan = await plan_target(clone) if clone else TargetPlan(prime_spec(target), content.request)
        target = clone.owner if clone else target
        await context.client.verify_current(target, unchanged=True)
        body = manifests.prime_manifest(
            target, content, plan.spec, plan.annotations, plan.namespace or target.namespace
        )
        try:
            await blockers.create(context.client, Claim, body, "ErrCreatingPVCPrime")
        except AlreadyExistsError:
            key = Key(body["metadata"]["namespace"], prime_name(target))
            if (found := context.cache.get(Claim, key)) and not primes.serves(found, target, content):
                raise blockers.taken(Claim, key) from None
            return look_again(target, context.now())  # The index of primes is behind.
    except BlockedError as blocked:
        return await record_blocker(context, clone.owner if clone else target, blocked)
    created = f"[{prime_name(target)}] : PVC Prime created successfully"
    context.events.normal(target, "CreatedPVCPrimeSuccessfully", created)
    if plan.fallback:
        warn(context, target, plan.fallback)
    return None


def _require_class(context: WorkerContext, target: Claim) -> None:
    name = target.spec.storage_class_name
    storage_class = context.storage.storage_class(name)
    if not storage_class or not (can_populate(storage_class) or "pv.kubernetes.io/migrated-to" in target.annotations):
        problem = "does not exist" if name and not storage_class else "has no external provisioner"
        cause = f"StorageClass {name} {problem}" if name else "the PVC has no StorageClass"
        message = f"A populator cannot fill PVC {target.name}: {cause}. Use the class of a CSI driver, or a DataVolume."
        raise BlockedError(Reason("ErrClaimNotValid", message), watched=True)
    if waits_for_node(target, storage_class):
        raise BlockedError(Reason(), watched=True)


async def _follow(
    context: WorkerContext, target: Claim, prime: Claim, content: Content | None, missing: Reason
) -> Requeue | None:
    if content and content.volume:
        prime = await spec_changes.correct_source(context, content.volume, prime)
    if prime.status.phase == "Lost" or (content and _asks_for_other_data(prime, content)):
        # It holds nothing that is wanted, unless it has been filled since. The work starts over.
        await context.client.delete(prime, if_unchanged=True)
        return None
    if content and prime.namespace == target.namespace:
        prime = await update_claim(context.client, prime, manifests.worker_settings(target, prime, content))
        prime = await _advance_stage(context, prime, content)
    # An import or upload needs nothing more from its source object. A clone may.
    obstacle = missing if missing.name and populator_request(target) is Request.CLONE else None
    driving = content and content.clone and csi.has_work(content.clone, prime)
    if content and content.clone and driving:
        clone = Clone(context, content.clone, context.storage, TEMPORARY_OBJECTS)
        prime, obstacle = await csi.advance(clone, prime)
        target = clone.owner
    event = await context.latest_event(prime) if driving or not prime.bound else None
    if event and prime.bound and event.type == "Warning" and is_driver_clone(prime):
        obstacle = obstacle or Reason(event.reason, event.message)
    await annotate(context, target, manifests.mirrored(target, prime, event.message if event else "", obstacle))
    return look_again(prime, context.now()) if driving or not (content and prime.bound) else None


async def _advance_stage(context: WorkerContext, prime: Claim, content: Content) -> Claim:
    if content.volume:
        return await spec_changes.advance_stage(context, content.volume, prime)
    annotations = stages.advance(prime, content.import_spec) if content.import_spec else {}
    return await update_claim(context.client, prime, annotations)


def _asks_for_other_data(prime: Claim, content: Content) -> bool:
    """Whether the prime was edited, or made for a source that has been replaced since."""
    if is_driver_clone(prime):
        return not content.clone
    wanted = expected_annotation(content.clone, prime) if content.clone else content.request
    return not asks_for(prime, wanted) or is_archive(prime) != (content.content_type == "archive")
