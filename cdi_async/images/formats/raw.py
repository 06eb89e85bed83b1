"""Raw disks, ISO images, and fixed VHDs, which are raw disks with a footer."""

import struct

from cdi_async.images.chunks import KIB, SECTOR, Chunk, Reader
from cdi_async.images.errors import TooLargeError, TruncatedError
from cdi_async.images.formats import gpt, signatures, sniff
from cdi_async.images.formats.job import Job

_ISO_DESCRIPTOR = 32 * KIB
_FIXED_VHD = 2


def disk_size(length: int, last_sector: bytes, partitions_end: int) -> int:
    """The size of a raw disk without any VHD footer. Refuses a truncated one, or another format's trailer."""
    if signature := signatures.by_trailer(last_sector):
        raise sniff.refusal(signature)
    if len(last_sector) == SECTOR and last_sector.startswith(b"conectix"):
        size, _, kind, checksum = struct.unpack_from(">QIII", last_sector, 48)
        if checksum == ~(sum(last_sector) - sum(last_sector[64:68])) & 0xFFFFFFFF:
            length -= SECTOR
            if kind != _FIXED_VHD or not 0 < size <= length:
                raise sniff.refusal(signatures.Signature("vhd without its start", signatures.Kind.PART))
    if length < partitions_end:
        raise sniff.cut_short(length, partitions_end)
    return length


def _iso_size(reader: Reader) -> int:
    """The size that an ISO 9660 volume claims, or 0. Its numbers are stored in both byte orders."""
    descriptor = reader.peek(_ISO_DESCRIPTOR + 132)[_ISO_DESCRIPTOR:]
    blocks, block_size = descriptor[80:88], descriptor[128:132]
    if not descriptor.startswith(b"\1CD001\1") or blocks != blocks[::-1] or block_size != block_size[::-1]:
        return 0
    return int.from_bytes(blocks[4:]) * int.from_bytes(block_size[2:])


def copy(job: Job) -> int:
    """Write every byte as it is."""
    reader, disk = job.reader, job.disk
    disk.require(reader.length or 0)
    sniff.refuse_empty(reader)
    for chunk in reader:
        disk.write(reader.position - len(chunk), chunk)
    job.received()
    return reader.position


def convert(job: Job) -> int:
    reader, disk = job.reader, job.disk
    if reader.length and reader.length - SECTOR > disk.room:
        raise TooLargeError(reader.length, disk.room)
    promised, partitions_end = _iso_size(reader), gpt.partitions_end(reader)
    if reader.length and reader.length < partitions_end:
        raise sniff.cut_short(reader.length, partitions_end)
    disk.require(promised, exact=False)
    size = 0
    held: Chunk = b""  # The latest chunk waits, since its last sector may be a footer.
    for chunk in reader:
        if len(chunk) < SECTOR:
            disk.write(size, held[:-SECTOR])
            size += len(held[:-SECTOR])
            held = b"".join((held[-SECTOR:], chunk))
        else:
            disk.write(size, held)
            size += len(held)
            held = chunk
    held = held[: disk_size(reader.position, bytes(held[-SECTOR:]), partitions_end) - size]
    size += len(held)
    if size < promised:
        raise TruncatedError("ISO image")
    disk.require(size)
    disk.write(size - len(held), held)
    job.received()
    return size
