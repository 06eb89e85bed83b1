"""Chooses the disk among an archive's files.

The first disk is handed out as it arrives. The search goes on when its last byte has been read, so a second disk or a
wrong checksum is raised to whoever reads it, before the target is finished.
"""

from collections.abc import Iterator

import msgspec

from cdi_async.images.archives.member import Member, listed, normalized, quoted, tar_members
from cdi_async.images.archives.package import Package
from cdi_async.images.archives.roles import Look, Role, look_at
from cdi_async.images.archives.split_files import joined
from cdi_async.images.chunks import Chunk, Reader
from cdi_async.images.content import HOW_TO_CHOOSE, Content, Wanted, uncompressed
from cdi_async.images.errors import InvalidImageError, NotADiskError, TooLargeError
from cdi_async.images.formats import sniff
from cdi_async.images.threads import ThreadPool

MAX_DEPTH = 2  # Such as an OVA in a zip.
MAX_ENTRIES = 10_000
_MAX_NAME_CHARACTERS = 2_000_000  # Of all names together.


def _several(disks: list[str]) -> InvalidImageError:
    return InvalidImageError(f"The archive has more than one disk: {listed(disks)}. Choose one with {HOW_TO_CHOOSE}.")


def _path(archive: Content, name: str) -> str:
    return f"{archive.member}/{name}" if archive.member else name


class _Search:
    def __init__(self, wanted: Wanted, threads: ThreadPool) -> None:
        self._wanted, self._threads = wanted, threads
        self._member = normalized(wanted.member) if wanted.member else None
        self._chosen: list[str] = []
        self._other_disks: list[str] = []
        self._other_files: list[str] = []
        self._unopened: list[str] = []  # Why a file that may hold a disk was passed over.
        self._entries = self._name_characters = self._hole_bytes = 0

    def run(self, archive: Content) -> Iterator[Content]:
        """Yield one disk. It must be read to its end before this is resumed."""
        yield from self._search(archive, depth=1)
        if not self._chosen:
            raise self._nothing_found()
        if len(set(self._chosen)) < len(self._chosen):
            raise InvalidImageError(
                f"The archive has more than one disk of the same name: {listed(self._chosen)}. Unpack the one you want."
            )
        if len(self._chosen) > 1:
            raise _several(self._chosen)

    def _search(self, archive: Content, depth: int) -> Iterator[Content]:
        if sniff.archive_of(archive.reader) == "zip":
            from cdi_async.images.archives.zip_reader import zip_members

            members = zip_members(archive.reader, self._threads)
        else:
            members = tar_members(archive.reader)
        package = Package(self._wanted, self._threads)
        for member in joined(map(self._counted, members), package):
            if member.content:
                yield from self._visit(archive, package, member, member.content, depth)
            if self._entries == 1 and len(package.disks) > 1 and not self._member:
                raise _several(package.disks)  # An OVA starts with its descriptor, which spares the download.
        attached = {_path(archive, name) for name in package.attachments}  # The descriptor may have come after them.
        self._chosen[1:] = [path for path in self._chosen[1:] if self._member or path not in attached]
        if len(self._chosen) == 1:
            package.check()

    def _counted(self, member: Member) -> Member:
        self._threads.check()
        self._entries += 1
        self._name_characters += len(member.name)
        if self._entries > MAX_ENTRIES or self._name_characters > _MAX_NAME_CHARACTERS:
            raise NotADiskError(
                f"The archive has more than {MAX_ENTRIES} entries, or very long names, so it is not searched for a "
                f"disk. Unpack the disk first. {sniff.AS_FILES}"
            )
        return member

    def _visit(self, archive: Content, package: Package, member: Member, file: Reader, depth: int) -> Iterator[Content]:
        name = normalized(member.name)
        path = _path(archive, name)
        package.note(name, file)
        look = look_at(name, file)
        if name in package.attachments:
            look = look._replace(role=Role.OTHER)
        elif name in package.disks and look.role is Role.OTHER:
            look = look._replace(role=Role.DISK)
        if not self._takes(archive.member, path, look, depth):
            if not member.hole_bytes:
                Reader(package.hashed(name, file, is_taken=False)).drain()
            return
        self._limit_holes(member, file, look)
        chunks = package.hashed(name, file, is_taken=True, is_vmdk=look.format == "vmdk")
        stored = Reader(self._threads.prefetch(chunks) if member.is_packed else chunks, file.length)
        offset = None if archive.offset is None or member.offset is None else archive.offset + member.offset
        content = uncompressed(Content(stored, archive.compressions + member.compressions, path, offset), self._threads)
        if look.role is Role.ARCHIVE:
            yield from self._search(content, depth + 1)
        else:
            yield content
        stored.drain()

    def _takes(self, archive: str, path: str, look: Look, depth: int) -> bool:
        """Record a file, and say whether to read it: as the disk, or as an archive to search."""
        if look.role is Role.ARCHIVE:
            if depth == MAX_DEPTH:
                self._unopened.append(f"{quoted(path)} is an archive more than {MAX_DEPTH} deep. Unpack the outer one.")
            elif not self._member or f"{self._member}/".startswith(f"{path}/"):
                return True
            else:
                self._other_disks.append(path)
        elif path == self._member or (look.role is Role.DISK and self._member in (None, archive)):
            self._chosen.append(path)
            return len(self._chosen) == 1
        elif look.role is Role.DISK:
            self._other_disks.append(path)
            return False
        elif look.format not in ("text", "data"):
            self._unopened.append(f"The format of {quoted(path)} is {look.format}.")
        self._other_files.append(path)
        return False

    def _limit_holes(self, member: Member, file: Reader, look: Look) -> None:
        """Refuse holes that no disk of the target's size has, since reading past them takes time."""
        self._hole_bytes += member.hole_bytes
        if self._hole_bytes > 2 * self._wanted.room:
            raise TooLargeError(file.length or 0, self._wanted.room, exact=look.format == "raw")

    def _nothing_found(self) -> InvalidImageError:
        files = f"Its files are {listed(self._other_files)}." if self._other_files else "It has no files."
        if self._member:
            has = f"Choose among these: {listed(self._other_disks)}." if self._other_disks else files
            cause = f"The archive has no disk named {quoted(self._member)}. {has}"
            return NotADiskError(" ".join((cause, *(each for each in self._unopened[:3] if not self._other_disks))))
        remedy = f"If one of them is the disk, name it with {HOW_TO_CHOOSE}." if self._other_files else ""
        parts = ("The archive has no disk.", files, *self._unopened[:3], remedy, sniff.AS_FILES, sniff.AS_IT_IS)
        return NotADiskError(" ".join(filter(None, parts)))


def disk_in(archive: Content, wanted: Wanted, threads: ThreadPool) -> Content:
    """The archive's disk, whose reader ends only after the rest of the archive has been read and found in order."""
    search = _Search(wanted, threads).run(archive)
    disk = next(search)

    def then_the_rest() -> Iterator[Chunk]:
        yield from disk.reader
        next(search, None)

    return msgspec.structs.replace(disk, reader=Reader(then_the_rest(), disk.reader.length))
