"""Chunks of bytes: reading a sequence of them like a file with few copies, and finding their zeros."""

import ctypes
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache

from cdi_async.images.errors import TruncatedError

SECTOR = 512
KIB = 1 << 10
MIB = 1 << 20
CHUNK = MIB
ZEROS = bytes(4 * MIB)  # Never written, so it takes no memory.

Chunk = bytes | memoryview


_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # For mallopt.


@cache
def reuse_freed_chunks() -> None:
    """Have glibc keep freed chunks. Unmapping each and faulting the next one in doubles a download's system time."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_MMAP_THRESHOLD, 4 * MIB)
        mallopt(_TRIM_THRESHOLD, 8 * MIB)


def is_zero(data: Chunk) -> bool:
    if len(data) <= len(ZEROS):
        return ZEROS.startswith(data)  # One memcmp; comparing memoryviews goes byte by byte.
    view = memoryview(data)
    return all(ZEROS.startswith(view[at : at + len(ZEROS)]) for at in range(0, len(view), len(ZEROS)))


def zeros(size: int) -> Iterator[Chunk]:
    for at in range(0, size, len(ZEROS)):
        yield memoryview(ZEROS)[: size - at]


def data_runs(view: memoryview, offset: int, block: int) -> Iterator[tuple[int, int]]:
    """The (start, end) ranges of `view` between its all-zero blocks. `offset` is its position, for alignment."""
    if view.obj is ZEROS or is_zero(view):
        return
    first = -offset % block
    start = first if is_zero(view[:first]) else 0
    # Only a block whose first byte is zero needs a closer look.
    leading = view[first::block].tobytes()
    index = leading.find(0)
    while index >= 0:
        at = first + index * block
        count = 16 if leading.startswith(bytes(16), index) and is_zero(view[at : at + 16 * block]) else 1
        if count > 1 or ZEROS.startswith(view[at : at + block]):
            if at > start:
                yield start, at
            start = at + count * block
        index = leading.find(0, index + count)
    if start < len(view):
        yield start, len(view)


class Reader:
    """A forward-only file. `length` is its size if that is known in advance."""

    def __init__(self, chunks: Iterable[Chunk], length: int | None = None) -> None:
        self.length = length
        self.position = 0
        self._chunks = iter(chunks)
        self._ahead: deque[memoryview] = deque()

    def __iter__(self) -> Iterator[memoryview]:
        while chunk := self.read_some():
            yield chunk

    def _fetch(self) -> bool:
        for chunk in self._chunks:
            if chunk:
                self._ahead.append(memoryview(chunk))
                return True
        return False

    def read_some(self, limit: int = len(ZEROS)) -> memoryview:
        """Up to `limit` bytes, without a copy. Empty at the end."""
        if not self._ahead and not self._fetch():
            return memoryview(b"")
        chunk = self._ahead.popleft()
        if len(chunk) > limit:
            self._ahead.appendleft(chunk[limit:])
            chunk = chunk[:limit]
        self.position += len(chunk)
        return chunk

    def pieces(self, size: int, what: str | None = None) -> Iterator[memoryview]:
        """The next `size` bytes. If there are fewer and `what` names the content, raise TruncatedError."""
        while size > 0 and (chunk := self.read_some(size)):
            size -= len(chunk)
            yield chunk
        if size > 0 and what:
            raise TruncatedError(what)

    def read(self, size: int, what: str | None = None) -> bytes:
        return b"".join(self.pieces(size, what))

    def skip(self, size: int, what: str | None = None) -> None:
        deque(self.pieces(size, what), maxlen=0)

    def drain(self) -> None:
        """Read to the end, which is where decompressors and checksums do their checking."""
        deque(self, maxlen=0)

    def unread(self, data: Chunk) -> None:
        if data:
            self._ahead.appendleft(memoryview(data))
            self.position -= len(data)

    def peek(self, size: int) -> bytes:
        pieces = list(self.pieces(size))
        for piece in reversed(pieces):
            self.unread(piece)
        return b"".join(pieces)
