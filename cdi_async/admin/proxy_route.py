"""Finds the upload proxy's address from this machine, and the CAs with which to verify it."""

import asyncio
import re
import shutil
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import anyio
from yarl import URL

from cdi_async.api import names
from cdi_async.api.core import ConfigMap, Service
from cdi_async.errors import UserError
from cdi_async.images.sources.network import Network, parse_url, proxy_for
from cdi_async.installation.discovery import install_namespace
from cdi_async.pki import tls
from cdi_async.pki.certificates import bundle_pem, read_bundle
from cdi_async.pki.store import BUNDLE_KEY, bundle_name
from cdi_async.runtime import Client, ForbiddenError, Key
from cdi_async.storage.config import Config
from cdi_async.tasks import background
from cdi_async.transfer.settings import DEFAULT_NAMESPACE

_CONTACT_SECONDS = 20
_RESTART_SECONDS = 1


@dataclass(frozen=True, kw_only=True)
class RouteOptions:
    url: str = ""
    ca_file: Path | None = None
    insecure: bool = False
    kubectl_flags: Sequence[str] = ()  # They point kubectl at the same cluster.


@dataclass(frozen=True)
class Route:
    url: URL
    connection: dict[str, Any]  # Arguments for an aiohttp request.


@asynccontextmanager
async def open_route(
    client: Client, session: aiohttp.ClientSession, config: Config, options: RouteOptions
) -> AsyncIterator[Route]:
    """A working route: to the address given, else the published one, else through `kubectl port-forward`."""
    namespace = DEFAULT_NAMESPACE
    with suppress(ForbiddenError):
        namespace = await install_namespace(client) or namespace
    address = options.url or config.spec.upload_proxy_url_override or config.status.upload_proxy_url
    async with AsyncExitStack() as stack:
        if address:
            url = parse_url(address if "://" in address else f"https://{address.strip()}").with_user(None)
            via = proxy_for(url, Network())
        else:
            tunnel = _port_forward(namespace, await _service_port(client, namespace), options.kubectl_flags)
            url, via = await stack.enter_async_context(tunnel), None
        contexts = [False] if options.insecure else await _tls_contexts(client, namespace, config, options.ca_file)
        yield await _first_that_answers(session, [Route(url, {"ssl": context, "proxy": via}) for context in contexts])


async def _tls_contexts(client: Client, namespace: str, config: Config, ca_file: Path | None) -> Sequence[object]:
    public = ssl.create_default_context()
    public.verify_flags = public.verify_flags & ~ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    if published := bundle_pem(read_bundle(config.status.upload_proxy_ca or "")):
        public.load_verify_locations(cadata=published)
    if ca_file:
        try:
            public.load_verify_locations(cadata=tls.read_authorities(ca_file))
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read certificates from {ca_file}: {error}. Give --ca-file a PEM file.") from error
    bundle = None
    with suppress(ForbiddenError):
        bundle = await client.get(ConfigMap, Key(namespace, bundle_name(names.UPLOAD_PROXY_SIGNER)))
    if not (own := bundle and bundle_pem(read_bundle(bundle.data.get(BUNDLE_KEY, "")))):
        return [public]
    # This authority signs for the proxy alone, so it identifies it under any name: a node port's, or a tunnel's.
    private = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    private.check_hostname = False
    private.load_verify_locations(cadata=own)
    return [private, public]


async def _first_that_answers(session: aiohttp.ClientSession, routes: Sequence[Route]) -> Route:
    timeout, where = aiohttp.ClientTimeout(total=_CONTACT_SECONDS), routes[0].url.origin()
    verify_error = ""
    for route in routes:
        try:
            async with session.get(route.url / "healthz", timeout=timeout, allow_redirects=False, **route.connection):
                return route
        except aiohttp.ClientConnectorCertificateError as error:
            verify_error = getattr(error.certificate_error, "verify_message", "")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise UserError(
                f"Cannot reach the upload proxy at {where}: {failure(error)}. Name another address with "
                "--uploadproxy-url."
            ) from error
    raise UserError(
        f"The certificate of the upload proxy at {where} is not trusted ({verify_error}). Give its authority with "
        "--ca-file, or accept any with --insecure."
    )


def failure(error: Exception) -> str:
    """A short text for a client error. aiohttp's own text for a response would quote a URL with its password."""
    if isinstance(error, aiohttp.ClientResponseError):
        return f"HTTP status {error.status}"
    return getattr(error, "strerror", None) or str(error) or "no answer in time"


async def _service_port(client: Client, namespace: str) -> int:
    """The port of the proxy's Service, which a value of the chart can change."""
    service = None
    with suppress(ForbiddenError):
        service = await client.get_json(Service.kind, Key(namespace, names.UPLOAD_PROXY_SERVICE))
    return int(service["spec"]["ports"][0]["port"]) if service else 443


@asynccontextmanager
async def _port_forward(namespace: str, service_port: int, flags: Sequence[str]) -> AsyncIterator[URL]:
    target = ("port-forward", "--namespace", namespace, f"service/{names.UPLOAD_PROXY_SERVICE}")

    def no_route(cause: str) -> UserError:
        return UserError(
            f"The upload proxy has no published address, and {cause}. Expose Service {names.UPLOAD_PROXY_SERVICE} with "
            f"an Ingress, or run `kubectl {' '.join(target)} 8443:{service_port}` and add "
            "--uploadproxy-url https://127.0.0.1:8443."
        )

    if not (kubectl := shutil.which("kubectl")):
        raise no_route("there is no kubectl to forward a port with")
    command = (kubectl, *flags, *target, "--address=127.0.0.1")

    async def keep_forwarding(port: str, output: asyncio.StreamReader) -> None:
        """kubectl ends when its connection is cut."""
        await output.read()  # It reports each connection, and would block on a full pipe.
        while True:
            await anyio.sleep(_RESTART_SECONDS)
            async with _running(*command, f"{port}:{service_port}") as output:
                await output.read()

    async with _running(*command, f":{service_port}") as output:
        message, port = "no answer in time", None
        with anyio.move_on_after(_CONTACT_SECONDS):
            while not port and (line := await output.readline()):
                message = line.decode(errors="replace").strip() or message
                port = re.match(r"Forwarding from 127\.0\.0\.1:([0-9]+)", message)
        if not port:
            raise no_route(f"kubectl cannot forward a port to it ({message})")
        async with background() as tasks:
            tasks.start_soon(keep_forwarding, port[1], output)
            yield URL(f"https://127.0.0.1:{port[1]}")


@asynccontextmanager
async def _running(*command: str) -> AsyncIterator[asyncio.StreamReader]:
    """Run a program while the block does, and yield its output."""
    process = await asyncio.create_subprocess_exec(
        *command, stdin=asyncio.subprocess.DEVNULL, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.STDOUT
    )
    assert process.stdout
    try:
        yield process.stdout
    finally:
        with anyio.CancelScope(shield=True), suppress(ProcessLookupError):
            process.kill()
            await process.wait()
