"""A resumable upload: one stream of bytes that outlives the requests which bring them.

The converter reads the stream as it would any other, and merely waits while no request is there. So every format
resumes at any byte, and none needs a spool for that.
"""

import asyncio
import hashlib
import logging
import secrets
import time
from collections.abc import AsyncIterable, AsyncIterator
from datetime import UTC, datetime, timedelta

import anyio

from cdi_async import images
from cdi_async.images.chunks import Chunk, zeros
from cdi_async.net.https import Body, BrokenBodyError
from cdi_async.protocol import tus

log = logging.getLogger(__name__)

AWAY_SECONDS = 60.0
EXPIRY_SECONDS = 6 * 3600.0


class AbandonedError(images.ImageError):
    """A resumable upload was given up: it expired, was displaced, or its sender said so."""


async def with_zeros(records: AsyncIterable[bytes]) -> AsyncIterator[Chunk]:
    """The file's bytes from a body of `tus.SPARSE_TYPE`, which may be cut off anywhere."""
    head, data_bytes = b"", 0
    async for chunk in records:
        rest = memoryview(chunk)
        while rest:
            size = data_bytes or tus.RECORD.size - len(head)
            piece, rest = rest[:size], rest[size:]
            if data_bytes:
                data_bytes -= len(piece)
                yield piece
            elif len(head := head + piece) == tus.RECORD.size:
                (hole_bytes, data_bytes), head = tus.RECORD.unpack(head), b""
                for zero_chunk in zeros(hole_bytes):
                    yield zero_chunk
                    await anyio.lowlevel.checkpoint()  # Hashing a long hole must not keep the probes waiting.


class ResumableStream:
    def __init__(self, length: int | None) -> None:
        self.id = secrets.token_hex(16)
        self.length = length  # None until the sender knows it.
        self.offset = 0
        self.sent_bytes = 0  # Without the zeros that were left out.
        self.away = False  # The sender has been gone for `AWAY_SECONDS`.
        self._hash = hashlib.sha256()
        self._request: tuple[Body, AsyncIterable[Chunk], asyncio.Future[None]] | None = None
        self._heard = time.monotonic()
        self._abandoned = ""
        self._woken = asyncio.Event()

    @property
    def digest(self) -> str:
        """Of the bytes before `offset`."""
        return f"sha256:{self._hash.hexdigest()}"

    @property
    def is_receiving(self) -> bool:
        return self._request is not None

    @property
    def is_whole(self) -> bool:
        return self.offset == self.length

    @property
    def expires(self) -> datetime:
        return datetime.now(UTC) + timedelta(seconds=EXPIRY_SECONDS - (time.monotonic() - self._heard))

    def append(self, body: Body, *, sparse: bool) -> asyncio.Future[None]:
        """Go on with this request's bytes. The future is done when all that came have been taken."""
        chunks, taken = self._counted(body), asyncio.get_running_loop().create_future()
        self._request = body, with_zeros(chunks) if sparse else chunks, taken
        self._woken.set()
        return taken

    def displace_request(self, silent_seconds: float) -> None:
        if self._request:
            self._request[0].displace(silent_seconds)

    def displace(self, silent_seconds: float) -> None:
        """Give the whole upload up for another one, if its sender has been silent for that long."""
        self.displace_request(silent_seconds)
        if not (self._request or self.is_whole) and time.monotonic() - self._heard >= silent_seconds:
            self.abandon("Another upload took the place of one that was silent")

    def abandon(self, cause: str) -> None:
        self._abandoned = self._abandoned or cause
        self.displace_request(0)
        self._woken.set()

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        while not self.is_whole or self._request:
            chunks, taken = await self._next_request()
            try:
                async for chunk in chunks:
                    self._take(chunk)
                    yield chunk
            except BrokenBodyError as error:
                log.info("A request broke off: %s", error, extra={"offset": self.offset})
            self._raise_if_abandoned()
            self._request = None
            taken.set_result(None)

    def _take(self, chunk: Chunk) -> None:
        self._raise_if_abandoned()
        if self.length is not None and self.offset + len(chunk) > self.length:
            raise images.SettingError(f"More bytes came than the {self.length} that {tus.LENGTH} had announced.")
        self._hash.update(chunk)
        self.offset += len(chunk)
        self._heard = time.monotonic()

    async def _counted(self, body: Body) -> AsyncIterator[bytes]:
        async for chunk in body:
            self.sent_bytes += len(chunk)
            yield chunk

    def _raise_if_abandoned(self) -> None:
        if self._abandoned:
            raise AbandonedError(f"{self._abandoned}, after {self.offset} bytes. Send the image again from its start.")

    async def _next_request(self) -> tuple[AsyncIterable[Chunk], asyncio.Future[None]]:
        if not await self._is_woken_within(AWAY_SECONDS):
            self.away = True
            # These first words show in `cdi-async explain`, and tell the controller that the pod may be replaced.
            log.warning(
                "The upload failed: its sender left after %d bytes, and may continue it until %s",
                self.offset,
                f"{self.expires:%Y-%m-%d %H:%M} UTC",
            )
            if not await self._is_woken_within(EXPIRY_SECONDS):
                self.abandon(f"The upload expired when nothing had come for {EXPIRY_SECONDS / 3600:g} hours")
        self._raise_if_abandoned()
        self.away = False
        assert self._request
        return self._request[1:]

    async def _is_woken_within(self, silent_seconds: float) -> bool:
        with anyio.move_on_after(self._heard + silent_seconds - time.monotonic()):
            while not (self._request or self._abandoned):
                self._woken.clear()
                await self._woken.wait()
        return bool(self._request or self._abandoned)
