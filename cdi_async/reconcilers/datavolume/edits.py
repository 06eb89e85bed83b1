"""Keeps a claim from being filled with anything but what its DataVolume names, whichever of the two is edited."""

from msgspec.structs import replace

from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.clone.context import Clone
from cdi_async.clone.request import expected_annotation, is_clone
from cdi_async.clone.source import verify_pin
from cdi_async.reconcilers.datavolume import ownership, populators
from cdi_async.runtime import metadata_patch
from cdi_async.storage.data_volume_request import corrections, edited_request, was_made_for
from cdi_async.storage.requests import Request, is_filled, is_staged, requests
from cdi_async.transfer import spec_changes
from cdi_async.transfer.claim_users import by_mounted_claim
from cdi_async.transfer.pod_settings import settings_digest


async def discard_if_wrongly_pinned(clone: Clone[DataVolume], claim: Claim) -> bool:
    """Delete an unfinished clone's claim if its pin is unproven, so that it starts over. Returns True if so."""
    context, volume = clone.context, clone.owner
    begun = is_clone(volume) and was_made_for(volume, claim) and names.STATIC_VOLUMES not in claim.annotations
    if not begun or claim.terminating or ownership.holds_data(volume, claim) or await verify_pin(clone):
        return False
    await context.client.verify_current(volume, unchanged=True)
    await context.client.delete(claim, if_unchanged=True)
    message = f"Nothing shows that its DataSource named the pinned source, so the clone into {claim.name} starts over."
    context.events.warning(volume, "CloneRestarted", message)
    return True


async def follow_spec(clone: Clone[DataVolume], claim: Claim) -> Claim:
    """Pass a corrected source and new checkpoints on to an unfinished import. Returns the updated claim."""
    context, volume = clone.context, clone.owner
    if volume.status.phase == "Succeeded" or claim.terminating or is_filled(claim):
        return claim
    if populators.is_own_target(volume, claim):
        await populators.refresh_source_object(clone)  # The populator tells the prime.
    if Request.IMPORT not in requests(claim):
        return claim
    if was_made_for(volume, claim):
        claim = await spec_changes.correct_source(context, volume, claim)
    elif not is_staged(claim):  # It was adopted, and has a request of its own.
        return claim
    return await spec_changes.advance_stage(context, volume, claim)


async def restore_request(clone: Clone[DataVolume], claim: Claim) -> Claim:
    """Undo edits to the claim's request annotations. Returns the updated claim."""
    context, volume = clone.context, clone.owner
    clone_request = expected_annotation(clone.request, claim)
    if not (reason := edited_request(volume, claim, clone_request)):
        return claim
    await context.client.verify_current(volume, unchanged=True)
    wanted = corrections(volume, claim, clone_request)
    annotations = {key: value for key, value in (claim.annotations | wanted).items() if value is not None}
    corrected = replace(claim, metadata=replace(claim.metadata, annotations=annotations))
    digest = settings_digest(corrected, clone.storage.config, context.settings)
    # Earlier releases started workers from an edited claim. Delete those before the edit is undone.
    for key in context.cache.lookup(by_mounted_claim, claim.key):
        pod = context.cache.get(Pod, key)
        if pod and claim.controls(pod) and pod.annotations.get(names.POD_SETTINGS, digest) != digest:
            await context.client.delete(pod)
    claim = await context.client.patch(claim, metadata_patch(claim, annotations=wanted))
    context.events.warning(volume, *reason)
    return claim
