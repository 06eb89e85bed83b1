"""The objects that a clone needs for a while, which may lie outside its own namespace.

No owner reference reaches there. So each names its owner in an annotation and a label, the owner holds a finalizer
while any is abroad, and one whose owner has gone all the same is removed when it is seen.
"""

from collections.abc import Iterable
from typing import Any, Generic, TypeVar

import msgspec

from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.installation.settings import Settings
from cdi_async.runtime import Cache, Context, Index, Json, Key, ObjectMeta, Resource
from cdi_async.runtime.objects import R
from cdi_async.storage.config import Config
from cdi_async.transfer import blockers
from cdi_async.transfer.pod import PodPlan, worker_pod

Owner = TypeVar("Owner", bound=Resource)

_FINALIZERS = {Claim.kind: names.CLAIM_FINALIZER, DataVolume.kind: names.DATA_VOLUME_FINALIZER}


def _mark(kind: type[Resource], key: Key) -> str:
    return f"{kind.kind.name}/{key}"


def _marks(item: Resource) -> tuple[str, ...]:
    mark = item.annotations.get(names.TEMPORARY_FOR)
    return (mark,) if mark and names.OWNER_UID_LABEL in item.labels else ()


def _is_for(item: Resource, owner: Resource) -> bool:
    return item.labels.get(names.OWNER_UID_LABEL) == owner.metadata.uid and bool(_marks(item))


def metadata(key: Key, owner: Resource, role: str = names.CLONE_SOURCE_ROLE) -> Json:
    return {
        **key._asdict(),
        "labels": {**names.CONTROLLER_LABELS, names.ROLE_LABEL: role, names.OWNER_UID_LABEL: owner.metadata.uid},
        "annotations": {names.TEMPORARY_FOR: _mark(type(owner), owner.key)},
        "ownerReferences": [owner.as_owner()] if key.namespace == owner.namespace else [],
    }


def pod(key: Key, plan: PodPlan, owner: Resource, config: Config, settings: Settings, priority_class: str = "") -> Json:
    """It is not restarted, and has no fsGroup: some drivers apply that even to a volume that is mounted read-only.

    Abroad it takes nothing from its owner's metadata, which a tenant can write, and has `priority_class`.
    """
    model = owner
    if key.namespace != owner.namespace:
        priority = {names.POD_PRIORITY_CLASS: priority_class}
        model = msgspec.structs.replace(owner, metadata=ObjectMeta(annotations=priority))
    body, ours = worker_pod(key.name, plan, model, config, settings), metadata(key, owner, plan.role)
    body["metadata"] = ours | {part: body["metadata"][part] | ours[part] for part in ("labels", "annotations")}
    body["spec"]["restartPolicy"] = "Never"
    del body["spec"]["securityContext"]["fsGroup"]
    return body


class TemporaryObjects(Generic[Owner]):
    """Those of one kind of owner. The controller must cache `kinds`, which are removed in the order given."""

    def __init__(self, owner_kind: type[Owner], *kinds: type[Resource]) -> None:
        self._owner_kind, self._finalizer = owner_kind, _FINALIZERS[owner_kind.kind]
        self._indexes: list[Index[Any]] = [Index(kind, _marks) for kind in kinds]

    def wakes(self, _: Cache, changed: Resource) -> Iterable[Key]:
        for mark in _marks(changed):
            kind, *key = mark.split("/")
            if kind == self._owner_kind.kind.name and len(key) == len(Key._fields):
                yield Key(*key)

    async def ensure(self, context: Context, kind: type[R], body: Json, owner: Owner) -> tuple[Owner, R]:
        """The owner as it is afterwards, and the object, which is made if it is missing. Raises `BlockedError`."""
        key = Key(body["metadata"]["namespace"], body["metadata"]["name"])
        if found := context.cache.get(kind, key) or await context.client.get(kind, key):
            if not _marks(found):
                raise blockers.taken(kind, key)
            return owner, found
        if key.namespace != owner.namespace:
            owner = await context.client.add_finalizer(owner, self._finalizer)
        return owner, await blockers.create(
            context.client, kind, body, blockers.STARTING if kind is Pod else "ErrCloning"
        )

    async def remove(self, context: Context, item: Resource) -> None:
        if not item.terminating:
            await context.client.delete(item)

    async def tidy(self, context: Context, key: Key, *, in_progress: bool) -> Owner | None:
        """Remove this owner's unless they are `in_progress`, and those of an earlier one of its name. Returns it."""
        cache, mark = context.cache, _mark(self._owner_kind, key)
        cached = (cache.get(index.kind, each) for index in self._indexes for each in cache.lookup(index, mark))
        found: list[Resource] = [item for item in cached if item and not item.terminating]
        owner = cache.get(self._owner_kind, key)
        if any(not (owner and _is_for(item, owner)) for item in found):
            live = await context.client.get(self._owner_kind, key)
            if (live and live.metadata.uid) != (owner and owner.metadata.uid):
                return owner  # The cache is behind, and will wake us.
        kept = [item for item in found if in_progress and owner and _is_for(item, owner)]
        for item in found:
            if item not in kept:
                await self.remove(context, item)
        if owner and not in_progress:
            return await context.client.remove_finalizer(owner, self._finalizer)
        return owner
