"""The threads of one import, and the pipe that feeds them from the event loop."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import anyio
from anyio.abc import TaskGroup

from cdi_async.images.chunks import MIB, Chunk
from cdi_async.images.errors import StoppedError
from cdi_async.images.limits import usable_threads
from cdi_async.tasks import task_group

T = TypeVar("T")

_PIPE_BYTES = 4 * MIB
_CHUNK_OVERHEAD = 256  # So that a flood of tiny chunks fills the pipe too.
_READ_AHEAD = 4


async def in_thread(work: Callable[[], T], stop: Callable[[], None]) -> T:
    """Run `work` in a thread. On cancellation call `stop`, and wait until the thread has cleaned up."""
    finished = anyio.Event()
    results: list[T] = []

    async def run() -> None:
        try:
            with anyio.CancelScope(shield=True):
                results.append(await anyio.to_thread.run_sync(work))
        except StoppedError:
            pass
        finally:
            finished.set()

    async with task_group() as tasks:
        tasks.start_soon(run)
        try:
            await finished.wait()
        finally:
            stop()
    await anyio.lowlevel.checkpoint_if_cancelled()
    return results[0]


def on_loop(
    loop: asyncio.AbstractEventLoop, tasks: TaskGroup, threads: "ThreadPool", call: Callable[[], object]
) -> object:
    """From a thread, run `call` as one of `tasks`, and await what it returns if that is a coroutine."""
    outcome: list[tuple[object, Exception | None]] = []
    done = threading.Event()

    async def run() -> None:
        try:
            result = call()
            outcome.append((await result if asyncio.iscoroutine(result) else result, None))
        except Exception as error:
            outcome.append((None, error))
        finally:
            done.set()

    loop.call_soon_threadsafe(tasks.start_soon, run)
    while not done.wait(0.1):
        threads.check()
    if not outcome:
        raise StoppedError
    result, error = outcome[0]
    if error:
        raise error
    return result


class Pipe:
    """Carries chunks from the event loop to one thread, and holds back the sender while the thread is behind."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._changed = threading.Condition()
        self._chunks: deque[Chunk] = deque()
        self._bytes = 0
        self._has_room: asyncio.Event | None = None
        self._end: Exception | None = None

    async def fill(self, chunks: AsyncIterable[Chunk]) -> None:
        """Send all of `chunks`. Their failure is raised in the thread, after what came before it."""
        try:
            async for chunk in chunks:
                with self._changed:
                    self._chunks.append(chunk)
                    self._bytes += len(chunk) + _CHUNK_OVERHEAD
                    self._changed.notify()
                    has_room = self._has_room = asyncio.Event() if self._bytes >= _PIPE_BYTES else None
                if has_room:
                    await has_room.wait()
        except Exception as error:
            self._finish(error)
        else:
            self._finish(StopIteration())

    def _finish(self, end: Exception) -> None:
        with self._changed:
            self._end = self._end or end
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._chunks.clear()
            self._end = StoppedError()
            self._changed.notify_all()

    def __iter__(self) -> Iterator[Chunk]:
        return self

    def __next__(self) -> Chunk:
        with self._changed:
            while not self._chunks:
                if self._end:
                    raise self._end
                self._changed.wait()
            chunk = self._chunks.popleft()
            self._bytes -= len(chunk) + _CHUNK_OVERHEAD
            if self._has_room and self._bytes <= _PIPE_BYTES // 2:
                self._loop.call_soon_threadsafe(self._has_room.set)
                self._has_room = None
            return chunk


class ThreadPool:
    """Owns the extra threads of one import. `size` is how many of them may compute at once."""

    def __init__(self, size: int | None = None) -> None:
        self.size = size or usable_threads()
        self.stopped = threading.Event()
        self._pools: list[ThreadPoolExecutor] = []

    def check(self) -> None:
        if self.stopped.is_set():
            raise StoppedError

    def pool(self, threads: int) -> ThreadPoolExecutor:
        self.check()
        self._pools.append(pool := ThreadPoolExecutor(threads, "image"))
        return pool

    def release(self, pool: ThreadPoolExecutor) -> None:
        pool.shutdown()
        with suppress(ValueError):  # `shutdown` has taken it already.
            self._pools.remove(pool)

    def prefetch(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Yield `chunks`, produced a few in advance by another thread if there is a core for it."""
        source = iter(chunks)

        def fetch() -> Chunk | None:
            self.check()
            return next(source, None)

        if self.size == 1:
            yield from iter(fetch, None)
            return
        pool = self.pool(1)
        coming = deque(pool.submit(fetch) for _ in range(_READ_AHEAD))
        while (chunk := coming.popleft().result()) is not None:
            coming.append(pool.submit(fetch))
            yield chunk
        self.release(pool)

    def shutdown(self) -> None:
        """Stop every thread and wait for it. Close their input first, or they may block."""
        self.stopped.set()
        while self._pools:
            self._pools.pop(0).shutdown()
