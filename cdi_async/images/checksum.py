"""Checksums in the form `sha256:<hex>`."""

import hashlib
import re
from collections.abc import Iterable, Iterator

from cdi_async.images.chunks import Chunk
from cdi_async.images.errors import ChecksumError, SettingError

HEX_DIGITS = {"md5": 32, "sha1": 40, "sha256": 64, "sha512": 128}


def parse_checksum(text: str) -> str:
    """The checksum in lower case, without surrounding space."""
    algorithm, _, digits = (part.strip() for part in text.lower().partition(":"))
    if algorithm not in HEX_DIGITS or not re.fullmatch(f"[0-9a-f]{{{HEX_DIGITS[algorithm]}}}", digits):
        raise SettingError(
            f"{text[:150]!r} is not a checksum. Write md5, sha1, sha256 or sha512, a colon and all its hex digits."
        )
    return f"{algorithm}:{digits}"


class Digest:
    """Hashes the chunks that pass through it, with the algorithm of a checksum."""

    def __init__(self, checksum: str) -> None:
        self._algorithm = checksum.partition(":")[0]
        self._hash = hashlib.new(self._algorithm, usedforsecurity=False)

    def __str__(self) -> str:
        return f"{self._algorithm}:{self._hash.hexdigest()}"

    def of(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        for chunk in chunks:
            self._hash.update(chunk)
            yield chunk


def verified(chunks: Iterable[Chunk], checksum: str, as_sent: Digest | None = None) -> Iterator[Chunk]:
    """Pass the chunks through, and raise ChecksumError at their end if they do not match.

    as_sent: the digest of the bytes before their Content-Encoding was undone. A match with either is enough.
    """
    digest = Digest(checksum)
    yield from digest.of(chunks)
    if as_sent is None:
        if str(digest) != checksum:
            raise ChecksumError(checksum, str(digest))
    elif checksum not in (str(digest), str(as_sent)):
        raise ChecksumError(checksum, f"{as_sent} as sent, and {digest} without the Content-Encoding")
