"""Whether a claim that already exists is a DataVolume's to take, and whether it holds its data."""

import msgspec

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.clone.request import is_driver_clone
from cdi_async.reconcilers.datavolume.claim import is_passed_on
from cdi_async.reconcilers.datavolume.populators import is_own_target
from cdi_async.runtime import Json, metadata_patch
from cdi_async.storage.claim_state import Annotations
from cdi_async.storage.config import Config
from cdi_async.storage.data_volume_request import was_made_for
from cdi_async.storage.requests import is_filled, is_staged, is_true, is_unfinished, populator_request
from cdi_async.transfer.blockers import BlockedError


def is_restored(volume: DataVolume, claim: Claim) -> bool:
    return claim.annotations.get(names.POPULATED_FOR) == volume.name


def _adoption_mark(volume: DataVolume, claim: Claim) -> str:
    """The value of the adoption annotation. It has the claim's UID, so that a restored backup does not match."""
    return f"{volume.metadata.uid} {claim.metadata.uid}"


def is_detached(volume: DataVolume, claim: Claim) -> bool:
    """Whether somebody took the DataVolume's owner reference off its claim, so that the claim outlives it."""
    adopted = claim.annotations.get(names.ADOPTED_BY_DATA_VOLUME) == _adoption_mark(volume, claim)
    made = was_made_for(volume, claim) and not is_restored(volume, claim)
    return (adopted or made) and not volume.controls(claim)


def _belongs_to_predecessor(volume: DataVolume, claim: Claim) -> bool:
    """Whether a deleted DataVolume of the same name owns the claim, which is then about to be collected."""
    owner = claim.controller
    return bool(owner and (owner.kind, owner.name) == (DataVolume.kind.name, volume.name))


def adoption_patch(volume: DataVolume, claim: Claim, config: Config) -> Json:
    """The patch that makes the claim this DataVolume's. Raises `BlockedError` if it may not be taken."""
    if claim.terminating or _belongs_to_predecessor(volume, claim):
        message = f'Resource "{claim.name}" marked for deletion. It is made anew once no pod uses it and it has gone.'
        raise BlockedError(Reason("ErrResourceMarkedForDeletion", message), watched=True)
    if is_detached(volume, claim):
        message = (
            f"PVC {claim.name} was detached from this DataVolume. Delete the DataVolume, and "
            "the PVC stays; or delete the PVC, and it is made anew."
        )
        raise BlockedError(Reason("ClaimDetached", message), watched=True)
    allowed = volume.annotations.get(names.ALLOW_CLAIM_ADOPTION)
    adopt = config.enabled(names.CLAIM_ADOPTION_GATE) if allowed is None else is_true(allowed)
    if claim.controller or not (adopt or is_restored(volume, claim)):
        remedy = (
            f"It belongs to {claim.controller.kind} {claim.controller.name}. Create the DataVolume under another name."
            if claim.controller
            else "Create the DataVolume under another name, or take the PVC as it is by annotating the DataVolume with "
            f"{names.ALLOW_CLAIM_ADOPTION}=true."
        )
        message = f'Resource "{claim.name}" already exists and is not managed by DataVolume. {remedy}'
        raise BlockedError(Reason("ErrResourceExists", message), watched=True)
    others = [each for each in claim.metadata.owner_references if each.uid != volume.metadata.uid]
    annotations = {
        names.DATA_VOLUME_SIZE: str(volume.spec.claim.requested_bytes),
        names.ADOPTED_BY_DATA_VOLUME: _adoption_mark(volume, claim),
    }
    return {"metadata": {"annotations": annotations, "ownerReferences": [*others, volume.as_owner()]}}


def holds_data(volume: DataVolume, claim: Claim) -> bool:
    """Whether a claim that the DataVolume controls has its data."""
    # CDI calls a DataVolume Succeeded when it adopts a claim that Forklift has given its first stage.
    if is_staged(claim) and (volume.status.phase != "Succeeded" or volume.spec.checkpoints):
        return False
    if volume.status.phase == "Succeeded" or is_restored(volume, claim) or is_filled(claim):
        return True
    if is_driver_clone(claim) or populator_request(claim):  # Bound is not enough: it may be too small, or empty.
        return False
    if names.EXTERNAL_POPULATION in claim.annotations or (claim.spec.data_source_ref and was_made_for(volume, claim)):
        return claim.bound
    # Only a claim that was adopted is taken as it is, and only if nothing is still to be written to it.
    adopted = not was_made_for(volume, claim) and names.DATA_VOLUME_SIZE in claim.annotations
    return adopted and not (is_unfinished(claim) or names.STATIC_VOLUMES in claim.annotations)


def bound_to_reserved_volume(claim: Claim) -> bool | None:
    """Whether the claim got one of the volumes reserved for it. None if it is unbound, or none was reserved."""
    if not claim.bound or not (listed := claim.annotations.get(names.STATIC_VOLUMES)):
        return None
    try:
        return claim.spec.volume_name in msgspec.json.decode(listed, type=list[str])
    except msgspec.DecodeError:
        return None


def claim_patch(volume: DataVolume, claim: Claim) -> Json:
    """The patch that keeps an existing claim's annotations in step with its DataVolume."""
    annotations: dict[str, str | None] = {}
    if bound_to_reserved_volume(claim):
        annotations = {names.STATIC_VOLUMES: None, names.POPULATED_FOR: volume.name}
    if is_unfinished(claim):
        uploaded = volume.spec.source and volume.spec.source.upload is not None
        settings = (names.IMPORT_FORMAT, names.IMPORT_MEMBER, names.IMPORT_CONNECTIONS)
        for key in (*settings, *([names.IMPORT_CHECKSUM] if uploaded else [])):
            if key in volume.annotations and is_passed_on(key, volume, populated=is_own_target(volume, claim)):
                annotations[key] = volume.annotations[key]
    if volume.status.phase == "Succeeded":
        if restored_as := volume.annotations.get(names.POPULATED_FOR):
            annotations[names.POPULATED_FOR] = restored_as
    elif not claim.bound and names.BIND_IMMEDIATELY in volume.annotations:
        annotations[names.BIND_IMMEDIATELY] = volume.annotations[names.BIND_IMMEDIATELY]
    if not was_made_for(volume, claim) or names.POPULATED_FOR in (claim.annotations | annotations):
        annotations[names.ADOPTED_BY_DATA_VOLUME] = _adoption_mark(volume, claim)
    return metadata_patch(claim, annotations=annotations)


def volume_patch(volume: DataVolume, claim: Claim | None, mode: Annotations) -> Json:
    """The patch for a DataVolume's own labels and annotations. `claim` is the one that it controls, if any."""
    annotations, labels = dict(mode), {}
    if claim and populator_request(claim) and volume.status.phase != "Succeeded":
        chosen = (names.CLONE_TYPE, names.CLONE_FALLBACK_REASON)
        annotations |= {key: claim.annotations[key] for key in chosen if key in claim.annotations}
    if claim:
        reported = (names.VDDK_VERSION, names.VDDK_HOST)
        annotations |= {key: claim.annotations[key] for key in reported if key in claim.annotations}
    if claim and claim.bound and is_restored(volume, claim) and names.PRE_POPULATED not in volume.annotations:
        annotations[names.PRE_POPULATED] = claim.name
    if claim and not any(key in volume.labels for key in names.INSTANCETYPE_LABELS):
        labels = {key: claim.labels[key] for key in names.INSTANCETYPE_LABELS if key in claim.labels}
    return metadata_patch(volume, labels=labels, annotations=annotations)
