"""Decodes xz streams. Blocks that state their sizes, as `xz -T` writes them, are decoded in parallel.

liblzma checks each block, wrapped as a stream of its own; the real stream's index and footer are checked here.
"""

import hashlib
import lzma
import struct
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future

import msgspec

from cdi_async.images.chunks import KIB, MIB, ZEROS, Chunk, Reader, is_zero
from cdi_async.images.errors import TruncatedError
from cdi_async.images.formats.decoding import MAX_WINDOW, damaged, decode
from cdi_async.images.threads import ThreadPool

_WHAT = "xz stream"
_HAS_SIZES = 0xC0
_BUFFERED_BYTES = 76 * MIB  # Three blocks of `xz -6`.
_MIN_BLOCK_COST = MIB
_MAX_PARALLEL_WINDOW = 16 * MIB


def _number(reader: Reader) -> int:
    value = 0
    for shift in range(0, 63, 7):
        byte = reader.read(1, _WHAT)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise damaged("xz", "a number does not end")


def _encoded(*numbers: int) -> bytes:
    result = bytearray()
    for number in numbers:
        while number >= 0x80:
            result.append(number & 0x7F | 0x80)
            number >>= 7
        result.append(number)
    return bytes(result)


def _crc(data: bytes) -> bytes:
    return struct.pack("<I", zlib.crc32(data))


def _footer(stream_header: bytes, index_size: int) -> bytes:
    fields = struct.pack("<I", index_size // 4 - 1) + stream_header[6:8]
    return _crc(fields) + fields + b"YZ"


class _Sizes(msgspec.Struct, frozen=True):
    packed: int
    unpacked: int
    window: int


def _stated_sizes(reader: Reader) -> _Sizes | None:
    """The sizes in the next block's header, or None if it leaves them out."""
    start = reader.peek(2)
    if len(start) < 2 or not start[0] or start[1] & _HAS_SIZES != _HAS_SIZES:
        return None
    fields = Reader([reader.peek((start[0] + 1) * 4)[2:]])
    packed, unpacked = _number(fields), _number(fields)
    properties = b""
    for _ in range((start[1] & 3) + 1):  # The last filter is LZMA2.
        _number(fields)
        properties = fields.read(_number(fields), _WHAT)
    bits = int.from_bytes(properties[:1])
    return _Sizes(packed, unpacked, (2 | bits & 1) << bits // 2 + 11)


class _Blocks:
    """Cuts a stream into streams of one block each, and remembers what its index must say."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._header = reader.read(12, _WHAT)
        check = self._header[7] & 0x0F
        self._check_size = 4 << (check - 1) // 3 if check else 0
        self._count = 0
        self._records = hashlib.sha256()
        self._records_size = 0

    def next(self, sizes: _Sizes | None) -> Iterator[Chunk]:
        reader = self._reader
        yield self._header
        start = reader.position
        yield reader.read((reader.peek(1)[0] + 1) * 4, _WHAT)
        if sizes:
            unpacked = sizes.unpacked
            yield from reader.pieces(sizes.packed, _WHAT)
        else:
            unpacked = 0
            while control := reader.peek(1).strip(b"\0"):  # Only the LZMA2 chunks tell where the block ends.
                head = reader.read(3 if control < b"\x80" else 5 if control < b"\xc0" else 6, _WHAT)
                size = int.from_bytes(head[1:3]) + 1
                unpacked += size if len(head) == 3 else size + ((head[0] & 0x1F) << 16)
                yield head + reader.read(size if len(head) == 3 else int.from_bytes(head[3:5]) + 1, _WHAT)
            yield reader.read(1, _WHAT)
        length = reader.position - start
        yield reader.read(-length % 4 + self._check_size, _WHAT)
        record = _encoded(length + self._check_size, unpacked)
        self._count += 1
        self._records.update(record)
        self._records_size += len(record)
        index = b"\0\1" + record + bytes(-(2 + len(record)) % 4)
        yield index + _crc(index) + _footer(self._header, len(index) + 4)

    def check_index(self) -> None:
        reader, start = self._reader, self._reader.position
        opening = _encoded(0, self._count)
        intact = reader.read(len(opening), _WHAT) == opening
        crc, records = zlib.crc32(opening), hashlib.sha256()
        for piece in reader.pieces(self._records_size, _WHAT):
            crc = zlib.crc32(piece, crc)
            records.update(piece)
        padding = bytes((start - reader.position) % 4)
        size = reader.position - start + len(padding) + 4
        ending = padding + struct.pack("<I", zlib.crc32(padding, crc)) + _footer(self._header, size)
        if reader.read(len(ending), _WHAT) != ending or not intact or records.digest() != self._records.digest():
            raise damaged("xz", "its index does not match its blocks")


def _decode(reader: Reader) -> Iterator[Chunk]:
    return decode(reader, "xz", lzma.LZMADecompressor(lzma.FORMAT_XZ, MAX_WINDOW + MIB), lzma.LZMAError)


def _consume(chunks: deque[Chunk]) -> Iterable[Chunk]:
    while chunks:
        yield chunks.popleft()


def _decode_whole(block: deque[Chunk], threads: ThreadPool) -> deque[Chunk]:
    """Decode one block, freeing the input as the output grows so that they are never both in memory."""
    output: deque[Chunk] = deque()
    for chunk in _decode(Reader(_consume(block))):
        threads.check()
        output.append(memoryview(ZEROS)[: len(chunk)] if is_zero(chunk) else chunk)
    return output


def _memory_cost(sizes: _Sizes | None) -> int | None:
    """The memory that a block takes while it waits, or None if it is too large to be decoded beside another."""
    if sizes is None or min(sizes.window, sizes.unpacked) > _MAX_PARALLEL_WINDOW:
        return None
    cost = max(sizes.packed, sizes.unpacked, _MIN_BLOCK_COST) + 64 * KIB
    return cost if 2 * cost <= _BUFFERED_BYTES else None


def _decode_in_parallel(reader: Reader, threads: ThreadPool) -> Iterator[Chunk]:
    blocks = _Blocks(reader)
    pool = threads.pool(threads.size)
    decoding: deque[tuple[int, Future[deque[Chunk]]]] = deque()

    def make_room(wanted: int) -> Iterator[Chunk]:
        while decoding and (decoding[0][1].done() or sum(cost for cost, _ in decoding) + wanted > _BUFFERED_BYTES):
            yield from _consume(decoding.popleft()[1].result())

    while (indicator := reader.peek(1)) != b"\0":
        if not indicator:
            raise TruncatedError(_WHAT)
        sizes = _stated_sizes(reader)
        cost = _memory_cost(sizes)
        yield from make_room(cost or _BUFFERED_BYTES)
        if cost:
            decoding.append((cost, pool.submit(_decode_whole, deque(blocks.next(sizes)), threads)))
        else:
            yield from _decode(Reader(blocks.next(sizes)))
    yield from make_room(_BUFFERED_BYTES)
    threads.release(pool)
    blocks.check_index()


def stream(reader: Reader, threads: ThreadPool) -> Iterator[Chunk]:
    first_block = Reader([reader.peek(12 + KIB)[12:]])
    if threads.size > 1 and _memory_cost(_stated_sizes(first_block)):
        return _decode_in_parallel(reader, threads)
    return _decode(reader)
