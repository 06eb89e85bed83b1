"""Members of a gzip file, and deflate streams, inflated by ISA-L."""

from collections.abc import Iterator
from typing import cast

from isal import igzip_lib

from cdi_async.images.chunks import KIB, Chunk, Reader
from cdi_async.images.formats.decoding import decode

IsalError = cast(type[Exception], igzip_lib.IsalError)  # Its stub calls it an instance.

_WHAT = "gzip stream"
_HEADER_CRC, _EXTRA, _NAME, _COMMENT = 2, 4, 8, 16


def _skip_header(reader: Reader) -> None:
    """Skip the gzip header, which some versions of ISA-L misread when it is split between two chunks."""
    flags = reader.read(10, _WHAT)[3]
    if flags & _EXTRA:
        reader.skip(int.from_bytes(reader.read(2, _WHAT), "little"), _WHAT)
    for text in (_NAME, _COMMENT):
        if flags & text:
            while (end := (ahead := reader.peek(KIB)).find(0)) < 0:
                reader.skip(len(ahead) or 1, _WHAT)
            reader.skip(end + 1)
    if flags & _HEADER_CRC:
        reader.skip(2, _WHAT)


def member(reader: Reader) -> Iterator[Chunk]:
    _skip_header(reader)
    decoder = igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP_NO_HDR_VER)
    yield from decode(reader, "gzip", decoder, IsalError)


def deflated(reader: Reader) -> Iterator[Chunk]:
    """Inflate HTTP's `deflate` encoding: a zlib stream, whose header and checksum some servers leave out."""
    header = int.from_bytes(reader.peek(2))
    is_zlib = header & 0x8F20 == 0x0800 and header % 31 == 0
    reader.skip(2 if is_zlib else 0)
    yield from inflated(reader, igzip_lib.DECOMP_ZLIB_NO_HDR_VER if is_zlib else igzip_lib.DECOMP_DEFLATE)


def inflated(reader: Reader, flag: int = igzip_lib.DECOMP_DEFLATE) -> Iterator[Chunk]:
    return decode(reader, "deflate", igzip_lib.IgzipDecompressor(flag=flag), IsalError)
