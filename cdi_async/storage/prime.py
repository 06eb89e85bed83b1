"""Prime claims. A populator has one filled in place of its target, and then hands its volume to the target."""

from cdi_async.api import names
from cdi_async.api.storage import Claim, ClaimSpec, FullClaimSpec, PersistentVolume, StorageClass
from cdi_async.runtime import Cache, Client, Key
from cdi_async.storage.requests import Request, populator_request

BEING_FILLED = "is being filled for it"  # Ends the message of a target that is Pending with nothing wrong.


def prime_name(target: Claim) -> str:
    prefix = "tmp-pvc" if populator_request(target) is Request.CLONE else "prime"
    return f"{prefix}-{target.metadata.uid}"


def prime_spec(target: Claim) -> ClaimSpec:
    spec = target.spec
    return FullClaimSpec(
        access_modes=spec.access_modes,
        volume_mode=spec.volume_mode,
        resources=spec.resources,
        storage_class_name=spec.storage_class_name,
        volume_attributes_class_name=spec.volume_attributes_class_name,
    )


def filled_name(claim: Claim) -> str:
    """The name of the claim that a worker mounts to fill this one."""
    return prime_name(claim) if populator_request(claim) else claim.name


def target_of(cache: Cache, claim: Claim) -> Claim:
    """The claim that is to get this one's data: itself, unless it is the prime of a target in its namespace."""
    owner = claim.controller
    target = owner and owner.kind == Claim.kind.name and cache.get(Claim, Key(claim.namespace, owner.name))
    return target if target and target.controls(claim) and filled_name(target) == claim.name else claim


def waits_for_node(target: Claim, storage_class: StorageClass | None) -> bool:
    """Whether the scheduler has yet to choose the node for which the target's volume is made."""
    chosen = names.SELECTED_NODE in target.annotations or names.BIND_IMMEDIATELY in target.annotations
    return bool(storage_class and storage_class.waits_for_consumer and not chosen)


def can_populate(storage_class: StorageClass) -> bool:
    """Kubernetes' built-in provisioners would give the target an empty volume at once, or give the prime none."""
    return not storage_class.provisioner.startswith("kubernetes.io/")


async def rebind(client: Client, prime: Claim, target: Claim) -> bool:
    """Reserve the prime's volume for the target. False if it has gone, or belongs to neither of them."""
    volume = await client.get(PersistentVolume, Key("", prime.spec.volume_name))
    holder = volume and volume.spec.claim_ref
    if not (volume and holder) or holder.uid not in (prime.metadata.uid, target.metadata.uid):
        return False
    if holder.uid == prime.metadata.uid:
        reference = {**target.key._asdict(), "uid": target.metadata.uid, "resourceVersion": None}
        await client.patch(volume, {"spec": {"claimRef": reference}})
    return True
