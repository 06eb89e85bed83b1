"""The stream between the two pods of a copy.

It is a sequence of records: a kind, an offset, a length, and that many bytes. A header comes first, then each entry
followed by its data, then a trailer with the length and SHA-256 of all before it, taken without compression.
Zeros are not sent. The content is never inspected for a format, since a guest may have written it.
"""

import hashlib
import struct
from collections.abc import Iterable, Iterator
from enum import IntEnum, StrEnum
from typing import NamedTuple

import msgspec
import zstandard

from cdi_async.errors import UserError
from cdi_async.images.chunks import CHUNK, Chunk, Reader

_RECORD_PREFIX = struct.Struct("!BQI")
_VERSION = 1


class StreamError(UserError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"The clone's stream {problem}. The copy starts over.")


class Type(StrEnum):
    DISK = "disk"  # A device, or the disk.img of a file system. It is the last entry.
    FILE = "file"
    DIRECTORY = "directory"
    SYMLINK = "symlink"
    HARD_LINK = "hardLink"
    FIFO = "fifo"


class Header(msgspec.Struct, frozen=True):
    total_bytes: int
    version: int = _VERSION


class Entry(msgspec.Struct, frozen=True, kw_only=True):
    type: Type
    name: bytes = b""
    size: int = 0
    mode: int = 0
    mtime: float = 0
    link: bytes = b""


class Data(NamedTuple):
    """Data of the latest entry. Empty content is a keep-alive, sent during a long run of zeros."""

    offset: int
    content: Chunk


class _Trailer(msgspec.Struct, frozen=True):
    length: int
    digest: bytes


Record = Header | Entry | Data


class _Kind(IntEnum):
    HEADER = 1
    ENTRY = 2
    DATA = 3
    PACKED = 4
    TRAILER = 5


class _RunningDigest:
    def __init__(self) -> None:
        self._length, self._digest = 0, hashlib.sha256()

    def add(self, kind: int, offset: int, payload: Chunk) -> None:
        self._length += len(payload)
        self._digest.update(_RECORD_PREFIX.pack(kind, offset, len(payload)))
        self._digest.update(payload)

    def trailer(self) -> _Trailer:
        return _Trailer(self._length, self._digest.digest())


def encode(records: Iterable[Record]) -> Iterator[bytes]:
    running, packer = _RunningDigest(), zstandard.ZstdCompressor(level=1)
    for record in records:
        if isinstance(record, Data):
            kind, (offset, payload) = _Kind.DATA, record
        else:
            kind = _Kind.ENTRY if isinstance(record, Entry) else _Kind.HEADER
            offset, payload = 0, msgspec.msgpack.encode(record)
        running.add(kind, offset, payload)
        if kind is _Kind.DATA and len(packed := packer.compress(payload)) < len(payload):
            kind, payload = _Kind.PACKED, packed
        yield _RECORD_PREFIX.pack(kind, offset, len(payload)) + payload
    trailer = msgspec.msgpack.encode(running.trailer())
    yield _RECORD_PREFIX.pack(_Kind.TRAILER, 0, len(trailer)) + trailer


def decode(chunks: Iterable[Chunk]) -> Iterator[Record]:
    """Yield a stream's records. Raises StreamError unless they end in a trailer that matches."""
    reader, running, unpacker = Reader(chunks), _RunningDigest(), zstandard.ZstdDecompressor()
    try:
        while True:
            kind, offset, length = _RECORD_PREFIX.unpack(_exactly(reader, _RECORD_PREFIX.size))
            payload = _exactly(reader, length)
            if kind == _Kind.TRAILER:
                break
            if kind == _Kind.PACKED:
                if not 0 < zstandard.frame_content_size(payload) <= CHUNK:
                    raise StreamError("has an oversized record")
                kind, payload = _Kind.DATA, unpacker.decompress(payload)
            running.add(kind, offset, payload)
            yield _record(kind, offset, payload)
        if msgspec.msgpack.decode(payload, type=_Trailer) != running.trailer() or reader.read(1):
            raise StreamError("does not match the length and digest that close it")
    except (msgspec.DecodeError, zstandard.ZstdError, UnicodeDecodeError) as error:
        raise StreamError(f"is damaged ({error})") from error


def _exactly(reader: Reader, size: int) -> bytes:
    if size > CHUNK:
        raise StreamError("has an oversized record")
    if len(data := reader.read(size)) < size:
        raise StreamError("ended early")
    return data


def _record(kind: int, offset: int, payload: bytes) -> Record:
    if kind == _Kind.DATA:
        return Data(offset, payload)
    if kind == _Kind.ENTRY:
        return msgspec.msgpack.decode(payload, type=Entry)
    if kind == _Kind.HEADER and (header := msgspec.msgpack.decode(payload, type=Header)).version == _VERSION:
        return header
    raise StreamError("is of an unknown kind")
