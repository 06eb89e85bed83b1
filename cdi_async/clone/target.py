"""The claim that a clone asks for."""

from typing import NamedTuple

from msgspec.structs import replace

from cdi_async.api import names, quantity
from cdi_async.api.conditions import Reason
from cdi_async.api.storage import Claim, ClaimSource, ClaimSpec, CSIDriver, VolumeSnapshot, VolumeSnapshotContent
from cdi_async.clone import size_detection, snapshots
from cdi_async.clone.context import SOURCE_UID, TEMPORARY_OBJECTS, Clone, UnderwayError, temporary_name, unfit, waiting
from cdi_async.clone.request import restored_claim
from cdi_async.clone.source import check_content_type, driver_of, find, ready_content, require_readable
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
from cdi_async.reconcilers.datavolume.claim import claim_spec, rendering
from cdi_async.reconcilers.datavolume.hold import HoldError
from cdi_async.runtime import Key
from cdi_async.storage.rendering import claim_size, default_class, with_modes, with_size
from cdi_async.transfer.blockers import BlockedError


class Order(NamedTuple):
    spec: ClaimSpec
    asked: dict[str, str]
    fallback: Reason | None = None


async def order(clone: Clone) -> Order:
    """Raises `HoldError` until the claim can be made."""
    try:
        return await _order(clone)
    except UnderwayError:
        raise
    except (HoldError, BlockedError) as stop:
        clone.volume = await TEMPORARY_OBJECTS.tidy(clone.context, clone.volume.key, in_progress=False) or clone.volume
        if isinstance(stop, BlockedError):
            raise waiting(stop.reason, poll=True) from stop
        raise


async def _order(clone: Clone) -> Order:
    source = await find(clone)
    check_content_type(clone, source)
    content = None
    if isinstance(source, Claim):
        # Once its snapshot is ready, a source is free to be used.
        taken = clone.context.cache.get(VolumeSnapshot, Key(source.namespace, temporary_name(clone.volume)))
        if not (taken and taken.status.ready_to_use and not taken.terminating):
            await require_readable(clone.context, source)
        original = Original.of_claim(source, await driver_of(clone, source))
    else:
        content = await ready_content(clone, source)
        original = Original.of_snapshot(source, content)
    spec = _spec(clone)
    if not (spec.requested_bytes or original.capacity):
        raise unfit(f"The source snapshot {source.key} does not tell its size. Give the DataVolume one.")
    if clone.volume.spec.content_type == "archive" and original.block not in (None, spec.block):
        raise unfit("An archive cannot change its volume mode. Create the DataVolume anew with the source's.")

    choice = choose(original, _target(clone, spec), clone.storage)
    reason = choice.why_not_faster
    recorded = {names.CLONE_TYPE: choice.strategy.value, names.CLONE_FALLBACK_REASON: reason and reason.message}
    await clone.note(recorded)
    if choice.strategy is Strategy.COPY:
        made = await _by_copy(clone, source, original, spec)
    else:
        made = await _by_driver(clone, source, content, original, spec, choice)
    kept = {key: value for key in (*recorded, names.CLONE_SOURCE) if (value := clone.volume.annotations.get(key))}
    return Order(made.spec, made.asked | kept, reason if choice.fell_back else None)


def _spec(clone: Clone) -> ClaimSpec:
    wish, storage = clone.volume.spec, clone.storage
    if wish.claim.requested_bytes:
        spec = claim_spec(clone.volume, storage)
    else:
        with rendering():
            spec = with_modes(wish.claim, storage, archive=wish.content_type == "archive")
    if spec.storage_class_name is None and (default := default_class(storage.classes, archive=True)):
        return replace(spec, storage_class_name=default.name)  # As Kubernetes would.
    return spec


def _target(clone: Clone, spec: ClaimSpec) -> Target:
    cache, storage_class = clone.context.cache, clone.storage.storage_class(spec.storage_class_name)
    honoured = clone.storage.config.enabled(names.HONOR_WAIT_FOR_FIRST_CONSUMER)
    waits = storage_class and storage_class.waits_for_consumer and honoured
    return Target(
        key=clone.volume.key,
        spec=spec,
        binds_at_once=not waits or names.BIND_IMMEDIATELY in clone.volume.annotations,
        has_csi_driver=bool(storage_class and cache.get(CSIDriver, Key("", storage_class.provisioner))),
        snapshots_served=cache.serves(VolumeSnapshot),
    )


async def _by_copy(clone: Clone, source: Claim | VolumeSnapshot, original: Original, spec: ClaimSpec) -> Order:
    disk, storage = 0, clone.storage
    has_disk = clone.volume.spec.content_type != "archive"
    if isinstance(source, Claim) and has_disk and must_measure(original, spec):
        disk = await size_detection.disk_bytes(clone, source)
    if not spec.requested_bytes:
        spec = with_size(spec, size_if_omitted(original, disk, spec, storage))
    elif spec.requested_bytes < (needed := room_needed(original, disk, spec)):
        enough = claim_size(needed, spec, storage) if clone.volume.spec.pvc else needed
        raise unfit(
            f"target resources requests storage size is smaller than the source, whose disk has {needed} bytes. "
            f"Raise the DataVolume's size to {sizes.readable(enough)}."
        )
    if isinstance(source, Claim):
        return Order(spec, {names.CLONE_REQUEST: str(source.key)})
    snapshots.restoring_class(original, spec, storage)
    return Order(spec, {names.CLONE_REQUEST: str(restored_claim(clone.volume, source.key))})


async def _by_driver(
    clone: Clone,
    source: Claim | VolumeSnapshot,
    content: VolumeSnapshotContent | None,
    original: Original,
    spec: ClaimSpec,
    choice: Choice,
) -> Order:
    """Strict drivers clone only at the source's own size, so the claim is grown afterwards."""
    final = spec.requested_bytes or claim_size(original.capacity, spec, clone.storage, inflate=False)
    first, phase = original.capacity or final, snapshots.RESTORING
    if choice.strategy is Strategy.CSI_CLONE:
        data_source = ClaimSource(kind=Claim.kind.name, name=source.name)
    else:
        if isinstance(source, Claim):
            source, content = await snapshots.take(clone, source, choice.snapshot_class)
            first, phase = max(first, quantity.to_bytes(source.status.restore_size)), snapshots.TAKING
        assert content
        data_source = snapshots.as_data_source(await snapshots.bring_home(clone, source, content, phase))
    storage_class = clone.storage.storage_class(spec.storage_class_name)
    if not (storage_class and storage_class.allow_volume_expansion):
        final = first  # They differ only by the profile's minimum, which the source met.
    asked = {names.CLONE_SIZE: str(final), SOURCE_UID: source.metadata.uid}
    return Order(replace(with_size(spec, first), data_source=data_source), asked)
