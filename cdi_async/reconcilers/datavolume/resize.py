"""Grows a claim when its DataVolume's size is raised."""

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.protocol import sizes
from cdi_async.reconcilers.datavolume.populators import is_own_target
from cdi_async.runtime import Client, Key, RequestError, metadata_patch
from cdi_async.storage.claim_state import Annotations, running_reason
from cdi_async.storage.prime import prime_name
from cdi_async.storage.rendering import Storage, claim_size
from cdi_async.storage.requests import Request, count, is_filled, populator_request
from cdi_async.storage.stages import has_copied_any
from cdi_async.transfer.claim_updates import expand_claim
from cdi_async.transfer.context import WorkerContext
from cdi_async.transfer.pod_status import RUNNING, is_trouble
from cdi_async.transfer.worker_log import read_attempt

RESIZED = "Resized"  # A condition that is present, and False, only while the claim cannot grow.
_REFUSED = "ExpansionRefused"


def size_was_raised(volume: DataVolume, claim: Claim) -> bool:
    """Whether the DataVolume's size was raised. A changed overhead or an adoption never grows a claim."""
    return claim.bound and _asks_for_more(volume, claim)


def _asks_for_more(volume: DataVolume, claim: Claim) -> bool:
    fitted = count(claim.annotations.get(names.DATA_VOLUME_SIZE)) or claim.spec.requested_bytes
    return volume.metadata.generation > 1 and volume.spec.claim.requested_bytes > fitted


def is_too_small(volume: DataVolume, claim: Claim) -> bool:
    """Whether the size was raised while a populator's target is unbound, and so cannot be expanded."""
    unbound = not (claim.spec.volume_name or claim.bound or claim.terminating)
    return unbound and is_own_target(volume, claim) and _asks_for_more(volume, claim)


async def start_over_if_too_small(context: WorkerContext, volume: DataVolume, claim: Claim) -> bool:
    """Delete such a target, so that a larger one is made. Work that is getting on is left to finish, and grown then."""
    if not is_too_small(volume, claim) or names.POPULATED_VOLUME in claim.annotations or has_copied_any(claim):
        return False
    reason = running_reason(claim)
    if reason == RUNNING and populator_request(claim) is Request.UPLOAD:
        try:
            attempt = await read_attempt(context.client, claim)
        except RequestError:
            return False
        stuck = not attempt or bool(attempt.failure)
    else:
        stuck = is_trouble(reason) or names.PRIME_NAME not in claim.annotations
    # The target shows its prime's state only a moment later.
    prime = await context.client.get(Claim, Key(claim.namespace, prime_name(claim))) if stuck else None
    if not stuck or (prime and (is_filled(prime) or has_copied_any(prime))):
        return False
    await context.client.delete(claim, if_unchanged=True)
    return True


def detached_resize_refusal(volume: DataVolume, claim: Claim) -> Reason | None:
    if not size_was_raised(volume, claim) or claim.spec.requested_bytes >= volume.spec.claim.requested_bytes:
        return None
    return Reason(_REFUSED, f"PVC {claim.name} was detached from this DataVolume. Raise the PVC's own size.")


async def grow(client: Client, volume: DataVolume, claim: Claim, storage: Storage) -> tuple[Claim, Reason | None]:
    """Expand the claim. Returns the updated claim, and the reason if it cannot grow."""
    requested = volume.spec.claim.requested_bytes
    size = requested if volume.spec.pvc else claim_size(requested, claim.spec, storage)
    annotations: Annotations = {names.DATA_VOLUME_SIZE: str(requested)}
    if size <= claim.spec.requested_bytes:
        return await client.patch(claim, metadata_patch(claim, annotations=annotations)), None
    what = f"Growing PVC {claim.name} to {sizes.readable(size)}"
    storage_class = storage.storage_class(claim.spec.storage_class_name)
    if not (storage_class and storage_class.allow_volume_expansion):
        cause = f"StorageClass {storage_class.name} does not allow it" if storage_class else "it has no StorageClass"
        allow = "Set allowVolumeExpansion on the class if its driver can expand, or clone" if storage_class else "Clone"
        remedy = f"{allow} into a larger DataVolume."
        return claim, Reason(_REFUSED, f"{what} is not possible: {cause}. {remedy}")
    return await expand_claim(client, claim, size, annotations)
