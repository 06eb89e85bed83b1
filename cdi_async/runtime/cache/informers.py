"""Shares one informer among all who read the same kind, namespace and selector."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic

from cdi_async.runtime.cache.informer import Informer, WatchTiming
from cdi_async.runtime.cache.store import Store
from cdi_async.runtime.client.transport import Transport
from cdi_async.runtime.objects import Kind, R, Resource
from cdi_async.tasks import task_group


@dataclass(frozen=True)
class Source(Generic[R]):
    """The objects of a kind in one namespace (default: all) that match selectors, written as for kubectl.

    An `optional` kind counts as empty while its API is not installed, and is picked up when it appears.
    """

    kind: type[R]
    _: KW_ONLY
    namespace: str = ""
    labels: str = ""
    fields: str = ""
    optional: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.kind, type) and issubclass(self.kind, Resource)):
            raise TypeError(f"{self.kind!r} is not a subclass of Resource. Give the class that objects are read as")
        if not isinstance(getattr(self.kind, "kind", None), Kind):
            raise TypeError(
                f'{self.kind.__name__} needs a line like `kind = Kind("v1", "Pod", "pods")`, with no annotation'
            )
        if not (isinstance(self.labels, str) and isinstance(self.fields, str)):
            raise TypeError('Selectors are text, as for kubectl: labels="app=mine,tier"')


def as_source(source: type[R] | Source[R]) -> Source[R]:
    return source if isinstance(source, Source) else Source(source)


class SharedInformers:
    def __init__(self, timing: WatchTiming) -> None:
        self._timing = timing
        self.informers: dict[tuple[Kind, str, str, str], Informer] = {}
        self._stores: dict[type[Resource], list[tuple[str, Store[Any]]]] = {}  # Each with its namespace.

    def subscribe(self, source: Source[R]) -> Informer:
        """The informer that holds `source` in `stores[source.kind]`. Call this before `run`."""
        kind = source.kind.kind
        selection = kind, source.namespace if kind.namespaced else "", source.labels, source.fields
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
