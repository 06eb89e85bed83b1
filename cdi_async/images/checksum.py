"""Checksums in the form `sha256:<hex>`."""

import hashlib
import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future

from cdi_async.images.chunks import CHUNK, Chunk
from cdi_async.images.errors import ChecksumError, SettingError

HEX_DIGITS = {"md5": 32, "sha1": 40, "sha256": 64, "sha512": 128}
_ALGORITHMS = {digits: name for name, digits in HEX_DIGITS.items()}
_GNU_LINE = re.compile(r"\\?(?P<digits>[0-9a-fA-F]+)[ \t]+\*?(?P<name>.+)")
_BSD_LINE = re.compile(r"(?P<algorithm>[\w-]+)[ \t]*\((?P<name>.+)\)[ \t]*=[ \t]*(?P<digits>[0-9a-fA-F]+)")
_MAX_LINE = 5000
_BATCH_CHUNKS = 256
_BATCHES_BEHIND = 3


def parse_checksum(text: str) -> str:
    """The checksum in lower case, without surrounding space."""
    algorithm, _, digits = (part.strip() for part in text.lower().partition(":"))
    if algorithm not in HEX_DIGITS or not re.fullmatch(f"[0-9a-f]{{{HEX_DIGITS[algorithm]}}}", digits):
        raise SettingError(
            f"{text[:150]!r} is not a checksum. Write md5, sha1, sha256 or sha512, a colon and all its hex digits."
        )
    return f"{algorithm}:{digits}"


def checksum_line(line: str) -> tuple[str, str] | None:
    """The file's name and checksum in a line of SHA256SUMS or of an OVF manifest. None for any other line."""
    line = line.strip()
    entry = (_BSD_LINE.fullmatch(line) or _GNU_LINE.fullmatch(line)) if len(line) <= _MAX_LINE else None
    if not entry or not (algorithm := _ALGORITHMS.get(len(entry["digits"]))):
        return None
    if entry.groupdict().get("algorithm", algorithm).lower().replace("sha2-", "sha").replace("-", "") != algorithm:
        return None
    return entry["name"], f"{algorithm}:{entry['digits'].lower()}"


class Digest:
    """Hashes the chunks that pass through it, with the algorithm of a checksum.

    With a `pool`, which must have one thread, the hashing happens there, at most a few MiB behind.
    """

    def __init__(self, checksum: str, pool: Executor | None = None) -> None:
        self._algorithm = algorithm_of(checksum)
        self._hash = hashlib.new(self._algorithm, usedforsecurity=False)
        self._pool = pool
        self._batch: list[Chunk] = []
        self._batch_bytes = 0
        self._behind: deque[Future[None]] = deque()

    def __str__(self) -> str:
        self._hand_over(leave=0)
        return f"{self._algorithm}:{self._hash.hexdigest()}"

    def _hash_all(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            self._hash.update(chunk)

    def _hand_over(self, leave: int) -> None:
        if self._pool and self._batch:
            self._behind.append(self._pool.submit(self._hash_all, self._batch))
            self._batch, self._batch_bytes = [], 0
        while len(self._behind) > leave:
            self._behind.popleft().result()

    def update(self, chunk: Chunk) -> None:
        if not self._pool:
            self._hash.update(chunk)
            return
        self._batch.append(chunk)
        self._batch_bytes += len(chunk)
        if self._batch_bytes >= CHUNK or len(self._batch) == _BATCH_CHUNKS:
            self._hand_over(leave=_BATCHES_BEHIND)

    def of(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        for chunk in chunks:
            self.update(chunk)
            yield chunk
        self._hand_over(leave=0)


def algorithm_of(checksum: str) -> str:
    return checksum.partition(":")[0]


def verified(
    chunks: Iterable[Chunk], checksum: str, as_sent: Digest | None = None, pool: Executor | None = None
) -> Iterator[Chunk]:
    """Pass the chunks through, and raise ChecksumError at their end if they do not match.

    as_sent: the digest of the bytes before their Content-Encoding was undone. A match with either is enough.
    """
    digest = Digest(checksum, pool)
    yield from digest.of(chunks)
    if as_sent is None:
        if str(digest) != checksum:
            raise ChecksumError(checksum, str(digest))
    elif checksum not in (str(digest), str(as_sent)):
        raise ChecksumError(checksum, f"{as_sent} as sent, and {digest} without the Content-Encoding")
