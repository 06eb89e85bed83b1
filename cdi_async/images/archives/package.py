"""What an OVF package says of itself: its descriptor names the disks, and its manifest has the files' checksums."""

import posixpath
import re
from collections.abc import Iterator
from urllib.parse import unquote
from xml.etree import ElementTree

from cdi_async.images.archives.member import normalized, quoted
from cdi_async.images.checksum import Digest, algorithm_of, checksum_line
from cdi_async.images.chunks import MIB, Chunk, Reader
from cdi_async.images.content import Wanted
from cdi_async.images.errors import ChecksumError, InvalidImageError, LateManifestError
from cdi_async.images.formats import text
from cdi_async.images.threads import ThreadPool

_MAX_DOCUMENT = MIB
_MAX_NAMES = 10_000
_SMALL_FILE = 32 * MIB  # Cheap enough to hash in case a manifest follows.
_USUAL_ALGORITHMS = frozenset({"sha1", "sha256"})
_STANDARD_ALGORITHMS = _USUAL_ALGORITHMS | {"sha512"}  # It is rare, and slower than the other two together.


class _NoDoctype(ElementTree.TreeBuilder):
    def doctype(self, *_: object) -> None:
        raise ValueError("A descriptor has no DOCTYPE, whose entities could fill the memory.")


def _elements(document: bytes, tag: str) -> list[dict[str, str]]:
    """The attributes of the elements with this tag, without namespaces. An unreadable document has none."""
    try:
        root = ElementTree.fromstring(document, ElementTree.XMLParser(target=_NoDoctype()))
    except (ElementTree.ParseError, ValueError, LookupError):
        return []
    found = root.iterfind(f"*/{{*}}{tag}")
    return [{key.rpartition("}")[2]: value for key, value in element.items()} for element in found]


def _beside(document: str, name: str) -> str:
    return normalized(posixpath.join(posixpath.dirname(document), name))


def _whole_size(path: str, file: dict[str, str]) -> int:
    """Only this shows that a split file's last part is its last."""
    if not re.fullmatch(r"[0-9]{1,19}", size := file.get("size", "").strip()):
        raise InvalidImageError(
            f"The OVF package has {quoted(path)} in parts, and does not tell its size. "
            "Unpack it, and join the parts with cat."
        )
    return int(size)


class Package:
    """Watches the files of one archive, in their order. Most archives turn out to have neither document."""

    def __init__(self, wanted: Wanted, threads: ThreadPool) -> None:
        self.disks: list[str] = []  # By the descriptor.
        self.attachments: set[str] = set()  # The other files that it names, such as a CD.
        self.split_sizes: dict[str, int] = {}  # The whole sizes of the files that it says are in parts.
        self._threads, self._algorithms = threads, wanted.manifest_algorithms
        self._can_start_over = wanted.can_start_over
        self._has_descriptor = False
        self._unreadable: str | None = None
        self._expected: dict[str, dict[str, str]] = {}  # The manifest's checksums, by name and algorithm.
        self._sums: dict[str, dict[str, str] | None] = {}  # For each file seen. None: it need not be checked.

    def note(self, name: str, file: Reader) -> None:
        """Take in a file, and its content if it is the descriptor or the manifest."""
        self._sums[name] = None
        suffix = "" if posixpath.basename(name).startswith("._") else posixpath.splitext(name)[1].lower()
        if suffix == ".ovf":
            self._read_descriptor(name, file.peek(_MAX_DOCUMENT))
        elif suffix == ".mf":
            self._read_manifest(name, file.peek(_MAX_DOCUMENT + 1))
        if len(self._expected) + len(self.disks) + len(self.attachments) > _MAX_NAMES:
            raise InvalidImageError(f"The OVF package names more than {_MAX_NAMES} files. Unpack the disk first.")

    def _read_descriptor(self, name: str, document: bytes) -> None:
        self._has_descriptor = True
        disk_ids = {disk.get("fileRef") for disk in _elements(document, "Disk")}
        for file in _elements(document, "File") if disk_ids - {None} else ():
            path = _beside(name, unquote(file.get("href", "")))
            if "chunkSize" in file:
                self.split_sizes[path] = _whole_size(path, file)
            if file.get("id") not in disk_ids:
                self.attachments.add(path)
            elif path not in self.disks:
                self.disks.append(path)

    def _read_manifest(self, name: str, document: bytes) -> None:
        if len(document) > _MAX_DOCUMENT or (document and not (listing := text.decoded(document))):
            self._unreadable = name
            return
        for line in filter(str.strip, listing.rstrip("\0").splitlines() if document else ()):
            if not (entry := checksum_line(line)):
                self._unreadable = name
            elif (path := _beside(name, entry[0])) != name:
                self._expected.setdefault(path, {})[algorithm_of(entry[1])] = entry[1]

    def hashed(self, name: str, file: Reader, *, is_taken: bool, is_vmdk: bool = False) -> Iterator[Chunk]:
        """Yield a file's content, and remember the checksums that a manifest has asked for, or is likely to.

        is_taken: it is the disk, or may hold it, so a manifest's checksum must be checked. Any other file is read and
        checked only if it is small.
        """
        asked = frozenset(self._expected.get(name, ()))
        is_worth_a_guess = self._can_start_over and (file.length or 0) > _SMALL_FILE
        algorithms = asked or self._algorithms or (_USUAL_ALGORITHMS if is_worth_a_guess else _STANDARD_ALGORITHMS)
        awaits_manifest = not self._expected and (self._has_descriptor or is_vmdk)
        is_needed = is_taken and bool(asked or self._algorithms or awaits_manifest)
        pools = [self._threads.pool(1) if is_needed and self._threads.size > 1 else None for _ in algorithms]
        digests = {algorithm: Digest(algorithm, pool) for algorithm, pool in zip(algorithms, pools, strict=True)}
        for chunk in file:
            self._threads.check()
            if not is_needed and max(file.position, file.length or 0) > _SMALL_FILE:
                if not is_taken:
                    return
                digests.clear()
            for digest in digests.values():
                digest.update(chunk)
            yield chunk
        self._sums[name] = {algorithm: str(digest) for algorithm, digest in digests.items()}
        for pool in filter(None, pools):
            self._threads.release(pool)

    def check(self) -> None:
        """Compare the manifest with the files, once all have gone by."""
        if self._unreadable and self._has_descriptor:
            raise InvalidImageError(
                f"The manifest {quoted(self._unreadable)} has a line that is not a file's checksum. "
                "Get a good copy of the archive, or unpack the disk."
            )
        unchecked = None
        for name, checksums in self._expected.items():
            if name not in self._sums:
                raise InvalidImageError(
                    f"The archive lacks {quoted(name)}, which its manifest lists. Get a complete copy."
                )
            if (sums := self._sums[name]) is None:
                continue
            for algorithm, expected in checksums.items():
                if algorithm not in sums:
                    unchecked = name
                elif sums[algorithm] != expected:
                    raise ChecksumError(f"{expected} for {quoted(name)} by the archive's manifest", sums[algorithm])
        if unchecked:
            raise LateManifestError(quoted(unchecked), frozenset().union(*self._expected.values()))
