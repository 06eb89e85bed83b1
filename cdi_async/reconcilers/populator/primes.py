"""Finds the claims that serve a target as its prime, and deletes those that are of no more use."""

from collections.abc import Hashable, Iterable

from cdi_async.api import names
from cdi_async.api.storage import Claim
from cdi_async.reconcilers.populator.sources import Content
from cdi_async.runtime import Cache, Context, Index, Key
from cdi_async.storage.prime import prime_name
from cdi_async.storage.requests import is_filled, is_true

CDI_OWNER_LABEL = "cdi.kubevirt.io/OwnedByUID"


def is_held(prime: Claim) -> bool:
    return names.PRIME_FINALIZER in prime.metadata.finalizers


def target_key(prime: Claim) -> Key | None:
    """The target that a claim says it is the prime of. Anybody can say so."""
    if names.POPULATOR_KIND not in prime.annotations and not is_held(prime):
        return None
    if (owner := prime.controller) and owner.kind == Claim.kind.name:
        return Key(prime.namespace, owner.name)
    namespace, _, name = prime.annotations.get(names.PRIME_TARGET, "").partition("/")
    return Key(namespace, name) if namespace and name else None


def _targets(claim: Claim) -> Iterable[Hashable]:
    return (key,) if (key := target_key(claim)) else ()


_by_target = Index(Claim, _targets)


def candidates(cache: Cache, target: Key) -> list[Claim]:
    return [claim for key in cache.lookup(_by_target, target) if (claim := cache.get(Claim, key))]


async def select(context: Context, target: Claim, content: Content | None) -> Claim | None:
    """The target's prime. An earlier namesake's is discarded, and no other is kept from being deleted."""
    found = candidates(context.cache, target.key)
    prime = next((each for each in found if _is_prime_of(target, each, content)), None)
    for each in found:
        if each is not prime and (each.terminating or each.labels.get(names.OWNER_UID_LABEL) != target.metadata.uid):
            await discard(context, each, None)
    return prime


def serves(prime: Claim, target: Claim, content: Content) -> bool:
    """Whether `select` chooses this claim, once the cache's index has it."""
    return target_key(prime) == target.key and _is_prime_of(target, prime, content)


def _is_prime_of(target: Claim, prime: Claim, content: Content | None) -> bool:
    """Outside the target's namespace, only the clone source's namespace may hold its prime."""
    if prime.name != prime_name(target):
        return False
    if prime.namespace == target.namespace:
        return target.controls(prime) or prime.labels.get(CDI_OWNER_LABEL) == target.metadata.uid
    source = content and content.clone and content.clone.named
    marks = (prime.labels.get(label) for label in (names.OWNER_UID_LABEL, CDI_OWNER_LABEL))
    return bool(source and source.key.namespace == prime.namespace) and target.metadata.uid in marks


async def discard(context: Context, prime: Claim, target: Claim | None) -> None:
    """Delete a prime, unless it is to be kept. Unless it is the target's or has our finalizer, it is a stranger's."""
    owned = target is not None and _is_prime_of(target, prime, None)
    if prime.terminating:
        await context.client.remove_finalizer(prime, names.PRIME_FINALIZER)
    elif target and owned and (cause := _cause_to_keep(prime, target)):
        if is_held(prime) or prime.bound:
            context.events.warning(prime, "RetainedPVCPrime", cause)
        await context.client.remove_finalizer(prime, names.PRIME_FINALIZER)
    elif owned or is_held(prime):
        await context.client.delete(prime)


def _cause_to_keep(prime: Claim, target: Claim) -> str:
    if target.terminating or not is_filled(target):
        return ""
    # CDI calls a target filled whichever volume it got.
    if is_filled(prime) and prime.bound and prime.spec.volume_name != target.spec.volume_name:
        return f"PVC {target.name} was bound to another volume than the filled one, so the data is only in this PVC."
    retained = is_true(target.annotations.get(names.RETAIN_POD))
    return "PVC Prime retained in Lost state for debugging purposes" if retained else ""
