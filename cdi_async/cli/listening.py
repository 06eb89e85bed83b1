"""Serves a manager's probes and metrics at addresses from the command line."""

import errno
import logging
import os
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing
from pathlib import Path
from typing import NamedTuple

import anyio
from aiohttp import web
from aiohttp.typedefs import Middleware

from cdi_async.cli.options import host_and_port
from cdi_async.errors import UserError
from cdi_async.net.connections import Listener
from cdi_async.net.https import protocol_log
from cdi_async.runtime.auth.locate import Kubeconfig
from cdi_async.tasks import background

log = logging.getLogger(__name__)


class MetricsLogin(NamedTuple):
    """What authenticated metrics need: a certificate, and the cluster that reviews the callers' tokens."""

    tls_directory: Path
    kubeconfig: Kubeconfig
    context: str | None


@asynccontextmanager
async def probes(
    routes: Sequence[web.RouteDef],
    health: str | None,
    metrics: str | None,
    *,
    login: MetricsLogin | None = None,
    local: bool = False,
) -> AsyncIterator[str]:
    """Serve `routes`, and yield the health URL with its real port. `local` keeps the default on loopback in a pod.

    With `login`, `/metrics` is only at the address `metrics`, over HTTPS, for those who may read it.
    """
    default = ":8444" if "KUBERNETES_SERVICE_HOST" in os.environ and not local else "127.0.0.1:8444"
    public = [route for route in routes if not (login and route.path == "/metrics")]
    async with AsyncExitStack() as stack:
        url = await stack.enter_async_context(_listening(public, health or default, "--health-address"))
        if metrics and login:
            (await stack.enter_async_context(background())).start_soon(_serve_with_login, routes, metrics, login)
        elif metrics:
            await stack.enter_async_context(_listening(routes, metrics, "--metrics-address"))
        yield url


async def _serve_with_login(routes: Sequence[web.RouteDef], address: str, login: MetricsLogin) -> None:
    from cdi_async.monitoring.access import MetricsAccess
    from cdi_async.pki.tls import server_context
    from cdi_async.servers.cluster import open_cluster

    await _certificate_in(login.tls_directory)
    async with open_cluster(login.kubeconfig, context=login.context) as cluster:
        tls = server_context(login.tls_directory, settings=cluster.tls_settings)
        async with _listening(
            routes, address, "--metrics-address", tls, MetricsAccess(cluster.client).middleware
        ) as url:
            log.info("Serving authenticated metrics", extra={"url": f"{url}/metrics"})
            await anyio.sleep_forever()


async def _certificate_in(directory: Path) -> None:
    """Wait for the files. The operator issues its own certificate, which the kubelet then brings into its pod."""

    def is_there() -> bool:
        return (directory / "tls.crt").exists() and (directory / "tls.key").exists()

    if not is_there():
        log.warning("Metrics are not served until there are a tls.crt and a tls.key in %s", directory)
    while not is_there():  # noqa: ASYNC110
        await anyio.sleep(1)


@asynccontextmanager
async def _listening(
    routes: Sequence[web.RouteDef], address: str, flag: str, tls: ssl.SSLContext | None = None, *middlewares: Middleware
) -> AsyncIterator[str]:
    host, port = host_and_port(address)
    app = web.Application(middlewares=middlewares)
    app.add_routes(routes)
    listener = Listener(app)
    runner = web.AppRunner(app, access_log=None, logger=protocol_log(), auto_decompress=False, shutdown_timeout=0.5)
    await runner.setup()
    try:
        try:
            site = await listener.start(runner, host, port, tls)
        except (OSError, UnicodeError) as error:
            busy = isinstance(error, OSError) and error.errno == errno.EADDRINUSE
            cause = "the port is in use" if busy else getattr(error, "strerror", None) or "no such host"
            raise UserError(f"Cannot listen on {address}: {cause}. Choose another address with {flag}.") from error
        shown = f"[{host}]" if host and ":" in host else host or "localhost"
        with closing(site):
            yield f"{'https' if tls else 'http'}://{shown}:{site.sockets[0].getsockname()[1]}"
    finally:
        with anyio.CancelScope(shield=True):
            listener.close_idle()
            await runner.cleanup()
