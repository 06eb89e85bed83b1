"""Serves a manager's probes and metrics over plain HTTP, at addresses from the command line."""

import errno
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing

import anyio
from aiohttp import web

from cdi_async.cli.options import host_and_port
from cdi_async.errors import UserError
from cdi_async.net.connections import Listener


@asynccontextmanager
async def probes(
    routes: Sequence[web.RouteDef], health: str | None, metrics: str | None, *, local: bool = False
) -> AsyncIterator[str]:
    """Serve `routes`, and yield the health URL with its real port. `local` keeps the default on loopback in a pod."""
    default = ":8444" if "KUBERNETES_SERVICE_HOST" in os.environ and not local else "127.0.0.1:8444"
    async with AsyncExitStack() as stack:
        url = await stack.enter_async_context(_listening(routes, health or default, "--health-address"))
        if metrics:
            await stack.enter_async_context(_listening(routes, metrics, "--metrics-address"))
        yield url


@asynccontextmanager
async def _listening(routes: Sequence[web.RouteDef], address: str, flag: str) -> AsyncIterator[str]:
    host, port = host_and_port(address)
    app = web.Application()
    app.add_routes(routes)
    listener = Listener(app)
    runner = web.AppRunner(app, access_log=None, auto_decompress=False, shutdown_timeout=0.5)
    await runner.setup()
    try:
        try:
            site = await listener.start(runner, host, port)
        except (OSError, UnicodeError) as error:
            busy = isinstance(error, OSError) and error.errno == errno.EADDRINUSE
            cause = "the port is in use" if busy else getattr(error, "strerror", None) or "no such host"
            raise UserError(f"Cannot listen on {address}: {cause}. Choose another address with {flag}.") from error
        shown = f"[{host}]" if host and ":" in host else host or "localhost"
        with closing(site):
            yield f"http://{shown}:{site.sockets[0].getsockname()[1]}"
    finally:
        with anyio.CancelScope(shield=True):
            listener.close_idle()
            await runner.cleanup()
