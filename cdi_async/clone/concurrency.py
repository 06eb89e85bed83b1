"""Which copies run now. A copy needs two pods, so targets alone could take all the room and wait for ever."""

from collections.abc import Collection, Iterable

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.storage import Claim
from cdi_async.clone.request import copied_from
from cdi_async.runtime import Cache, Index, Key
from cdi_async.storage.claim_state import condition_of, running_reason, waits_for_binding
from cdi_async.storage.config import Config
from cdi_async.storage.requests import is_unfinished
from cdi_async.transfer.blockers import QUOTA
from cdi_async.transfer.pod_status import QUEUED, is_trouble

AT_ONCE = 6  # Of one source into one namespace, so that no tenant waits for another.

_NODES_ARE_FULL = ("Insufficient", "Too many pods", "max volume count")  # As the scheduler says it.


def _source(claim: Claim) -> tuple[Key, ...]:
    source = copied_from(claim)
    return (source,) if source and is_unfinished(claim) and not claim.terminating else ()


def lacks_room(reason: Reason) -> bool:
    """Whether this is what keeps a source's pod from running."""
    name, message = reason
    return name == QUOTA or (name == "Unschedulable" and any(words in message for words in _NODES_ARE_FULL))


by_source = Index(Claim, _source)


def _claims(cache: Cache, keys: Iterable[Key]) -> list[Claim]:
    return [claim for key in keys if (claim := cache.get(Claim, key))]


def _seniority(claim: Claim) -> tuple[str, Key]:
    return claim.metadata.creation_timestamp, claim.key


def queued(cache: Cache, claim: Claim, source: Key, config: Config) -> Reason | None:
    """Why a copy that has not begun must wait. One that is stuck takes nobody's place."""

    def place(each: Claim) -> tuple[bool, str, Key]:
        return names.UPLOAD_POD_NAME not in each.annotations or running_reason(each).name == QUEUED, *_seniority(each)

    ahead = [
        each
        for each in _claims(cache, cache.lookup(by_source, source))
        if each.namespace == claim.namespace
        and place(each) < place(claim)
        and not waits_for_binding(each, config)
        and not is_trouble(running_reason(each))
        and not is_trouble(condition_of(each, names.SOURCE_RUNNING_CONDITION))
    ]
    if len(ahead) < AT_ONCE:
        return None
    return Reason(QUEUED, f"{AT_ONCE} copies of pvc {source} into this namespace run at a time. This one is in line.")


def must_give_way(cache: Cache, claim: Claim, starved: Collection[Key]) -> bool:
    """Of the copies that lack room for their source's pod, all but the oldest give up their target's for a while."""
    return claim.key in starved and any(_seniority(each) < _seniority(claim) for each in _claims(cache, starved))
