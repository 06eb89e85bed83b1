"""Declares controllers and tasks: what they run, what they cache and what wakes them."""

import logging
import math
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import datetime
from typing import Any, Generic

from cdi_async.runtime.cache.cache import Cache
from cdi_async.runtime.cache.source import Source, as_source, distinct_sources
from cdi_async.runtime.cache.store import Index
from cdi_async.runtime.client.client import Client
from cdi_async.runtime.events import Recorder
from cdi_async.runtime.objects import Key, R, Resource

Wakes = Callable[[Cache, R], Iterable[Key]]


@dataclass(frozen=True)
class Requeue:
    """Returned by a reconcile that wants to run again after so many seconds, unless a change wakes it sooner."""

    after: float

    def __post_init__(self) -> None:
        if math.isnan(self.after):  # It also refuses what is no number, here in the reconcile and not in the queue.
            raise ValueError("Requeue needs a number of seconds")


@dataclass(frozen=True, kw_only=True)
class Context:
    """All that a reconcile or a task works with. The manager makes it."""

    cache: Cache
    client: Client
    events: Recorder
    log: logging.Logger
    _clock: Callable[[], datetime]

    def now(self) -> datetime:
        """The time by the manager's clock, which a test can fix."""
        return self._clock()


def same_name(_: Cache, changed: Resource, /) -> Iterable[Key]:
    """Wakes the key that the changed object itself has."""
    return (changed.key,)


def owner(kind: type[Resource]) -> Wakes[Resource]:
    """Wakes the object of `kind` that controls the changed one."""

    def wakes(_: Cache, changed: Resource) -> Iterable[Key]:
        found = changed.controller
        if not found or (found.kind, found.api_version.rpartition("/")[0]) != (kind.kind.name, kind.kind.group):
            return ()
        return (Key(changed.namespace if kind.kind.namespaced else "", found.name),)

    return wakes


def via(index: Index[Any]) -> Wakes[Resource]:
    """Wakes the objects that `index` files under the changed object's key."""
    return lambda cache, changed: cache.lookup(index, changed.key)


def always(*keys: Key) -> Wakes[Resource]:
    """Wakes these keys, whichever object changed."""
    return lambda _cache, _changed: keys


@dataclass(frozen=True)
class Watch(Generic[R]):
    """When an object of `source` comes, goes or changes, `wakes` names the keys to reconcile.

    It is asked about both the old and the new state. With `on`, an update counts only if what `on` returns differs.
    """

    source: type[R] | Source[R]
    wakes: Wakes[R]
    _: KW_ONLY
    on: Callable[[R], object] | None = None

    def __post_init__(self) -> None:
        as_source(self.source)  # It refuses what cannot be watched.


@dataclass(frozen=True)
class Controller:
    """Calls `reconcile` with the key of each object of `source` that changes, and each key that a watch wakes.

    The object may be gone by then. A reconcile that raises, or runs past `timeout` seconds, is tried again with
    backoff. `reads` are cached but wake nothing. `initial` keys are reconciled at the start whether or not they exist.
    Everything is reconciled again about every `resync` seconds.
    """

    source: type[Resource] | Source[Any]
    reconcile: Callable[[Context, Key], Awaitable[Requeue | None]]
    _: KW_ONLY
    name: str = ""  # In logs, metrics and Events. Default: the kind, in lower case.
    # Changes to objects of `source` count only if this holds before or after.
    when: Callable[[Any], bool] | None = None
    watches: Sequence[Watch[Any]] = ()
    reads: Sequence[type[Resource] | Source[Any]] = ()
    initial: Sequence[Key] = ()
    workers: int = 16
    timeout: float = 60
    resync: float = 36_000

    def __post_init__(self) -> None:
        if not self.name:
            object.__setattr__(self, "name", as_source(self.source).kind.kind.name.lower())
        if self.workers < 1:
            raise ValueError(f"Controller {self.name!r} needs at least one worker")
        if not (self.timeout > 0 and self.resync > 0):
            raise ValueError(f"Controller {self.name!r} needs a timeout above 0 and a resync above 0")
        if not all(isinstance(watch, Watch) for watch in self.watches):
            raise TypeError(f"Each of the watches of controller {self.name!r} has to be a Watch(source, wakes)")
        sources_of(self)  # It refuses two selections of one type.


@dataclass(frozen=True)
class Task:
    """Work that is not a reconcile, such as polling another system. It runs only while the manager leads.

    It is cancelled when the manager stops. If it raises, the manager fails; if it returns, it is not run again.
    """

    run: Callable[[Context], Coroutine[Any, Any, None]]
    _: KW_ONLY
    name: str  # In logs and Events.
    reads: Sequence[type[Resource] | Source[Any]] = ()


def triggers_of(controller: Controller) -> list[Watch[Any]]:
    """Every watch, that on its own source first."""

    def own_key(_: Cache, changed: Resource) -> Iterable[Key]:
        return (changed.key,) if not controller.when or controller.when(changed) else ()

    return [Watch(controller.source, own_key), *controller.watches]


def sources_of(reader: Controller | Task) -> list[Source[Any]]:
    """All that its cache holds."""
    watched = [watch.source for watch in triggers_of(reader)] if isinstance(reader, Controller) else []
    return distinct_sources(f"{type(reader).__name__} {reader.name!r}", [*watched, *reader.reads])
