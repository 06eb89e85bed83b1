"""Runs one controller: changes go into its queue, and workers take them out."""

import asyncio
import random
import time
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from cdi_async.errors import UserError, leaves
from cdi_async.runtime.cache.cache import InformersByType
from cdi_async.runtime.cache.source import as_source
from cdi_async.runtime.controller.controller import Context, Controller, Requeue, Watch, triggers_of
from cdi_async.runtime.controller.metrics import Metrics
from cdi_async.runtime.controller.queue import Priority, Work, WorkQueue
from cdi_async.runtime.errors import ConflictError, LeaseLostError, NotFoundError, TerminalError
from cdi_async.runtime.objects import Key, Resource
from cdi_async.runtime.redaction import redacted
from cdi_async.tasks import background, task_group

_REPLAYS_PER_TURN = 1000
_REPEAT_ERROR_SECONDS = 60


class WorkerPool:
    """The queue and the workers of one controller."""

    def __init__(self, controller: Controller, informers: InformersByType, context: Context, metrics: Metrics) -> None:
        self._controller, self._context = controller, context
        self._queue = WorkQueue[Key]()
        self._metrics = metrics.for_controller(controller.name, controller.workers, self._queue)
        kinds = ((watch, as_source(watch.source).kind) for watch in triggers_of(controller))
        self._watches = [(watch, informer.stores[kind]) for watch, kind in kinds for informer in informers[kind]]
        self._idle: deque[asyncio.Future[None]] = deque()
        self._alarm: tuple[float, asyncio.TimerHandle] | None = None
        self._deadlines: dict[Key, asyncio.Timeout] = {}
        self._draining = False
        self._reported: dict[str, float] = {}

    async def run(self) -> None:
        """Work until `drain` is called and the reconciles under way have ended."""
        for watch, store in self._watches:
            store.listeners.append(partial(self._changed, watch))
        try:
            async with background() as timers, task_group() as workers:
                timers.start_soon(self._resync)
                timers.start_soon(self._enforce_timeout)
                for _ in range(self._controller.workers):
                    workers.start_soon(self._work)
        finally:
            self.drain()

    def drain(self) -> None:
        self._draining = True
        if self._alarm:
            self._alarm[1].cancel()
        while self._idle:
            self._wake_one()

    def wake(self, key: Key) -> None:
        self._add(key, Priority.LIVE)

    def _changed(self, watch: Watch[Any], old: Resource | None, new: Resource | None) -> None:
        for key in self._woken(watch, old, new):
            self._add(key, Priority.LIVE)

    def _woken(self, watch: Watch[Any], old: Resource | None, new: Resource | None) -> Iterable[Key]:
        try:
            if watch.on and old and new and old.metadata.uid == new.metadata.uid and watch.on(old) == watch.on(new):
                return ()
            cache = self._context.cache
            keys = [*(watch.wakes(cache, old) if old else ()), *(watch.wakes(cache, new) if new else ())]
            return keys and dict.fromkeys(keys)
        except Exception as error:
            self._report("A trigger failed", next(state.key for state in (new, old) if state), error)
            return ()

    def _add(self, key: Key, priority: Priority) -> None:
        self._queue.add(key, priority, time.monotonic())
        self._metrics.adds.inc()
        self._wake_one()

    async def _resync(self) -> None:
        while True:
            for count, key in enumerate(self._known_keys(), 1):
                if key:
                    self._add(key, Priority.BACKLOG)
                if count % _REPLAYS_PER_TURN == 0:
                    await asyncio.sleep(0)
            await asyncio.sleep(self._controller.resync * random.uniform(0.9, 1.1))

    async def _enforce_timeout(self) -> None:
        """Cancel reconciles that run past the timeout. A timer for each would double the cost of an idle one."""
        limit = self._controller.timeout
        while True:
            now = time.monotonic()
            left = {key: self._queue.running[key] + limit - now for key in self._deadlines}
            for key in [key for key, seconds in left.items() if seconds <= 0]:
                self._deadlines.pop(key).reschedule(0)
                del left[key]
            await asyncio.sleep(max(min(left.values(), default=limit), 0.01))

    def _known_keys(self) -> Iterator[Key | None]:
        """Each key once, with None for a look that found no new one.

        Dependents are replayed too, so that one whose owner has gone is noticed.
        """
        seen = set(self._controller.initial)
        yield from self._controller.initial
        for watch, store in self._watches:
            for item in store.readable():
                for key in self._woken(watch, None, item):
                    if key not in seen:
                        seen.add(key)
                        yield key
                yield None

    def _wake_one(self) -> None:
        while self._idle:
            if not (waiter := self._idle.popleft()).done():
                waiter.set_result(None)
                return

    def _ring(self) -> None:
        self._alarm = None
        self._wake_one()

    def _set_alarm(self) -> None:
        due = self._queue.next_due()
        if due is not None and not (self._alarm and self._alarm[0] <= due):
            if self._alarm:
                self._alarm[1].cancel()
            delay = max(due - time.monotonic(), 0.001)
            self._alarm = due, asyncio.get_running_loop().call_later(delay, self._ring)

    async def _work(self) -> None:
        turn = time.monotonic()
        while not self._draining:
            now = time.monotonic()
            work = self._queue.take(now)
            self._set_alarm()
            if work is None:
                self._idle.append(waiter := asyncio.get_running_loop().create_future())
                await waiter
                turn = time.monotonic()
                continue
            if self._idle and any(map(self._queue.depth, Priority)):  # Several delayed keys may have come due.
                self._wake_one()
            self._metrics.waited.observe(now - work.ready_since)
            await self._reconcile(work, now)
            if now - turn > 0.002:  # A reconcile with nothing to write never waits, and others need the loop.
                await asyncio.sleep(0)
                turn = time.monotonic()

    async def _reconcile(self, work: Work[Key], began: float) -> None:
        result, failed, again_after = "success", False, None
        deadline = self._deadlines[work.key] = asyncio.timeout(None)
        try:
            async with deadline:
                if requeue := await self._controller.reconcile(self._context, work.key):
                    if not isinstance(requeue, Requeue):
                        raise TypeError(f"A reconcile returns None or Requeue(seconds), not {type(requeue).__name__}")
                    result, again_after = "requeue_after", requeue.after
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            result, failed = self._classify(work.key, error)  # It awaited something that somebody else cancelled.
        except Exception as error:
            if deadline.expired():
                self._metrics.timeouts.inc()
            late = UserError(f"It took longer than {self._controller.timeout:g} s.")
            result, failed = self._classify(work.key, late if deadline.expired() else leaves(error)[0])
        finally:
            self._deadlines.pop(work.key, None)
        now = time.monotonic()
        self._queue.done(work, now, failed=failed, again_after=again_after)
        self._metrics.finished(result, now - began, retried=failed)

    def _classify(self, key: Key, error: BaseException) -> tuple[str, bool]:
        """The result to count for a reconcile that raised, and whether to try again."""
        if isinstance(error, LeaseLostError):
            raise error
        if isinstance(error, ConflictError) or (isinstance(error, NotFoundError) and f'"{key.name}"' in error.message):
            # The object changed or went while we decided: routine, and the cache is about to say so.
            self._context.log.debug("Deciding again: %s", error.message, extra={"object": str(key)})
            return "requeue", True
        self._report("Reconcile failed", key, error)
        if isinstance(error, TerminalError):
            self._metrics.terminal_errors.inc()
        elif not isinstance(error, UserError):
            self._metrics.panics.inc()
        return "error", not isinstance(error, TerminalError)

    def _report(self, what: str, key: Key, error: BaseException) -> None:
        """Log an error, but each text only once a minute: an outage fails every key in the same words."""
        now, text = time.monotonic(), redacted(str(error)) or type(error).__name__
        if now < self._reported.get(text, 0):
            self._context.log.debug("%s: %s", what, text, extra={"object": str(key)})
            return
        if len(self._reported) > 1000:
            self._reported.clear()
        self._reported[text] = now + _REPEAT_ERROR_SECONDS
        traceback = None if isinstance(error, UserError) else error
        self._context.log.error("%s: %s", what, text, extra={"object": str(key)}, exc_info=traceback)
