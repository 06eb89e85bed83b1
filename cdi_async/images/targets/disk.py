"""A raw disk being written, as the converters see it."""

import threading
from abc import ABC, abstractmethod

from cdi_async.images.chunks import Chunk
from cdi_async.images.errors import StoppedError, TooLargeError, writing
from cdi_async.images.targets.spec import DiskTarget
from cdi_async.images.targets.writer import Writer


class Disk(ABC):
    """A disk that starts as all zeros. Write each range at most once, in any order, from one thread at a time."""

    is_device = False

    def __init__(self, target: DiskTarget, writer: Writer, capacity: int, stopped: threading.Event) -> None:
        self.room = capacity if target.max_size is None else min(capacity, target.max_size)
        self.least_size = target.grow_to(self.room) if callable(target.grow_to) else target.grow_to or 0
        self.fd = writer.fd
        self.preallocate = target.preallocate
        self.finished = False
        self._target = target
        self._writer = writer
        self._stopped = stopped

    def require(self, size: int, *, exact: bool = True) -> None:
        """Raise TooLargeError unless a disk of `size` bytes fits."""
        if size > self.room:
            raise TooLargeError(size, self.room, exact=exact)

    def write(self, offset: int, data: Chunk) -> None:
        self._check()
        self.require(offset + len(data), exact=False)
        with writing(self._target.path):
            self._write(offset, memoryview(data))

    def zero(self, offset: int, length: int) -> None:
        """Make a range read as zeros, as all of a new disk does already."""
        self.require(offset + length, exact=False)

    def finish(self, size: int) -> int:
        """Complete a disk of `size` bytes: grow it, sync it and move it into place. Returns its final size."""
        self._check()
        self.require(size)
        with writing(self._target.path):
            size = self._finish(max(size, self.least_size))
        self.finished = True
        return size

    def _check(self) -> None:
        if self._stopped.is_set():
            raise StoppedError

    @abstractmethod
    def prepare_external_write(self, size: int) -> int:
        """Prepare for another program to write a disk of `size` bytes through `fd`; on a device, zeros too.

        Returns the offset where that program starts. What lies before it must come through `write`.
        """

    @abstractmethod
    def _write(self, offset: int, view: memoryview) -> None: ...

    @abstractmethod
    def _finish(self, size: int) -> int: ...
