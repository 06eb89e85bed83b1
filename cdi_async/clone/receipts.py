"""The receipt that a clone inherits from its source."""

import msgspec

from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.storage import Claim, VolumeSnapshot
from cdi_async.clone.request import CloneSource, copied_from
from cdi_async.runtime import Cache, Key
from cdi_async.storage import object_names
from cdi_async.storage.receipt import receipt_of
from cdi_async.transfer.claim_users import claims_of


def inherited(cache: Cache, source: Claim | VolumeSnapshot) -> dict[str, str]:
    """The source's receipt, with the source as the parent."""
    if isinstance(source, Claim):
        return receipt_of(source) | {names.SOURCE_PARENT: str(CloneSource(source.key))}
    receipt = receipt_of(source) or _of_snapshotted_claim(cache, source)
    return receipt | {names.SOURCE_PARENT: str(CloneSource(source.key, snapshot=True))}


def _of_snapshotted_claim(cache: Cache, snapshot: VolumeSnapshot) -> dict[str, str]:
    """Only a cron's snapshots have a receipt of their own. For another, the claim's counts if it is the older."""
    claim = cache.get(Claim, Key(snapshot.namespace, snapshot.spec.source.persistent_volume_claim_name))
    if not claim:
        return {}
    filled = max(claim.metadata.creation_timestamp, claim.annotations.get(names.SOURCE_TIME, ""))
    return receipt_of(claim) if filled <= snapshot.metadata.creation_timestamp else {}


def held_back(receipt: dict[str, str]) -> dict[str, str]:
    """The annotation that keeps a receipt on a claim until the driver has filled it. By then the source may be gone."""
    return {names.CLONE_RECEIPT: msgspec.json.encode(receipt).decode()}


def of_driver_clone(claim: Claim) -> dict[str, str]:
    """The receipt that was held back. An earlier release held none, and then only the parent is known."""
    try:
        return msgspec.json.decode(claim.annotations.get(names.CLONE_RECEIPT, ""), type=dict[str, str])
    except msgspec.DecodeError:
        return {names.SOURCE_PARENT: claim.annotations.get(names.CLONE_SOURCE, "")}


def of_copy(cache: Cache, target: Claim) -> dict[str, str]:
    """The receipt for a finished host-assisted copy. Its source pod has kept the source from being replaced."""
    if not (key := copied_from(target)):
        return {}
    # A tenant can name anybody's claim by now, so only a pod that we let read it opens another namespace.
    sender = cache.get(Pod, Key(key.namespace, object_names.clone_source_pod(target.metadata.uid)))
    was_read = key.namespace == target.namespace or (sender and key in claims_of(sender))
    if not (was_read and (source := cache.get(Claim, key))):
        return {names.SOURCE_PARENT: target.annotations.get(names.CLONE_SOURCE) or str(CloneSource(key))}
    return of_driver_clone(source) if names.TEMPORARY_FOR in source.annotations else inherited(cache, source)
