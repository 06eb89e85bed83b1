"""Copies a disk, or a delta of one, from a source that knows where its data lies."""

import asyncio
import queue
import threading
from collections.abc import Callable, Iterable

import anyio

from cdi_async.images.chunks import reuse_freed_chunks
from cdi_async.images.pipeline import Imported, Progress, open_disk
from cdi_async.images.ranges import Extent, Extents, ExtentSource, Read
from cdi_async.images.targets.kept import open_kept_disk
from cdi_async.images.targets.spec import DiskTarget
from cdi_async.images.threads import in_thread
from cdi_async.tasks import background, task_group

_READS_AT_ONCE = 4  # Counted until they are written, which bounds the memory.
_PROGRESS_SECONDS = 0.2


class _Copy:
    """The event loop reads ahead, and a thread writes in the source's order: a device would zero any gap."""

    def __init__(self, extents: Extents, target: DiskTarget) -> None:
        self._extents, self._target = extents, target
        self._loop = asyncio.get_running_loop()
        self._room = asyncio.Semaphore(_READS_AT_ONCE)
        self._fetched: queue.SimpleQueue[Iterable[Extent] | None] = queue.SimpleQueue()
        self._stopped = threading.Event()
        self._done_bytes = 0

    async def run(self, on_progress: Callable[[Progress], None] | None) -> Imported:
        async with background() as tasks:
            tasks.start_soon(self._read_all)
            if on_progress:
                tasks.start_soon(self._keep_reporting, on_progress)
            return await in_thread(self._write_all, self._stop)

    async def _keep_reporting(self, on_progress: Callable[[Progress], None]) -> None:
        total = self._extents.expected_bytes
        while True:
            on_progress(Progress(stage="transfer", done_bytes=min(self._done_bytes, total), total_bytes=total))
            await anyio.sleep(_PROGRESS_SECONDS)

    async def _read_all(self) -> None:
        turn = asyncio.Event()
        turn.set()
        async with task_group() as tasks:
            async for read in self._extents.reads:
                await self._room.acquire()
                tasks.start_soon(self._read, read, turn, turn := asyncio.Event())
        self._fetched.put(None)

    async def _read(self, read: Read, turn: asyncio.Event, next_turn: asyncio.Event) -> None:
        extents = await read()
        await turn.wait()
        self._fetched.put(extents)
        next_turn.set()

    def _stop(self) -> None:
        self._stopped.set()  # First, so that the thread cannot take what follows for the end of the disk.
        self._fetched.put(None)

    def _write_all(self) -> Imported:
        size, open_target = self._extents.size, open_kept_disk if self._extents.is_delta else open_disk
        with open_target(self._target, self._stopped) as disk:
            disk.require(size)
            while (extents := self._fetched.get()) is not None:
                for offset, content in extents:
                    if isinstance(content, int):
                        disk.zero(offset, content)
                    else:
                        disk.write(offset, content)
                        self._done_bytes += len(content)
                self._loop.call_soon_threadsafe(self._room.release)
            return Imported(
                format=self._extents.format,
                virtual_size=size,
                size=disk.finish(size),
                preallocated=self._target.preallocate,
                received_bytes=self._done_bytes,
            )


async def import_extents(
    source: ExtentSource, target: DiskTarget, *, on_progress: Callable[[Progress], None] | None = None
) -> Imported:
    """Write the source's disk to a file or device, as `import_image` does. It returns when that is whole and synced.

    A delta is written onto the disk that the target already holds, which is never discarded. If it fails or is
    killed, the disk is neither the old one nor the new one until the same delta has been applied again.
    """
    reuse_freed_chunks()
    async with source.open() as extents:
        return await _Copy(extents, target).run(on_progress)
