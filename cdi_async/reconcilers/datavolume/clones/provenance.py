"""Whether a driver fills a claim from the very source that was found fit. It goes by name, and in its own time."""

from collections.abc import Callable

from cdi_async.api.conditions import Why
from cdi_async.api.storage import Claim, VolumeSnapshot, VolumeSnapshotContent
from cdi_async.policy.clone_source import source_of
from cdi_async.reconcilers.datavolume.clones.steps import SOURCE_UID, Clone, temporary_name
from cdi_async.runtime import Key
from cdi_async.runtime.objects import R
from cdi_async.transfers import clone_sources


async def _is_lost(clone: Clone, kind: type[R], key: Key, usable: Callable[[R], bool]) -> bool:
    if (cached := clone.context.cache.get(kind, key)) and usable(cached):
        return False
    return not ((live := await clone.context.client.get(kind, key)) and usable(live))


def _named(claim: Claim) -> tuple[Key, bool]:
    """Its `dataSource`, and whether that is a claim."""
    assert claim.spec.data_source
    return Key(claim.namespace, claim.spec.data_source.name), claim.spec.data_source.kind == Claim.kind.name


async def cannot_be_filled(clone: Clone, claim: Claim) -> bool:
    """For a claim that has no volume yet. The provisioner would refuse it for ever, or take the wrong data."""
    (named, of_claim), uid = _named(claim), claim.annotations.get(SOURCE_UID)
    if of_claim:
        size = claim.spec.requested_bytes
        return await _is_lost(
            clone, Claim, named, lambda it: it.metadata.uid == uid and it.spec.requested_bytes <= size
        )
    if named.name != temporary_name(clone.volume):
        return await _is_lost(clone, VolumeSnapshot, named, lambda it: it.metadata.uid == uid)
    # A deleted snapshot stays while a claim waits for it, and is no longer restored.
    if await _is_lost(clone, VolumeSnapshot, named, lambda it: not it.terminating):
        return True
    if not (source := source_of(clone.volume)):
        return False
    mirrored = source.key.namespace != claim.namespace
    if mirrored and await _is_lost(clone, VolumeSnapshotContent, Key("", named.name), lambda it: not it.terminating):
        return True
    # A mirror goes on saying that it is ready when its original, and with that the data, has gone.
    original = source.key if source.snapshot else Key(source.key.namespace, named.name)
    return await _is_lost(clone, VolumeSnapshot, original, lambda it: it.metadata.uid == uid and not it.terminating)


def source_is_leaving(clone: Clone, claim: Claim) -> Why | None:
    """The claim is kept all the same: a driver that has begun may finish, and it would hold the last of the data."""
    (named, of_claim), cache = _named(claim), clone.context.cache
    source = cache.get(Claim, named) if of_claim else cache.get(VolumeSnapshot, named)
    if not (source and source.terminating):
        return None
    message = (
        f"The source {source.kind.name} {named} is being deleted, and the storage driver begins no clone from it now. "
        f"If PVC {claim.name} stays Pending, delete this DataVolume, which lets the source go."
    )
    return Why(clone_sources.NOT_READY, message)


async def may_hold_other_data(clone: Clone, claim: Claim) -> bool:
    """For a bound claim. Another claim has taken its source's name, maybe before the driver looked."""
    named, of_claim = _named(claim)
    if not (of_claim and (uid := claim.annotations.get(SOURCE_UID))):
        return False
    source = await clone.context.client.get(Claim, named)
    return bool(source and source.metadata.uid != uid)
