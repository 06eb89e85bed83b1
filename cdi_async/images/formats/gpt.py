"""Reads a GUID partition table, which shows whether a raw disk is whole."""

import struct
import zlib

from cdi_async.images.chunks import KIB, MIB, SECTOR, Reader

_HEADER = struct.Struct("<8s4xII52xQIII")
_ENTRY = struct.Struct("<16s24xQ")  # A partition's type, and its last sector.


def partitions_end(reader: Reader) -> int:
    """The offset where the last partition ends, or 0 without an intact table.

    The backup table is not required: images are often cut after their last partition on purpose.
    """
    for sector in (SECTOR, 4 * KIB):
        head = reader.peek(2 * sector)
        header = head[sector:]
        if head[510:512] != b"\x55\xaa" or head[450] != 0xEE or len(header) < _HEADER.size:
            continue
        magic, length, checksum, first, count, stride, table_checksum = _HEADER.unpack_from(header)
        if magic != b"EFI PART" or checksum != zlib.crc32(header[:16] + bytes(4) + header[20:length]):
            continue
        start, end = first * sector, first * sector + count * stride
        if stride >= _ENTRY.size and end <= MIB and zlib.crc32(table := reader.peek(end)[start:]) == table_checksum:
            entries = (_ENTRY.unpack_from(table, at) for at in range(0, len(table) - stride + 1, stride))
            return max((int(last + 1) * sector for kind, last in entries if any(kind)), default=0)
    return 0
