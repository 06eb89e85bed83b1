"""Finds the disk among an image's layers, from the top one down."""

import posixpath
from collections.abc import Iterator
from tarfile import TarInfo

from cdi_async.images.chunks import Chunk, Reader
from cdi_async.images.formats import tar
from cdi_async.images.sources import container_disk
from cdi_async.images.sources.container_disk import Likeness

_DIRECTORY = "/disk"
_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"
_MAX_HIDDEN = 10_000


class DiskFinder:
    """Takes the disk from the files under /disk that no higher layer has removed or replaced.

    The search continues after a find, through that layer and the later ones, so that a second disk is refused.
    With `wanted`, it takes that file whatever it looks like.
    """

    def __init__(self, wanted: str | None = None) -> None:
        self.files: dict[str, Likeness] = {}
        self._wanted = wanted
        self._hidden: set[str] = set()  # Paths that a higher layer hides, with everything below them.

    @property
    def has_found(self) -> bool:
        return Likeness.DISK in self.files.values()

    def _is_hidden(self, path: str) -> bool:
        while path not in self._hidden and path != "/":
            path = posixpath.dirname(path)
        return path in self._hidden

    def _visible_files(self, layer: Reader) -> Iterator[tuple[str, TarInfo]]:
        hides = set()  # A whiteout applies only to the layers below its own.
        # The layer's digest shows whether it is whole, and some builders write no end marker.
        for entry in tar.entries(layer, needs_end_marker=False) if layer.peek(1) else ():
            path = posixpath.normpath("/" + entry.name.lstrip("/"))
            directory, name = posixpath.split(path)
            if name == _OPAQUE:
                path = directory
            elif name.startswith(_WHITEOUT):
                path = posixpath.join(directory, name.removeprefix(_WHITEOUT))
            elif entry.isdir():
                continue
            elif entry.isreg() and entry.size and path.startswith(f"{_DIRECTORY}/") and not self._is_hidden(path):
                yield path, entry
            if path in ("/", _DIRECTORY) or path.startswith(f"{_DIRECTORY}/"):
                hides.add(path)
                if len(hides) + len(self._hidden) > _MAX_HIDDEN or len(self.files) > container_disk.MAX_FILES:
                    raise container_disk.too_many_files()
        self._hidden |= hides

    def _disks(self, layer: Reader) -> Iterator[Reader]:
        """Yield the disk if it is in this layer. A second one, in any layer, raises an error."""
        for path, entry in self._visible_files(layer):
            file = Reader(tar.content(layer, entry), entry.size)
            likeness = container_disk.likeness(file.peek(container_disk.HEAD_BYTES))
            if path in self.files:  # Of two entries with one name the later counts, but the first may be written.
                path += " (again)"
            self.files[path] = Likeness.DISK if path == self._wanted else likeness
            if self.files[path] is Likeness.DISK:
                container_disk.choose(self.files)
                yield file

    def __call__(self, layer: Reader) -> Reader | None:
        disks = self._disks(layer)
        if (disk := next(disks, None)) is None:
            return None

        def then_the_rest() -> Iterator[Chunk]:
            yield from disk
            next(disks, None)

        return Reader(then_the_rest(), disk.length)
