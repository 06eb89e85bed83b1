"""Keeps the bytes of a qcow2 file that arrive before the table that maps them."""

from array import array
from bisect import bisect_right
from collections.abc import Callable

from cdi_async.images.chunks import MIB, Chunk
from cdi_async.images.errors import InvalidImageError
from cdi_async.images.spool import SpoolFile

# An image in the usual order leaves only refcount blocks here: 32 KiB for each GiB of data.
MEMORY_BYTES = 16 * MIB
_MAX_RANGES = 1_000_000


class Backlog:
    """Ranges of the file, added in order. The first few stay in memory, and the rest go to a spool."""

    def __init__(self, open_spool: Callable[[], SpoolFile]) -> None:
        self._open_spool = open_spool
        self._spool: SpoolFile | None = None
        self._memory = bytearray()
        self._starts = array("Q")  # Each range's offset in the file.
        self._places = array("Q", [0])  # Each range's offset in memory, continued in the spool; then the total.
        self._end = -1

    def fits_in_memory(self, size: int) -> bool:
        return self._places[-1] + size <= MEMORY_BYTES

    def add(self, offset: int, data: Chunk) -> None:
        if self.fits_in_memory(len(data)):
            self._memory += data
        else:
            self._spool = self._spool or self._open_spool()
            self._spool.append(data)
        if offset != self._end:
            if len(self._starts) == _MAX_RANGES:
                raise InvalidImageError("The qcow2 image is too fragmented. Rewrite it with qemu-img convert.")
            self._starts.append(offset)
            self._places.append(self._places[-1])
        self._places[-1] += len(data)
        self._end = offset + len(data)

    def read(self, offset: int, size: int) -> bytes:
        """Up to `size` bytes from `offset`; fewer if the kept range ends first."""
        index = bisect_right(self._starts, offset) - 1
        if index < 0:
            return b""
        start = self._places[index] + offset - self._starts[index]
        end = min(start + size, self._places[index + 1])
        data = bytes(self._memory[start:end])
        if self._spool and start + len(data) < end:
            data += self._spool.read(start + len(data) - len(self._memory), end - start - len(data))
        return data
