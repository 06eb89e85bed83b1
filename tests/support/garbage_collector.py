"""Plays Kubernetes' garbage collector, which the sandbox lacks."""

from cdi_async.api.core import Pod
from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.runtime import Controller, Index, Key, Requeue, Watch


def collector(kind, owners=(DataImportCron, DataVolume, Claim, Pod), *, where=lambda _: True):
    """Deletes the objects of `kind` whose controller, one of `owners`, has gone. `where` chooses the namespaces."""
    by_owner = Index(kind, lambda item: [each.uid for each in item.metadata.owner_references])
    owner_kinds = {each.kind.name: each for each in owners}

    async def collect(context, key):
        item = context.cache.get(kind, key) if where(key.namespace) else None
        if not (item and item.controller and (owner_kind := owner_kinds.get(item.controller.kind))):
            return None
        owner_key, wanted = Key(key.namespace, item.controller.name), item.controller.uid
        if item.terminating or ((cached := context.cache.get(owner_kind, owner_key)) and cached.metadata.uid == wanted):
            return None
        if (live := await context.client.get(owner_kind, owner_key)) and live.metadata.uid == wanted:
            return Requeue(0.2)  # It could go before the cache has seen it come.
        return await context.client.delete(item, if_unchanged=True)

    def dependents(cache, owner):
        return cache.lookup(by_owner, owner.metadata.uid)

    watches = [Watch(owner, dependents, on=lambda _: None) for owner in owners]
    return Controller(kind, collect, name=f"collector-{kind.kind.plural}", watches=watches, workers=2)
