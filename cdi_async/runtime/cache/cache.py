"""What one controller can read without a request."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any

from cdi_async.runtime.cache.informer import Informer
from cdi_async.runtime.cache.store import Index, Store
from cdi_async.runtime.errors import UnreadableError
from cdi_async.runtime.objects import Key, R, Resource


class Cache:
    """The kinds that a controller declares. It lags the API server a little: confirm absence live before destroying."""

    def __init__(self, informers: Mapping[type[Resource], Informer]) -> None:
        self._informers = informers
        self._stores: dict[type[Resource], Store[Any]] = {
            kind: informer.stores[kind] for kind, informer in informers.items()
        }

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
        return self._informers[kind].served

    def _store(self, kind: type[R]) -> Store[R]:
        try:
            return self._stores[kind]
        except KeyError:
            raise LookupError(f"This controller does not cache {kind.__name__}: add it to watches or reads") from None
