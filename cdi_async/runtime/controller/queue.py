"""The order in which keys are reconciled. Time is an argument, and nothing here waits."""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Hashable
from enum import IntEnum
from typing import Generic, NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)

FIRST_BACKOFF = 0.02
LONGEST_BACKOFF = 60.0
LIVE_STREAK = 9  # After this many live keys in a row, the backlog has a turn.


class Priority(IntEnum):
    """The values are controller-runtime's, as they appear in its metrics."""

    BACKLOG = -100
    LIVE = 0


class Work(NamedTuple, Generic[K]):
    key: K
    priority: Priority
    ready_since: float


class _Later(NamedTuple):
    due: float
    priority: Priority


class WorkQueue(Generic[K]):
    """A key waits at most once, with the highest priority and earliest time asked for, and runs once at a time."""

    def __init__(self) -> None:
        self._lanes: dict[Priority, OrderedDict[K, float]] = {priority: OrderedDict() for priority in Priority}
        self._later: dict[K, _Later] = {}  # Not yet due, or running.
        self._timeline: list[tuple[float, int, K]] = []  # Entries that `_later` no longer agrees with are stale.
        self._order = itertools.count()
        self._failures: dict[K, int] = {}
        self._streak = 0
        self.running: dict[K, float] = {}

    def depth(self, priority: Priority) -> int:
        return len(self._lanes[priority])

    def add(self, key: K, priority: Priority, now: float, delay: float = 0) -> None:
        live, backlog = self._lanes[Priority.LIVE], self._lanes[Priority.BACKLOG]
        if key in live:
            return
        if key in backlog:
            if priority is Priority.LIVE:
                live[key] = backlog.pop(key)
            return
        due = now + delay
        if earlier := self._later.pop(key, None):
            due, priority = min(due, earlier.due), max(priority, earlier.priority)
        if key in self.running:
            self._later[key] = _Later(due, priority)
        elif due <= now:
            self._lanes[priority][key] = due
        else:
            self._later[key] = _Later(due, priority)
            self._schedule(key, due)

    def take(self, now: float) -> Work[K] | None:
        """The next key to run. It is not handed out again before `done`."""
        while (due := self.next_due()) is not None and due <= now:
            key = heapq.heappop(self._timeline)[2]
            self._lanes[self._later.pop(key).priority][key] = due
        live, backlog = self._lanes[Priority.LIVE], self._lanes[Priority.BACKLOG]
        if live and not (backlog and self._streak >= LIVE_STREAK):
            priority, self._streak = Priority.LIVE, self._streak + 1 if backlog else 0
        elif backlog:
            priority, self._streak = Priority.BACKLOG, 0
        else:
            return None
        key, since = self._lanes[priority].popitem(last=False)
        self.running[key] = now
        return Work(key, priority, since)

    def done(self, work: Work[K], now: float, *, failed: bool = False, again_after: float | None = None) -> None:
        """A failure comes back after a pause that doubles each time; anything else resets that pause."""
        key = work.key
        del self.running[key]
        if meanwhile := self._later.pop(key, None):
            self.add(key, meanwhile.priority, now, meanwhile.due - now)
        if failed:
            failures = self._failures[key] = self._failures.get(key, 0) + 1
            self.add(key, work.priority, now, min(FIRST_BACKOFF * 2 ** min(failures - 1, 32), LONGEST_BACKOFF))
            return
        self._failures.pop(key, None)
        if again_after is not None:
            self.add(key, work.priority, now, again_after)

    def next_due(self) -> float | None:
        """When the earliest delayed key will be ready."""
        while self._timeline and not self._is_current(self._timeline[0]):
            heapq.heappop(self._timeline)
        return self._timeline[0][0] if self._timeline else None

    def _is_current(self, entry: tuple[float, int, K]) -> bool:
        due, _, key = entry
        later = self._later.get(key)
        return later is not None and later.due == due and key not in self.running

    def _schedule(self, key: K, due: float) -> None:
        heapq.heappush(self._timeline, (due, next(self._order), key))
        if len(self._timeline) > 2 * len(self._later) + 64:  # Stale entries with distant times would pile up.
            self._timeline = sorted({entry[2]: entry for entry in self._timeline if self._is_current(entry)}.values())
