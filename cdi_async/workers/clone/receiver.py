"""Writes a source pod's stream to the target. Nothing is moved into place until the trailer has been checked."""

import os
import threading
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

import msgspec

from cdi_async import images
from cdi_async.images.chunks import Chunk, reuse_freed_chunks
from cdi_async.images.targets.directory import Tree, open_tree
from cdi_async.images.threads import Pipe, in_thread
from cdi_async.protocol.jobs import Volume
from cdi_async.protocol.outcomes import Outcome, Result
from cdi_async.tasks import background
from cdi_async.workers.clone.wire import Data, Entry, Header, StreamError, Type, decode
from cdi_async.workers.job import ProgressLog, disk_target, too_small


class _Stream:
    """Iterates over a stream's entries and logs progress. Call `data` for each entry before taking the next."""

    def __init__(self, chunks: Iterable[Chunk]) -> None:
        self._records = decode(chunks)
        if not isinstance(header := next(self._records, None), Header):
            raise StreamError("has no opening")
        self._total, self._done, self._log = header.total_bytes, 0, ProgressLog()
        self._next = next(self._records, None)

    def __iter__(self) -> Iterator[Entry]:
        while entry := self._next:
            if not isinstance(entry, Entry) or entry.size < 0:
                raise StreamError("is out of order")
            self._next = next(self._records, None)
            yield entry
            self._done += entry.size

    def data(self, entry: Entry) -> Iterator[Data]:
        end = 0
        while isinstance(piece := self._next, Data):
            if not end <= piece.offset <= entry.size - len(piece.content):
                raise StreamError("is out of order")
            end = piece.offset + len(piece.content)
            yield piece
            self._log(images.Progress(stage="transfer", done_bytes=self._done + end, total_bytes=self._total))
            self._next = next(self._records, None)


def _add(tree: Tree, entry: Entry, data: Iterable[Data]) -> None:
    name, link = os.fsdecode(entry.name), os.fsdecode(entry.link)
    match entry.type:
        case Type.FILE:
            tree.add_file(name, entry.mode, entry.mtime, entry.size, data)
        case Type.DIRECTORY:
            tree.add_directory(name, entry.mode)
        case Type.SYMLINK:
            tree.add_symlink(name, link)
        case Type.HARD_LINK:
            tree.add_hard_link(name, link)
        case Type.FIFO:
            tree.add_fifo(name, entry.mode)


def _disk_target(volume: Volume) -> images.DiskTarget:
    # Drivers round sizes up, so a source device may be larger than its claim asked for, and so may ours.
    target = disk_target(msgspec.structs.replace(volume, requested_bytes=0) if volume.block else volume)
    return msgspec.structs.replace(target, grow_to=None)  # The disk keeps its length, as in a driver's clone.


def _write(chunks: Iterable[Chunk], volume: Volume, stopped: threading.Event) -> bool:
    """Write the stream to the volume. Returns whether it held a disk."""
    stream, tree, disk, size = _Stream(chunks), None, None, 0
    with ExitStack() as targets:
        if not volume.block:
            tree = targets.enter_context(open_tree(images.DirectoryTarget(Path(volume.path), existing="discard")))
        for entry in stream:
            if not disk and entry.type is Type.DISK:
                disk, size = targets.enter_context(images.open_disk(_disk_target(volume), stopped)), entry.size
                disk.require(size)
                for offset, content in stream.data(entry):
                    disk.write(offset, content)
            elif tree and not disk:
                _add(tree, entry, stream.data(entry))
            else:
                raise StreamError("has files where none can go")
        if not (tree or disk):
            raise StreamError("has no disk")
        if tree:
            tree.finish()
        if disk:
            disk.finish(size)
    return bool(disk)


async def receive_copy(body: AsyncIterable[Chunk], volume: Volume) -> Outcome:
    reuse_freed_chunks()
    pipe, stopped, received = Pipe(), threading.Event(), 0

    async def counted() -> AsyncIterator[Chunk]:
        nonlocal received
        async for chunk in body:
            received += len(chunk)
            yield chunk

    def stop() -> None:
        stopped.set()
        pipe.close()

    try:
        async with background() as tasks:
            tasks.start_soon(pipe.fill, counted())
            had_disk = await in_thread(lambda: _write(pipe, volume, stopped), stop)
    except (images.TooLargeError, images.OutOfSpaceError) as error:
        # This ends the server, so that the controller replaces it when the size is raised.
        return too_small(error, volume)
    preallocated = had_disk and volume.preallocate
    return Outcome(
        result=Result.COMPLETE, message="Clone Complete", preallocation_applied=preallocated, transferred_bytes=received
    )
