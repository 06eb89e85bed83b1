"""One pass over a DataVolume: get it a claim, then report on that claim."""

from collections.abc import Iterable, Iterator

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.datavolume import DataVolume, DataVolumeStatus
from cdi_async.api.storage import Claim, ClaimSpec, PersistentVolume, StorageClass
from cdi_async.api.storageprofile import StorageProfile
from cdi_async.clone import csi
from cdi_async.clone.context import TEMPORARY_OBJECTS, Clone
from cdi_async.clone.request import is_clone, is_driver_clone
from cdi_async.clone.target import order
from cdi_async.installation.settings import Settings
from cdi_async.reconcilers.datavolume import edits, events, ownership, resize, status
from cdi_async.reconcilers.datavolume.claim import (
    NOT_VALID,
    claim_manifest,
    claim_spec,
    request,
    reserved_claim_spec,
    static_volumes,
)
from cdi_async.reconcilers.datavolume.hold import HoldError
from cdi_async.runtime import Cache, Context, Key, Requeue, find_condition
from cdi_async.storage.config import Config
from cdi_async.storage.data_volume_request import was_made_for
from cdi_async.storage.rendering import Storage
from cdi_async.transfer import blockers
from cdi_async.transfer.event_lookup import EventLookup, look_again

_NO_CLAIM = Reason("NotFound", "No PVC found")


class _LazyVolumes:
    """A cluster may have many PersistentVolumes, and few DataVolumes need to look at them."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def __iter__(self) -> Iterator[PersistentVolume]:
        return iter(self._cache.list(PersistentVolume, skip_unreadable=True))


def _storage(cache: Cache) -> Storage:
    profiles = cache.list(StorageProfile, skip_unreadable=True)  # Without its profile, a claim waits.
    return Storage(cache.list(StorageClass), profiles, _LazyVolumes(cache), Config.cached(cache), can_wait=True)


class Reconciler:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._event_lookup = EventLookup()

    async def reconcile(self, context: Context, key: Key) -> Requeue | None:
        claim = context.cache.get(Claim, key)
        volume = await TEMPORARY_OBJECTS.tidy(
            context, key, in_progress=_is_cloning(context.cache.get(DataVolume, key), claim)
        )
        if not volume or volume.terminating:
            return None
        storage = _storage(context.cache)
        if claim and ownership.is_detached(volume, claim) and volume.status.phase == "Succeeded":
            await _follow_detached(context, volume, claim, storage)
            return None
        if not (claim and volume.controls(claim)):
            if volume.status.claim_name or volume.status.phase == "Succeeded":
                return await self._start_over(context, volume)
            volume = await context.client.patch(volume, ownership.volume_upkeep(volume, None))
        clone = Clone(context, volume, storage, self._settings, self._event_lookup)
        try:
            if not claim:
                claim = await self._create(clone)
            elif not volume.controls(claim):
                taking = ownership.taking(volume, claim, storage.config)
                # A deleted owner would take the claim with it.
                await context.client.verify_current(volume, unchanged=True)
                claim = await context.client.patch(claim, taking)
            return await self._follow(context, clone.volume, claim, storage)
        except HoldError as hold:
            volume = clone.volume
            new = status.held(volume, hold, context.now())
            await _report(context, volume, new, events.on_hold(volume.status, new, hold))
            return look_again(volume, context.now()) if hold.poll else None

    async def _start_over(self, context: Context, volume: DataVolume) -> Requeue | None:
        """Its claim has gone. That is written down before another is made, or an empty one would count as filled."""
        live = await context.client.get(Claim, volume.key)
        if live and volume.controls(live):
            return Requeue(1)
        new = status.held(volume, HoldError(_NO_CLAIM), context.now())
        await _report(context, volume, new, ())
        return None

    async def _create(self, clone: Clone) -> Claim:
        context, volume, storage = clone.context, clone.volume, clone.storage
        if names.PRE_POPULATED in volume.annotations:
            message = f"No PVC found. It is to be restored with its data, as the annotation {names.PRE_POPULATED} says."
            raise HoldError(_NO_CLAIM._replace(message=message), routine=True)
        reserved, fallback = static_volumes(volume, storage), None
        if not is_clone(volume):
            asked, spec = request(volume) | reserved, claim_spec(volume, storage)
        elif reserved:
            asked, spec = reserved, reserved_claim_spec(volume, storage)
        else:
            spec, asked, fallback = await order(clone)
        # Had it succeeded since, an empty claim would count as filled.
        await context.client.verify_current(clone.volume, unchanged=True)
        try:
            body = claim_manifest(clone.volume, spec, asked, storage)
            claim = await blockers.create(context.client, Claim, body, "ErrCreatingPVC")
        except blockers.BlockedError as blocked:
            raise HoldError(blocked.reason, poll=True) from blocked
        if assumed := _assumption(volume, spec, storage):
            context.events.normal(volume, *assumed)
        if fallback:
            context.events.warning(claim, *fallback)
        return claim

    async def _follow(self, context: Context, volume: DataVolume, claim: Claim, storage: Storage) -> Requeue | None:
        client, now = context.client, context.now()
        strayed = ownership.bound_to_reserved_volume(claim) is False
        if strayed and was_made_for(volume, claim) and not ownership.holds_data(volume, claim):
            if not claim.terminating:
                await client.delete(claim, if_unchanged=True)  # Nothing was written to it.
            return None
        if ownership.awaits_populator(claim) and not ownership.holds_data(volume, claim):
            message = f"PVC {claim.name} waits for one of CDI's populators, which are gone. Create the DataVolume anew."
            raise HoldError(Reason(NOT_VALID, message))
        clone = Clone(context, volume, storage, self._settings, self._event_lookup)
        if await edits.discard_if_wrongly_pinned(clone, claim):
            return None
        claim, volume = await edits.restore_request(clone, claim), clone.volume
        if upkeep := ownership.claim_upkeep(volume, claim):
            await client.verify_current(volume, unchanged=True)
            claim = await client.patch(claim, upkeep)
        volume = await client.patch(volume, ownership.volume_upkeep(volume, claim))
        not_grown = obstacle = None
        if csi.has_work(volume, claim):
            clone.volume = volume
            claim, obstacle = await csi.advance(clone, claim)
            volume = clone.volume
        if resize.wants_more(volume, claim):
            claim, not_grown = await resize.grow(client, volume, claim, storage)
        unbound = claim.status.phase != "Lost" and not claim.bound and volume.status.phase != "Succeeded"
        growing = claim.bound and is_driver_clone(claim) and csi.has_work(volume, claim)
        event = await self._event_lookup.about(claim, client, now) if unbound or growing else None
        if growing and event and event.type == "Warning":
            obstacle = obstacle or Reason(event.reason, event.message)
        observed = status.Observed(
            claim=claim,
            config=storage.config,
            storage_class=storage.storage_class(claim.spec.storage_class_name),
            news=event.message if event else "",
            not_grown=not_grown,
            obstacle=obstacle,
        )
        new = status.following(volume, observed, now)
        if new.phase == "Succeeded" != volume.status.phase:
            await client.verify_current(claim)  # An empty one may have taken its place.
        await _report(context, volume, new, events.on_progress(volume.status, new, claim))
        return look_again(claim, now) if unbound or growing or not_grown or obstacle else None


async def _follow_detached(context: Context, volume: DataVolume, claim: Claim, storage: Storage) -> None:
    """Machines go on using the DataVolume, so it goes on reporting. The claim is never written to again."""
    volume = await context.client.patch(volume, ownership.volume_upkeep(volume, None))
    observed = status.Observed(
        claim=claim, config=storage.config, not_grown=resize.why_detached_stays_small(volume, claim)
    )
    new = status.following(volume, observed, context.now())
    await _report(context, volume, new, events.on_progress(volume.status, new, claim))


def _is_cloning(volume: DataVolume | None, claim: Claim | None) -> bool:
    """Whether it may have a use for temporary objects."""
    if not volume or volume.terminating or not is_clone(volume):
        return False
    if not claim:
        return names.PRE_POPULATED not in volume.annotations
    return volume.controls(claim) and csi.has_work(volume, claim)


async def _report(
    context: Context, volume: DataVolume, new: DataVolumeStatus, news: Iterable[events.PendingEvent]
) -> None:
    if volume.status == new:
        return
    await context.client.patch_status(volume, new)
    for reason, warning in news:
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
