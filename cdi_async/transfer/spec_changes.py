"""Passes changes to a DataVolume's spec on to the claim that is being written: its own, or a populator's prime."""

from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.runtime import Cache, Context, metadata_patch
from cdi_async.storage import stages
from cdi_async.storage.claim_state import Annotations
from cdi_async.storage.data_volume_request import new_request, source_changed, was_made_for
from cdi_async.storage.prime import target_of
from cdi_async.transfer.claim_updates import update_claim


def is_due(cache: Cache, claim: Claim) -> bool:
    """Whether the claim is about to be given a corrected source. The cache must hold DataVolumes."""
    target = target_of(cache, claim)
    volume = cache.get(DataVolume, target.key)
    return bool(volume and volume.controls(target) and was_made_for(volume, target) and source_changed(volume, claim))


async def correct_source(context: Context, volume: DataVolume, claim: Claim) -> Claim:
    """Start an unfinished import over if its source was corrected. Returns the updated claim.

    The write is guarded, so it fails if the claim has been filled since: a filled disk is never written again.
    """
    if not source_changed(volume, claim):
        return claim
    claim = await _pass_on(context, volume, claim, new_request(volume, claim))
    kept = " The checkpoints that are copied are kept." if stages.has_copied_any(claim) else ""
    message = f"The source was changed, so the import into {volume.name} starts over.{kept}"
    context.events.normal(volume, "ImportRestarted", message)
    return claim


async def advance_stage(context: Context, volume: DataVolume, claim: Claim) -> Claim:
    """Move an unfinished import on to its next checkpoint, or end it. Returns the updated claim."""
    return await _pass_on(context, volume, claim, stages.advance(claim, volume.spec))


async def _pass_on(context: Context, volume: DataVolume, claim: Claim, annotations: Annotations) -> Claim:
    if metadata_patch(claim, annotations=annotations):
        await context.client.verify_current(volume, unchanged=True)
    return await update_claim(context.client, claim, annotations)
