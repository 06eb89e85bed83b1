"""Prime claims. A populator has one filled in place of its target, and then hands its volume to the target."""

from cdi_async.api import names, quantity
from cdi_async.api.storage import Claim, ClaimSpec, CSIDriver, FullClaimSpec, PersistentVolume, StorageClass
from cdi_async.runtime import Cache, Client, Key
from cdi_async.storage.requests import Request, populator_request

BEING_FILLED = "is being filled for it"  # Ends the message of a target that is Pending with nothing wrong.
MAX_ROUNDING = 1 << 30  # What a driver may add to a clone. Any more would pass a large volume off as a small claim's.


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


def has_driver(cache: Cache, storage_class: StorageClass | None) -> bool:
    return bool(storage_class and cache.get(CSIDriver, Key("", storage_class.provisioner)))


async def fits(client: Client, prime: Claim, target: Claim) -> bool:
    """Whether the target may have the prime's volume, and would be bound to it. `rebind` notices one that has gone."""
    ours, wanted = prime.spec, target.spec
    same = (ours.storage_class_name, ours.block) == (wanted.storage_class_name, wanted.block)
    if not (same and ours.volume_name) or ours.requested_bytes > wanted.requested_bytes + MAX_ROUNDING:
        return False
    # Kubernetes never binds a claim to a smaller volume, and does not say why. What the prime asks for may be more.
    volume = await client.get(PersistentVolume, Key("", ours.volume_name))
    return not volume or quantity.to_bytes(volume.spec.capacity.get("storage", 0)) >= wanted.requested_bytes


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
