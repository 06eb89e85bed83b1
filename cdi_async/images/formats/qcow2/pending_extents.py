"""The extents that a table has mapped but whose data has not arrived yet."""

import heapq
from array import array
from collections.abc import Iterable

from cdi_async.images.formats.qcow2.layout import Extent

_MAX_EXTENTS = 1_000_000  # At 24 bytes each.
_RUN_EXTENTS = 32_768  # How many are sorted at once, as Python objects.
_RUN_OVERHEAD = 12  # A run's own objects, counted as extents.


class PendingExtents:
    """A compact priority queue by file offset: a heap of sorted arrays, each consumed from its end."""

    def __init__(self) -> None:
        self._runs: list[tuple[int, int, array[int]]] = []
        self._weight = 0

    @property
    def is_full(self) -> bool:
        return self._weight > _MAX_EXTENTS

    @property
    def next_offset(self) -> int | None:
        return self._runs[0][0] if self._runs else None

    def add(self, extents: Iterable[Extent]) -> None:
        batch: list[Extent] = []
        for extent in extents:
            batch.append(extent)
            if len(batch) == _RUN_EXTENTS:
                self._add_run(batch)
                batch = []
        if batch:
            self._add_run(batch)

    def _add_run(self, batch: list[Extent]) -> None:
        run = array("Q")
        for host, guest, length, compressed in sorted(batch, reverse=True):
            run.extend((length << 1 | compressed, guest, host))
        self._weight += len(batch) + _RUN_OVERHEAD
        heapq.heappush(self._runs, (run[-1], id(run), run))

    def peek(self) -> Extent:
        length, guest, host = self._runs[0][2][-3:]
        return host, guest, length >> 1, bool(length & 1)

    def pop(self) -> Extent:
        extent = self.peek()
        _, key, run = self._runs[0]
        del run[-3:]
        self._weight -= 1
        if run:
            heapq.heapreplace(self._runs, (run[-1], key, run))
        else:
            heapq.heappop(self._runs)
            self._weight -= _RUN_OVERHEAD
        return extent
