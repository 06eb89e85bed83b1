"""What lies inside a file's compressions and archives, and what is wanted from there."""

import msgspec

from cdi_async.images.chunks import Reader
from cdi_async.images.formats.compression import decompressed
from cdi_async.images.threads import ThreadPool

HOW_TO_CHOOSE = "--member, or the annotation cdi.kubevirt.io/storage.import.member"


class Content(msgspec.Struct, frozen=True):
    """Bytes from inside a file, and the way to them."""

    reader: Reader
    compressions: tuple[str, ...] = ()  # Outermost first.
    member: str = ""  # Its name in an archive, after the names of the archives within that.
    offset: int | None = 0  # Where these bytes lie in the file, if they lie there as they are.


class Wanted(msgspec.Struct, frozen=True, kw_only=True):
    """What to look for in an archive."""

    member: str | None = None
    room: int  # For the disk.
    manifest_algorithms: frozenset[str] = frozenset()  # From a LateManifestError.
    can_start_over: bool = False  # After such an error.


def uncompressed(content: Content, threads: ThreadPool) -> Content:
    reader, names = decompressed(content.reader, threads, len(content.compressions))
    return Content(reader, (*content.compressions, *names), content.member, None) if names else content
