"""Limits how many poller pods run at once."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.core import Pod
from cdi_async.runtime import Cache, Index, Key

MAX_IN_CLUSTER = 16
MAX_PER_NAMESPACE = 4
ASK_AGAIN_SECONDS = 30.0
QUEUED = Reason(
    "PollQueued",
    f"The poll waits its turn: {MAX_IN_CLUSTER} pollers run at a time, and {MAX_PER_NAMESPACE} in one namespace.",
)

_FORGET_SECONDS = 3 * ASK_AGAIN_SECONDS


def is_polling(pod: Pod) -> bool:
    return pod.labels.get(names.ROLE_LABEL) == names.POLLER_ROLE and not (pod.finished or pod.terminating)


_polling = Index(Pod, lambda pod: (True,) if is_polling(pod) else ())


class PollQueue:
    """A fair queue of crons: the namespace with the fewest pollers goes first, and its crons in order of arrival.

    The order is kept in memory, where no tenant can write it. The pollers are counted in the cache, so the limits
    outlast a restart.
    """

    def __init__(self) -> None:
        self._waiting: dict[Key, float] = {}  # When each cron last asked.
        self._starting: dict[Key, float] = {}  # When each pod that the cache does not show yet was admitted.
        self._served: dict[str, float] = {}  # When each namespace last had a pod admitted.

    def __contains__(self, cron: Key) -> bool:
        return cron in self._waiting

    def admit(self, cache: Cache, cron: Key, pod: Key) -> bool:
        """Reserve a place for the pod, or keep the cron in line."""
        if pod in self._starting:
            return True
        self._waiting[cron] = now = time.monotonic()
        if cron not in self.next_in_line(cache):
            return False
        self.leave(cron)
        self._starting[pod] = self._served[cron.namespace] = now
        return True

    def leave(self, cron: Key) -> None:
        self._waiting.pop(cron, None)

    def release(self, pod: Key) -> None:
        """Free the place of a pod that was admitted but could not be created."""
        self._starting.pop(pod, None)

    def next_in_line(self, cache: Cache, *_: object) -> list[Key]:
        """The waiting crons for which there is room."""
        polling, long_ago = cache.lookup(_polling, True), time.monotonic() - _FORGET_SECONDS
        self._waiting = {cron: at for cron, at in self._waiting.items() if at > long_ago}
        self._starting = {pod: at for pod, at in self._starting.items() if at > long_ago and not cache.get(Pod, pod)}
        running = Counter(pod.namespace for pod in (*polling, *self._starting))
        lines: defaultdict[str, deque[Key]] = defaultdict(deque)
        for cron in self._waiting:
            lines[cron.namespace].append(cron)
        self._served = {name: at for name, at in self._served.items() if name in lines or name in running}
        return list(self._share(running, lines))

    def _share(self, running: Counter[str], lines: dict[str, deque[Key]]) -> Iterator[Key]:
        # Anyone can label a pod as a poller, so no namespace counts for more than its share.
        for _ in range(MAX_IN_CLUSTER - sum(min(count, MAX_PER_NAMESPACE) for count in running.values())):
            if not (ready := [name for name, line in lines.items() if line and running[name] < MAX_PER_NAMESPACE]):
                return
            namespace = min(ready, key=lambda name: (running[name], self._served.get(name, 0)))
            running[namespace] += 1
            yield lines[namespace].popleft()
