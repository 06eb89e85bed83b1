"""The parts of a disk that a source offers: ranges to fetch, and the extents that come of them."""

from array import array
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Protocol

import msgspec

from cdi_async.images.chunks import Chunk

Extent = tuple[int, Chunk | int]
"""An offset on the disk, and the bytes that belong there or a number of zeros."""

Read = Callable[[], Awaitable[Iterable[Extent]]]
"""Fetches a few MiB at most. Several run at once."""


class Extents(msgspec.Struct, frozen=True, kw_only=True):
    """An open source's disk of `size` bytes. What `reads` leave out is zeros or, in a delta, unchanged."""

    size: int
    reads: AsyncIterable[Read]
    expected_bytes: int  # How much data the reads will bring, at most.
    is_delta: bool = False
    format: str = "raw"


class ExtentSource(Protocol):
    def open(self) -> AbstractAsyncContextManager[Extents]: ...


class Ranges:
    """Offsets and lengths, with neighbours joined. A fragmented disk has millions, so they are kept packed."""

    def __init__(self, ranges: Iterable[tuple[int, int]] = ()) -> None:
        self._offsets, self._lengths = array("q"), array("q")
        for offset, length in ranges:
            self.add(offset, length)

    def add(self, offset: int, length: int) -> None:
        if self._offsets and self._offsets[-1] + self._lengths[-1] == offset:
            self._lengths[-1] += length
        elif length:
            self._offsets.append(offset)
            self._lengths.append(length)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self._offsets, self._lengths, strict=True)

    @property
    def total(self) -> int:
        return sum(self._lengths)

    def pieces(self, longest: int) -> Iterator[tuple[int, int]]:
        for offset, length in self:
            for start in range(offset, offset + length, longest):
                yield start, min(longest, offset + length - start)

    async def as_zeros(self) -> Iterable[Extent]:
        """A `Read` that zeroes these ranges."""
        return self
