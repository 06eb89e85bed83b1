"""Finds the disk among an image's layers, from the top one down."""

import posixpath
from collections.abc import Iterator
from tarfile import TarInfo
from typing import NamedTuple

from cdi_async.images.chunks import MIB, Chunk, Reader, is_zero
from cdi_async.images.formats import compression, sniff, tar
from cdi_async.images.sources import container_disk
from cdi_async.images.sources.container_disk import Likeness

_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"
_MAX_HIDDEN = 10_000
_MAX_PLACES = 16


class Place(NamedTuple):
    """A file or directory in which to look for the disk."""

    path: str
    layer: int | None = None  # A hard link means the file in its own layer, whatever replaces that above.


_DISK_DIRECTORY = frozenset({Place("/disk")})


def _absolute(name: str) -> str:
    return posixpath.normpath("/" + name.lstrip("/"))


def _is_within(path: str, directory: str) -> bool:
    return f"{path}/".startswith(f"{directory.rstrip('/')}/")


class DiskFinder:
    """Takes the disk from the files in `places` that no higher layer has removed or replaced.

    The search continues after a find, through that layer and the later ones, so that a second disk is refused.
    With `wanted`, it takes that file whatever it looks like.
    """

    def __init__(self, wanted: str | None = None, places: frozenset[Place] = _DISK_DIRECTORY) -> None:
        self.files: dict[str, Likeness] = {}
        self.places = places
        self.linked: set[Place] = set()  # Where links lead out of `places`. Their files may have gone by already.
        self._wanted = wanted
        self._hidden: set[str] = set()  # Paths that a higher layer hides, with everything below them.
        self._layer = 0

    @property
    def has_found(self) -> bool:
        return Likeness.DISK in self.files.values()

    def _is_hidden(self, path: str) -> bool:
        while path not in self._hidden and path != "/":
            path = posixpath.dirname(path)
        return path in self._hidden

    def _is_searched(self, path: str) -> bool:
        return any(layer is None and _is_within(path, place) for place, layer in self.places)

    def _is_candidate(self, path: str) -> bool:
        return Place(path, self._layer) in self.places or (self._is_searched(path) and not self._is_hidden(path))

    def _note_link(self, path: str, entry: TarInfo) -> None:
        if entry.islnk():
            found = [Place(_absolute(entry.linkname), self._layer)] if self._is_searched(path) else []
        else:
            target = _absolute(posixpath.join(posixpath.dirname(path), entry.linkname))
            below = [place.removeprefix(path) for place, layer in self.places if not layer and _is_within(place, path)]
            found = [Place(_absolute(target + rest)) for rest in ([""] if self._is_searched(path) else below)]
        for place in found:
            if place not in self.places and not self._is_searched(place.path) and len(self.linked) < _MAX_PLACES:
                self.linked.add(place)

    def _visible_files(self, layer: Reader) -> Iterator[tuple[str, TarInfo]]:
        hides = set()  # A whiteout applies only to the layers below its own.
        # The layer's digest shows whether it is whole, and some builders write no end marker.
        for entry in tar.entries(layer, needs_end_marker=False) if layer.peek(1) else ():
            path = _absolute(entry.name)
            directory, name = posixpath.split(path)
            if name == _OPAQUE:
                path = directory
            elif name.startswith(_WHITEOUT):
                path = posixpath.join(directory, name.removeprefix(_WHITEOUT))
            elif entry.isdir():
                continue
            elif (entry.issym() or entry.islnk()) and not self._is_hidden(path):
                self._note_link(path, entry)
            elif entry.isreg() and entry.size and self._is_candidate(path):
                yield path, entry
            if any(_is_within(path, place) or _is_within(place, path) for place, _ in self.places):
                hides.add(path)
                if len(hides) + len(self._hidden) > _MAX_HIDDEN or len(self.files) > container_disk.MAX_FILES:
                    raise container_disk.too_many_files()
        self._hidden |= hides

    def _is_disk(self, path: str, file: Reader) -> bool:
        """Record a file. A second disk, in any layer, raises an error."""
        likeness = container_disk.likeness(file.peek(compression.HEAD_BYTES))
        if path in self.files:  # Of two entries with one name the later counts, but the first may be written.
            path += " (again)"
        self.files[path] = Likeness.DISK if path == self._wanted else likeness
        if self.files[path] is Likeness.DISK:
            container_disk.choose(self.files)
        return self.files[path] is Likeness.DISK

    def _disks(self, layer: Reader) -> Iterator[Reader]:
        for path, entry in self._visible_files(layer):
            if self._is_disk(path, file := Reader(tar.content(layer, entry), entry.size)):
                yield file

    def in_artifact(self, name: str, title: str | None, layer: Reader) -> Reader | None:
        """The disk, if this layer of an artifact has it. Such a layer is one file, unless it is a nameless tar."""
        head = layer.peek(MIB)
        if not title and (sniff.archive_of(layer) == "tar" or (len(head) < MIB and is_zero(head))):
            return self(layer)
        return layer if head and self._is_disk(name, layer) else None

    def __call__(self, layer: Reader) -> Reader | None:
        self._layer += 1
        disks = self._disks(layer)
        if (disk := next(disks, None)) is None:
            return None

        def then_the_rest() -> Iterator[Chunk]:
            yield from disk
            next(disks, None)

        return Reader(then_the_rest(), disk.length)
