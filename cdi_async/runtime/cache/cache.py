"""Reads that need no request."""

from collections.abc import AsyncIterator, Collection, Hashable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

from cdi_async.runtime.cache.informer import Informer, WatchTiming
from cdi_async.runtime.cache.informers import SharedInformers
from cdi_async.runtime.cache.source import Source, distinct_sources
from cdi_async.runtime.cache.store import Index, MergedStore, Store
from cdi_async.runtime.client.client import Client
from cdi_async.runtime.client.transport import open_transport
from cdi_async.runtime.errors import UnreadableError
from cdi_async.runtime.objects import Key, R, Resource
from cdi_async.tasks import background

InformersByType = Mapping[type[Resource], Sequence[Informer]]


class Cache:
    """The objects of the declared kinds. It lags the API server a little: confirm absence live before destroying."""

    def __init__(self, informers: InformersByType) -> None:
        self._informers = informers
        self._stores: dict[type[Resource], Store[Any] | MergedStore[Any]] = {}
        for kind, several in informers.items():
            stores = {informer.namespace: informer.stores[kind] for informer in several}
            self._stores[kind] = MergedStore(stores) if len(stores) > 1 else several[0].stores[kind]

    def get(self, kind: type[R], key: Key) -> R | None:
        """The object, or None if there is none. One that exists but cannot be decoded raises `UnreadableError`."""
        found = self._store(kind).get(key)
        if found is None and isinstance(key, str):  # It would pass for an object that has gone.
            raise TypeError(f"Ask for Key(namespace, name), not for {key!r}")
        return found

    def list(self, kind: type[R], *, skip_unreadable: bool = False) -> list[R]:
        """Every object, in no order. One that cannot be decoded raises `UnreadableError`, unless it is skipped."""
        store = self._store(kind)
        if store.unreadable and not skip_unreadable:
            raise UnreadableError(next(iter(store.unreadable.values())))
        return store.readable()

    def lookup(self, index: Index[R], value: Hashable) -> Collection[Key]:
        """The keys of the objects that `index` files under `value`."""
        return self._store(index.kind).lookup(index, value)

    def serves(self, kind: type[Resource]) -> bool:
        """Whether an optional kind's API is installed."""
        self._store(kind)
        return any(informer.served for informer in self._informers[kind])

    def _store(self, kind: type[R]) -> Store[R] | MergedStore[R]:
        try:
            return self._stores[kind]
        except KeyError:
            raise LookupError(f"This controller does not cache {kind.__name__}: add it to watches or reads") from None


@asynccontextmanager
async def open_cache(
    client: Client, *sources: type[Resource] | Source[Any], timing: WatchTiming | None = None
) -> AsyncIterator[Cache]:
    """A cache without a controller, on the connection of `client`. The block begins once it is filled."""
    shared, pooled = SharedInformers(timing or WatchTiming()), client.transport
    cache = Cache({source.kind: shared.subscribe(source) for source in distinct_sources("The cache", sources)})
    async with open_transport(pooled.cluster, pooled.answers, pooled=False) as watches, background() as tasks:
        tasks.start_soon(shared.run, watches, pooled)
        await shared.synced()
        yield cache
