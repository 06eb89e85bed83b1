"""Writes to a descriptor without letting unflushed data pile up."""

import os
from concurrent.futures import Future, ThreadPoolExecutor

from cdi_async.images.chunks import KIB, MIB, Chunk, data_runs

FLUSH_BYTES = 32 * MIB
PAGE = 4 * KIB


class Writer:
    """Writes to a descriptor that it does not own. It flushes in the background, and blocks two flushes ahead."""

    def __init__(self, fd: int, *, keep_cache: bool = False) -> None:
        self.fd = fd
        self.written = 0
        self._keep_cache = keep_cache
        self._unflushed = 0
        self._flusher: ThreadPoolExecutor | None = None  # Most files of an archive are too small to need it.
        self._flush: Future[None] | None = None

    def write(self, offset: int, data: Chunk) -> None:
        view = memoryview(data)
        while view:
            count = os.pwrite(self.fd, view[:FLUSH_BYTES], offset)
            view, offset = view[count:], offset + count
            self.written += count
            self._unflushed += max(count, PAGE)
            if self._unflushed >= FLUSH_BYTES:
                self._await_flush()
                self._unflushed = 0
                self._flusher = self._flusher or ThreadPoolExecutor(1, "flush")
                self._flush = self._flusher.submit(self._flush_now)

    def write_sparse(self, offset: int, data: Chunk) -> None:
        """Write all but the pages of zeros, to a range that reads as zeros already."""
        view = memoryview(data)
        for start, end in data_runs(view, offset, PAGE):
            self.write(offset + start, view[start:end])

    def _flush_now(self) -> None:
        os.fdatasync(self.fd)
        if not self._keep_cache:
            os.posix_fadvise(self.fd, 0, 0, os.POSIX_FADV_DONTNEED)

    def _await_flush(self) -> None:
        """Raise a background flush's error: the system reports it only once, so a later fsync would succeed."""
        if self._flush:
            self._flush.result()

    def wait(self) -> None:
        """Block until every write has been handed to the kernel, and raise any that failed."""
        self._await_flush()

    def sync(self) -> None:
        self.wait()
        os.fsync(self.fd)

    def close(self) -> None:
        if self._flusher:
            self._flusher.shutdown()
