"""A raw disk on a block device, over whatever was there.

The disk's first page is written last. Until then it holds a marker of how far the device has been written, so
that half a disk does not boot, and the next disk can zero what a longer one left past its end, even after a kill.
"""

import errno
import fcntl
import os
import re
import stat
import struct
import threading
from contextlib import ExitStack, suppress

from cdi_async.images.chunks import KIB, MIB, data_runs, zeros
from cdi_async.images.errors import DevicePermissionError, TargetError, writing
from cdi_async.images.targets.direct import DirectWriter
from cdi_async.images.targets.disk import Disk
from cdi_async.images.targets.spec import DeviceTarget
from cdi_async.images.targets.system import punch_hole
from cdi_async.images.targets.writer import PAGE, Writer

_BLKZEROOUT = 0x127F
_ZEROING_STEP = 256 * MIB  # Between checks for cancellation.
_SMALLEST_DEVICE_HOLE = 256 * KIB  # Shorter runs of zeros are quicker written than zeroed.
_MARKER = b"cdi-async: unfinished disk, written up to byte "
_MIN_MARKER_LEAD = 64 * MIB  # How far the marker runs ahead of the writes, since each update costs a sync.


def _marked_end(fd: int) -> int:
    found = re.match(re.escape(_MARKER) + rb"(\d{1,20})\n", os.pread(fd, PAGE, 0))
    return int(found[1]) if found else 0


class _Device(Disk):
    is_device = True

    def __init__(self, target: DeviceTarget, writer: Writer, stopped: threading.Event) -> None:
        self._capacity = os.lseek(writer.fd, 0, os.SEEK_END)
        super().__init__(target, writer, self._capacity, stopped)
        self._first_page = bytearray(min(PAGE, self._capacity))
        self._clean = len(self._first_page)  # No old data is left between the first page and this offset.
        self._leftovers_end = self._marked = min(_marked_end(self.fd), self.room)

    def prepare_external_write(self, size: int) -> int:
        with writing(self._target.path):
            self._extend_marker(size)
        self._clean = max(self._clean, size)
        return min(size, len(self._first_page))

    def _write(self, offset: int, view: memoryview) -> None:
        held = view[: max(0, len(self._first_page) - offset)]
        self._first_page[offset : offset + len(held)] = held
        offset, view = offset + len(held), view[len(held) :]
        for start, end in data_runs(view, offset, _SMALLEST_DEVICE_HOLE):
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
            step = min(end, (self._clean // _ZEROING_STEP + 1) * _ZEROING_STEP)
            self._zero(self._clean, step)
            self._clean = step

    def _zero(self, start: int, end: int) -> None:
        first, last = start + -start % PAGE, end - end % PAGE
        if last - first >= _SMALLEST_DEVICE_HOLE and self._zero_in_kernel(first, last - first):
            self._write_zeros(start, first)
            self._write_zeros(last, end)
        else:
            self._write_zeros(start, end)

    def _zero_in_kernel(self, offset: int, size: int) -> bool:
        self._writer.wait()
        if not self.preallocate and punch_hole(self.fd, offset, size):
            return True
        try:
            fcntl.ioctl(self.fd, _BLKZEROOUT, struct.pack("QQ", offset, size))
        except OSError:
            return False
        return True

    def _write_zeros(self, start: int, end: int) -> None:
        for chunk in zeros(end - start):
            self._writer.write(start, chunk)
            start += len(chunk)

    def wipe(self) -> None:
        """Remove what is quick to remove, and leave the rest to the next disk: zeroing it all could take hours."""
        if not self._marked:
            return
        end = max(self._clean, self._leftovers_end)
        self._writer.wait()
        is_all_gone = end <= 2 * MIB or punch_hole(self.fd, PAGE, end - end % PAGE - PAGE)
        self._write_zeros(PAGE, min(end, MIB))
        self._write_zeros(max(PAGE, end - MIB), end)
        self._writer.sync()
        self._write_marker(0 if is_all_gone else end)


def open_device(target: DeviceTarget, stopped: threading.Event, cleanup: ExitStack) -> Disk:
    try:
        fd = os.open(target.path, os.O_RDWR | os.O_EXCL)
    except PermissionError as error:
        raise DevicePermissionError(target.path) from error
    except OSError as error:
        if error.errno == errno.EBUSY:
            raise TargetError(f"{target.path} is mounted or in use. Release it first.") from error
        raise
    cleanup.callback(os.close, fd)
    if stat.S_IFMT(os.fstat(fd).st_mode) not in (stat.S_IFBLK, stat.S_IFREG):
        raise TargetError(f"{target.path} is not a block device.")
    writer = DirectWriter(fd)
    cleanup.callback(writer.close)
    device = _Device(target, writer, stopped)

    @cleanup.callback
    def wipe_unless_finished() -> None:
        if not device.finished:
            with suppress(OSError):  # The failure that brought us here is the one to report.
                device.wipe()

    return device
