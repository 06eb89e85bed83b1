"""The interface of a source, and the two sources that need no network."""

import errno
import os
import stat
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Protocol

import anyio
import msgspec

from cdi_async.images.chunks import CHUNK, Chunk, Reader, zeros
from cdi_async.images.errors import ImageError, SourceError, TransferError


class Stream(msgspec.Struct, frozen=True, kw_only=True):
    """A stream of bytes that may hold the image, such as a file or a container image's layer."""

    chunks: AsyncIterable[Chunk]
    length: int | None = None
    read_at: Callable[[int, int], Awaitable[bytes | None]] | None = None  # (offset, size); None if refused.
    local_fd: int | None = None
    checksum: str | None = None  # The source's own, such as a layer's digest.
    digest: str = ""  # Of the whole that this stream is a part of, such as a container image's manifest.
    encodings: tuple[str, ...] = ()  # Compressions that a server says it has applied, in that order.
    secrets: tuple[str, ...] = ()  # Credentials that were sent, to be masked when an error quotes the stream.
    # Finds the image in the decompressed stream, in a thread. None: it is not in this one. Once it is found, the
    # streams that are left are searched too, so that this can refuse a second image.
    find_image: Callable[[Reader], Reader | None] | None = None
    environment: Mapping[str, str] = {}


class ImageSource(Protocol):
    def open(self) -> AbstractAsyncContextManager[Iterable[Stream]]:
        """The streams to look in, in order; most sources have one. It is called again if an import starts over."""


class Version(msgspec.Struct, frozen=True):
    """Identifies the current content of a remote source."""

    digest: str  # `sha256:<hex>`; it changes when the content does.
    validator: str | None = None  # As the `pin` of an HTTP or S3 source, it fetches this version or fails.
    checksum: str | None = None  # Of the content, where that is known. It pins better than a validator.


def _hole_at(fd: int, offset: int, length: int) -> int:
    """How many bytes from `offset` on are known to be zeros without reading them."""
    try:
        return min(length, os.lseek(fd, offset, os.SEEK_DATA)) - offset
    except OSError as error:
        return max(0, min(length, os.fstat(fd).st_size) - offset) if error.errno == errno.ENXIO else 0


class FileSource(msgspec.Struct, frozen=True):
    """A local file, block device or pipe."""

    path: Path

    def _failure(self, error: OSError) -> SourceError:
        return SourceError(f"Cannot read {self.path}: {error.strerror}.")

    async def _read(self, fd: int, size: int, offset: int) -> bytes:
        try:
            return await anyio.to_thread.run_sync(os.pread, fd, size, offset)
        except OSError as error:
            raise self._failure(error) from error

    async def _seekable(self, fd: int, length: int) -> AsyncIterator[Chunk]:
        offset = 0
        while offset < length:
            if (hole := _hole_at(fd, offset, length)) >= CHUNK:
                for chunk in zeros(hole):
                    yield chunk
                offset += hole
                continue
            if not (chunk := await self._read(fd, min(2 * CHUNK, length - offset), offset)):
                raise SourceError(f"{self.path} shrank while it was being read. Try again once it is at rest.")
            offset += len(chunk)
            yield chunk

    async def _piped(self, fd: int) -> AsyncIterator[Chunk]:
        while True:
            await anyio.wait_readable(fd)
            try:
                if not (chunk := os.read(fd, CHUNK)):
                    return
            except BlockingIOError:
                continue
            yield chunk

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Iterable[Stream]]:
        try:
            fd = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            raise self._failure(error) from error
        try:
            match stat.S_IFMT(os.fstat(fd).st_mode):
                case stat.S_IFIFO:
                    yield [Stream(chunks=self._piped(fd))]
                case stat.S_IFREG | stat.S_IFBLK as kind:
                    length = os.lseek(fd, 0, os.SEEK_END)
                    yield [
                        Stream(
                            chunks=self._seekable(fd, length),
                            length=length,
                            read_at=lambda offset, size: self._read(fd, size, offset),
                            local_fd=fd if kind == stat.S_IFREG else None,
                        )
                    ]
                case _:
                    raise SourceError(f"{self.path} is not a file, a block device or a pipe. Name the image itself.")
        finally:
            os.close(fd)


class StreamSource(msgspec.Struct, frozen=True):
    """Bytes that can be read only once, such as a request's body. Chunks must not be changed once they are yielded.

    With a `length`, any other number of bytes is a TransferError. So is every failure of `chunks` but an ImageError.
    """

    chunks: AsyncIterable[Chunk]
    length: int | None = None

    async def _counted(self) -> AsyncIterator[Chunk]:
        count = 0
        try:
            async for chunk in self.chunks:
                count += len(chunk)
                yield chunk
        except ImageError:
            raise
        except Exception as error:
            cause = str(error) or type(error).__name__
            raise TransferError(f"The transfer broke after {count} bytes ({cause}). Send the image again.") from error
        if self.length not in (None, count):
            raise TransferError(f"The transfer ended after {count} of {self.length} bytes. Send the image again.")

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Iterable[Stream]]:
        yield [Stream(chunks=self._counted(), length=self.length)]
