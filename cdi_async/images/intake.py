"""A stream's bytes as they arrive: checked against its checksums, hashed, and without their Content-Encoding."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from cdi_async.images.checksum import Digest, algorithm_of, verified
from cdi_async.images.chunks import Chunk, Reader
from cdi_async.images.formats.compression import without_encodings
from cdi_async.images.sources.base import Stream
from cdi_async.images.threads import ThreadPool


class Intake:
    def __init__(self, stream: Stream, checksum: str | None, threads: ThreadPool, *, wants_digest: bool) -> None:
        self._stream, self._threads = stream, threads
        self.checksums = [each for each in (checksum, stream.checksum) if each]
        # A SHA-256 checksum that has been verified is the digest.
        self._known = stream.digest or next((each for each in self.checksums if algorithm_of(each) == "sha256"), "")
        # Not one of `threads`, since a failed import may hash on after those have ended, to explain its failure.
        self._pool = ThreadPoolExecutor(1, "hash") if threads.size > 1 else None
        self._digest = Digest("sha256", self._pool) if wants_digest and not self._known else None

    @property
    def needs_every_byte(self) -> bool:
        return bool(self.checksums or self._digest)

    @property
    def digest(self) -> str:
        """It is right only once the readers have been read to their ends."""
        return self._known or str(self._digest or "")

    def open(self, chunks: Iterable[Chunk]) -> tuple[Reader, Reader, list[str]]:
        """Readers of the bytes as sent and as decoded, and the encodings between. A checksum may match either."""
        if self._digest:
            chunks = self._digest.of(chunks)
        if not self._stream.encodings:
            for checksum in self.checksums:
                chunks = verified(chunks, checksum, pool=self._pool)
            reader = Reader(chunks, self._stream.length)
            return reader, reader, []
        as_sent = {checksum: Digest(checksum, self._pool) for checksum in self.checksums}
        for digest in as_sent.values():
            chunks = digest.of(chunks)
        sent = Reader(chunks, self._stream.length)
        decoded, encodings = without_encodings(sent, self._stream.encodings, self._threads)
        chunks = decoded
        for checksum, digest in as_sent.items():
            chunks = verified(chunks, checksum, digest, self._pool)
        return sent, Reader(chunks, decoded.length), encodings

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()
