"""Reads a zip archive front to back, by its local headers, and compares them with the directory at its end.

`zipfile` must seek. stream-unzip cannot find the end of a stored entry that has no size, ignores the directory, and
loads a cryptography library into every worker.
"""

import lzma
import struct
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from isal import isal_zlib

from cdi_async.images.archives.member import Member, quoted
from cdi_async.images.chunks import KIB, Chunk, Reader
from cdi_async.images.errors import InvalidImageError, TruncatedError
from cdi_async.images.formats import compression, gzip
from cdi_async.images.formats.decoding import MAX_WINDOW, decode, window_too_large
from cdi_async.images.threads import ThreadPool

_WHAT = "zip archive"
_LOCAL, _DESCRIPTOR, _CENTRAL = b"PK\3\4", b"PK\7\x08", b"PK\1\2"
_END_64, _LOCATOR_64, _END = b"PK\6\6", b"PK\6\7", b"PK\5\6"
_LOCAL_HEADER = struct.Struct("<6xHH4xIIIHH")
_CENTRAL_HEADER = struct.Struct("<16xI8xHHH12x")
_END_BYTES = 22
_ENCRYPTED, _HAS_DESCRIPTOR = 1, 8
_ZIP_64 = 1
_MAX_32 = 0xFFFFFFFF
_METHODS = {0: "stored", 8: "deflate", 9: "deflate64", 12: "bzip2", 14: "lzma", 93: "zstd", 95: "xz"}
_LARGE_WINDOWS = ("lzma", "zstd", "xz")
_SELF_ENDING = ("deflate", "bzip2")  # Their decoders give back what follows the data.
_SEARCH_BYTES = 256 * KIB
_DEFLATE_64_STEP = 256  # The library cannot bound its output, and this much gives 8 MiB at most.


class _Header(NamedTuple):
    name: str
    method: str
    crc: int
    packed_size: int
    size: int
    has_descriptor: bool  # The three numbers above follow the data, and may be zeros here.


def _damaged(cause: str) -> InvalidImageError:
    return InvalidImageError(f"The zip archive is damaged: {cause}. Get a good copy.")


def _name(raw: bytes) -> str:
    try:
        return raw.decode()  # Many programs write UTF-8 without setting the flag for it.
    except UnicodeDecodeError:
        return raw.decode("cp437")


def _large_sizes(extra: bytes, size: int, packed_size: int) -> tuple[int, int]:
    """The sizes, from the zip64 field where the header has no room for them."""
    at = 0
    while _MAX_32 in (size, packed_size) and at + 4 <= len(extra):
        kind, length = struct.unpack_from("<HH", extra, at)
        field, at = extra[at + 4 : at + 4 + length], at + 4 + length
        if kind == _ZIP_64:
            first, second = (int.from_bytes(field[start : start + 8], "little") for start in (0, 8))
            if len(field) >= 16:
                return first, second
            return (first, packed_size) if size == _MAX_32 else (size, first)
    return size, packed_size


def _read_header(reader: Reader) -> _Header:
    flags, method, crc, packed_size, size, name_length, extra_length = _LOCAL_HEADER.unpack(
        reader.read(_LOCAL_HEADER.size, _WHAT)
    )
    name = _name(reader.read(name_length, _WHAT))
    size, packed_size = _large_sizes(reader.read(extra_length, _WHAT), size, packed_size)
    if flags & _ENCRYPTED:
        raise InvalidImageError(f"The zip archive's {quoted(name)} is encrypted. Unpack it with its password first.")
    if method not in _METHODS:
        raise InvalidImageError(
            f"The zip archive's {quoted(name)} is compressed by method {method}, which is not supported. "
            "Unpack it first, or pack it with deflate."
        )
    has_descriptor = bool(flags & _HAS_DESCRIPTOR)
    return _Header(
        name, _METHODS[method] if packed_size or has_descriptor else "stored", crc, packed_size, size, has_descriptor
    )


def _until_descriptor(reader: Reader) -> Iterator[Chunk]:
    """Data of unknown length. It ends at the descriptor that states how far from its start it lies."""
    start = reader.position
    while len(ahead := reader.peek(_SEARCH_BYTES)) > 12:
        at, searched = -1, len(ahead) - 12
        while 0 <= (at := ahead.find(_DESCRIPTOR, at + 1)) < searched:
            if int.from_bytes(ahead[at + 8 : at + 12], "little") == (reader.position + at - start) & _MAX_32:
                yield from reader.pieces(at)
                return
        yield from reader.pieces(searched)
    raise TruncatedError(_WHAT)


def _inflate_64(packed: Reader) -> Iterator[Chunk]:
    import inflate64

    inflater = inflate64.Inflater()
    step = bytearray(_DEFLATE_64_STEP)  # The library never lets go of its input, so it always gets this one buffer.
    output = bytearray()
    while not inflater.eof and (data := packed.read(len(step))):
        step[:] = data.ljust(len(step), b"\0")
        try:
            output += inflater.inflate(step)
        except ValueError as error:
            raise _damaged("its deflate64 data is not valid") from error
        if len(output) >= _SEARCH_BYTES:
            yield bytes(output)
            output.clear()
    yield bytes(output)


def _unlzma(packed: Reader, header: _Header) -> Iterator[Chunk]:
    """LZMA data, given the header of an .lzma file, whose size lets it end without an end marker."""
    properties = packed.read(9, _WHAT)[4:]
    if int.from_bytes(properties[1:], "little") > MAX_WINDOW:
        raise window_too_large("lzma")
    size = b"\xff" * 8 if header.has_descriptor else header.size.to_bytes(8, "little")
    packed.unread(properties + size)
    return decode(packed, "lzma", lzma.LZMADecompressor(lzma.FORMAT_ALONE), lzma.LZMAError)


class _Entry:
    """One entry's data. `crc` is right once that has been read or skipped."""

    def __init__(self, reader: Reader, header: _Header, threads: ThreadPool) -> None:
        self._reader, self._header, self._threads = reader, header, threads
        self._start = reader.position
        self.crc = header.crc
        if not header.has_descriptor or (header.method == "stored" and 0 < header.packed_size != _MAX_32):
            self._packed = Reader(reader.pieces(header.packed_size, _WHAT))
        else:
            self._packed = reader if header.method in _SELF_ENDING else Reader(_until_descriptor(reader))
        self.content = Reader(self._checked(), None if header.has_descriptor else header.size)

    def _unpacked(self) -> Iterator[Chunk]:
        match self._header.method:
            case "stored":
                return iter(self._packed)
            case "deflate":
                return gzip.inflated(self._packed)
            case "deflate64":
                return _inflate_64(self._packed)
            case "lzma":
                return _unlzma(self._packed, self._header)
            case name if name in _SELF_ENDING:
                return compression.member(name, self._packed, self._threads)
            case name:
                return compression.members(self._packed, name, self._threads)

    def _checked(self) -> Iterator[Chunk]:
        header, crc, size = self._header, 0, 0
        for chunk in self._unpacked():
            crc, size = isal_zlib.crc32(chunk, crc), size + len(chunk)
            if size > header.size and not header.has_descriptor:
                break
            yield chunk
        if self._packed is not self._reader:
            self._packed.drain()
        is_intact = (
            self._skip_descriptor(crc, size) if header.has_descriptor else (crc, size) == (self.crc, header.size)
        )
        if not is_intact:
            raise _damaged(f"{quoted(header.name)} does not match its size and CRC")
        self.crc = crc

    def _skip_descriptor(self, crc: int, size: int) -> bool:
        """Skip the descriptor if it has these numbers. Nothing says which of its four forms a program has chosen."""
        packed_size, ahead = self._reader.position - self._start, self._reader.peek(26)
        if len(ahead) < 26:
            raise TruncatedError(_WHAT)
        large = struct.pack("<IQQ", crc, packed_size, size)
        small = struct.pack("<III", crc, packed_size & _MAX_32, size & _MAX_32)  # macOS lets large sizes overflow.
        for descriptor in (_DESCRIPTOR + large, _DESCRIPTOR + small, large, small):
            if ahead.startswith(descriptor + b"PK"):
                self._reader.skip(len(descriptor))
                return True
        return False

    def skip_rest(self) -> None:
        (self.content if self._header.has_descriptor else self._packed).drain()


def _check_directory(reader: Reader, crcs: Counter[int]) -> None:
    """Read the archive's end. Other programs go by its directory, so that must list the entries that we saw."""
    differs = _damaged("its directory does not list the files that it holds")
    while reader.peek(4) == _CENTRAL:
        crc, *lengths = _CENTRAL_HEADER.unpack(reader.read(_CENTRAL_HEADER.size, _WHAT))
        reader.skip(sum(lengths), _WHAT)
        if not crcs[crc]:
            raise differs
        crcs[crc] -= 1
    if reader.peek(4) == _END_64:
        reader.skip(int.from_bytes(reader.read(12, _WHAT)[4:], "little"), _WHAT)
    if reader.peek(4) == _LOCATOR_64:
        reader.skip(20, _WHAT)
    if not (end := reader.read(_END_BYTES, _WHAT)).startswith(_END):
        raise _damaged(f"no header starts at byte {reader.position - len(end)}")
    if crcs.total():
        raise differs
    reader.skip(int.from_bytes(end[-2:], "little"), _WHAT)  # The comment.
    if not compression.skip_trailer(reader, (_LOCAL, _END)):
        raise _damaged("more follows its end")


def zip_members(reader: Reader, threads: ThreadPool) -> Iterator[Member]:
    if reader.peek(4) == _DESCRIPTOR:  # It marks an archive that was allowed to be split.
        reader.skip(4)
    crcs: Counter[int] = Counter()
    while reader.peek(4) == _LOCAL:
        header = _read_header(reader)
        entry = _Entry(reader, header, threads)
        is_packed = header.method != "stored"
        yield Member(
            name=header.name,
            content=None if header.name.endswith(("/", "\\")) else entry.content,
            offset=None if is_packed or header.has_descriptor else reader.position,
            is_packed=is_packed,
            compressions=(header.method,) if header.method in _LARGE_WINDOWS else (),
        )
        entry.skip_rest()
        crcs[entry.crc] += 1
    _check_directory(reader, crcs)
