"""Downloads one URL, in parallel where that helps. It resumes after breaks, and never joins two versions."""

import hashlib
import logging
import re
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager, closing, suppress
from functools import partial
from time import monotonic
from typing import cast

import aiohttp
from aiohttp.client_proto import ResponseHandler
from yarl import URL

from cdi_async.images.chunks import Chunk
from cdi_async.images.errors import (
    HttpStatusError,
    RestartError,
    SettingError,
    SourceError,
    TransferError,
    VersionGoneError,
)
from cdi_async.images.sources.base import Stream, Version
from cdi_async.images.sources.client import BROKEN, Access, Client, Headers, Response, read_small
from cdi_async.images.sources.network import shown
from cdi_async.images.sources.read_ahead import WINDOW, ReadAhead
from cdi_async.images.sources.reserve import Reserve

logger = logging.getLogger(__name__)

ETAG, MODIFIED, OBJECT_VERSION = "etag", "modified", "version"

_ENCODINGS = ("gzip", "deflate", "zstd", "xz", "bzip2")
_NO_ENCODING = ("", "identity", "none", "binary", "utf-8", "utf8", "aws-chunked")  # As uploaders label plain objects.
_MAX_ENCODINGS = 2
_PUBLIC_HEADERS = ("host", "user-agent", "accept", "accept-encoding")


def _encodings(response: Response) -> tuple[str, ...]:
    names = ",".join(response.headers.getall("Content-Encoding", ())).lower().split(",")
    return tuple(name for each in names if (name := each.strip().removeprefix("x-")) not in _NO_ENCODING)


def _supported_encodings(response: Response) -> tuple[str, ...]:
    encodings = _encodings(response)
    if len(encodings) > _MAX_ENCODINGS or not set(encodings).issubset(_ENCODINGS):
        raise SourceError(
            f"{shown(response.url)} answered with the Content-Encoding {', '.join(encodings)[:50]!r}, which is not "
            f"supported. Have the server send the file as it is, or with one of {', '.join(_ENCODINGS)}."
        )
    return encodings


def _secrets(response: Response) -> tuple[str, ...]:
    """The parts of the request's headers and query that may be secret."""
    sent = [value for name, value in response.request_info.headers.items() if name.lower() not in _PUBLIC_HEADERS]
    return tuple(re.findall(r"[^\s;,=]{4,}", " ".join((*sent, *response.url.query.values()))))


def _strong_etag(headers: Mapping[str, str]) -> str | None:
    etag = headers.get("ETag")
    return etag if etag and not etag.startswith("W/") else None


def validator_of(response: Response) -> str | None:
    """The response's version validator: `etag:<tag>`, or `modified:<date>;<length>`."""
    if etag := _strong_etag(response.headers):
        return f"{ETAG}:{etag}"
    if modified := response.headers.get("Last-Modified"):
        return f"{MODIFIED}:{modified};{response.headers.get('Content-Length', '')}"
    return None


def version_of(url: str, mark: str, *, validator: str | None = None, checksum: str | None = None) -> Version:
    digest = hashlib.sha256(f"{url}\n{mark}".encode(errors="replace")).hexdigest()
    return Version(f"sha256:{digest}", validator, checksum)


def conditions(pin: str | None) -> Headers:
    kind, _, value = (pin or "").partition(":")
    if pin and kind not in (ETAG, MODIFIED):
        raise SettingError(f"{pin[:100]!r} is not a version of this source. Look its version up again.")
    return [("If-Match", value) if kind == ETAG else ("If-Unmodified-Since", value.rpartition(";")[0])] if pin else []


async def fetch_headers(client: Client, url: URL, access: Access, headers: Headers) -> Response:
    """A resource's headers, by HEAD or else by a GET that is closed at once."""

    async def once() -> Response:
        try:
            response = await client.request("HEAD", url, access, headers)
            response.close()
            if validator_of(response):
                return response
        except (HttpStatusError, TransferError):
            pass
        response = await client.request("GET", url, access, headers)
        response.close()
        return response

    return await client.retrying(once)


def _require_clean_close(response: Response) -> None:
    """Raise if a body without a length or chunking ended in a reset, which aiohttp takes for a normal end."""
    if response.content_length is None and "Transfer-Encoding" not in response.headers:
        ending = cast(ResponseHandler, response.content._protocol).exception()
        if ending and not isinstance(ending, aiohttp.ServerDisconnectedError):
            raise ConnectionResetError


async def _body(response: Response) -> AsyncIterator[bytes]:
    """Yield every byte that arrived, and only then raise the error that ended the body."""
    try:
        async for chunk, _ in response.content.iter_chunks():  # Unlike iter_any, it does not join what is waiting.
            if chunk:
                yield chunk
    except BROKEN as error:
        response.content.set_exception(cast(BaseException, None))  # aiohttp puts the error before the waiting bytes.
        rest = response.content.read_nowait()
        response.content.set_exception(error)
        if rest:
            yield rest
        raise
    _require_clean_close(response)


class Download:
    """A resumable download. With `is_verified`, a checksum covers the bytes, so resuming needs no validator."""

    def __init__(
        self,
        client: Client,
        url: URL,
        access: Access,
        headers: Headers | None = None,
        *,
        pin: str | None = None,
        is_verified: bool = False,
    ) -> None:
        self._client, self._url, self._access = client, url, access
        self._headers = [*(headers or []), *conditions(pin)]
        self._pin, self._is_verified = pin, is_verified
        self._response: Response | None = None
        self._final_url = url  # Where the redirects ended, so that everything comes from one server.
        self._validator: tuple[str, str] | None = None  # The header that names the version, and its value.
        self._length: int | None = None
        self._encodings: tuple[str, ...] = ()
        self._ahead: ReadAhead | None = None
        self._reserve: Reserve | None = None

    async def _start(self) -> Response:
        response = self._response = await self._client.retrying(
            lambda: self._client.request("GET", self._url, self._access, self._headers, is_patient=True)
        )
        if response.status != 200:
            raise HttpStatusError(f"{shown(response.url)} answered HTTP {response.status}, not 200.", response.status)
        if self._pin and validator_of(response) not in (self._pin, None):
            raise VersionGoneError(f"{shown(self._url)} has changed since its version was looked up. Look again.")
        self._final_url, self._length, self._encodings = response.url, response.content_length, _encodings(response)
        name = "ETag" if _strong_etag(response.headers) else "Last-Modified"
        self._validator = (name, response.headers[name]) if name in response.headers else None
        return response

    async def _request_again(self, headers: Headers) -> Response | None:
        """Ask where the redirects ended, and else where they began. None if the server takes no such request."""
        if self._final_url != self._url:
            with suppress(SourceError):  # A signed link may have expired, or a mirror died.
                return await self._client.request("GET", self._final_url, self._access, headers)
        try:
            return await self._client.request("GET", self._url, self._access, headers)
        except HttpStatusError as error:
            if error.status in (400, 416, 501):
                return None
            raise

    def _is_same_version(self, response: Response, *, is_optional: bool) -> bool:
        if not self._validator:
            return True
        name, value = self._validator
        if name in response.headers:
            return response.headers[name] == value
        return self._is_verified or not is_optional

    async def _range(self, start: int, last: int | None = None, *, is_optional: bool = False) -> Response | None:
        """Request a byte range of the same version. None if the server sends anything else.

        is_optional: the download can do without it, so the answer must name its version, not just honour If-Range.
        """
        headers = [*self._headers, ("Range", f"bytes={start}-{'' if last is None else last}")]
        if self._validator:
            headers.append(("If-Range", self._validator[1]))
        if not (response := await self._request_again(headers)):
            return None
        span = re.fullmatch(r"bytes (\d{1,19})-\d+/(\d{1,19}|\*)", response.headers.get("Content-Range", "").strip())
        same = self._is_same_version(response, is_optional=is_optional)
        if response.status == 206 and same and span and int(span[1]) == start:
            total = self._length if span[2] == "*" else int(span[2])
            if self._length in (None, total) and _encodings(response) == self._encodings:
                self._final_url, self._length = response.url, total
                return response
        response.close()
        return None

    async def read_at(self, offset: int, size: int) -> bytes | None:
        """Read a range out of order. No validator is needed: the caller later compares it with the stream.

        None after any failure, since many servers allow each client only one connection.
        """
        with suppress(SourceError):
            if response := await self._range(offset, offset + size - 1):
                if response.content_length in (None, size):
                    return await read_small(response, size)
                response.close()
        return None

    async def _fetch(self, start: int, end: int) -> AsyncGenerator[bytes, None]:
        if response := await self._range(start, end - 1, is_optional=True):
            with closing(response), suppress(*BROKEN):
                async for chunk in _body(response):
                    yield chunk

    async def _resume(self, position: int) -> tuple[bytes, AsyncIterator[bytes]]:
        """Resume, and return the first chunk and the rest. A response without data counts as a failed attempt."""
        if self._response:
            self._response.close()
        self._response = await self._range(position) if self._validator or self._is_verified else None
        if not self._response:
            raise RestartError(
                f"The download of {shown(self._url)} broke off after {position} bytes and cannot be resumed, "
                "because the file has changed or the server has no ranges. Check the server and the network."
            )
        body = _body(self._response)
        with suppress(StopAsyncIteration, *BROKEN):
            return await anext(body), body
        raise TransferError(
            f"The download of {shown(self._url)} keeps breaking off or stalling after {position} bytes. "
            "Check the server and the network."
        )

    async def _stream(self, position: int) -> AsyncGenerator[bytes, None]:
        """The rest of the file over one connection. The response, if there is one, stands at `position`."""
        body = _body(self._response) if self._response else None
        while True:
            if body:
                with suppress(*BROKEN):
                    async for chunk in body:
                        position += len(chunk)
                        yield chunk
                    if self._length is None:
                        return
            if position == self._length:
                return
            if self._length is not None and position > self._length:
                raise RestartError(f"{shown(self._url)} sent more bytes than it announced. Check the server.")
            logger.info("Resuming the download", extra={"offset": position})
            chunk, body = await self._client.retrying(partial(self._resume, position))
            position += len(chunk)
            yield chunk

    def _allows_ranges(self, response: Response) -> bool:
        if response.headers.get("Accept-Ranges", "").lower() == "none":
            return False
        # A file that was written in this very second may change again and keep its date.
        return self._is_verified or self._validator not in (None, ("Last-Modified", response.headers.get("Date")))

    async def _rejoin(self, reserve: Reserve) -> Response | None:
        """A response that stands where the ranges have stopped, if there is one to be had."""
        if reserve.lag > WINDOW:
            # It starts a byte early, to prove that it has a body before the reserve is given up.
            with suppress(SourceError):
                if fresh := await self._client.retrying(partial(self._range, reserve.goal - 1, is_optional=True)):
                    with suppress(*BROKEN):
                        if await fresh.content.read(1):
                            reserve.close()
                            return fresh
                    fresh.close()
        return await reserve.catch_up()

    async def _in_parallel(self, length: int) -> AsyncIterator[Chunk]:
        """Alternate between the stream and the ranges, as the read-ahead decides."""
        # The stream is one of the connections. Of only two, neither can be spared for it.
        allowed, position = self._client.network.connections, 0
        ahead = self._ahead = ReadAhead(self._fetch, length, max(2, allowed - 1), self._client.tasks)
        while position < length:
            async with aclosing(self._stream(position)) as stream:
                since = monotonic()
                async for chunk in stream:
                    waited = monotonic() - since
                    position += len(chunk)
                    yield chunk
                    if ahead.passed(len(chunk), waited):
                        break
                    since = monotonic()
            reserve = self._reserve = Reserve(self._response, position, self._client.tasks)
            if allowed == 2:
                reserve.close()
            while chunk := await ahead.take():
                reserve.goal = position = position + len(chunk)
                yield chunk
            if position < length:
                self._response = await self._rejoin(reserve)
        self.close()

    async def chunks(self) -> AsyncIterator[Chunk]:
        response = self._response or await self._start()
        may_split = self._client.network.connections > 1 and self._allows_ranges(response)
        async for chunk in self._in_parallel(self._length) if may_split and self._length else self._stream(0):
            yield chunk

    def close(self) -> None:
        for each in (self._ahead, self._reserve, self._response):
            if each:
                each.close()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Stream]:
        try:
            response = await self._start()
            if response.content_type == "text/html":
                logger.warning("Unexpected content type 'text/html'. Content might not be a KubeVirt image.")
            yield Stream(
                chunks=self.chunks(),
                length=self._length,
                read_at=self.read_at,
                encodings=_supported_encodings(response),
                secrets=_secrets(response),
            )
        finally:
            self.close()
