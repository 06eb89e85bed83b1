"""Plans the claim that a clone fills: its spec, and the annotations that get it filled."""

from typing import Any, NamedTuple

from msgspec.structs import replace

from cdi_async.api import names, quantity
from cdi_async.api.conditions import Reason
from cdi_async.api.storage import Claim, ClaimSource, ClaimSpec, VolumeSnapshot, VolumeSnapshotContent
from cdi_async.clone import receipts, size_detection, snapshots
from cdi_async.clone.context import SOURCE_UID, Clone, invalid
from cdi_async.clone.request import CloneRequest
from cdi_async.clone.source import check_content_type, driver_of, find, ready_content, requester, require_readable
from cdi_async.clone.strategy import (
    Choice,
    Original,
    Strategy,
    Target,
    choose,
    must_measure,
    room_needed,
    size_if_omitted,
)
from cdi_async.protocol import sizes
from cdi_async.runtime import Key
from cdi_async.storage.prime import has_driver
from cdi_async.storage.rendering import RenderingError, claim_size, default_class, render, with_modes, with_size
from cdi_async.transfer.blockers import BlockedError


class TargetPlan(NamedTuple):
    spec: ClaimSpec
    annotations: dict[str, str]
    fallback: Reason | None = None
    namespace: str = ""  # Where the claim must be created, if not in the target's.


async def plan_target(clone: Clone[Any], *, spec_only: bool = False) -> TargetPlan:
    """Plan the target claim. Raises `BlockedError` or `RenderingError` until it can be created.

    With `spec_only`, a populator is to fill the claim, so the source is looked at only as far as the size needs.
    """
    try:
        return await _plan(clone, spec_only=spec_only)
    except (BlockedError, RenderingError) as error:
        if not (isinstance(error, BlockedError) and error.in_progress):
            await clone.delete_temporary_objects()
        raise


async def _plan(clone: Clone[Any], *, spec_only: bool) -> TargetPlan:
    source = await find(clone)
    check_content_type(clone, source)
    if spec_only and clone.request.spec.requested_bytes:
        spec = _spec(clone)
        _check_size_before_late_binding(clone, source, spec)
        return TargetPlan(spec, {})
    content = None
    if isinstance(source, Claim):
        # Once its snapshot is ready, a source is free to be used.
        taken = clone.context.cache.get(VolumeSnapshot, Key(source.namespace, clone.request.snapshot_name))
        if not (taken and taken.status.ready_to_use and not taken.terminating):
            await require_readable(clone.context, source)
        original = Original.of_claim(source, await driver_of(clone, source))
    else:
        content = await ready_content(clone, source)
        original = Original.of_snapshot(source, content)
    spec = _spec(clone)
    if not (spec.requested_bytes or original.capacity):
        raise invalid(f"The source snapshot {source.key} does not tell its size. Give the {requester(clone)} one.")
    if clone.request.content_type == "archive" and original.block not in (None, spec.block):
        raise invalid(f"An archive cannot change its volume mode. Create the {requester(clone)} anew in the source's.")

    choice = choose(
        original, _target(clone, spec, for_populator=spec_only or clone.request.for_populator), clone.storage
    )
    if spec_only and choice.strategy is Strategy.COPY:
        return TargetPlan((await _by_copy(clone, source, original, spec)).spec, {})
    if spec_only:
        return TargetPlan(with_size(spec, claim_size(original.capacity, spec, clone.storage, inflate=False)), {})
    reason = choice.fallback_reason
    recorded = {names.CLONE_TYPE: choice.strategy.value, names.CLONE_FALLBACK_REASON: choice.fallback_annotation}
    await clone.annotate(recorded)
    if choice.strategy is Strategy.COPY:
        made = await _by_copy(clone, source, original, spec)
    else:
        made = await _by_driver(clone, source, content, original, spec, choice)
    kept = {key: value for key in (*recorded, names.CLONE_SOURCE) if (value := clone.owner.annotations.get(key))}
    namespace = source.namespace if choice.strategy is Strategy.CSI_CLONE else ""
    return TargetPlan(made.spec, made.annotations | kept, reason if choice.fell_back else None, namespace)


def _spec(clone: Clone[Any]) -> ClaimSpec:
    request, storage, archive = clone.request, clone.storage, clone.request.content_type == "archive"
    if not request.spec.requested_bytes:
        spec = with_modes(request.spec, storage, archive=archive)
    else:
        spec = request.spec if request.exact_spec else render(request.spec, storage, archive=archive)
    if spec.storage_class_name is None and (default := default_class(storage.classes, archive=True)):
        return replace(spec, storage_class_name=default.name)  # As Kubernetes would.
    return spec


def _check_size_before_late_binding(clone: Clone[Any], source: Claim | VolumeSnapshot, spec: ClaimSpec) -> None:
    """Refuse a target that is smaller than a source device. The populator would only once a virtual machine starts."""
    storage_class = clone.storage.storage_class(spec.storage_class_name)
    needed = source.spec.requested_bytes if isinstance(source, Claim) and source.spec.block else 0
    if storage_class and storage_class.waits_for_consumer and spec.requested_bytes < needed:
        raise _too_small(clone, spec, needed, measured=False)


def _target(clone: Clone[Any], spec: ClaimSpec, *, for_populator: bool) -> Target:
    cache, storage_class = clone.context.cache, clone.storage.storage_class(spec.storage_class_name)
    honoured = clone.storage.config.enabled(names.HONOR_WAIT_FOR_FIRST_CONSUMER)
    waits = storage_class and storage_class.waits_for_consumer and honoured
    return Target(
        key=clone.request.target,
        spec=spec,
        binds_at_once=for_populator or not waits or names.BIND_IMMEDIATELY in clone.owner.annotations,
        movable=for_populator,
        has_csi_driver=has_driver(cache, storage_class),
        snapshots_served=cache.serves(VolumeSnapshot),
        asks_for=_strategy_asked_for(clone.request),
    )


def _strategy_asked_for(request: CloneRequest[Any]) -> str:
    """A plain claim may name its strategy. One that is recorded with a reason was our choice, and is made anew."""
    annotations = request.owner.annotations
    if not request.for_populator or request.on_behalf_of or names.CLONE_FALLBACK_REASON in annotations:
        return ""
    asked = annotations.get(names.CLONE_TYPE, "")
    return asked if asked in tuple(Strategy) else ""


async def _by_copy(
    clone: Clone[Any], source: Claim | VolumeSnapshot, original: Original, spec: ClaimSpec
) -> TargetPlan:
    disk, storage = 0, clone.storage
    has_disk = clone.request.content_type != "archive"
    if isinstance(source, Claim) and has_disk and must_measure(original, spec):
        disk = await size_detection.disk_bytes(clone, source)
    if not spec.requested_bytes:
        spec = with_size(spec, size_if_omitted(original, disk, spec, storage))
    elif spec.requested_bytes < (needed := room_needed(original, disk, spec)):
        raise _too_small(clone, spec, needed, measured=bool(disk))
    if isinstance(source, Claim):
        return TargetPlan(spec, {names.CLONE_REQUEST: str(source.key)})
    snapshots.restoring_class(original, spec, storage)
    return TargetPlan(spec, {names.CLONE_REQUEST: str(clone.request.restored_claim(source.key))})


def _too_small(clone: Clone[Any], spec: ClaimSpec, needed: int, *, measured: bool) -> BlockedError:
    asked = clone.request.on_behalf_of or clone.request
    enough = sizes.readable(claim_size(needed, spec, clone.storage) if asked.exact_spec else needed)
    # Kubernetes lets nobody raise the size of an unbound claim.
    remedy = "Create the PVC anew with" if isinstance(asked.owner, Claim) else "Raise the DataVolume's size to"
    message = (
        f"target resources requests storage size is smaller than the source, whose disk has {needed} bytes. "
        f"{remedy} {enough}."
    )
    return BlockedError(Reason("ErrIncompatiblePVC", message), watched=True) if measured else invalid(message)


async def _by_driver(
    clone: Clone[Any],
    source: Claim | VolumeSnapshot,
    content: VolumeSnapshotContent | None,
    original: Original,
    spec: ClaimSpec,
    choice: Choice,
) -> TargetPlan:
    """Plan a claim that the driver fills. It starts at the source's capacity, as drivers demand, and may grow."""
    final = spec.requested_bytes or claim_size(original.capacity, spec, clone.storage, inflate=False)
    first, phase = original.capacity or final, snapshots.RESTORE_PHASE
    receipt = receipts.held_back(receipts.inherited(clone.context.cache, source))
    if choice.strategy is Strategy.CSI_CLONE:
        data_source = ClaimSource(kind=Claim.kind.name, name=source.name)
    else:
        if isinstance(source, Claim):
            source, content = await snapshots.take(clone, source, choice.snapshot_class)
            first, phase = max(first, quantity.to_bytes(source.status.restore_size)), snapshots.SNAPSHOT_PHASE
        assert content
        data_source = snapshots.as_data_source(await snapshots.in_target_namespace(clone, source, content, phase))
    storage_class = clone.storage.storage_class(spec.storage_class_name)
    if not (storage_class and storage_class.allow_volume_expansion):
        final = first  # They differ only by the profile's minimum, which the source met.
    annotations = {names.CLONE_SIZE: str(final), SOURCE_UID: source.metadata.uid, **receipt}
    return TargetPlan(replace(with_size(spec, first), data_source=data_source), annotations)
