"""A raw disk on a block device, over whatever was there.

The disk's first page is written last. Until then it holds a marker of how far the device has been written, so
that half a disk does not boot, and the next disk can zero what a longer one left past its end, even after a kill.
"""

import errno
import os
import re
import stat
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

from cdi_async.images.chunks import MIB, data_runs
from cdi_async.images.errors import DevicePermissionError, TargetError, writing
from cdi_async.images.targets.direct import DirectWriter
from cdi_async.images.targets.disk import Disk
from cdi_async.images.targets.spec import DeviceTarget
from cdi_async.images.targets.system import punch_hole
from cdi_async.images.targets.writer import PAGE, Writer
from cdi_async.images.targets.zeroing import SMALLEST_HOLE, ZEROING_STEP, write_zeros, zero_range

_MARKER = b"cdi-async: unfinished disk, written up to byte "
_MIN_MARKER_LEAD = 64 * MIB  # How far the marker runs ahead of the writes, since each update costs a sync.


def marked_end(fd: int) -> int:
    """How far an unfinished disk was written, or 0 if the device holds none."""
    found = re.match(re.escape(_MARKER) + rb"(\d{1,20})\n", os.pread(fd, PAGE, 0))
    return int(found[1]) if found else 0


class _Device(Disk):
    is_device = True

    def __init__(self, target: DeviceTarget, writer: Writer, stopped: threading.Event) -> None:
        self._capacity = os.lseek(writer.fd, 0, os.SEEK_END)
        super().__init__(target, writer, self._capacity, stopped)
        self._first_page = bytearray(min(PAGE, self._capacity))
        self._clean = len(self._first_page)  # No old data is left between the first page and this offset.
        self._leftovers_end = self._marked = min(marked_end(self.fd), self.room)

    def prepare_external_write(self, size: int) -> int:
        with writing(self._target.path):
            self._extend_marker(size)
        self._clean = max(self._clean, size)
        return min(size, len(self._first_page))

    def _write(self, offset: int, view: memoryview) -> None:
        held = view[: max(0, len(self._first_page) - offset)]
        self._first_page[offset : offset + len(held)] = held
        offset, view = offset + len(held), view[len(held) :]
        for start, end in data_runs(view, offset, SMALLEST_HOLE):
            self._extend_marker(offset + end)
            self._zero_up_to(offset + start)
            self._clean = max(self._clean, offset + end)
            self._writer.write(offset + start, view[start:end])

    def _finish(self, size: int) -> int:
        size = min(size, self._capacity)
        self._zero_up_to(max(size, self._leftovers_end))
        self._writer.sync()
        self._check()
        self._writer.write(0, memoryview(self._first_page)[: PAGE if self._marked else size])
        self._writer.sync()
        return size

    def _extend_marker(self, end: int) -> None:
        """Make the marker cover a write up to `end`, before that write is made."""
        if end > max(self._marked, len(self._first_page)):
            self._write_marker(min(self.room, end + max(end // 4, _MIN_MARKER_LEAD)))

    def _write_marker(self, end: int) -> None:
        """Write and sync the marker. An `end` of 0 removes it."""
        self._marked = end
        self._writer.write(0, (b"%s%d\n" % (_MARKER, end) if end else b"").ljust(len(self._first_page), b"\0"))
        self._writer.sync()

    def _zero_up_to(self, end: int) -> None:
        while self._clean < end:
            self._check()
            step = min(end, (self._clean // ZEROING_STEP + 1) * ZEROING_STEP)
            zero_range(self._writer, self._clean, step, preallocate=self.preallocate)
            self._clean = step

    def wipe(self) -> None:
        """Remove what is quick to remove, and leave the rest to the next disk: zeroing it all could take hours."""
        if not self._marked:
            return
        end = max(self._clean, self._leftovers_end)
        self._writer.wait()
        is_all_gone = end <= 2 * MIB or punch_hole(self.fd, PAGE, end - end % PAGE - PAGE)
        write_zeros(self._writer, PAGE, min(end, MIB))
        write_zeros(self._writer, max(PAGE, end - MIB), end)
        self._writer.sync()
        self._write_marker(0 if is_all_gone else end)


def open_exclusively(path: Path, cleanup: ExitStack) -> int:
    try:
        fd = os.open(path, os.O_RDWR | os.O_EXCL)
    except PermissionError as error:
        raise DevicePermissionError(path) from error
    except OSError as error:
        if error.errno == errno.EBUSY:
            raise TargetError(f"{path} is mounted or in use. Release it first.") from error
        raise
    cleanup.callback(os.close, fd)
    if stat.S_IFMT(os.fstat(fd).st_mode) not in (stat.S_IFBLK, stat.S_IFREG):
        raise TargetError(f"{path} is not a block device.")
    return fd


def open_device(target: DeviceTarget, stopped: threading.Event, cleanup: ExitStack) -> Disk:
    writer = DirectWriter(open_exclusively(target.path, cleanup))
    cleanup.callback(writer.close)
    device = _Device(target, writer, stopped)

    @cleanup.callback
    def wipe_unless_finished() -> None:
        if not device.finished:
            with suppress(OSError):  # The failure that brought us here is the one to report.
                device.wipe()

    return device
