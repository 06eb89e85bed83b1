"""Grows a claim when its DataVolume's size is raised."""

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.protocol import sizes
from cdi_async.runtime import ApiError, Client
from cdi_async.storage.rendering import Storage, claim_size
from cdi_async.storage.requests import count
from cdi_async.transfer.blockers import is_refusal, refusal

RESIZED = "Resized"  # A condition that is present, and False, only while the claim cannot grow.
_REFUSED = "ExpansionRefused"


def wants_more(volume: DataVolume, claim: Claim) -> bool:
    """Only an edit counts: a claim is not grown because the overhead has changed, or because it was adopted."""
    fitted = count(claim.annotations.get(names.DATA_VOLUME_SIZE)) or claim.spec.requested_bytes
    return volume.metadata.generation > 1 and volume.spec.claim.requested_bytes > fitted and claim.bound


def why_detached_stays_small(volume: DataVolume, claim: Claim) -> Reason | None:
    if not wants_more(volume, claim) or claim.spec.requested_bytes >= volume.spec.claim.requested_bytes:
        return None
    return Reason(_REFUSED, f"PVC {claim.name} was detached from this DataVolume. Raise the PVC's own size.")


async def grow(client: Client, volume: DataVolume, claim: Claim, storage: Storage) -> tuple[Claim, Reason | None]:
    """The claim as it is afterwards, and why it did not grow."""
    asked = volume.spec.claim.requested_bytes
    size = asked if volume.spec.pvc else claim_size(asked, claim.spec, storage)
    patch = {"metadata": {"annotations": {names.DATA_VOLUME_SIZE: str(asked)}}}
    if size <= claim.spec.requested_bytes:
        return await client.patch(claim, patch), None
    what = f"Growing PVC {claim.name} to {sizes.readable(size)}"
    storage_class = storage.storage_class(claim.spec.storage_class_name)
    if not (storage_class and storage_class.allow_volume_expansion):
        cause = f"StorageClass {storage_class.name} does not allow it" if storage_class else "it has no StorageClass"
        allow = "Set allowVolumeExpansion on the class if its driver can expand, or clone" if storage_class else "Clone"
        remedy = f"{allow} into a larger DataVolume."
        return claim, Reason(_REFUSED, f"{what} is not possible: {cause}. {remedy}")
    try:
        return await client.patch(claim, {**patch, "spec": {"resources": {"requests": {"storage": str(size)}}}}), None
    except ApiError as error:
        if not is_refusal(error):
            raise
        return claim, refusal(what, error, _REFUSED)
