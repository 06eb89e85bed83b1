"""HTTP to the API server: credentials, deadlines, throttling and plain words for failures."""

import asyncio
import ssl
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlencode

import aiohttp
import anyio
from aiohttp.abc import AbstractStreamWriter
from yarl import URL

from cdi_async.net.proxies import proxy_for
from cdi_async.runtime.auth.cluster import Cluster, Credential
from cdi_async.runtime.errors import ApiError, UnauthorizedError, UnreachableError, api_error
from cdi_async.version import __version__

Fence = Callable[[], None]  # Raises if this process may no longer write.
Query = Mapping[str, str | int]

REQUEST_SECONDS = 30.0
CONNECT_SECONDS = 10.0
_CONNECTIONS = 64
_THROTTLED_TRIES = 10
_SOCKS_PORT = 1080


class _FencedBody(aiohttp.BytesPayload):
    """Checks the fence as the bytes leave, since any time may have passed while waiting for a connection."""

    def __init__(self, body: bytes, content_type: str, fence: Fence) -> None:
        super().__init__(memoryview(body), content_type=content_type)
        self._fence = fence

    async def write_with_length(self, writer: AbstractStreamWriter, content_length: int | None) -> None:
        self._fence()
        await super().write_with_length(writer, content_length)


def _insist_on_name(context: ssl.SSLContext, name: str) -> None:
    """Make `context` verify `name`, because aiohttp-socks drops a request's `server_hostname`."""
    wrap = context.wrap_bio
    vars(context)["wrap_bio"] = lambda *buffers, **options: wrap(*buffers, **options | {"server_hostname": name})


def no_fence() -> None:
    pass


class Transport:
    """A pool of connections to one cluster. `answers` counts them by status and method."""

    def __init__(self, cluster: Cluster, answers: Counter[tuple[str, str]], *, pooled: bool = True) -> None:
        self.cluster = cluster
        self.answers = answers
        self._tls: tuple[bytes, ssl.SSLContext] | None = None
        self._proxy = URL(cluster.proxy) if cluster.proxy else None
        if not self._proxy and cluster.proxy_from_environment:
            self._proxy = proxy_for(URL(cluster.server))
        self._failures: tuple[type[Exception], ...] = (aiohttp.ClientError, OSError)
        limits: dict[str, Any] = {"limit": _CONNECTIONS} if pooled else {"limit": 0, "force_close": True}
        self._socks = bool(self._proxy and self._proxy.scheme.startswith("socks"))
        if self._proxy and self._socks:
            import aiohttp_socks as socks

            address = str(self._proxy.with_scheme("socks5").with_port(self._proxy.port or _SOCKS_PORT))
            connector: aiohttp.BaseConnector = socks.ProxyConnector.from_url(address, rdns=True, **limits)
            self._failures += (socks.ProxyError, socks.ProxyConnectionError, socks.ProxyTimeoutError, EOFError)
            self._proxy = None
        else:
            connector = aiohttp.TCPConnector(**limits)
        self._session = aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
            headers=[
                ("User-Agent", f"cdi-async/{__version__}"),
                ("Accept", "application/json, */*"),
                ("Accept-Encoding", "identity"),
                *cluster.headers,
            ],
        )

    async def close(self) -> None:
        await self._session.close()

    async def request(
        self,
        method: str,
        path: str,
        *,
        query: Query | None = None,
        body: bytes | None = None,
        content_type: str = "application/json",
        timeout: float = REQUEST_SECONDS,
        fence: Fence = no_fence,
        accept: str = "",
    ) -> bytes:
        """The body of a successful answer. Waits as told when throttled; repeats only what cannot have landed."""
        tries, rejected = 0, False
        while True:
            tries += 1
            fence()
            credential = await self.cluster.credentials.current()
            payload = None if body is None else _FencedBody(body, content_type, fence)
            try:
                async with asyncio.timeout(timeout):
                    return await (await self._send(method, path, query, payload, credential, accept)).read()
            except UnauthorizedError:
                if rejected or credential == await self.cluster.credentials.current():
                    raise
                rejected = True
            except ApiError as error:
                told_to_wait = error.status == 429 or (error.status >= 500 and method == "GET")
                if not told_to_wait or error.retry_after is None or tries >= _THROTTLED_TRIES:
                    raise
                await asyncio.sleep(error.retry_after)
            except self._failures as error:
                fence()
                raise self._unreachable(method, error) from error

    @asynccontextmanager
    async def stream(
        self, path: str, query: Query, timeout: float, accept: str = ""
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """The chunks of a long answer, which must end within `timeout`."""
        credential = await self.cluster.credentials.current()
        try:
            async with asyncio.timeout(timeout):
                async with asyncio.timeout(CONNECT_SECONDS):
                    response = await self._send("GET", path, query, None, credential, accept)
                async with response:
                    yield response.content.iter_any()
        except self._failures as error:
            raise self._unreachable("GET", error) from error

    async def _send(
        self,
        method: str,
        path: str,
        query: Query | None,
        payload: aiohttp.Payload | None,
        credential: Credential,
        accept: str,
    ) -> aiohttp.ClientResponse:
        if self._tls is None or self._tls[0] != credential.certificate:
            # Connections are pooled by TLS context, so a new certificate also means new connections.
            self._tls = credential.certificate, self.cluster.tls(credential.certificate)
            if self._socks and self.cluster.server_name:
                _insist_on_name(self._tls[1], self.cluster.server_name)
        headers = {"Authorization": credential.authorization} if credential.authorization else {}
        if accept:
            headers["Accept"] = accept
        response = await self._session.request(
            method,
            URL(
                f"{self.cluster.server}{path}?{urlencode(query)}" if query else self.cluster.server + path, encoded=True
            ),
            data=payload,
            headers=headers,
            ssl=self._tls[1],
            server_hostname=self.cluster.server_name,
            proxy=self._proxy,
            allow_redirects=False,
        )
        self.answers[str(response.status), method] += 1
        if response.status < 300:
            return response
        if response.status == 401:
            self.cluster.credentials.rejected(credential)
        raise api_error(await response.read(), response.status, response.headers.get("Retry-After", ""))

    def _unreachable(self, method: str, error: Exception) -> UnreachableError:
        self.answers["<error>", method] += 1
        remedy = "Check that the cluster is up and that the kubeconfig's context is the right one."
        match error:
            case aiohttp.ClientConnectorCertificateError(certificate_error=ssl.SSLCertVerificationError() as cause):
                reason = f"its certificate is not trusted ({cause.verify_message})"
                remedy = "Check certificate-authority and tls-server-name in the kubeconfig."
            case aiohttp.ClientHttpProxyError():  # Its own text would quote the proxy's password.
                reason, remedy = f"the proxy answered {error.status}", "Check proxy-url or HTTPS_PROXY."
            case TimeoutError():
                reason = "no answer in time"
            case aiohttp.ClientConnectorError():
                reason = str(error.os_error) or type(error.os_error).__name__
            case aiohttp.ClientResponseError():
                reason = "the answer is not HTTP"
            case _:
                reason = str(error) or type(error).__name__
        return UnreachableError(f"Cannot reach the API server at {self.cluster.server}: {reason}. {remedy}")


@asynccontextmanager
async def open_transport(
    cluster: Cluster, answers: Counter[tuple[str, str]], *, pooled: bool = True
) -> AsyncIterator[Transport]:
    transport = Transport(cluster, answers, pooled=pooled)
    try:
        yield transport
    finally:
        with anyio.CancelScope(shield=True):
            await transport.close()
