"""A listener that limits the connections and memory that unauthenticated clients can take.

aiohttp limits one header and one body, but neither their sum nor the number of connections. A full listener closes an
old connection and never refuses a new one, or whoever had filled it would keep everyone else out.
"""

import asyncio
import gc
import ssl
from asyncio.sslproto import SSLProtocol
from collections import Counter
from typing import cast

from aiohttp import web
from aiohttp.typedefs import Handler

ANONYMOUS_CONNECTIONS = 512
ANONYMOUS_BYTES = 16 * 1024 * 1024  # What they all together have sent and may still be in memory.
HEAD_BYTES = 48 * 1024  # The TLS handshake and a request's headers.
HANDSHAKE_SECONDS = 10

_SMALL_READ_BYTES = 16 * 1024
_LARGE_READ_BYTES = 256 * 1024
_BACKLOG = 1024
_OWN_BYTES = 32 * 1024  # Roughly what a connection takes besides what it was sent.
_PARSE_SECONDS = 2.0  # Headers that came with the start of a large body have reached their handler by then.
_HEAD_TOO_LARGE = b"HTTP/1.1 431 Request Header Fields Too Large\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


class _Tls(SSLProtocol):
    max_size = _SMALL_READ_BYTES  # Each connection gets a buffer of this size, before it has sent anything.

    def _on_handshake_complete(self, handshake_exc: BaseException | None) -> None:
        if handshake_exc:
            self._process_outgoing()  # type: ignore[attr-defined]  # asyncio would drop the alert that says why.
        super()._on_handshake_complete(handshake_exc)


class Connection(asyncio.BufferedProtocol):
    """A client connection, anonymous until `trust`. It sits below TLS, so that it counts the handshake's bytes."""

    _socket: asyncio.Transport

    def __init__(self, listener: "Listener", http: web.RequestHandler, tls: ssl.SSLContext | None) -> None:
        self.http, self._listener, self._loop = http, listener, asyncio.get_running_loop()
        self._tls = tls and _Tls(
            self._loop,
            http,
            tls,
            None,  # type: ignore[arg-type]
            server_side=True,
            ssl_handshake_timeout=HANDSHAKE_SECONDS,
            ssl_shutdown_timeout=HANDSHAKE_SECONDS,
        )
        self._next = self._tls or http
        self.address = ""
        self.busy = False  # Its request has arrived, and we have not answered yet.
        self._received, self._allowed = 0, HEAD_BYTES
        self._body_bytes = 0  # aiohttp keeps a request, with its body, until the next one.
        self._trusted = self._discarding = self._in_request = False
        self._limit_timer: asyncio.TimerHandle | None = None  # Set while reading is paused at the limit.

    def trust(self) -> None:
        """Lift all limits until this request is answered."""
        self._trusted = True
        self._listener.exempt(self)
        if self._tls:
            self._tls.max_size = _LARGE_READ_BYTES  # type: ignore[misc]
        self._resume()

    async def read_body(self, request: web.Request) -> None:
        """Receive a whole body, which aiohttp keeps for the handler."""
        self.busy, self._allowed = False, HEAD_BYTES + 2 * request.client_max_size  # aiohttp has the exact limit.
        self._resume()
        try:
            body = await request.read()
        finally:
            self.busy, self._allowed = True, HEAD_BYTES
        self._body_bytes = len(body)
        self._received -= len(body)

    def begin_request(self) -> None:
        self.busy = self._in_request = True
        self._body_bytes = 0
        self._listener.admit(self, self._received)

    def end_request(self, request: web.Request, response: web.StreamResponse) -> None:
        unread = not request.content.is_eof()
        # Requests that are sent ahead, and answers that are not read, must not pile up.
        if unread or self._trusted or self._received > HEAD_BYTES // 3 or self._socket.get_write_buffer_size():
            response.force_close()
        if unread:
            self._discard()
        self._listener.admit(self, 2 * _LARGE_READ_BYTES if self._trusted else self._received + self._body_bytes)
        self.busy = self._in_request = False

    def abort(self) -> None:
        self._socket.abort()

    def _discard(self) -> None:
        """Read on and keep nothing. Closing now would reset the connection, and the client might lose its answer."""
        self._discarding = True
        self._resume()

    def _resume(self) -> None:
        if self._limit_timer:
            self._limit_timer.cancel()
            self._limit_timer = None
            if not self._socket.is_closing():
                self._socket.resume_reading()

    def _refuse_long_head(self) -> None:
        if self._in_request:
            return
        if transport := self.http.transport:
            transport.write(_HEAD_TOO_LARGE)
            self._discard()
            transport.close()
        else:
            self.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)
        self.address = (transport.get_extra_info("peername") or ("",))[0]
        self._next.connection_made(transport)
        self._listener.opened(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        if self._discarding:
            return self._listener.buffer
        return self._tls.get_buffer(-1) if self._tls else self._listener.buffer[:_SMALL_READ_BYTES]

    def buffer_updated(self, nbytes: int) -> None:
        if self._discarding:
            return
        if self._tls:
            self._tls.buffer_updated(nbytes)
        else:
            self.http.data_received(bytes(self._listener.buffer[:nbytes]))
        if self._trusted:
            return
        self._received += nbytes
        if self._received >= self._allowed and not self._socket.is_closing():
            self._socket.pause_reading()
            self._limit_timer = self._loop.call_later(_PARSE_SECONDS, self._refuse_long_head)
        self._listener.charge(self, nbytes)

    def eof_received(self) -> bool | None:
        return self._next.eof_received()

    def pause_writing(self) -> None:
        self._next.pause_writing()

    def resume_writing(self) -> None:
        self._next.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._limit_timer:
            self._limit_timer.cancel()
        self._listener.closed(self)
        self._next.connection_lost(exc)


CONNECTION = web.RequestKey("connection", Connection)


class Listener:
    """Takes the place of aiohttp's `TCPSite`. Make it before the application's runner is set up."""

    def __init__(self, app: web.Application) -> None:
        app.middlewares.insert(0, self._track_request)
        self.buffer = memoryview(bytearray(_LARGE_READ_BYTES))  # For bytes that are copied or dropped at once.
        self._open: dict[web.RequestHandler, Connection] = {}
        self._anonymous: dict[Connection, int] = {}  # The bytes that each holds, oldest first.
        self._bytes = self._garbage_bytes = 0

    async def start(
        self, runner: web.AppRunner, host: str | None, port: int, tls: ssl.SSLContext | None = None
    ) -> asyncio.Server:
        http = runner.server
        assert http
        loop = asyncio.get_running_loop()
        return await loop.create_server(lambda: Connection(self, http(), tls), host, port, backlog=_BACKLOG)

    def close_idle(self) -> None:
        """Close the connections that have no request under way, so that shutdown does not wait for them."""
        for connection in [each for each in self._anonymous if not each.busy]:
            connection.abort()

    def opened(self, connection: Connection) -> None:
        self._open[connection.http] = connection
        self.admit(connection, 0)

    def closed(self, connection: Connection) -> None:
        del self._open[connection.http]
        self._garbage_bytes += _OWN_BYTES
        self.exempt(connection)

    def admit(self, connection: Connection, held_bytes: int) -> None:
        """Count a connection as the newest of the anonymous ones."""
        self.exempt(connection)
        if connection.http in self._open:
            self._anonymous[connection] = 0
            self.charge(connection, held_bytes)

    def exempt(self, connection: Connection) -> None:
        held_bytes = self._anonymous.pop(connection, 0)
        self._bytes -= held_bytes
        self._garbage_bytes += held_bytes
        # A failed request and its body stay in a reference cycle, and Python collects by count, not by size.
        if self._garbage_bytes > ANONYMOUS_BYTES:
            self._garbage_bytes = 0
            gc.collect()

    def charge(self, connection: Connection, more_bytes: int) -> None:
        if connection in self._anonymous:
            self._anonymous[connection] += more_bytes
            self._bytes += more_bytes
        while len(self._anonymous) > ANONYMOUS_CONNECTIONS:
            self._evict(dict.fromkeys(self._anonymous, 1))
        while self._bytes > ANONYMOUS_BYTES:
            self._evict(self._anonymous)

    def _evict(self, shares: dict[Connection, int]) -> None:
        """Close the oldest connection of the address with the largest share, preferring an idle one."""
        by_address: Counter[str] = Counter()
        for connection, share in shares.items():
            by_address[connection.address] += share
        ((address, _),) = by_address.most_common(1)
        victim = min((each for each in shares if each.address == address), key=lambda each: each.busy)
        self.exempt(victim)
        victim.abort()

    @web.middleware
    async def _track_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        # A client that has left is no longer limited, but what it sent in full is still served.
        if not (connection := self._open.get(request.protocol)):
            return await handler(request)
        request[CONNECTION] = connection
        connection.begin_request()
        response = web.StreamResponse()  # Stands in for aiohttp's own, if the handler fails.
        try:
            response = await handler(request)
        except web.HTTPException as refusal:
            response = refusal
            raise
        finally:
            connection.end_request(request, response)
        return response
