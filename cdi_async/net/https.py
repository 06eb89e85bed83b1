"""The HTTPS server under the API server, upload proxy and upload pod: limits, probes, metrics and shutdown."""

import asyncio
import logging
import os
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from aiohttp import HttpVersion11, hdrs, web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler
from prometheus_client import (
    CONTENT_TYPE_PLAIN_0_0_4,
    CollectorRegistry,
    Counter,
    Gauge,
    ProcessCollector,
    generate_latest,
)

from cdi_async.errors import UserError
from cdi_async.net.connections import CONNECTION, Listener

log = logging.getLogger(__name__)

IDLE_SECONDS = 120.0  # For a request to begin, between the pieces of a streamed body, and for all of any other.

_HEADER_BYTES = 16 * 1024
_WHOLE_BODY_BYTES = 8 * 1024 * 1024  # An AdmissionReview holds two copies of an object.
_LAST_ANSWER_SECONDS = 3
_BROKEN = (OSError, HttpProcessingError, web.RequestPayloadError)


class BrokenBodyError(UserError):
    """The client stopped before the end of what it was sending."""


class Server:
    """An application with `/healthz` and `/metrics`. Add routes to `app`, then enter `listening`.

    A streamed body comes in pieces of about `read_bytes`, and a connection holds several of them.
    """

    def __init__(self, name: str, *, read_bytes: int = 512 * 1024) -> None:
        self.name, self._read_bytes = name, read_bytes
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._answered = Counter(f"{name}_requests", "Requests answered.", ["route", "code"], registry=self.registry)
        self._running = 0
        self._quiet = asyncio.Event()
        self._stopping = False
        self._streamed_paths: set[str] = set()
        Gauge(f"{name}_requests_in_flight", "Requests under way.", registry=self.registry).set_function(
            lambda: self._running - 1  # Less the scrape itself.
        )
        self.app = web.Application(middlewares=[self._track], client_max_size=_WHOLE_BODY_BYTES)
        self._listener = Listener(self.app)
        self.app.add_routes([web.get("/healthz", self._health), web.get("/metrics", self._metrics)])

    def add_streaming_route(self, path: str, handler: Handler) -> None:
        """Add a route for every method. `100 Continue` is sent only when the handler reads its `Body`."""
        resource = self.app.router.add_resource(path)
        resource.add_route("*", handler, expect_handler=_defer_continue)
        self._streamed_paths.add(resource.canonical)

    @asynccontextmanager
    async def listening(
        self, host: str | None, port: int, tls: ssl.SSLContext, *, drain: bool = True
    ) -> AsyncIterator[int]:
        """Serve, and yield the port. On the way out, even by cancellation, `drain` lets running requests finish."""
        runner = web.AppRunner(
            self.app,
            access_log=None,
            logger=protocol_log(),
            auto_decompress=False,
            keepalive_timeout=IDLE_SECONDS,
            max_field_size=_HEADER_BYTES,
            read_bufsize=self._read_bytes,
            shutdown_timeout=_LAST_ANSWER_SECONDS,
        )
        await runner.setup()
        site = None
        try:
            try:
                site = await self._listener.start(runner, host or None, port, tls)
            except OSError as error:
                cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
                raise UserError(f"Cannot listen on {host or ''}:{port}: {cause}. Choose another address.") from error
            port = site.sockets[0].getsockname()[1]
            log.info("Listening", extra={"server": self.name, "address": f"{host or ''}:{port}"})
            yield port
        finally:
            with anyio.CancelScope(shield=True):
                self._stopping = True
                if site:
                    site.close()
                # aiohttp's own shutdown stops reading request bodies, so it must come after this.
                if drain and self._running:
                    log.info("Waiting for requests to finish", extra={"requests": self._running})
                while drain and self._running:
                    self._quiet.clear()
                    await self._quiet.wait()
                self._listener.close_idle()
                await runner.cleanup()

    @web.middleware
    async def _track(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._running += 1
        status = 500
        resource = request.match_info.route.resource
        route = resource.canonical if resource else ""
        try:
            if route and route not in self._streamed_paths and request.body_exists:
                await _receive_whole(request)
            response = await handler(request)
            status = response.status
            if self._stopping:
                response.force_close()
            return response
        except web.HTTPException as refusal:
            status = refusal.status
            raise
        finally:
            self._answered.labels(route, status).inc()
            self._running -= 1
            self._quiet.set()

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(text="OK")

    async def _metrics(self, _: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self.registry), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


class Body:
    """A request's body as a stream. Create it before the handler's first await; read it only after authentication.

    Reading lifts the limits on anonymous connections.
    When a connection ends, aiohttp discards what it has buffered. This keeps it if the body had arrived whole.
    """

    def __init__(self, request: web.Request) -> None:
        self._request = request
        self._tail: bytes | None = None
        self._waiting: tuple[float, asyncio.Timeout] | None = None  # Since when a read has found nothing.
        self._displaced = False
        request.content.on_eof(self._ended)

    def displace(self, silent_seconds: float) -> None:
        """Break the body off if the client has sent nothing for that long. One that we hold back is not silent."""
        now = asyncio.get_running_loop().time()
        if self._waiting and now - self._waiting[0] >= silent_seconds and not self._waiting[1].expired():
            self._displaced = True
            self._waiting[1].reschedule(now)

    def _ended(self) -> None:
        asyncio.get_running_loop().call_soon(self._keep_tail)  # Not now: this may be inside a read.

    def _keep_tail(self) -> None:
        if not self._request.content.exception():
            self._tail = self._request.content.read_nowait()

    async def _read(self) -> bytes:
        try:
            async with asyncio.timeout(IDLE_SECONDS) as timeout:
                self._waiting = asyncio.get_running_loop().time(), timeout
                return await self._request.content.readany()
        finally:
            self._waiting = None

    async def __aiter__(self) -> AsyncIterator[bytes]:
        request = self._request
        if connection := request.get(CONNECTION):
            connection.trust()
        try:
            if request.version == HttpVersion11 and request.headers.get("Expect", "").lower() == "100-continue":
                await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                request.writer.output_size = 0  # Or aiohttp takes the answer for begun.
            while self._tail is None:
                if not (chunk := await self._read()):
                    break
                yield chunk
        except TimeoutError:
            cause = "until another request came" if self._displaced else f"for {IDLE_SECONDS:g} s"
            raise BrokenBodyError(f"the client sent nothing {cause}") from None
        except _BROKEN as error:
            if self._tail is None:
                raise BrokenBodyError("the client's connection ended early") from error
        if self._tail:
            yield self._tail


async def _receive_whole(request: web.Request) -> None:
    """Read a body, which aiohttp keeps for the handler. Alone it has no timeout, and logs a traceback on a reset."""
    limit = _WHOLE_BODY_BYTES if request.method == hdrs.METH_POST else 0
    if not limit or (request.content_length or 0) > limit:
        raise web.HTTPRequestEntityTooLarge(limit, 0, text=f"The body of this request may have at most {limit} bytes.")
    connection = request.get(CONNECTION)
    try:
        async with asyncio.timeout(IDLE_SECONDS):
            await (connection.read_body(request) if connection else request.read())
    except TimeoutError:
        raise web.HTTPRequestTimeout(text=f"The body did not arrive within {IDLE_SECONDS:g} s.") from None
    except _BROKEN:
        raise web.HTTPBadRequest(text="The body ended early.") from None


async def _defer_continue(_: web.Request) -> None:
    pass


def protocol_log() -> logging.Logger:
    """The logger for aiohttp, on a server that is sent tokens."""
    logger = log.getChild("protocol")
    logger.addFilter(_is_our_fault)
    return logger


def _is_our_fault(record: logging.LogRecord) -> bool:
    """A log filter that drops aiohttp's reports of malformed requests, which may quote a token."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
