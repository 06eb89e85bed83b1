"""Parses the header and tables of a qcow2 file, and checks the bounds of every value."""

import struct
import sys
from array import array
from collections.abc import Iterator

import msgspec

from cdi_async.images.chunks import KIB, MIB, SECTOR, Chunk
from cdi_async.images.errors import InvalidImageError, TruncatedError
from cdi_async.images.formats.headers import backing_file_error, encrypted_error, other_files_error

WHAT = "qcow2 image"
HEAD_BYTES = 64 * KIB

_MAX_L1_BYTES = 32 * MIB  # qemu's own limit.
_OFFSET = 0x00FF_FFFF_FFFF_FE00
_COMPRESSED = 1 << 62
_READS_AS_ZERO = 1
_SUBCLUSTERS = 32
_DIRTY, _CORRUPT, _DATA_FILE, _COMPRESSION_TYPE, _EXTENDED_L2 = (1 << bit for bit in range(5))

Extent = tuple[int, int, int, bool]
"""Offset in the file, offset on the disk, length in the file, and whether it is one compressed cluster.

A compressed cluster's length is rounded up to a sector's end, so it may reach into the next one or past the file.
"""


class Header(msgspec.Struct, frozen=True, kw_only=True):
    size: int
    cluster_bits: int
    l1_offset: int
    extended: bool
    zstd: bool
    version: int
    backing_file: str = ""

    @property
    def cluster(self) -> int:
        return 1 << self.cluster_bits

    @property
    def table_span(self) -> int:
        """How much of the disk one L2 table maps."""
        return self.cluster // (16 if self.extended else 8) * self.cluster

    @property
    def l1_bytes(self) -> int:
        """Entries past the disk's end, such as a snapshot's memory, do not count."""
        return -(-self.size // self.table_span) * 8


def damaged(cause: str) -> InvalidImageError:
    return InvalidImageError(f"The qcow2 image is damaged: {cause}. Get a good copy, or try qemu-img check -r all.")


def parse_header(head: bytes, *, is_delta: bool = False) -> Header:
    """Only a delta may name a backing file, which is never opened."""
    if len(head) < 112:
        raise TruncatedError(WHAT)
    version, backing_at, backing_size, bits, size, cipher, l1_entries, l1_offset = struct.unpack_from(
        ">IQIIQIIQ", head, 4
    )
    if version not in (2, 3):
        raise InvalidImageError(f"Invalid format qcow version {version} for image. Convert it to qcow2 with qemu-img.")
    features, header_length = struct.unpack_from(">Q20xI", head, 72) if version == 3 else (0, 72)
    compression = head[104] if header_length > 104 else 0
    backing_file = head[backing_at : backing_at + min(backing_size, KIB)].decode(errors="replace") if backing_at else ""
    if backing_at and not is_delta:
        raise backing_file_error(backing_file)
    if cipher:
        raise encrypted_error()
    if features & _DATA_FILE:
        raise other_files_error("a qcow2 with an external data file")
    if features & _CORRUPT:
        raise damaged("qemu has marked it as corrupt")
    if features & ~(_DIRTY | _COMPRESSION_TYPE | _EXTENDED_L2) or compression > 1:
        raise InvalidImageError("The qcow2 image uses unknown features. Convert it with the qemu-img that made it.")
    if bool(compression) != bool(features & _COMPRESSION_TYPE):
        raise damaged("its compression type contradicts its features")
    extended = bool(features & _EXTENDED_L2)
    if not (14 if extended else 9) <= bits <= 21:
        raise damaged(f"its cluster size is 2^{bits}")
    if version == 3 and not 104 <= header_length <= 1 << bits:
        raise damaged(f"its header is {header_length} bytes long")
    size -= size % SECTOR  # As qemu does.
    if not size:
        raise InvalidImageError("The qcow2 image holds an empty disk of 0 bytes.")
    header = Header(
        size=size,
        cluster_bits=bits,
        l1_offset=l1_offset,
        extended=extended,
        zstd=bool(compression),
        version=version,
        backing_file=backing_file,
    )
    if not header.l1_bytes <= l1_entries * 8 <= _MAX_L1_BYTES:
        raise damaged("its L1 table does not fit its size")
    if not l1_offset or l1_offset % header.cluster or l1_offset > _OFFSET:
        raise damaged("its L1 table is misplaced")
    return header


def least_length(head: bytes) -> int:
    """A length that the file must reach to hold its refcount and snapshot tables."""
    refcounts_at, _, snapshots, snapshots_at = struct.unpack_from(">QIIQ", head, 48)
    return int(max(refcounts_at, snapshots_at if snapshots else 0)) + 1


def _words(data: Chunk) -> "array[int]":
    words = array("Q")
    words.frombytes(data)
    if sys.byteorder == "little":
        words.byteswap()
    return words


def l2_tables(header: Header, data: Chunk, first_index: int) -> Iterator[tuple[int, int]]:
    """For a part of the L1 table: each L2 table's offset in the file, and its index."""
    for index, entry in enumerate(_words(data), first_index):
        if offset := entry & _OFFSET:
            if offset % header.cluster:
                raise damaged("an L2 table is misplaced")
            yield offset, index


def _subclusters(host: int, guest: int, bitmap: int, cluster: int) -> Iterator[Extent]:
    allocated, zero = bitmap & 0xFFFFFFFF, bitmap >> _SUBCLUSTERS
    if allocated & zero or (allocated and not host):
        raise damaged("a cluster's subclusters contradict each other")
    if allocated == 0xFFFFFFFF:
        yield host, guest, cluster, False
    elif allocated:
        step = cluster // _SUBCLUSTERS
        for bit in range(_SUBCLUSTERS):
            if allocated >> bit & 1:
                yield host + bit * step, guest + bit * step, step, False


def _clusters(header: Header, data: Chunk, index: int) -> Iterator[Extent]:
    cluster, words = header.cluster, _words(data)
    offset_bits = 62 - (header.cluster_bits - 8)
    guests = range(index * header.table_span, header.size, cluster)
    for slot, (guest, entry) in enumerate(zip(guests, words[::2] if header.extended else words, strict=False)):
        if entry & _COMPRESSED:
            more_sectors, host = divmod(entry & _COMPRESSED - 1, 1 << offset_bits)
            if host < SECTOR:
                raise damaged("a cluster lies in the header")
            yield host, guest, (more_sectors + 1) * SECTOR - host % SECTOR, True
        elif (host := entry & _OFFSET) % cluster:
            raise damaged("a cluster is misplaced")
        elif header.extended:
            yield from _subclusters(host, guest, words[2 * slot + 1], cluster)
        elif entry & _READS_AS_ZERO:
            if header.version == 2:
                raise damaged("it has a zero cluster, which version 2 cannot")
        elif host:
            yield host, guest, cluster, False


def extents(header: Header, data: Chunk, index: int) -> Iterator[Extent]:
    """The data that L2 table number `index` maps, in the disk's order, with neighbours joined."""
    start = place = length = 0
    for host, guest, size, compressed in _clusters(header, data, index):
        if compressed:
            yield host, guest, size, True
        elif (size := min(size, header.size - guest)) <= 0:
            continue
        elif length and host == start + length and guest == place + length:
            length += size
        else:
            if length:
                yield start, place, length, False
            start, place, length = host, guest, size
    if length:
        yield start, place, length, False


def zeroed(header: Header, data: Chunk, index: int) -> Iterator[tuple[int, int]]:
    """The offsets and lengths on the disk that L2 table number `index` sets to zeros, whatever a backing file holds."""
    words, parts = _words(data), _SUBCLUSTERS if header.extended else 1
    guests, step = range(index * header.table_span, header.size, header.cluster), header.cluster // parts
    for slot, (guest, entry) in enumerate(zip(guests, words[::2] if header.extended else words, strict=False)):
        bitmap = words[2 * slot + 1] >> _SUBCLUSTERS if header.extended else entry & _READS_AS_ZERO
        if bitmap and not entry & _COMPRESSED:
            for bit, start in enumerate(range(guest, min(guest + header.cluster, header.size), step)):
                if bitmap >> bit & 1:
                    yield start, min(step, header.size - start)
