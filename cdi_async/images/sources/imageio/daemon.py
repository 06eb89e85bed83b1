"""Reads an open transfer from an imageio daemon: where its data lies, and ranges of it."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress

import msgspec
from yarl import URL

from cdi_async.images.chunks import KIB, MIB
from cdi_async.images.errors import DnsError, HttpStatusError, SourceError, TransferError
from cdi_async.images.ranges import Ranges
from cdi_async.images.sources.client import BROKEN, Access, Client, Response, read_small
from cdi_async.images.sources.network import parse_url

logger = logging.getLogger(__name__)


class _Options(msgspec.Struct, frozen=True):
    features: list[str] = []


class _Extent(msgspec.Struct, frozen=True):
    start: int
    length: int
    zero: bool


class _Ticket(Access):
    """Words the daemon's refusals without the URL's path, which gives access to the disk."""

    async def handle_error(self, client: Client, response: Response) -> URL | None:
        answer = f"The imageio daemon at {self.base_url.origin()} answered HTTP {response.status}."
        if response.status >= 500:
            raise TransferError(f"{answer} Look at its log, and at the host's storage.")
        if response.status >= 400:
            raise HttpStatusError(f"{answer} The transfer may have been cancelled in oVirt.", response.status)
        return None


class Daemon:
    def __init__(self, client: Client, url: URL) -> None:
        self._client, self._url = client, url
        self._ticket = _Ticket(url)
        self._has_extents = False

    @classmethod
    async def reach(cls, client: Client, urls: Sequence[str]) -> "Daemon":
        """The first of `urls` that can be reached. Hosts are often on a network that only the engine's proxy sees."""
        daemon = cls(client, parse_url(urls[0]))
        try:
            await client.retrying(daemon._read_options)
        except (DnsError, TransferError) as error:
            if not urls[1:]:
                raise
            logger.warning("Using the engine's proxy, which is slower than the host", extra={"cause": str(error)})
            return await cls.reach(client, urls[1:])
        return daemon

    async def _read_options(self) -> None:
        with suppress(HttpStatusError, msgspec.DecodeError):  # An old daemon has no options.
            answer = await read_small(await self._client.request("OPTIONS", self._url, self._ticket), 64 * KIB)
            self._has_extents = "extents" in msgspec.json.decode(answer, type=_Options).features

    def _broken(self) -> TransferError:
        return TransferError(f"The download from {self._url.origin()} keeps breaking off. Check the network.")

    def _wrong(self, what: str) -> SourceError:
        return SourceError(f"The imageio daemon at {self._url.origin()} sent {what}. Check it, and any proxy.")

    async def layout(self) -> tuple[int, Ranges]:
        """The image's size, and its ranges that are not known to be zeros."""
        if self._has_extents:
            return await self._client.retrying(self._read_extents)
        response, size = await self._client.retrying(lambda: self._request_range(0, 1))
        response.close()
        return size, Ranges([(0, size)])

    async def _read_extents(self) -> tuple[int, Ranges]:
        """The list is decoded as it arrives, since that of a fragmented disk would fill our memory."""
        size, data, text = 0, Ranges(), b""
        async with await self._client.request("GET", self._url / "extents", self._ticket) as response:
            try:
                async for chunk in response.content.iter_chunked(256 * KIB):
                    whole, brace, text = (text + chunk).rpartition(b"}")
                    if len(text) > MIB:
                        raise self._wrong("no list of extents")
                    for extent in msgspec.json.decode(
                        b"[%s%s]" % (whole.lstrip(b"[, \r\n\t"), brace), type=list[_Extent]
                    ):
                        if extent.start != size or not 0 <= extent.length < (1 << 62) - size:
                            raise self._wrong("extents that do not join up")
                        if not extent.zero:
                            data.add(extent.start, extent.length)
                        size += extent.length
            except BROKEN:
                raise self._broken() from None
            except msgspec.DecodeError:
                raise self._wrong("no list of extents") from None
        if text.strip() != b"]" or not size:
            raise self._wrong("no whole list of extents")
        return size, data

    async def _request_range(self, start: int, end: int) -> tuple[Response, int]:
        """A response with exactly these bytes, and the image's size."""
        response = await self._client.request("GET", self._url, self._ticket, [("Range", f"bytes={start}-{end - 1}")])
        span = re.fullmatch(rf"bytes {start}-{end - 1}/(\d{{1,18}})", response.headers.get("Content-Range", ""))
        if response.status != 206 or response.content_length != end - start or not span:
            response.close()
            raise self._wrong(f"something other than the {end - start} bytes at offset {start}")
        return response, int(span[1])

    async def read_chunks(self, offset: int, size: int) -> list[tuple[int, bytes]]:
        """A range in the chunks in which it came, each with its offset. After a cut, only the rest is asked for."""
        chunks: list[tuple[int, bytes]] = []
        position, end = offset, offset + size

        async def read_more() -> None:
            nonlocal position
            start = position
            async with (await self._request_range(start, end))[0] as response:
                with suppress(*BROKEN):
                    async for chunk, _ in response.content.iter_chunks():
                        chunks.append((position, chunk))
                        position += len(chunk)
            if position == start:
                raise self._broken()

        while position < end:
            await self._client.retrying(read_more)
        return chunks

    async def read(self, offset: int, size: int) -> bytes:
        return b"".join(chunk for _, chunk in await self.read_chunks(offset, size))
