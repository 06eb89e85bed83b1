"""The cached objects of one watch, and their field indexes."""

import logging
import time
from collections import ChainMap
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple

from cdi_async.runtime.errors import UnreadableError
from cdi_async.runtime.objects import Key, R

log = logging.getLogger(__name__)

_AHEAD_SECONDS = 5.0

Listener = Callable[[R | None, R | None], None]


@dataclass(frozen=True, eq=False)
class Index(Generic[R]):
    """Finds objects by what `keys` returns for them, with no scan. It is built on first use, then kept up."""

    kind: type[R]
    keys: Callable[[R], Iterable[Hashable]]


class _OwnWrite(NamedTuple):
    """A write of ours that the watch has yet to report."""

    result: object
    replaces: tuple[str | None, ...]  # Versions known to be older. None stands for absence.
    until: float
    readable: bool


class Store(Generic[R]):
    """Objects by key. Each listener is called with the old and the new state of every change."""

    def __init__(self, kind: type[R]) -> None:
        self.kind = kind
        self.listeners: list[Listener[R]] = []
        # An object that turns unreadable keeps its last good value and index entries, but reading it raises.
        self.unreadable: dict[Key, str] = {}
        self._objects: dict[Key, R] = {}
        self._indexes: dict[Index[R], dict[Hashable, set[Key]]] = {}
        self._own_writes: dict[Key, _OwnWrite] = {}
        self._removals = 0

    def get(self, key: Key) -> R | None:
        if self.unreadable and key in self.unreadable:
            raise UnreadableError(self.unreadable[key])
        own = self._own_writes.get(key)
        if own and own.readable and time.monotonic() < own.until and isinstance(own.result, self.kind):
            return own.result
        return self._objects.get(key)

    def readable(self) -> list[R]:
        if not (self.unreadable or self._own_writes):
            return list(self._objects.values())
        return [found for key in self._objects if key not in self.unreadable and (found := self.get(key))]

    def lookup(self, index: Index[R], value: Hashable) -> Collection[Key]:
        if (entries := self._indexes.get(index)) is None:
            entries = self._indexes[index] = {}
            for key, item in self._objects.items():
                _move(entries, key, (), _values(index, item))
        return tuple(entries.get(value, ()))

    def put(self, key: Key, new: R) -> None:
        old, version = self._objects.get(key), new.metadata.resource_version
        if (own := self._own_writes.get(key)) and version not in own.replaces:
            del self._own_writes[key]
        if self.unreadable and key in self.unreadable:
            self.remove(key)  # Whoever waits for it must wake, even if it is back to what it was.
            old = None
        if old is None or old.metadata.resource_version != version or old.metadata.uid != new.metadata.uid:
            self._objects[key] = new
            self._changed(key, old, new)

    def put_unreadable(self, key: Key, reason: str) -> None:
        if self.unreadable.get(key) != reason:
            log.warning(reason)
        self.unreadable[key] = reason

    def remove(self, key: Key) -> None:
        self._removals += 1
        self.unreadable.pop(key, None)
        self._forget_own_write(key)
        if old := self._objects.pop(key, None):
            self._changed(key, old, None)

    def keys(self) -> set[Key]:
        return self._objects.keys() | self.unreadable.keys() | self._own_writes.keys()

    def expect(self, replaces: str | None) -> Callable[[R], None]:
        """Lets `get` return the outcome of a write until the watch catches up, so that it is not made twice."""
        removals = self._removals

        def record(result: R) -> None:
            key, now = result.key, time.monotonic()
            own, cached = self._own_writes.get(key), self._objects.get(key)
            older = (*own.replaces, replaces) if own else (replaces,)
            # Versions have no order. But a guarded write directly follows its guard, and so does a create an absence.
            behind = cached.metadata.resource_version in older if cached else None in older
            if not behind:
                return
            if not cached:  # It may not match our selector, and then no event will clear it.
                self.forget_unreported()
            # One that the watch may have removed meanwhile is not to be read. If it has not, somebody must be woken.
            readable = cached or removals == self._removals
            self._own_writes[key] = _OwnWrite(result, older, now + _AHEAD_SECONDS, bool(readable))

        return record

    def expect_unguarded(self, key: Key) -> Callable[[R], None]:
        """Like `expect`. The outcome is no older than what is known of `key` before the write is sent."""
        own = self._own_writes.get(key)
        known = own.result if own and isinstance(own.result, self.kind) else self._objects.get(key)
        version = known.metadata.resource_version if known else None
        record = self.expect(version)
        return lambda result: record(result) if result.metadata.resource_version != version else None

    def forget_unreported(self) -> None:
        """Drop the writes of ours that the watch should have reported by now."""
        now = time.monotonic()
        for key in [key for key, own in self._own_writes.items() if own.until <= now]:
            self._forget_own_write(key)

    def _forget_own_write(self, key: Key) -> None:
        """An object that no watch has reported may have been read all the same, so its going is a change."""
        own = self._own_writes.pop(key, None)
        if own and key not in self._objects and isinstance(own.result, self.kind):
            self._changed(key, own.result, None)

    def _changed(self, key: Key, old: R | None, new: R | None) -> None:
        for index, entries in self._indexes.items():
            _move(entries, key, _values(index, old), _values(index, new))
        for listener in self.listeners:
            listener(old, new)


class MergedStore(Generic[R]):
    """Reads the stores of several namespaces as one."""

    def __init__(self, by_namespace: Mapping[str, Store[R]]) -> None:
        self._stores = by_namespace
        self.unreadable = ChainMap(*(store.unreadable for store in by_namespace.values()))

    def get(self, key: Key) -> R | None:
        store = self._stores.get(key[0])
        return store.get(key) if store else None

    def readable(self) -> list[R]:
        return [item for store in self._stores.values() for item in store.readable()]

    def lookup(self, index: Index[R], value: Hashable) -> Collection[Key]:
        return tuple(key for store in self._stores.values() for key in store.lookup(index, value))


def _values(index: Index[R], item: R | None) -> Collection[Hashable]:
    if item is None:
        return ()
    try:
        return set(index.keys(item))
    except Exception:
        log.exception("An index function failed", extra={"kind": item.kind.name, "object": str(item.key)})
        return ()


def _move(entries: dict[Hashable, set[Key]], key: Key, old: Collection[Hashable], new: Collection[Hashable]) -> None:
    if old == new:
        return
    for value in old:
        if keys := entries.get(value):
            keys.discard(key)
            if not keys:
                del entries[value]
    for value in new:
        entries.setdefault(value, set()).add(key)
