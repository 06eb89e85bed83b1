"""A whole disk in a file or on a device, which a delta changes in place.

Nothing is read back, removed or wiped, so a delta that stops at any point can simply be applied again.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import msgspec

from cdi_async.images.chunks import SECTOR, is_zero
from cdi_async.images.errors import DeltaError, writing
from cdi_async.images.targets.device import marked_end, open_exclusively
from cdi_async.images.targets.direct import DirectWriter
from cdi_async.images.targets.disk import Disk
from cdi_async.images.targets.file import open_locked
from cdi_async.images.targets.spec import DeviceTarget, DiskTarget
from cdi_async.images.targets.system import free_bytes
from cdi_async.images.targets.writer import Writer
from cdi_async.images.targets.zeroing import ZEROING_STEP, zero_range


class _Kept(Disk):
    def __init__(self, target: DiskTarget, writer: Writer, stopped: threading.Event) -> None:
        self.is_device = isinstance(target, DeviceTarget)
        self._old_size = capacity = os.lseek(writer.fd, 0, os.SEEK_END)
        if not self.is_device:
            capacity = os.fstat(writer.fd).st_blocks * SECTOR + free_bytes(target.path.parent)
        super().__init__(msgspec.structs.replace(target, grow_to=None), writer, capacity, stopped)
        if not self.is_device:
            self.room = max(self.room, self._old_size)

    def zero(self, offset: int, length: int) -> None:
        self.require(offset + length, exact=False)
        for start in range(offset, offset + length, ZEROING_STEP):
            self._check()
            with writing(self._target.path):
                end = min(start + ZEROING_STEP, offset + length)
                zero_range(self._writer, start, end, preallocate=self.preallocate)

    def prepare_external_write(self, size: int) -> int:
        raise TypeError("Another program would take this disk to be empty.")

    def _write(self, offset: int, view: memoryview) -> None:
        if is_zero(view):
            self.zero(offset, len(view))
        else:
            self._writer.write(offset, view)

    def _finish(self, size: int) -> int:
        self._writer.wait()
        if not self.is_device:
            size = max(size, self._old_size)  # It is larger if the machine's disk was extended between two stages.
            os.ftruncate(self.fd, size)
            if self.preallocate:
                os.posix_fallocate(self.fd, 0, size)
        self._writer.sync()
        return size


@contextmanager
def open_kept_disk(target: DiskTarget, stopped: threading.Event) -> Iterator[Disk]:
    """Like `open_disk`, for the disk that the target already holds. What is not written or zeroed stays as it is."""
    missing = DeltaError(
        f"{target.path} holds no whole disk that a delta could change. "
        "Start the import again, from a checkpoint without `previous`."
    )
    with ExitStack() as cleanup:
        with writing(target.path):
            if isinstance(target, DeviceTarget):
                fd = open_exclusively(target.path, cleanup)
                if marked_end(fd):
                    raise missing
            elif target.path.is_file() and target.path.stat().st_size:
                cleanup.callback(os.close, fd := open_locked(target.path.resolve(), 0))
            else:
                raise missing
            writer = DirectWriter(fd)
            cleanup.callback(writer.close)
            disk = _Kept(target, writer, stopped)
        yield disk
