"""Shares one informer among all who read the same kind, namespace and selector."""

from collections.abc import Callable
from typing import Any

from cdi_async.runtime.cache.informer import Informer, WatchTiming
from cdi_async.runtime.cache.source import Source
from cdi_async.runtime.cache.store import Store
from cdi_async.runtime.client.transport import Transport
from cdi_async.runtime.objects import Key, Kind, R, Resource
from cdi_async.tasks import task_group


class SharedInformers:
    """All the informers of one manager or cache."""

    def __init__(self, timing: WatchTiming) -> None:
        self._timing = timing
        self.informers: dict[tuple[Kind, str, str, str], Informer] = {}
        self._stores: dict[type[Resource], list[tuple[str, Store[Any]]]] = {}  # Each with its namespace.

    def subscribe(self, source: Source[R]) -> list[Informer]:
        """The informers, one for each namespace, that hold `source` in `stores[source.kind]`. Call it before `run`."""
        namespaces = (source.namespaces or [source.namespace]) if source.kind.kind.namespaced else [""]
        return [self._subscribe(source, namespace) for namespace in namespaces]

    def _subscribe(self, source: Source[R], namespace: str) -> Informer:
        selection = source.kind.kind, namespace, source.labels, source.fields
        if not (informer := self.informers.get(selection)):
            informer = self.informers[selection] = Informer(*selection, self._timing)
        if source.kind not in informer.stores:
            store = informer.stores[source.kind] = Store(source.kind)
            self._stores.setdefault(source.kind, []).append((informer.namespace, store))
        informer.required |= not source.optional
        return informer

    async def run(self, transport: Transport, pooled: Transport) -> None:
        async with task_group() as tasks:
            for informer in self.informers.values():
                tasks.start_soon(informer.run, transport, pooled)

    async def synced(self) -> None:
        for informer in self.informers.values():
            await informer.synced.wait()

    def expect(self, kind: type[R], replaces: str | None) -> Callable[[R], None]:
        waiting = [(namespace, store.expect(replaces)) for namespace, store in self._stores.get(kind, ())]

        def record(result: R) -> None:
            for namespace, tell in waiting:
                if namespace in ("", result.namespace):
                    tell(result)

        return record

    def expect_unguarded(self, kind: type[R], key: Key) -> Callable[[R], None]:
        stores = (store for namespace, store in self._stores.get(kind, ()) if namespace in ("", key.namespace))
        waiting = [store.expect_unguarded(key) for store in stores]

        def record(result: R) -> None:
            for tell in waiting:
                tell(result)

        return record
