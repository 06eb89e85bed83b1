"""Reconciles a populator's target: creates its prime claim, follows that, and hands its volume over."""

from collections.abc import Hashable, Iterable
from contextlib import suppress
from functools import partial

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.core import Pod
from cdi_async.api.storage import Claim, PersistentVolume, VolumeSnapshot, VolumeSnapshotContent
from cdi_async.clone import csi, snapshots
from cdi_async.clone.context import Clone
from cdi_async.clone.request import expected_annotation, is_driver_clone
from cdi_async.clone.strategy import MAX_ROUNDING
from cdi_async.clone.target import TargetPlan, plan_target
from cdi_async.clone.temporary_objects import TemporaryObjects
from cdi_async.reconcilers.populator import manifests
from cdi_async.reconcilers.populator.sources import Content, requested_content
from cdi_async.runtime import AlreadyExistsError, Context, Index, Key, Requeue, finalizer
from cdi_async.storage import claim_state
from cdi_async.storage.claim_state import Annotations
from cdi_async.storage.data_volume_request import current_request
from cdi_async.storage.prime import can_populate, prime_name, prime_spec, rebind, waits_for_node
from cdi_async.storage.requests import Request, is_filled, is_true, is_unfinished, populator_request
from cdi_async.transfer import blockers
from cdi_async.transfer.blockers import BlockedError
from cdi_async.transfer.claim_updates import ClaimUpdateRefusedError, acceptable_labels, update_claim, warn
from cdi_async.transfer.context import WorkerContext
from cdi_async.transfer.event_lookup import look_again
from cdi_async.transfer.one_shot import delete_once
from cdi_async.transfer.pod_status import is_trouble

TEMPORARY_OBJECTS = TemporaryObjects(Claim, Pod, Claim, VolumeSnapshot, VolumeSnapshotContent)

_CLONE_PHASES = {snapshots.SNAPSHOT_PHASE: "Snapshot", snapshots.RESTORE_PHASE: "SnapshotClone"}
_SUCCESS = {
    Request.IMPORT: Reason("importSucceeded", "Successfully imported into {}"),
    Request.UPLOAD: Reason("UploadSucceeded", "Successfully uploaded into {}"),
    Request.CLONE: Reason("CloneSucceeded", "Successfully cloned into {}"),
}
_CDI_OWNER_LABEL = "cdi.kubevirt.io/OwnedByUID"
_CDI_FINALIZER = f"{names.GROUP}/clonePopulator"


def target_key(prime: Claim) -> Key | None:
    """The target that a claim says it is the prime of. Anybody can say so."""
    if names.POPULATOR_KIND not in prime.annotations:
        return None
    if (owner := prime.controller) and owner.kind == Claim.kind.name:
        return Key(prime.namespace, owner.name)
    namespace, _, name = prime.annotations.get(names.PRIME_TARGET, "").partition("/")
    return Key(namespace, name) if name else None


def _relations(claim: Claim) -> Iterable[Hashable]:
    source = claim.spec.data_source_ref
    if source and populator_request(claim) and is_unfinished(claim):
        return "unfinished", ("source", Key(claim.namespace, source.name))
    return (("prime", key),) if (key := target_key(claim)) else ()


by_relation = Index(Claim, _relations)


async def reconcile(context: WorkerContext, key: Key) -> Requeue | None:
    target = context.cache.get(Claim, key)
    primes = [
        it for each in context.cache.lookup(by_relation, ("prime", key)) if (it := context.cache.get(Claim, each))
    ]
    ours = target if target and populator_request(target) else None
    if not ours or ours.terminating or is_filled(ours) or ours.status.phase == "Lost":
        for prime in primes:
            await _discard(context, prime, ours)
        if (ours or not target) and (ours := await TEMPORARY_OBJECTS.clean_up(context, key, in_progress=False)):
            await context.client.remove_finalizer(ours, _CDI_FINALIZER)
        return None
    try:
        return await _populate(context, ours, primes)
    except ClaimUpdateRefusedError as refused:
        warn(context, ours, refused.reason)
        return Requeue(30)


async def _discard(context: WorkerContext, prime: Claim, target: Claim | None) -> None:
    """Delete a prime that is of no more use. Without our finalizer or the target as its owner, it is a stranger's."""
    held = names.PRIME_FINALIZER in prime.metadata.finalizers
    owned = target is not None and target.controls(prime) and prime.name == prime_name(target)
    if target and owned and is_filled(target) and is_true(target.annotations.get(names.RETAIN_POD)):
        if held:
            context.events.warning(prime, "RetainedPVCPrime", "PVC Prime retained in Lost state for debugging purposes")
        await context.client.remove_finalizer(prime, names.PRIME_FINALIZER)
    elif prime.terminating:
        await context.client.remove_finalizer(prime, names.PRIME_FINALIZER)
    elif held or owned:
        await context.client.delete(prime)


async def _populate(context: WorkerContext, target: Claim, primes: list[Claim]) -> Requeue | None:
    content = missing = None
    try:
        content = requested_content(context.cache, target)
    except BlockedError as blocked:
        missing = blocked  # A prime that exists is finished all the same.
    prime = next((each for each in primes if _is_prime_of(target, each, content)), None)
    for each in primes:
        if each is not prime and each.labels.get(names.OWNER_UID_LABEL) != target.metadata.uid:
            await _discard(context, each, None)  # An earlier namesake's.
    if prime:
        prime = await finalizer(context, prime, names.PRIME_FINALIZER, partial(_rescue, target))
        if not prime:
            return None  # Its deletion wakes us.
    if target.spec.volume_name:
        return await _conclude(context, target, prime)
    if prime:
        return await _follow(context, target, prime, content)
    if await _is_reserved(context, target):
        return look_again(target, context.now())  # Kubernetes binds it next.
    if missing or not content:
        return await _record_blocker(context, target, missing or BlockedError(Reason()))
    return await _create_prime(context, target, content)


def _is_prime_of(target: Claim, prime: Claim, content: Content | None) -> bool:
    """Outside the target's namespace, only the clone source's namespace may hold its prime."""
    if prime.name != prime_name(target):
        return False
    if prime.namespace == target.namespace:
        return target.controls(prime) or prime.labels.get(_CDI_OWNER_LABEL) == target.metadata.uid
    source = content and content.clone and content.clone.named
    marks = (prime.labels.get(label) for label in (names.OWNER_UID_LABEL, _CDI_OWNER_LABEL))
    return bool(source and source.key.namespace == prime.namespace) and target.metadata.uid in marks


async def _is_reserved(context: WorkerContext, target: Claim) -> bool:
    """Whether the filled volume is the target's already."""
    name = target.annotations.get(names.POPULATED_VOLUME)
    volume = await context.client.get(PersistentVolume, Key("", name)) if name else None
    return bool(volume and volume.spec.claim_ref and volume.spec.claim_ref.uid == target.metadata.uid)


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
            raise blockers.taken(Claim, Key(body["metadata"]["namespace"], prime_name(target))) from None
    except BlockedError as blocked:
        return await _record_blocker(context, clone.owner if clone else target, blocked)
    context.events.normal(target, "CreatedPVCPrimeSuccessfully", "PVC Prime created successfully")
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


async def _record_blocker(context: WorkerContext, target: Claim, blocked: BlockedError) -> Requeue | None:
    reason = blocked.reason
    if blocked.refused and reason.name == blockers.QUOTA:
        advice = (
            f'A populator needs room for a second claim; a DataVolume with {names.USE_POPULATOR}: "false" does not.'
        )
        reason = reason._replace(message=f"{reason.message} {advice}")
    # What is routine shows in the clone's phase, and is no reason for a Warning.
    shown = Reason() if blocked.routine else reason
    await _write(
        context, target, manifests.without_prime(target, shown, _CLONE_PHASES.get(blocked.phase or "", "Pending"))
    )
    # No watch of this controller reports on a clone's source.
    watched = blocked.watched and not (reason.name and populator_request(target) is Request.CLONE)
    return None if watched else look_again(target, context.now())


async def _follow(context: WorkerContext, target: Claim, prime: Claim, content: Content | None) -> Requeue | None:
    if is_filled(prime):
        return await _hand_over(context, target, prime, content)
    if prime.status.phase == "Lost" or (content and _asks_for_other_data(prime, content)):
        await delete_once(context, prime)  # It holds nothing that is wanted, so the work starts over.
        return None
    if content and prime.namespace == target.namespace:
        prime = await update_claim(context.client, prime, manifests.worker_settings(target, prime, content))
    obstacle = None
    driving = content and content.clone and csi.has_work(content.clone, prime)
    if content and content.clone and driving:
        clone = Clone(context, content.clone, context.storage, TEMPORARY_OBJECTS)
        prime, obstacle = await csi.advance(clone, prime)
        target = clone.owner
    event = await context.latest_event(prime) if driving or not prime.bound else None
    if event and prime.bound and event.type == "Warning" and is_driver_clone(prime):
        obstacle = obstacle or Reason(event.reason, event.message)
    await _write(context, target, manifests.mirrored(target, prime, event.message if event else "", obstacle))
    return look_again(prime, context.now()) if driving or not prime.bound else None


def _asks_for_other_data(prime: Claim, content: Content) -> bool:
    """Whether the prime was edited, or made for a source that has been replaced since."""
    if not content.clone:
        return current_request(prime) != content.request
    return current_request(prime) != expected_annotation(content.clone, prime) and not is_driver_clone(prime)


async def _hand_over(context: WorkerContext, target: Claim, prime: Claim, content: Content | None) -> Requeue | None:
    """Give a filled prime's volume to the target. Its name is recorded first, so a crash at any point loses nothing."""
    if not prime.spec.volume_name:
        return None
    try:
        await _require_fit(context, target, prime, content)
    except BlockedError as blocked:
        await _write(context, target, manifests.mirrored(target, prime, "", blocked.reason))
        return look_again(target, context.now())
    labels = {key: value for key, value in acceptable_labels(prime.labels).items() if key not in target.labels}
    annotations = manifests.mirrored(target, prime, "", None) | {names.POPULATED_VOLUME: prime.spec.volume_name}
    if (written := await _write(context, target, annotations, labels)) is target:
        await context.client.verify_current(target, unchanged=True)
    if not await rebind(context.client, prime, written):
        await delete_once(context, prime)  # Its volume has gone, so the work starts over.
    return None


async def _require_fit(context: WorkerContext, target: Claim, prime: Claim, content: Content | None) -> None:
    if content and content.clone and content.clone.named and prime.namespace != target.namespace:
        await Clone(context, content.clone, context.storage, TEMPORARY_OBJECTS).authorize(content.clone.named)
    same = (prime.spec.storage_class_name, prime.spec.block) == (target.spec.storage_class_name, target.spec.block)
    if not same or prime.spec.requested_bytes > target.spec.requested_bytes + MAX_ROUNDING:
        message = (
            f"PVC {prime.key} differs from PVC {target.name} in class, volume mode or size. "
            f"Delete PVC {prime.key}, and the work starts over."
        )
        raise BlockedError(Reason("ErrClaimNotValid", message))


async def _rescue(target: Claim, context: Context, prime: Claim) -> None:
    """A filled prime that is being deleted would take its volume with it, so that goes to the target first."""
    assert isinstance(context, WorkerContext)
    if is_filled(prime) and not target.spec.volume_name:
        content = None
        with suppress(BlockedError):
            content = requested_content(context.cache, target)
        await _hand_over(context, target, prime, content)


async def _conclude(context: WorkerContext, target: Claim, prime: Claim | None) -> Requeue | None:
    """The target has a volume. It has succeeded only if that is the one that was filled."""
    # CDI records no volume, so after a takeover its prime is the evidence.
    filled = prime.spec.volume_name if prime and is_filled(prime) else target.annotations.get(names.POPULATED_VOLUME)
    if target.spec.volume_name != filled:
        message = (
            f"PVC {target.name} was bound to PersistentVolume {target.spec.volume_name}, which was not filled for it. "
            "Delete the PVC, and remove that volume or reserve it for another claim."
        )
        kept = f" Until then, the data stays in PVC {prime.key}." if prime and is_filled(prime) else ""
        await _write(context, target, claim_state.not_running(Reason("ErrVolumeNotPopulated", message + kept)))
    elif target.bound:
        await _write(context, target, manifests.succeeded(target))
        name, message = _SUCCESS[populator_request(target) or Request.IMPORT]
        context.events.normal(target, name, message.format(target.name))
    return None


async def _write(
    context: WorkerContext, target: Claim, annotations: Annotations, labels: dict[str, str] | None = None
) -> Claim:
    """Annotate the target, with a Warning for trouble that is new."""
    was_open = is_true(target.annotations.get(names.POD_READY)) and populator_request(target) is Request.UPLOAD
    if was_open and annotations.get(names.PRIME_NAME, "") is None and not annotations.get(names.POD_PHASE):
        annotations[names.UPLOAD_LAST_FAILURE] = "The PVC that takes the upload was deleted. Send the image again."
    written = await update_claim(context.client, target, annotations, labels)
    reason = claim_state.running_reason(written)
    if reason != claim_state.running_reason(target) and is_trouble(reason):
        context.events.warning(written, *reason)
    failure = written.annotations.get(names.UPLOAD_LAST_FAILURE)
    if failure and failure != target.annotations.get(names.UPLOAD_LAST_FAILURE):
        warn(context, written, Reason("UploadInterrupted", failure))
    return written
