"""Undoes gzip, bzip2, xz and zstd in chunks of bounded size, whatever the ratio."""

from collections.abc import Iterator, Sequence

from cdi_async.images.chunks import KIB, MIB, Chunk, Reader
from cdi_async.images.errors import InvalidImageError
from cdi_async.images.formats.decoding import damaged, decode
from cdi_async.images.formats.sniff import compression_of
from cdi_async.images.threads import ThreadPool

HEAD_BYTES = 2 * MIB  # Enough of a file to see what it holds: more than a block of bzip2.

_MAX_NESTING = 2
_MAX_TRAILER = 64 * KIB
_MAGICS = (b"\x1f\x8b\x08", b"\xfd7zXZ\0", b"\x28\xb5\x2f\xfd", b"BZh")


def _skip_zeros(reader: Reader) -> None:
    while reader.peek(1) == b"\0":
        reader.unread(reader.read(4 * KIB).lstrip(b"\0"))


def skip_trailer(reader: Reader, magics: Sequence[bytes]) -> bool:
    """Skip padding, and a note or signature after a file's end. False if it may be more of the file, but damaged."""
    _skip_zeros(reader)
    trailer = reader.peek(_MAX_TRAILER + 1)
    for magic in magics if trailer else ():
        nearly_starts = sum(one != other for one, other in zip(trailer, magic, strict=False)) <= 1
        if magic in trailer or (nearly_starts if len(trailer) >= len(magic) else magic.startswith(trailer)):
            return False
    if len(trailer) > _MAX_TRAILER:
        return False
    reader.drain()
    return True


def members(reader: Reader, name: str, threads: ThreadPool) -> Iterator[Chunk]:
    """Decompress a file's concatenated members. Zeros may lie between them, and a short trailer after them."""
    while True:
        yield from member(name, reader, threads)
        _skip_zeros(reader)
        if compression_of(reader) != name:
            break
    # Bare deflate has no magic, by which a trailer could be told from more data.
    if (name == "deflate" and reader.peek(1)) or not skip_trailer(reader, _MAGICS):
        raise damaged(name, f"what follows byte {reader.position} is cut short or is not {name}")


def member(name: str, reader: Reader, threads: ThreadPool) -> Iterator[Chunk]:
    match name:
        case "gzip":
            from cdi_async.images.formats import gzip

            return gzip.member(reader)
        case "deflate":
            from cdi_async.images.formats import gzip

            return gzip.deflated(reader)
        case "bzip2":
            import bz2

            return decode(reader, name, bz2.BZ2Decompressor(), OSError)
        case "xz":
            from cdi_async.images.formats import xz

            return xz.stream(reader, threads)
        case _:
            from cdi_async.images.formats import zstd

            return zstd.frame(reader)


def _unpacked(name: str, reader: Reader, threads: ThreadPool) -> Reader:
    return Reader(threads.prefetch(members(reader, name, threads)))


def without_encodings(reader: Reader, encodings: Sequence[str], threads: ThreadPool) -> tuple[Reader, list[str]]:
    """Undo a Content-Encoding, and list the steps taken. It is checked, since object stores repeat any label."""
    names = []
    for name in reversed(encodings):
        if name in ("deflate", compression_of(reader)):
            names.append(name)
            reader = _unpacked(name, reader, threads)
    return reader, names


def decompressed(reader: Reader, threads: ThreadPool, outer: int = 0) -> tuple[Reader, list[str]]:
    """A reader of the decompressed content, and the compressions, outermost first. With none, the same reader.

    outer: how many compressions lie around this reader already. Each takes memory for its window.
    """
    names: list[str] = []
    while outer + len(names) <= _MAX_NESTING:
        if not (name := compression_of(reader)):
            return reader, names
        names.append(name)
        reader = _unpacked(name, reader, threads)
    raise InvalidImageError(f"The image is compressed more than {_MAX_NESTING} times over. Unpack it first.")
