"""The image that `cdi-async upload` sends: a file or a pipe, which can be read again from where a transfer broke."""

import errno
import hashlib
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import anyio

from cdi_async.errors import UserError
from cdi_async.images.chunks import CHUNK, MIB, ZEROS, Chunk, Reader
from cdi_async.images.errors import ImageError
from cdi_async.images.formats import sniff
from cdi_async.images.formats.compression import decompressed
from cdi_async.images.threads import ThreadPool

STANDARD_INPUT = Path("-")
KEPT_CHUNKS = 64  # Of a pipe.

_SNIFFED_BYTES = 8 * MIB  # More than any decompressor takes before it yields its first chunk.


class Image(ABC):
    length: int | None  # A pipe's is known only at its end.
    request_bytes: int  # The most that one request may cover.
    path: Path | None = None  # Where it can be measured.
    earliest = 0  # The lowest offset that can still be read.

    def __init__(self, name: str, fd: int) -> None:
        self.name, self._fd = name, fd
        self._hash, self._hashed = hashlib.sha256(), 0

    @abstractmethod
    async def _read(self, offset: int, size: int) -> Chunk: ...

    async def chunks(self, offset: int, end: int | None = None) -> AsyncIterator[Chunk]:
        while chunk := await self.read(offset, CHUNK if end is None else end - offset):
            offset += len(chunk)
            yield chunk

    async def read(self, offset: int, size: int) -> Chunk:
        """Up to `size` bytes, and at most a chunk. Empty at the end."""
        if offset < self.earliest:
            raise UserError(
                f"The upload has to start over, but {self.name} cannot be read twice. Run the command again."
            )
        try:
            return await self._read(offset, min(size, CHUNK)) if size else b""
        except OSError as error:
            raise UserError(f"Cannot read {self.name}: {error.strerror}.") from error

    async def head(self) -> bytes:
        return b"".join([chunk async for chunk in self.chunks(0, MIB)])

    async def wrapping(self) -> tuple[list[str], str | None]:
        """Its compressions, and the format of the tar or zip inside them, if there is one."""
        start = [chunk async for chunk in self.chunks(0, _SNIFFED_BYTES)]
        with suppress(ImageError):  # A damaged image is the server's to refuse.
            content, compressions = decompressed(Reader(start), ThreadPool(1))
            return compressions, sniff.archive_of(content)
        return list(filter(None, [sniff.compression_of(Reader(start))])), None

    async def digest(self, end: int | None = None) -> str:
        """Of the bytes before `end`. It goes on from the last call, so a rising `end` costs one pass in all."""
        if end is not None and end < self._hashed:
            self._hash, self._hashed = hashlib.sha256(), 0
        async for chunk in self.chunks(self._hashed, end):
            self._hash_next(chunk)
        return f"sha256:{self._hash.hexdigest()}"

    def _hash_next(self, chunk: Chunk) -> None:
        self._hash.update(chunk)
        self._hashed += len(chunk)


class _File(Image):
    request_bytes = 1024 * MIB  # Even of zeros, which the pod must hash before it answers.
    length: int

    def __init__(self, name: str, fd: int, path: Path) -> None:
        super().__init__(name, fd)
        self.path, self.length, self._version = path, os.lseek(fd, 0, os.SEEK_END), self._current_version()

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._fd)
        return status.st_size, status.st_mtime_ns

    def _next_data(self, offset: int) -> int:
        try:
            return os.lseek(self._fd, offset, os.SEEK_DATA)
        except OSError as error:
            return self.length if error.errno == errno.ENXIO else offset

    async def _read(self, offset: int, size: int) -> Chunk:
        size = max(0, min(size, self.length - offset))
        chunk: Chunk = memoryview(ZEROS)[:size]
        if self._next_data(offset) < offset + size:
            chunk = await anyio.to_thread.run_sync(os.pread, self._fd, size, offset)
        else:
            await anyio.lowlevel.checkpoint()
        if self._current_version() != self._version or (size and not chunk):
            raise UserError(f"{self.name} changed while it was being sent. Run the command again when it is at rest.")
        return chunk


class _Pipe(Image):
    """Keeps its latest chunks in memory, more than a request covers."""

    def __init__(self, name: str, fd: int) -> None:
        super().__init__(name, fd)
        self.length, self.request_bytes = None, KEPT_CHUNKS * CHUNK // 2
        self._kept = [bytearray()]  # All but the last are whole chunks.
        self._end = 0

    async def _read(self, offset: int, size: int) -> Chunk:
        while self._end <= offset and self.length is None:
            await self._receive()
        index, start = divmod(offset - self.earliest, CHUNK)
        return bytes(self._kept[index][start : start + size]) if offset < self._end else b""

    async def _receive(self) -> None:
        if len(self._kept[-1]) == CHUNK:
            self._kept.append(bytearray())
        if len(self._kept) > KEPT_CHUNKS:
            self._hash_next(memoryview(self._kept.pop(0))[self._hashed - self.earliest :])
            self.earliest += CHUNK
        await anyio.wait_readable(self._fd)  # Unlike a read in a thread, this loses nothing when it is cancelled.
        data = os.read(self._fd, CHUNK - len(self._kept[-1]))
        self._kept[-1] += data
        self._end += len(data)
        if not data:
            self.length = self._end


@contextmanager
def open_image(path: Path) -> Iterator[Image]:
    name = "standard input" if path == STANDARD_INPUT else str(path)
    try:
        fd = os.dup(0) if path == STANDARD_INPUT else os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        raise UserError(f"Cannot read {name}: {error.strerror}.") from error
    try:
        match stat.S_IFMT(os.fstat(fd).st_mode):
            case stat.S_IFIFO | stat.S_IFSOCK:
                yield _Pipe(name, fd)
            case stat.S_IFREG | stat.S_IFBLK if os.lseek(fd, 0, os.SEEK_CUR):
                raise UserError("Some of standard input has been read already. Pipe the rest in through `cat`.")
            case stat.S_IFREG | stat.S_IFBLK:
                yield _File(name, fd, Path("/dev/stdin") if path == STANDARD_INPUT else path)
            case _:
                raise UserError(f"Cannot send {name}: it is not a file, a block device or a pipe.")
    finally:
        os.close(fd)
