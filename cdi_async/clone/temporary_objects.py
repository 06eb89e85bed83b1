"""The objects that a clone needs for a while, some of them in the source's namespace.

Owner references cannot cross namespaces. So each object names its owner in an annotation and a label, and the owner has
a finalizer while any is in another namespace. An object whose owner is gone is deleted when it is seen.
"""

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Generic, TypeVar

from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.runtime import Cache, Index, Json, Key, Resource
from cdi_async.storage.requests import is_filled, is_true
from cdi_async.transfer.context import WorkerContext
from cdi_async.transfer.pod import PodPlan
from cdi_async.transfer.pod_status import report

Owner = TypeVar("Owner", bound=Resource)

_FINALIZERS = {Claim.kind: names.CLAIM_FINALIZER, DataVolume.kind: names.DATA_VOLUME_FINALIZER}


def _mark(kind: type[Resource], key: Key) -> str:
    return f"{kind.kind.name}/{key}"


def is_temporary(item: Resource) -> bool:
    return bool(item.annotations.get(names.TEMPORARY_FOR)) and names.OWNER_UID_LABEL in item.labels


def _marks(item: Resource) -> tuple[str, ...]:
    return (item.annotations[names.TEMPORARY_FOR],) if is_temporary(item) else ()


@functools.cache
def _by_mark(kind: type[Resource]) -> Index[Any]:
    return Index(kind, _marks)


def _is_for(item: Resource, owner: Resource) -> bool:
    return item.labels.get(names.OWNER_UID_LABEL) == owner.metadata.uid and is_temporary(item)


def retains_pods(owner: Resource, namespace: str) -> bool:
    """Whether the pods that read the source stay. Elsewhere they would keep a stranger's claim from being deleted."""
    return namespace == owner.namespace and is_true(owner.annotations.get(names.RETAIN_POD)) and not owner.terminating


def _is_retained(item: Resource, owner: Resource) -> bool:
    if not (isinstance(item, Pod) and names.CLONE_SOURCE_LABEL in item.labels and retains_pods(owner, item.namespace)):
        return False
    return report(item).complete or (isinstance(owner, Claim) and is_filled(owner))  # The target's pod may end first.


def metadata(key: Key, owner: Resource) -> Json:
    role = names.CLONE_SOURCE_ROLE
    return {
        **key._asdict(),
        "labels": {**names.CONTROLLER_LABELS, names.ROLE_LABEL: role, names.OWNER_UID_LABEL: owner.metadata.uid},
        "annotations": {names.TEMPORARY_FOR: _mark(type(owner), owner.key)},
        "ownerReferences": [owner.as_owner()] if key.namespace == owner.namespace else [],
    }


def marked(plan: PodPlan, owner: Resource) -> PodPlan:
    return replace(plan, annotations={**plan.annotations, names.TEMPORARY_FOR: _mark(type(owner), owner.key)})


class TemporaryObjects(Generic[Owner]):
    """Manages the temporary objects of one kind of owner. `kinds` must be cached, and are deleted in that order."""

    def __init__(self, owner_kind: type[Owner], *kinds: type[Resource]) -> None:
        self._owner_kind, self._finalizer = owner_kind, _FINALIZERS[owner_kind.kind]
        self._indexes = [_by_mark(kind) for kind in kinds]

    def wakes(self, _: Cache, changed: Resource) -> Iterable[Key]:
        for mark in _marks(changed):
            kind, *key = mark.split("/")
            if kind == self._owner_kind.kind.name and len(key) == len(Key._fields):
                yield Key(*key)

    async def add_finalizer(self, context: WorkerContext, owner: Owner, key: Key) -> Owner:
        """Add the finalizer before `key` is created in another namespace. Returns the updated owner."""
        return owner if key.namespace == owner.namespace else await context.client.add_finalizer(owner, self._finalizer)

    async def clean_up(self, context: WorkerContext, key: Key, *, in_progress: bool) -> Owner | None:
        """Delete an owner's objects unless `in_progress`, and any of an earlier namesake. Returns the owner."""
        cache, mark = context.cache, _mark(self._owner_kind, key)
        cached = (cache.get(index.kind, each) for index in self._indexes for each in cache.lookup(index, mark))
        found: list[Resource] = [item for item in cached if item and not item.terminating]
        owner = cache.get(self._owner_kind, key)
        if any(not (owner and _is_for(item, owner)) for item in found):
            live = await context.client.get(self._owner_kind, key)
            if (live and live.metadata.uid) != (owner and owner.metadata.uid):
                return owner  # The cache is behind, and will wake us.
        kept = [item for item in found if owner and _is_for(item, owner) and (in_progress or _is_retained(item, owner))]
        for item in found:
            if item not in kept:
                await context.client.delete(item)
        return await context.client.remove_finalizer(owner, self._finalizer) if owner and not in_progress else owner
