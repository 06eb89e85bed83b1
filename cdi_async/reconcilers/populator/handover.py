"""Gives a filled prime's volume to the target, and says whether the target got it."""

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.storage import Claim, PersistentVolume
from cdi_async.clone import authorization
from cdi_async.reconcilers.populator import manifests
from cdi_async.reconcilers.populator.primes import CDI_OWNER_LABEL
from cdi_async.reconcilers.populator.reporting import annotate
from cdi_async.reconcilers.populator.sources import Content
from cdi_async.runtime import Key
from cdi_async.storage.prime import fits, rebind
from cdi_async.storage.requests import Request, is_filled, populator_request
from cdi_async.transfer.blockers import BlockedError
from cdi_async.transfer.claim_updates import acceptable_labels
from cdi_async.transfer.context import WorkerContext
from cdi_async.transfer.one_shot import delete_once

_SUCCESS = {
    Request.IMPORT: Reason("importSucceeded", "Successfully imported into {}"),
    Request.UPLOAD: Reason("UploadSucceeded", "Successfully uploaded into {}"),
    Request.CLONE: Reason("CloneSucceeded", "Successfully cloned into {}"),
}


async def hand_over(context: WorkerContext, target: Claim, prime: Claim, content: Content | None) -> None:
    """Reserve the volume for the target. Its name is recorded first, so a crash at any point loses nothing."""
    try:
        await _require_fit(context, target, prime, content)
    except BlockedError as blocked:
        await annotate(context, target, manifests.mirrored(target, prime, "", blocked.reason))
        return
    labels = {key: value for key, value in acceptable_labels(prime.labels).items() if key not in target.labels}
    annotations = manifests.mirrored(target, prime, "", None) | {names.POPULATED_VOLUME: prime.spec.volume_name}
    if (written := await annotate(context, target, annotations, labels)) is target:
        await context.client.verify_current(target, unchanged=True)
    if not await rebind(context.client, prime, written):
        await delete_once(context, prime)  # Its volume has gone, so the work starts over.


async def _require_fit(context: WorkerContext, target: Claim, prime: Claim, content: Content | None) -> None:
    if content and content.clone and content.clone.named and prime.namespace != target.namespace:
        await authorization.require(context.client, content.clone, content.clone.named, context.settings.namespace)
    if not await fits(context.client, prime, target):
        message = (
            f"PVC {prime.key} has no volume of the class, volume mode and size of PVC {target.name}. "
            f"Delete PVC {prime.key}, and the work starts over."
        )
        raise BlockedError(Reason("ErrClaimNotValid", message))


async def is_reserved(context: WorkerContext, target: Claim) -> bool:
    """Whether the filled volume is the target's already."""
    name = target.annotations.get(names.POPULATED_VOLUME)
    volume = await context.client.get(PersistentVolume, Key("", name)) if name else None
    return bool(volume and volume.spec.claim_ref and volume.spec.claim_ref.uid == target.metadata.uid)


async def conclude(context: WorkerContext, target: Claim, prime: Claim | None) -> None:
    """The target has a volume. It has succeeded only if that is the one that was filled."""
    filled = [target.annotations.get(names.POPULATED_VOLUME)]
    # CDI records no volume, so after a takeover its prime is the evidence. It marks none that a driver has filled.
    if prime and (is_filled(prime) or CDI_OWNER_LABEL in prime.labels):
        filled.append(prime.spec.volume_name)
    if target.spec.volume_name not in filled:
        message = (
            f"PVC {target.name} was bound to PersistentVolume {target.spec.volume_name}, which was not filled for it. "
            "Delete the PVC, and remove that volume or reserve it for another PVC."
        )
        if prime and is_filled(prime) and prime.bound and not prime.terminating:
            message += f" Until then, the data stays in PVC {prime.key}."
        await annotate(context, target, manifests.not_populated(target, Reason("ErrVolumeNotPopulated", message)))
    elif target.bound:
        await annotate(context, target, manifests.succeeded(target))
        name, message = _SUCCESS[populator_request(target) or Request.IMPORT]
        context.events.normal(target, name, message.format(target.name))
