"""Takes an image from a source to a target: the event loop downloads while threads decompress and write."""

import asyncio
import logging
import tempfile
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Literal

import anyio
import msgspec

from cdi_async.images.checksum import parse_checksum
from cdi_async.images.chunks import MIB, Chunk, Reader, reuse_freed_chunks
from cdi_async.images.content import HOW_TO_CHOOSE, Content, Wanted, uncompressed
from cdi_async.images.errors import (
    ChecksumError,
    InvalidImageError,
    LateManifestError,
    NotADiskError,
    RestartError,
    SettingError,
    SourceError,
    writing,
)
from cdi_async.images.formats import raw, sniff
from cdi_async.images.formats.compression import decompressed
from cdi_async.images.formats.job import Job
from cdi_async.images.formats.qcow2 import stream as qcow2
from cdi_async.images.intake import Intake
from cdi_async.images.sources.base import ImageSource, Stream
from cdi_async.images.sources.container_disk import NO_DISK
from cdi_async.images.spool import Spool
from cdi_async.images.targets.device import open_device
from cdi_async.images.targets.directory import open_tree
from cdi_async.images.targets.disk import Disk
from cdi_async.images.targets.file import open_file
from cdi_async.images.targets.spec import DirectoryTarget, DiskTarget, FileTarget, Target
from cdi_async.images.threads import Pipe, ThreadPool, in_thread, on_loop
from cdi_async.images.unwrapping import unwrapped
from cdi_async.tasks import background

logger = logging.getLogger(__name__)

_MAX_ATTEMPTS = 4
_PROGRESS_SECONDS = 0.2
_DIAGNOSIS_BYTES = 16 * MIB


class Progress(msgspec.Struct, frozen=True, kw_only=True):
    """An import's progress, in the source's bytes before decompression. It goes back if the import starts over."""

    stage: Literal["transfer", "convert"]  # "convert" follows when everything has been received.
    done_bytes: int
    total_bytes: int | None
    converted: float | None = None  # The share of a spooled image that qemu-img has written.


class Imported(msgspec.Struct, frozen=True, kw_only=True):
    """The result of an import, whose target is whole and synced."""

    format: str  # raw, qcow2, vmdk, vdi, vhd, vhdx, tar or blank.
    compressions: tuple[str, ...] = ()
    virtual_size: int  # The image's own; for an archive, the sum of its files.
    size: int  # After growing.
    preallocated: bool = False
    environment: Mapping[str, str] = {}  # Of a registry image.
    digest: str = ""  # `sha256:<hex>` of the file as it arrived, or of a registry image's top manifest.
    received_bytes: int = 0  # All that came from the source, in every attempt.
    member: str = ""  # The disk's name, if it came out of an archive.


class _History(msgspec.Struct):
    """What outlasts an attempt."""

    received_bytes: int = 0
    manifest_algorithms: frozenset[str] = frozenset()


class _Request(msgspec.Struct, frozen=True, kw_only=True):
    target: Target
    spool: Spool
    checksum: str | None
    member: str | None
    wants_digest: bool
    history: _History
    threads: int | None
    on_progress: Callable[[Progress], None] | None
    on_received: Callable[[], None] | None


class _Transfer:
    """Writes one stream to the target. `later` are the source's remaining streams."""

    def __init__(self, stream: Stream, later: Iterator[Stream], request: _Request) -> None:
        self._stream, self._later, self._request = stream, later, request
        self._loop = asyncio.get_running_loop()
        self._pipe = Pipe()
        self._threads = ThreadPool(request.threads)
        self._done_bytes = 0
        self._is_received = False
        self._converted: float | None = None
        self._readers: list[Reader] = []  # From the outside in.
        self._intake = Intake(stream, request.checksum, self._threads, wants_digest=request.wants_digest)

    async def run(self) -> Imported | None:
        async with background() as self._tasks:
            self._tasks.start_soon(self._pipe.fill, self._counted())
            if self._request.on_progress:
                self._tasks.start_soon(self._keep_reporting)
            imported = await in_thread(self._work, self._stop)
        self._report()
        digest, history = self._intake.digest, self._request.history
        return imported and msgspec.structs.replace(imported, digest=digest, received_bytes=history.received_bytes)

    async def search(self) -> None:
        """Check the stream for a second image, after one was found in an earlier stream."""
        async with background() as self._tasks:
            self._tasks.start_soon(self._pipe.fill, self._counted())
            await in_thread(self._search, self._stop)

    async def _search_later_streams(self) -> None:
        for stream in self._later:
            await _Transfer(stream, self._later, self._request).search()

    async def _counted(self) -> AsyncIterator[Chunk]:
        async for chunk in self._stream.chunks:
            self._done_bytes += len(chunk)
            self._request.history.received_bytes += len(chunk)
            yield chunk

    def _report(self) -> None:
        if self._request.on_progress:
            total = self._stream.length
            self._request.on_progress(
                Progress(
                    stage="convert" if self._is_received else "transfer",
                    done_bytes=total if self._is_received and total else self._done_bytes,
                    total_bytes=total,
                    converted=self._converted,
                )
            )

    async def _keep_reporting(self) -> None:
        while True:
            self._report()
            await anyio.sleep(_PROGRESS_SECONDS)

    def _stop(self) -> None:
        self._threads.stopped.set()
        self._pipe.close()

    # The methods below run in a thread.

    def _on_loop(self, call: Callable[[], object]) -> object:
        return on_loop(self._loop, self._tasks, self._threads, call)

    def _read_at(self, start: int, offset: int, size: int) -> bytes | None:
        async def read() -> bytes | None:
            data = await self._stream.read_at(start + offset, size) if self._stream.read_at else None
            self._request.history.received_bytes += len(data or b"")
            return data

        data = self._on_loop(read)
        return data if isinstance(data, bytes) else None

    def _verify(self) -> None:
        if self._stream.local_fd is None or len(self._readers) > 1 or self._intake.needs_every_byte:
            for reader in reversed(self._readers):
                reader.drain()

    def _received(self) -> None:
        self._verify()
        if self._stream.find_image:
            self._on_loop(self._search_later_streams)
        self._is_received = True
        if self._request.on_received:
            self._on_loop(self._request.on_received)

    def _converting(self, share: float) -> None:
        self._converted = share

    def _enter(self, reader: Reader) -> Reader:
        if reader not in self._readers:
            self._readers.append(reader)
        return reader

    def _open_file(self) -> tuple[Reader, tuple[str, ...]] | None:
        """The file that the stream is or holds, and the Content-Encodings that were undone."""
        sent, reader, encodings = self._intake.open(self._pipe)
        self._enter(sent)
        self._enter(reader)
        if self._stream.find_image:
            image = self._stream.find_image(self._enter(decompressed(reader, self._threads)[0]))
            if image is None:
                self._verify()
                return None
            reader = self._enter(image)
        return reader, tuple(encodings)

    def _search(self) -> None:
        try:
            self._open_file()
        finally:
            self._end_threads()

    def _work(self) -> Imported | None:
        target = self._request.target
        try:
            return self._unpack(target) if isinstance(target, DirectoryTarget) else self._convert(target)
        except LateManifestError as error:
            history = self._request.history
            # Only a source that can be read out of order can be read twice.
            if not self._stream.read_at or error.algorithms <= history.manifest_algorithms:
                raise
            history.manifest_algorithms |= error.algorithms
            raise RestartError(str(error)) from error
        except InvalidImageError as error:
            self._prefer_checksum_error(error)
            raise
        finally:
            self._end_threads()

    def _end_threads(self) -> None:
        self._stop()
        self._threads.shutdown()
        self._intake.close()

    def _prefer_checksum_error(self, error: InvalidImageError) -> None:
        """Raise ChecksumError instead if the checksum explains the damage, and little is left to download."""
        length = self._stream.length
        if not self._intake.checksums or isinstance(error, NotADiskError) or not self._readers or self._is_received:
            return
        if length is not None and length - self._done_bytes <= _DIAGNOSIS_BYTES:
            self._threads.shutdown()
            with suppress(SourceError):
                try:
                    self._readers[0].drain()
                except ChecksumError as mismatch:
                    raise mismatch from error

    def _unpack(self, target: DirectoryTarget) -> Imported | None:
        from cdi_async.images.formats import tar

        with open_tree(target) as tree:
            if not (opened := self._open_file()):
                return None
            file, encodings = opened
            content = uncompressed(Content(file), self._threads)
            reader, compressions = self._enter(content.reader), encodings + content.compressions
            sniff.require_tar(reader, self._stream.secrets)
            tar.unpack(reader, tree)
            self._received()
            self._threads.check()
            size = tree.finish()
        return Imported(format="tar", compressions=compressions, virtual_size=size, size=size)

    def _convert(self, target: DiskTarget) -> Imported | None:
        with open_disk(target, self._threads.stopped) as disk:
            if not (opened := self._open_file()):
                return None
            file, encodings = opened
            may_read_at = self._stream.read_at and len(self._readers) == 1
            wanted = Wanted(
                member=self._request.member,
                room=disk.room,
                manifest_algorithms=self._request.history.manifest_algorithms,
                can_start_over=bool(self._stream.read_at),
            )
            content = Content(file) if target.verbatim else unwrapped(file, wanted, self._threads, self._stream.secrets)
            reader = self._enter(content.reader)
            job = Job(
                reader=reader,
                disk=disk,
                spool=self._request.spool,
                threads=self._threads,
                received=self._received,
                verify=self._verify,
                converting=self._converting,
                read_at=partial(self._read_at, content.offset) if may_read_at and content.offset is not None else None,
                local_fd=self._stream.local_fd if len(self._readers) == 1 else None,
            )
            match name := "raw" if target.verbatim else sniff.format_of(reader, self._stream.secrets):
                case "raw" if target.verbatim:
                    virtual_size = raw.copy(job)
                case "raw":
                    virtual_size = raw.convert(job)
                case "qcow2":
                    virtual_size = qcow2.convert(job)
                case _:
                    from cdi_async.images.formats import qemu

                    virtual_size = qemu.convert(name, job)
            return Imported(
                format=name,
                compressions=encodings + content.compressions,
                member=content.member,
                virtual_size=virtual_size,
                size=disk.finish(virtual_size),
                preallocated=target.preallocate,
                environment=self._stream.environment,
            )


@contextmanager
def open_disk(target: DiskTarget, stopped: threading.Event | None = None) -> Iterator[Disk]:
    """Open a target for `write` and `finish`. Leaving the block unfinished removes the file or wipes the device.

    Every call blocks, so use a thread. Once `stopped` is set, they raise StoppedError.
    """
    stopped = stopped or threading.Event()
    with ExitStack() as cleanup:
        with writing(target.path):
            if isinstance(target, FileTarget):
                disk = open_file(target, stopped, cleanup)
            else:
                disk = open_device(target, stopped, cleanup)
        yield disk


async def _attempt(source: ImageSource, request: _Request) -> Imported:
    async with source.open() as streams:
        later = iter(streams)
        for stream in later:
            if imported := await _Transfer(stream, later, request).run():
                return imported
    raise InvalidImageError(f"{NO_DISK} It must lie under /disk/.")


def _default_spool(target: Target) -> Spool:
    return Spool(target.path.parent if isinstance(target, FileTarget) else Path(tempfile.gettempdir()))


async def import_image(
    source: ImageSource,
    target: Target,
    *,
    spool: Spool | None = None,
    checksum: str | None = None,
    member: str | None = None,
    digest: bool = True,
    threads: int | None = None,
    on_progress: Callable[[Progress], None] | None = None,
    on_received: Callable[[], None] | None = None,
) -> Imported:
    """Write the source's disk to a file or device as raw, or unpack its tar archive into a directory.

    It returns when the target is whole and synced. Otherwise it raises an ImageError, or is cancelled, and leaves
    nothing partial behind.

    spool: for images that cannot be converted as they arrive. Default: beside a file, else the temporary directory.
    checksum: `sha256:<hex>` or the like, over the source's bytes before decompression, with or without a
        Content-Encoding.
    member: the name of the disk to take from an archive that holds several.
    digest: False saves the hashing, and leaves the result's `digest` empty unless it is known anyway.
    threads: default: what the container's CPU and memory limits allow.
    on_progress: called on the event loop a few times a second, and at the end.
    on_received: called on the event loop, once, when all the data has arrived and passed every check that comes before
        conversion. The source is not read after that; only conversion and syncing remain.
    """
    if member and (isinstance(target, DirectoryTarget) or target.verbatim):
        raise SettingError(
            "No disk can be chosen from an archive that is unpacked whole, or written as it is. "
            f"Leave out {HOW_TO_CHOOSE}."
        )
    reuse_freed_chunks()
    request = _Request(
        target=target,
        spool=spool or _default_spool(target),
        checksum=parse_checksum(checksum) if checksum else None,
        member=member or None,
        wants_digest=digest,
        history=_History(),
        threads=threads,
        on_progress=on_progress,
        on_received=on_received,
    )
    for _ in range(_MAX_ATTEMPTS - 1):
        try:
            return await _attempt(source, request)
        except RestartError as error:
            logger.warning("Starting the download over", extra={"cause": str(error)})
    return await _attempt(source, request)


async def create_blank(target: DiskTarget) -> Imported:
    """Make a disk of zeros, of the target's `grow_to` size. A device without `grow_to` is left as it is."""
    stopped = threading.Event()

    def work() -> Imported:
        with open_disk(target, stopped) as disk:
            if isinstance(target, FileTarget) and disk.least_size <= 0:
                raise SettingError("The volume is too small for a blank disk. Ask for a larger size.")
            return Imported(format="blank", virtual_size=0, size=disk.finish(0), preallocated=target.preallocate)

    return await in_thread(work, stopped.set)
