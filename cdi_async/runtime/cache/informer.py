"""An informer: one list and one watch that keep stores current, retried after every kind of failure."""

import asyncio
import logging
import random
import time
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import anyio
import msgspec
import tenacity

from cdi_async.runtime.cache.store import Store
from cdi_async.runtime.client.client import Client
from cdi_async.runtime.client.decoding import (
    PAGE_SIZE,
    WatchEvent,
    accept_for,
    decode,
    identify,
    pages,
    selectors,
    watch_events,
)
from cdi_async.runtime.client.transport import Query, Transport
from cdi_async.runtime.errors import (
    ApiError,
    ConfigError,
    ForbiddenError,
    MissingApiError,
    NotFoundError,
    RequestError,
    UnauthorizedError,
    UnreachableError,
    UnreadableError,
    api_error,
)
from cdi_async.runtime.objects import Key, Kind, Resource

log = logging.getLogger(__name__)

_CHANGES_PER_TURN = 500
# In a burst, changes cost less CPU in batches than one by one. A lone change never waits, nor does a flood.
_SMALL_BATCH = range(2, 50)
_GATHER_SECONDS = 0.03


@dataclass(frozen=True, kw_only=True)
class WatchTiming:
    """The timeouts of lists and watches, in seconds.

    HTTP/1.1 has no ping, so a dead connection is noticed only when a watch outlasts the timeout that it asked for.
    """

    watch: int = 55  # Each watch asks to end after between two thirds of this and all of it.
    grace: float = 10  # How long past its end a watch may stay open.
    probe: float = 8  # Between looks for an API that is not installed.
    longest_backoff: float = 10
    stale: float = 30  # Without a watch for this long, a kind is not in sync.
    first_contact: float = 3  # How long an unreachable server is tried at start.


class Informer:
    """Fills one store for each type that its objects are read as."""

    def __init__(self, kind: Kind, namespace: str, labels: str, fields: str, timing: WatchTiming) -> None:
        self.kind, self._labels, self._fields, self._timing = kind, labels, fields, timing
        self.namespace = namespace
        self.stores: dict[type[Resource], Store[Any]] = {}
        self.required = False
        self.served = False
        self.synced = asyncio.Event()
        self._path = kind.path(namespace)
        self._version = ""  # Empty when the next step is to list.
        self._page_size = PAGE_SIZE
        self._started = False
        self._trouble: tuple[float, str] | None = None  # Since when there has been no watch, and why.
        self._warned = ""

    def problem(self) -> str | None:
        """Why the cache cannot be trusted, if it cannot."""
        if not self.synced.is_set():
            return self._trouble[1] if self._trouble else "the first list is not complete"
        if self._trouble and time.monotonic() - self._trouble[0] >= self._timing.stale:
            return self._trouble[1]
        return None

    async def run(self, transport: Transport, pooled: Transport) -> None:
        """List and watch until cancelled. It raises only at the start, for what a person has to correct.

        Only the first list uses `pooled`, to save handshakes: later, its idle connections may be dead too.
        """
        jitter = tenacity.wait_random_exponential(multiplier=0.5, min=0.2, max=self._timing.longest_backoff)

        def pause(state: tenacity.RetryCallState) -> float:
            error = state.outcome.exception() if state.outcome else None
            return max(jitter(state), (isinstance(error, ApiError) and error.retry_after) or 0)

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type((RequestError, ConfigError)), wait=pause, before_sleep=self._failed
        )
        while True:
            await retrying(self._step, transport, pooled)

    def _failed(self, state: tenacity.RetryCallState) -> None:
        error = state.outcome.exception() if state.outcome else None
        lasting = (state.seconds_since_start or 0) >= self._timing.first_contact
        if not self._started:
            if isinstance(error, ConfigError):
                raise error
            chosen = ", ".join(repr(selector) for selector in (self._labels, self._fields) if selector)
            if chosen and isinstance(error, ApiError) and error.status == 400:
                raise ConfigError(f"Cannot select {self.kind} by {chosen}. {error}") from error
            hopeless = lasting and not self.synced.is_set() and _is_not_kubernetes(error)
            if hopeless or isinstance(error, UnauthorizedError | ForbiddenError):
                raise ConfigError(str(error)) from error
        self._note(str(error), warn=self._started or lasting)

    def _note(self, problem: str, *, warn: bool) -> None:
        self._trouble = self._trouble[0] if self._trouble else time.monotonic(), problem
        if warn and problem != self._warned:
            self._warned = problem
            log.warning(problem, extra={"kind": str(self.kind)})

    async def _step(self, transport: Transport, pooled: Transport) -> None:
        """One watch, after a list if that is due. A routine end returns, which resets the backoff; others raise."""
        listed_at = None
        try:
            if not self._version:
                await self._list(transport if self.synced.is_set() else pooled)
                listed_at = self._version
            await self._watch(transport)
        except NotFoundError:
            await self._missing()
        except ForbiddenError:
            # Rights are checked before existence, and nobody grants rights to an API that they do not have.
            if await self._may_be_served(transport):
                raise
            await self._missing()
        except ApiError as error:
            if error.status in (401, 429):
                raise
            routine = error.status == 410 and self._version not in ("", listed_at)
            self._version = ""
            if not routine:
                raise
            await anyio.sleep(random.uniform(0.2, 0.5))
        except UnreachableError as error:
            if self._trouble or not self._started:
                raise
            self._note(str(error), warn=False)  # Load balancers end healthy watches all the time.
            await anyio.sleep(random.uniform(0.2, 0.5))

    async def _may_be_served(self, transport: Transport) -> bool:
        try:
            return await Client(transport).serves(self.kind)
        except ForbiddenError:
            return True

    async def _missing(self) -> None:
        self._version = ""
        if self.required:  # Its objects stay cached: a 404 from a confused proxy must not look like their deletion.
            raise MissingApiError(self.kind)
        self.served = False
        await self._replace({kind: {} for kind in self.stores})
        self._started, self._trouble = True, None
        await anyio.sleep(self._timing.probe * random.uniform(0.75, 1))

    async def _list(self, transport: Transport) -> None:
        listed: dict[type[Resource], dict[Key, Resource | str]] = {kind: {} for kind in self.stores}
        version = ""
        accept = accept_for(self.stores, listing=True)
        try:
            async with aclosing(
                pages(transport, self._path, self._labels, self._fields, self._page_size, accept)
            ) as listing:
                async for page in listing:
                    version = page.metadata.resource_version
                    for kind, found in listed.items():
                        found.update(_read(kind, item)[:2] for item in page.items or ())
        except ApiError as error:
            if error.status == 410:  # History is compacted faster than we can page.
                self._page_size = 0
            raise
        self.served, self._page_size = True, PAGE_SIZE
        await self._replace(listed)
        self._version = version

    async def _replace(self, listed: dict[type[Resource], dict[Key, Resource | str]]) -> None:
        for kind, found in listed.items():
            store = self.stores[kind]
            gone = dict.fromkeys(store.keys() - found.keys())
            for count, (key, item) in enumerate((found | gone).items(), 1):
                _store(store, key, item)
                if count % _CHANGES_PER_TURN == 0:
                    await asyncio.sleep(0)
        self.synced.set()

    async def _watch(self, transport: Transport) -> None:
        for store in self.stores.values():
            store.forget_unreported()
        seconds = random.randint(max(1, self._timing.watch * 2 // 3), self._timing.watch)
        query: Query = {
            **selectors(self._labels, self._fields),
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": self._version,
            "timeoutSeconds": seconds,
        }
        began, first_version = time.monotonic(), self._version
        async with (
            transport.stream(self._path, query, seconds + self._timing.grace, accept_for(self.stores)) as chunks,
            aclosing(watch_events(chunks)) as batches,
        ):
            trouble, self._trouble, self._started = self._trouble, None, True
            try:
                applied = 0
                async for batch in batches:
                    for event in batch:
                        self._apply(event)
                        applied += 1
                        if applied % _CHANGES_PER_TURN == 0:  # Buffered data comes with no pause, and others need one.
                            await asyncio.sleep(0)
                    if len(batch) in _SMALL_BATCH:
                        await asyncio.sleep(_GATHER_SECONDS)
            finally:
                if in_vain := time.monotonic() - began < 0.9 and self._version == first_version:
                    self._trouble = trouble
                else:
                    self._warned = ""
        if in_vain:
            raise UnreachableError("The watch ended at once. Check what stands between here and the API server.")

    def _apply(self, event: WatchEvent) -> None:
        if event.type == "ERROR":
            raise api_error(bytes(event.object))
        if event.type in ("ADDED", "MODIFIED"):
            for kind, store in self.stores.items():
                key, item, self._version = _read(kind, event.object)
                _store(store, key, item)
            return
        identity = identify(event.object)
        self._version = identity.resource_version
        if event.type == "DELETED":
            for store in self.stores.values():
                store.remove(identity.key)


def _read(kind: type[Resource], content: msgspec.Raw) -> tuple[Key, Resource | str, str]:
    """An object's key; the object, or why it is unreadable; and its version."""
    try:
        item = decode(kind, content)
    except UnreadableError as error:
        identity = identify(content)
        return identity.key, str(error), identity.resource_version
    return item.key, item, item.metadata.resource_version


def _store(store: Store[Any], key: Key, item: Resource | str | None) -> None:
    if item is None:
        store.remove(key)
    elif isinstance(item, str):
        store.put_unreadable(key, item)
    else:
        store.put(key, item)


def _is_not_kubernetes(error: BaseException | None) -> bool:
    return isinstance(error, UnreachableError) or (isinstance(error, ApiError) and not _may_pass(error))


def _may_pass(error: ApiError) -> bool:
    return error.status in (410, 429) or (error.status >= 500 and error.reason != "Malformed")
