"""Limits concurrent copies. Each needs two pods, so target pods alone could use up a quota and deadlock."""

import time
from collections.abc import Iterable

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
GIVING_WAY_SECONDS = 20.0
GIVING_WAY = Reason(QUEUED, "There is no room for the source's pod, so an older clone goes first. This one follows.")

_NODES_ARE_FULL = ("Insufficient", "Too many pods", "max volume count")  # As the scheduler says it.


def _source(claim: Claim) -> tuple[Key, ...]:
    source = copied_from(claim)
    return (source,) if source and is_unfinished(claim) and not claim.terminating else ()


by_source = Index(Claim, _source)


def _claims(cache: Cache, keys: Iterable[Key]) -> list[Claim]:
    return [claim for key in keys if (claim := cache.get(Claim, key))]


def _creation_order(claim: Claim) -> tuple[str, Key]:
    return claim.metadata.creation_timestamp, claim.key


def queued(cache: Cache, claim: Claim, config: Config) -> Reason | None:
    """The reason for a copy to wait in the queue, if it must. Stuck copies do not count towards the limit."""

    def place(each: Claim) -> tuple[bool, str, Key]:
        return names.UPLOAD_POD_NAME not in each.annotations or running_reason(each).name == QUEUED, *_creation_order(
            each
        )

    if not (source := copied_from(claim)):
        return None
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


class Contention:
    """Breaks deadlocks: of the copies with no room for a source pod, all but the oldest delete their target pod.

    The state is kept in memory: with annotations, any tenant could make the others give way.
    """

    def __init__(self) -> None:
        self._starved: set[Key] = set()
        self._waiting_until: dict[Key, float] = {}

    def observe(self, claim: Claim, source_pod: Reason) -> None:
        full = source_pod.name == "Unschedulable" and any(words in source_pod.message for words in _NODES_ARE_FULL)
        (self._starved.add if full or source_pod.name == QUOTA else self._starved.discard)(claim.key)

    def gives_way(self, cache: Cache, claim: Claim) -> bool:
        """Whether the claim's target pod must be deleted now. If so, its back-off begins."""
        starved = _claims(cache, self._starved) if claim.key in self._starved else []
        if not any(_creation_order(each) < _creation_order(claim) for each in starved):
            return False
        self._starved.discard(claim.key)
        self._waiting_until[claim.key] = time.monotonic() + GIVING_WAY_SECONDS
        return True

    def seconds_to_wait(self, claim: Claim) -> float:
        return max(0.0, self._waiting_until.get(claim.key, 0) - time.monotonic())

    def forget(self, claim: Key) -> None:
        self._starved.discard(claim)
        self._waiting_until.pop(claim, None)
