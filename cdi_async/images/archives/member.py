"""A file in an archive, and the rules for its name."""

import posixpath
import unicodedata
from collections.abc import Iterator, Sequence

import msgspec

from cdi_async.images.chunks import Reader
from cdi_async.images.formats import tar

_LISTED_NAMES = 50


class Member(msgspec.Struct, frozen=True, kw_only=True):
    """An archive's entry. Read as much of `content` as is needed before asking for the next entry."""

    name: str
    content: Reader | None  # None for a directory, a link or the like.
    offset: int | None = None  # Where the content lies in the archive, if it lies there as it is.
    hole_bytes: int = 0  # What a sparse file adds to the bytes that are stored.
    is_packed: bool = False
    compressions: tuple[str, ...] = ()  # The entry's own, if it has a window large enough to count against the limit.


def tar_members(reader: Reader) -> Iterator[Member]:
    for entry in tar.entries(reader):
        yield Member(
            name=entry.name,
            content=Reader(tar.content(reader, entry), entry.size) if entry.isreg() else None,
            offset=None if entry.issparse() else reader.position,
            hole_bytes=entry.size - tar.stored_bytes(entry),
        )


def normalized(name: str) -> str:
    """A name in one spelling, however Windows, macOS or `tar -C dir .` wrote it."""
    return posixpath.normpath(unicodedata.normalize("NFC", name).replace("\\", "/").lstrip("/"))


def quoted(name: str) -> str:
    return repr(name[:300])


def listed(names: Sequence[str]) -> str:
    more = len(names) - _LISTED_NAMES
    return ", ".join(map(quoted, names[:_LISTED_NAMES])) + (f" and {more} more" if more > 0 else "")
