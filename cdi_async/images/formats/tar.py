"""Reads tar archives front to back, and unpacks them."""

import tarfile
from collections.abc import Iterator
from typing import IO, cast

from cdi_async.images.chunks import MIB, Chunk, Reader, is_zero, zeros
from cdi_async.images.errors import InvalidImageError, TruncatedError
from cdi_async.images.targets.directory import Tree

_WHAT = "tar archive"
_MAX_HEADER_BYTES = 4 * MIB  # With long names, extended attributes and the map of a sparse file.
_MAX_GLOBAL_FIELDS = 1000
_MAX_NAME = 4096  # Linux's PATH_MAX.
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_ENDLESS_NUMBER = b"0" * 256  # Before Python 3.11.10, tarfile takes quadratic time over one.


def _damaged(cause: object) -> InvalidImageError:
    return InvalidImageError(f"The content is not a tar archive, or a damaged one ({cause}).")


class _Headers:
    """The file object for `tarfile`, which alone would read headers of any size and take a damaged one for the end."""

    def __init__(self, reader: Reader) -> None:
        self.allowance = _MAX_HEADER_BYTES
        self.last = b""
        self._reader = reader

    def read(self, size: int) -> bytes:
        self.allowance -= size
        if size < 0 or self.allowance < 0:
            raise _damaged(f"an entry's header is over {_MAX_HEADER_BYTES // MIB} MiB")
        self.last = self._reader.read(size)
        if size > tarfile.BLOCKSIZE and _ENDLESS_NUMBER in self.last.translate(_DIGITS_AS_ZEROS):
            raise _damaged("a header is out of range")
        return self.last

    def tell(self) -> int:
        return self._reader.position

    def seek(self, offset: int) -> None:
        if offset < self.tell():
            raise _damaged("entries overlap")
        self._reader.skip(offset - self.tell(), _WHAT)


def stored_bytes(entry: tarfile.TarInfo) -> int:
    ranges = cast(list[tuple[int, int]] | None, entry.sparse)
    return entry.size if ranges is None else sum(size for _, size in ranges)


def _correct_sparse(archive: tarfile.TarFile, entry: tarfile.TarInfo) -> None:
    """Fix a sparse entry of 8 GiB or more, whose extra `size` record `tarfile` mistakes for the file's size."""
    fields = entry.pax_headers
    real_size = fields.get("GNU.sparse.realsize") or fields.get("GNU.sparse.size")
    if entry.sparse is None or not real_size:
        return
    entry.name, entry.size = fields.get("GNU.sparse.name", entry.name), int(real_size)
    if "size" in fields:
        stored = stored_bytes(entry)
        archive.offset = entry.offset_data + stored + -stored % tarfile.BLOCKSIZE


def entries(reader: Reader, *, needs_end_marker: bool = True) -> Iterator[tarfile.TarInfo]:
    """Each entry, with the reader at its data."""
    headers = _Headers(reader)
    try:
        archive = tarfile.TarFile(fileobj=cast(IO[bytes], headers))
        while entry := archive.next():
            vars(archive)["members"].clear()  # It would remember them all.
            _correct_sparse(archive, entry)
            if len(name := max(entry.name, entry.linkname, key=len)) > _MAX_NAME:
                raise InvalidImageError(
                    f"The archive has a name of over {_MAX_NAME} characters, which starts {name[:50]!r}. Shorten it."
                )
            if entry.size < 0 or len(archive.pax_headers) > _MAX_GLOBAL_FIELDS:
                raise _damaged("a header is out of range")
            yield entry
            headers.allowance = _MAX_HEADER_BYTES
    except (tarfile.TarError, ValueError, IndexError, RecursionError) as error:
        if len(headers.last) < tarfile.BLOCKSIZE < reader.position:
            raise TruncatedError(_WHAT) from error
        raise _damaged(error) from error
    if not is_zero(headers.last):
        raise TruncatedError(_WHAT) if len(headers.last) < tarfile.BLOCKSIZE else _damaged("a header is unreadable")
    if needs_end_marker and len(headers.last) < tarfile.BLOCKSIZE:
        raise TruncatedError(_WHAT)
    if not all(map(is_zero, reader)):
        raise InvalidImageError(
            "The tar archive has data after its end marker, so it is damaged or several archives in a row. "
            "Pack the files into one archive."
        )


def _pieces(reader: Reader, entry: tarfile.TarInfo) -> Iterator[tuple[int, Chunk]]:
    """An entry's data with its offsets, in order. A sparse entry has gaps."""
    ranges = cast(list[tuple[int, int]] | None, entry.sparse)
    position = 0
    for offset, size in [(0, entry.size)] if ranges is None else ranges:
        if not size:
            continue
        if not position <= offset < offset + size <= entry.size:
            raise _damaged("the map of a sparse file is out of order")
        position = offset
        for piece in reader.pieces(size, _WHAT):
            yield position, piece
            position += len(piece)


def content(reader: Reader, entry: tarfile.TarInfo) -> Iterator[Chunk]:
    position = 0
    for offset, piece in _pieces(reader, entry):
        yield from zeros(offset - position)
        yield piece
        position = offset + len(piece)
    yield from zeros(entry.size - position)


def unpack(reader: Reader, tree: Tree) -> None:
    for entry in entries(reader):
        if entry.isdir():
            tree.add_directory(entry.name, entry.mode)
        elif entry.isreg():
            tree.add_file(entry.name, entry.mode, entry.mtime, entry.size, _pieces(reader, entry))
        elif entry.issym():
            tree.add_symlink(entry.name, entry.linkname)
        elif entry.islnk():
            tree.add_hard_link(entry.name, entry.linkname)
        elif entry.isfifo():
            tree.add_fifo(entry.name, entry.mode)
        elif entry.type != b"V":  # A volume's label.
            raise InvalidImageError(
                f"The archive entry {entry.name[:200]!r} is a device or another special file. Remove it."
            )
