"""Undoes gzip, bzip2, xz and zstd in chunks of bounded size, whatever the ratio."""

from collections.abc import Callable, Iterator, Sequence

from cdi_async.images.chunks import KIB, Chunk, Reader
from cdi_async.images.errors import InvalidImageError
from cdi_async.images.formats.decoding import damaged, decode
from cdi_async.images.formats.sniff import compression_of
from cdi_async.images.threads import ThreadPool

_MAX_NESTING = 2


def members(reader: Reader, name: str, member: Callable[[], Iterator[Chunk]]) -> Iterator[Chunk]:
    """Decompress a file's concatenated members. Only zeros may lie between and after them."""
    while True:
        yield from member()
        while reader.peek(1) == b"\0":
            reader.unread(reader.read(4 * KIB).lstrip(b"\0"))
        if not reader.peek(1):
            return
        if compression_of(reader) != name:
            raise damaged(name, f"what follows byte {reader.position} is cut short or is not {name}")


def _member(name: str, reader: Reader, threads: ThreadPool) -> Iterator[Chunk]:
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
    return Reader(threads.prefetch(members(reader, name, lambda: _member(name, reader, threads))))


def without_encodings(reader: Reader, encodings: Sequence[str], threads: ThreadPool) -> tuple[Reader, list[str]]:
    """Undo a Content-Encoding, and list the steps taken. It is checked, since object stores repeat any label."""
    names = []
    for name in reversed(encodings):
        if name in ("deflate", compression_of(reader)):
            names.append(name)
            reader = _unpacked(name, reader, threads)
    return reader, names


def decompressed(reader: Reader, threads: ThreadPool) -> tuple[Reader, list[str]]:
    """A reader of the decompressed content, and the compressions, outermost first. With none, the same reader."""
    names: list[str] = []
    while name := compression_of(reader):
        if len(names) == _MAX_NESTING:
            raise InvalidImageError(f"The image is compressed more than {_MAX_NESTING} times over. Unpack it first.")
        names.append(name)
        reader = _unpacked(name, reader, threads)
    return reader, names
