"""Fetches the ranges ahead of a download's position in parallel, and hands their bytes over in order."""

import logging
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from time import monotonic

import anyio
from anyio.abc import TaskGroup

from cdi_async.images.chunks import KIB, MIB
from cdi_async.images.errors import SourceError
from cdi_async.images.sources.tuner import SAMPLE_SECONDS, Tuner

logger = logging.getLogger(__name__)

WINDOW = 24 * MIB  # Nothing is requested further ahead than this, which bounds the memory.
_SMALL_CHUNK = 4 * KIB  # Smaller ones are joined, or their overhead would outgrow the window.

Fetch = Callable[[int, int], AsyncGenerator[bytes, None]]
"""Yields the file from a start to an end. It may stop early, go on too far, or raise a SourceError."""


class _Range:
    """A part of the file. `chunks` holds its bytes from `start` to `filled`."""

    def __init__(self, start: int, end: int) -> None:
        self.start, self.filled, self.end = start, start, end
        self.chunks: deque[bytes] = deque()
        self.request: anyio.CancelScope | None = None

    def add(self, chunk: bytes) -> None:
        self.filled += len(chunk)
        if self.chunks and len(self.chunks[-1]) < _SMALL_CHUNK:
            self.chunks[-1] += chunk
        else:
            self.chunks.append(chunk)

    def take(self, limit: int) -> bytes:
        chunk = self.chunks.popleft()
        if len(chunk) > limit:
            self.chunks.appendleft(chunk[limit:])
            chunk = chunk[:limit]
        self.start += len(chunk)
        return chunk

    def cancel(self) -> None:
        if self.request:
            self.request.cancel()
        self.request = None


class ReadAhead:
    """The ranges of one download.

    The download reads its own stream, and reports that to `passed`, until that finds a range with the next bytes.
    So a server that refuses ranges, or never answers them, holds nothing up. From there on `take` has the bytes.
    """

    def __init__(self, fetch: Fetch, length: int, most: int, tasks: TaskGroup) -> None:
        self._fetch, self._length, self._tasks = fetch, length, tasks
        self._tuner = Tuner(most, monotonic())
        self._connections = 1
        self._ranges: deque[_Range] = deque()
        self._position = 0
        self._has_taken_over = False
        self._arrived = 0  # Since the tuner was last told.
        self._changed = anyio.Event()

    def passed(self, size: int, waited: float) -> bool:
        """Note a chunk of the download's own stream. Returns whether `take` has the bytes that follow it."""
        self._position += size
        self._arrived += size
        while self._ranges and (first := self._ranges[0]).start < self._position:
            if first.filled > self._position:
                first.take(self._position - first.start)
            else:
                self._ranges.popleft().cancel()
        self._has_taken_over = self._has_next()
        self._observe(waited)
        return self._has_taken_over

    async def take(self) -> bytes:
        """The next bytes. Empty at the end of the file, or when the download is to go on as one stream."""
        while not self._has_next():
            if not self._ranges:
                self._has_taken_over = False
                return b""
            self._changed, since = anyio.Event(), monotonic()
            with anyio.move_on_after(SAMPLE_SECONDS):  # The tuner must hear of silence too.
                await self._changed.wait()
            self._observe(monotonic() - since)
        chunk = self._ranges[0].take(WINDOW)
        self._position += len(chunk)
        if self._position == self._ranges[0].end:
            self._ranges.popleft()
        self._observe(0)
        return chunk

    def close(self) -> None:
        while self._ranges:
            self._ranges.pop().cancel()

    def _has_next(self) -> bool:
        return bool(self._ranges) and self._ranges[0].start == self._position < self._ranges[0].filled

    def _observe(self, waited: float) -> None:
        arrived, self._arrived = self._arrived, 0
        self._tuner.observe(monotonic(), arrived=arrived, waited=waited, remaining=self._length - self._position)
        self._schedule()

    def _schedule(self) -> None:
        """Give the connections that the tuner allows to the first ranges that need one."""
        if self._connections != self._tuner.connections:
            self._connections = self._tuner.connections
            logger.info("Changing the number of connections", extra={"connections": self._connections})
        if self._connections == 1:
            self.close()
            return
        size = WINDOW // (self._connections + 1)
        own = 0 if self._has_taken_over else 1  # The download's own stream brings the first part.
        start = self._ranges[-1].end if self._ranges else self._position + own * size
        while start < (end := min(start + size, self._length)) <= self._position + WINDOW:
            self._ranges.append(_Range(start, end))
            start = end
        unfinished = (each for each in self._ranges if each.filled < each.end)
        for number, each in enumerate(unfinished, own):
            if number >= self._connections:
                each.cancel()
            elif not each.request:
                each.request = anyio.CancelScope()
                self._tasks.start_soon(self._fill, each, each.request, self._connections)

    async def _fill(self, part: _Range, request: anyio.CancelScope, connections: int) -> None:
        start = part.filled
        with request, suppress(SourceError):
            await anyio.lowlevel.checkpoint_if_cancelled()
            async with aclosing(self._fetch(start, part.end)) as chunks:
                async for chunk in chunks:
                    if request.cancel_called:  # Another request may have the range by now.
                        return
                    part.add(wanted := chunk[: part.end - part.filled])
                    self._arrived += len(wanted)
                    self._changed.set()
                    if part.filled == part.end:
                        break
        if request.cancel_called:
            return
        part.request = None
        # A range that broke off is resumed. Of the requests that are refused together, only the first counts.
        if part.filled == start and connections == self._tuner.connections:
            self._tuner.refused(monotonic())
        if self._ranges:
            self._schedule()
        self._changed.set()
