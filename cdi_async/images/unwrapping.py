"""Takes a disk image out of its compressions and archives."""

from collections.abc import Iterable

from cdi_async.images.chunks import Reader
from cdi_async.images.content import HOW_TO_CHOOSE, Content, Wanted, uncompressed
from cdi_async.images.errors import InvalidImageError
from cdi_async.images.formats import sniff
from cdi_async.images.threads import ThreadPool


def unwrapped(file: Reader, wanted: Wanted, threads: ThreadPool, secrets: Iterable[str] = ()) -> Content:
    """The disk image in a file. Read it to its end, which is where its wrappers are checked."""
    content = uncompressed(Content(file), threads)
    if sniff.archive_of(content.reader):
        from cdi_async.images.archives.search import disk_in

        return disk_in(content, wanted, threads)
    if wanted.member:
        raise InvalidImageError(
            f"The image's format is {sniff.format_of(content.reader, secrets)}, not tar, OVA or zip, so it has no "
            f"member {wanted.member[:300]!r}. Leave out {HOW_TO_CHOOSE}."
        )
    return content
