"""Makes a range of a file or device read as zeros, whatever it held."""

import fcntl
import struct

from cdi_async.images.chunks import KIB, MIB, zeros
from cdi_async.images.targets.system import punch_hole
from cdi_async.images.targets.writer import PAGE, Writer

ZEROING_STEP = 256 * MIB  # Between checks for cancellation.
SMALLEST_HOLE = 256 * KIB  # Shorter runs of zeros are quicker written than zeroed.

_BLKZEROOUT = 0x127F


def zero_range(writer: Writer, start: int, end: int, *, preallocate: bool) -> None:
    first, last = start + -start % PAGE, end - end % PAGE
    if last - first >= SMALLEST_HOLE and _zero_in_kernel(writer, first, last - first, preallocate=preallocate):
        write_zeros(writer, start, first)
        write_zeros(writer, last, end)
    else:
        write_zeros(writer, start, end)


def _zero_in_kernel(writer: Writer, offset: int, size: int, *, preallocate: bool) -> bool:
    writer.wait()
    if not preallocate and punch_hole(writer.fd, offset, size):
        return True
    try:
        fcntl.ioctl(writer.fd, _BLKZEROOUT, struct.pack("QQ", offset, size))
    except OSError:
        return False
    return True


def write_zeros(writer: Writer, start: int, end: int) -> None:
    for chunk in zeros(end - start):
        writer.write(start, chunk)
        start += len(chunk)
