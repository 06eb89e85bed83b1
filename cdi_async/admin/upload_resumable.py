"""Sends an image by tus and without its zeros, going on from whatever the upload pod already has of it."""

import hashlib
from collections.abc import AsyncIterator, Callable, Mapping
from typing import NamedTuple

from cdi_async.admin.upload_image import Image
from cdi_async.admin.upload_requests import Answer, InterruptionError, ProxyClient
from cdi_async.errors import UserError
from cdi_async.images.chunks import KIB, MIB, Chunk, data_runs
from cdi_async.protocol import sizes, tus
from cdi_async.protocol.routes import RESUMABLE_PATH
from cdi_async.storage.requests import count

STALL_SECONDS = 30.0

_STARTS = 5
_ZERO_BLOCK = 4 * KIB
_LONGEST_HOLE = 64 * MIB  # In one record.
_SMALLEST_REQUEST = 64 * KIB
_LOSS_SHARE = 10  # A cut should cost no more than one part in so many of what was sent since the one before.


class NotResumableError(Exception):
    """The proxy or the pod does not know tus."""


class _State(NamedTuple):
    """The upload, as its pod describes it."""

    path: str
    offset: int
    length: int | None

    @classmethod
    def of(cls, answer: Answer) -> "_State":
        upload_id, length = answer.headers.get("Location", "").rpartition("/")[2], answer.headers.get(tus.LENGTH)
        return cls(f"{RESUMABLE_PATH}/{upload_id}", count(answer.headers.get(tus.OFFSET)), count(length) or None)


class RequestSize:
    """How much to send in one request. Few and large ones are fastest, but a cut loses what buffers hold of one."""

    def __init__(self, most: int) -> None:
        self._most = self._wanted = most
        self._since_cut = 0

    @property
    def current(self) -> int:
        return max(_SMALLEST_REQUEST, min(self._most, self._wanted))

    def sent(self, size: int) -> None:
        self._since_cut += size
        self._wanted = max(self._wanted, self._since_cut // _LOSS_SHARE)

    def cut(self, lost: int) -> None:
        if lost > (share := self._since_cut // _LOSS_SHARE):
            self._wanted = share
        self._since_cut = 0

    def refused(self, size: int) -> bool:
        """A request of this size was too large for something on the way. False if no smaller one is worth trying."""
        tried = self.current
        self._most = min(tried, size) // 2
        return self.current < tried


async def without_zeros(chunks: AsyncIterator[Chunk], offset: int) -> AsyncIterator[bytes]:
    """A body of `tus.SPARSE_TYPE` for the chunks that start at `offset`."""
    told = offset
    async for chunk in chunks:
        view = memoryview(chunk)
        records: list[Chunk] = []
        for start, end in data_runs(view, offset, _ZERO_BLOCK):
            records += tus.RECORD.pack(offset + start - told, end - start), view[start:end]
            told = offset + end
        offset += len(view)
        if offset - told >= _LONGEST_HOLE:
            records.append(tus.RECORD.pack(offset - told, 0))
            told = offset
        if records:
            yield b"".join(records)
    if told < offset:
        yield tus.RECORD.pack(offset - told, 0)


class ResumableSender:
    def __init__(
        self,
        proxy: ProxyClient,
        image: Image,
        metadata: Mapping[str, str],
        say: Callable[[str], None],
        show: Callable[[int], None],
    ) -> None:
        self._proxy, self._image, self._metadata, self._say, self._show = proxy, image, dict(metadata), say, show
        self._size = RequestSize(image.request_bytes)
        self._starts, self._knows_tus = 0, False
        self._read_to = self._request_bytes = 0  # Of the latest request: where in the image it got to, and its size.
        self.state: _State | None = None

    async def send(self) -> None:
        """Send what the pod lacks. After an `InterruptionError`, call it again."""
        if "start" not in self._metadata:  # It spares reading a pipe far to find that it holds another image.
            self._metadata["start"] = hashlib.sha256(await self._image.head()).hexdigest()
        self.state = await self._find() or await self._create()
        while self.state.offset != self.state.length:
            self.state = await self._append(self.state)
        self._show(self.state.offset)

    async def _request(
        self, method: str, path: str, headers: Mapping[str, str], body: AsyncIterator[bytes] | None = None
    ) -> Answer:
        headers = {tus.RESUMABLE: tus.VERSION, **headers}
        answer = await self._proxy.request(method, path, headers, body, stall_seconds=STALL_SECONDS)
        is_tus = tus.RESUMABLE in answer.headers
        self._knows_tus |= is_tus
        if answer.status == 501 or not (self._knows_tus or answer.status >= 500 or answer.is_retryable):
            raise NotResumableError
        # A bad image gets a 4xx. A 404 without the header is an Ingress's that is reloading, or an older replica's.
        if answer.status >= 500 or (answer.status == 404 and not is_tus):
            raise answer.interruption
        return answer

    async def _find(self) -> _State | None:
        """The upload to continue: ours, or at first that of an earlier run. It must hold exactly this image's start."""
        answer = await self._request("GET", self.state.path if self.state else RESUMABLE_PATH, {})
        if answer.status not in (200, 204, 404, 410):
            raise self._proxy.refusal(answer)
        if answer.status != 200:
            if self.state:
                self._say(f"Starting over: {answer.text}")
            return None
        found, image = _State.of(answer), self._image
        if answer.headers.get(tus.METADATA) != tus.encode_metadata(self._metadata):
            return None
        if found.length not in (None, image.length):
            return None
        if await image.digest(found.offset) != answer.headers.get(tus.DIGEST):
            if image.earliest:  # This run is lost, but the next need not be.
                await self._request("DELETE", found.path, {})
            self._say("Starting over: the unfinished upload is not of this image.")
            return None
        if self.state:
            self._size.cut(lost=min(self._request_bytes, self._read_to - found.offset))
        elif found.offset:
            self._say(f"Continuing an earlier upload of this image, after {sizes.readable(found.offset)}.")
        self._request_bytes = 0
        return found

    async def _create(self) -> _State:
        await self._image.read(0, 1)  # A pipe may be past its start.
        if self._starts == _STARTS:
            raise UserError(f"The upload was started {_STARTS} times, and lost each time. Run the command again.")
        length = self._image.length
        headers = {tus.DEFER_LENGTH: "1"} if length is None else {tus.LENGTH: str(length)}
        self.state = None
        answer = await self._request(
            "POST", RESUMABLE_PATH, headers | {tus.METADATA: tus.encode_metadata(self._metadata)}
        )
        if answer.status != 201:
            raise self._proxy.refusal(answer)
        self._starts += 1
        return _State.of(answer)

    async def _append(self, state: _State) -> _State:
        await self._image.read(state.offset, 1)  # Let a slow pipe keep no request waiting.
        headers = {tus.OFFSET: str(state.offset), "Content-Type": tus.SPARSE_TYPE}
        if state.length is None and self._image.length is not None:
            headers[tus.LENGTH] = str(self._image.length)
        self._read_to, self._request_bytes = state.offset, 0
        answer = await self._request("PATCH", state.path, headers, self._body(state.offset))
        if answer.status in (404, 410):
            raise InterruptionError("the upload was lost.")
        if answer.status == 413 and self._size.refused(self._request_bytes):
            raise InterruptionError("something in front of the proxy limits the size of a request.")
        if answer.status != 204:
            raise self._proxy.refusal(answer)
        return _State.of(answer)

    async def _body(self, offset: int) -> AsyncIterator[bytes]:
        async for records in without_zeros(self._chunks(offset), offset):
            self._request_bytes += len(records)
            self._size.sent(len(records))
            yield records

    async def _chunks(self, offset: int) -> AsyncIterator[Chunk]:
        end, most = offset + self._image.request_bytes, self._size.current
        while chunk := await self._image.read(offset, max(0, min(end - offset, most - self._request_bytes))):
            self._read_to = offset = offset + len(chunk)
            self._show(offset)
            yield chunk
