"""The HTTP client under every remote source: trust, proxies, redirects, retries, and errors without secrets."""

import codecs
import logging
import os
import re
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import cached_property
from http import HTTPStatus
from typing import TypeVar

import aiohttp
import tenacity
from anyio.abc import TaskGroup
from yarl import URL

from cdi_async.images.chunks import KIB, MIB
from cdi_async.images.errors import (
    DnsError,
    HttpStatusError,
    SettingError,
    SourceError,
    TlsError,
    TransferError,
    VersionGoneError,
)
from cdi_async.images.sources.network import Network, may_share_credentials, parse_url, proxy_for, shown, split_login
from cdi_async.tasks import background
from cdi_async.version import __version__

logger = logging.getLogger(__name__)
T = TypeVar("T")

Response = aiohttp.ClientResponse
Headers = list[tuple[str, str]]
Body = Mapping[str, str] | bytes  # A form's fields, or a document.
BROKEN = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)

# CDI's name comes first, so that a proxy's rules for its importer still match after a takeover.
_USER_AGENT = f"cdi-golang-importer cdi-async/{__version__}"
_MAX_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_TRANSIENT = (408, 425, 429, 500, 502, 503, 504)
_LONGEST_PAUSE = 15
_ERROR_BYTES = 4 * KIB
_PEM = re.compile(rb"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")
_REMEDIES = {
    401: "Check the credentials.",
    403: "Check the credentials, or whether a signed link has expired.",
    404: "Check the address.",
    407: "Check the proxy's credentials.",
    429: "The server limits requests; wait, or log in.",
}


class Access:
    """The credentials for one origin. Its headers are never sent to another."""

    def __init__(self, base_url: URL, headers: Headers | None = None) -> None:
        self.base_url = base_url
        self._headers = headers or []

    def locate(self, url: URL) -> URL:
        """The URL to request in place of `url`, if the server has moved."""
        return url

    async def headers(self, client: "Client", method: str, url: URL) -> Headers:
        return self._headers

    async def handle_error(self, client: "Client", response: Response) -> URL | None:
        """React to an error response, as by fetching a token. Returns the URL to retry, or None to give up."""
        return None


class _MirrorError(HttpStatusError):
    """The target of a redirect has failed. A retry may be redirected to another mirror."""


class _BusyError(HttpStatusError):
    retry_after = 0


def _read_authorities(network: Network) -> str:
    found: list[bytes] = []
    for path in network.ca_paths:
        try:
            files = sorted(each for each in path.iterdir() if each.is_file()) if path.is_dir() else [path]
            contents = [file.read_bytes().removeprefix(codecs.BOM_UTF8).strip() for file in files]
        except OSError as error:
            raise SettingError(f"Cannot read the CA certificates in {path}: {error.strerror}.") from error
        certificates = [each for content in contents for each in _PEM.findall(content)]
        # Empty means none: KubeVirt's export writes an empty ca.pem when it knows no certificate for its host.
        if any(contents) and not certificates:
            raise SettingError(f"{path} holds no PEM certificate. Give the CA's certificate in PEM form.")
        found += certificates
    return "\n".join(line.strip() for line in b"\n".join(found).decode().splitlines())


def _tls_context(authorities: str) -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Home-made CAs often lack the extensions it asks for.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if authorities:
        try:
            context.load_verify_locations(cadata=authorities)
        except ssl.SSLError as error:
            raise SettingError("A CA certificate is damaged. Give it again in PEM form.") from error
    return context


def trusting(network: Network) -> ssl.SSLContext:
    """The network's trust, for a client other than ours."""
    return _tls_context(_read_authorities(network))


async def read_small(response: Response, limit: int) -> bytes:
    """Read a whole body of at most `limit` bytes."""
    body = bytearray()
    async with response:
        try:
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) > limit:
                    raise SourceError(f"{shown(response.url)} sent over {limit} bytes. Check the address.")
        except BROKEN:
            raise TransferError(f"The answer from {shown(response.url)} broke off. Check the network.") from None
    return bytes(body)


async def error_body(response: Response) -> bytes:
    """The start of an error's body. It can be read once."""
    body = b""
    with suppress(*BROKEN):
        while len(body) < _ERROR_BYTES and (more := await response.content.read(_ERROR_BYTES - len(body))):
            body += more
    return body


def _error_code(body: bytes) -> str:
    """The error code in an S3, GCS, OAuth or registry response. The rest of the body may quote our secrets."""
    code = re.search(rb'(?:<Code>\s*|"code": ?"|"error": ?")([A-Za-z_][\w.]{0,39})\s*[<"]', body)
    return f" ({code[1].decode()})" if code else ""


def status_error(response: Response, body: bytes, *, redirected: bool = False) -> SourceError:
    status, url = response.status, shown(response.url)
    if status == HTTPStatus.PRECONDITION_FAILED:
        return VersionGoneError(f"{url} has changed since its version was looked up (HTTP 412). Look it up again.")
    phrase = next((known.phrase for known in HTTPStatus if known == status), "")
    remedy = _REMEDIES.get(status, "Check the address and the server.")
    message = f"{url} answered HTTP {status} {phrase}{_error_code(body)}. {remedy}"
    if status in _TRANSIENT:
        busy = _BusyError(message, status)
        with suppress(ValueError):
            busy.retry_after = int(response.headers.get("Retry-After", ""))
        return busy
    return (_MirrorError if redirected and status in (403, 404, 410) else HttpStatusError)(message, status)


def _connection_failure(error: Exception, url: URL, proxy: URL | None) -> SourceError:
    """Describe a failed connection without aiohttp's message, which quotes the whole URL."""
    where = f"{url.origin()}" + (f" through the proxy {proxy.origin()}" if proxy else "")
    match error:
        case aiohttp.ClientConnectorDNSError():
            return DnsError(f"Cannot resolve the host name {error.host}. Check its spelling, and DNS.")
        case aiohttp.ClientConnectorCertificateError():
            cause = getattr(error.certificate_error, "verify_message", "it is not valid")
            return TlsError(f"The TLS certificate of {where} is not trusted: {cause}. Give its CA's certificate.")
        case aiohttp.ClientSSLError():
            cause = getattr(error.os_error, "reason", None) or "no reason given"
            return TlsError(f"The TLS handshake with {where} failed ({cause}). Check that it speaks HTTPS.")
        case aiohttp.ClientHttpProxyError():
            remedy = _REMEDIES[407] if error.status == 407 else "Check the proxy's rules."
            return HttpStatusError(f"Cannot reach {where}: it answered HTTP {error.status}. {remedy}", error.status)
        case TimeoutError():
            cause = "it does not answer"
        case OSError(errno=int(number)) if number > 0:
            cause = os.strerror(number).lower()
        case _:
            cause = "it hung up, or does not speak HTTP"
    return TransferError(f"Cannot reach {where}: {cause}. Check the address and the network.")


class Client:
    def __init__(self, session: aiohttp.ClientSession, network: Network, tasks: TaskGroup) -> None:
        self.network = network
        self.tasks = tasks  # For requests that run beside their caller. They end with the client.
        self._session = session
        self._authorities = _read_authorities(network)

    @cached_property
    def _trust(self) -> ssl.SSLContext:
        return _tls_context(self._authorities)

    async def retrying(self, call: Callable[[], Awaitable[T]]) -> T:
        """Await `call`, with retries and backoff after transient failures."""
        backoff = tenacity.wait_random_exponential(self.network.first_pause_seconds * 2, _LONGEST_PAUSE)

        def pause(state: tenacity.RetryCallState) -> float:
            error = state.outcome.exception() if state.outcome else None
            logger.info("Trying again", extra={"cause": str(error)})
            return max(backoff(state), min(getattr(error, "retry_after", 0), _LONGEST_PAUSE))

        async def attempt() -> T:
            return await call()

        retry = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type((TransferError, _BusyError, _MirrorError)),
            stop=tenacity.stop_after_attempt(self.network.attempts)
            | tenacity.stop_after_delay(self.network.first_byte_seconds),
            wait=pause,
            reraise=True,
        )
        return await retry(attempt)

    async def _send(self, method: str, url: URL, headers: Headers, form: Body | None, *, is_patient: bool) -> Response:
        stall = self.network.stall_seconds
        silence = self.network.first_byte_seconds if is_patient else stall
        proxy = proxy_for(url, self.network)
        uses_tls = "https" in (url.scheme, proxy and proxy.scheme)
        try:
            response = await self._session.request(
                method,
                url,
                headers=headers,
                data=form,
                allow_redirects=False,
                proxy=proxy,
                timeout=aiohttp.ClientTimeout(connect=stall, sock_read=silence),
                ssl=self._trust if uses_tls and not self.network.insecure else not uses_tls,
            )
        except BROKEN as error:
            raise _connection_failure(error, url, proxy) from None
        except ValueError:
            raise SettingError(f"A header or credential for {url.origin()} holds a forbidden character.") from None
        if is_patient and response.connection and (protocol := response.connection.protocol) is not None:
            protocol.read_timeout = stall
            protocol.start_timeout()
        return response

    async def request(
        self,
        method: str,
        url: URL,
        access: Access | None = None,
        headers: Sequence[tuple[str, str]] = (),
        form: Body | None = None,
        *,
        is_patient: bool = False,
    ) -> Response:
        """Send a request and follow its redirects, without retries. The caller closes the response.

        is_patient: wait `first_byte_seconds` for the headers, not `stall_seconds`.
        """
        url = access.locate(url) if access else url
        redirects, may_retry, first = 0, True, url
        own_host = (access.base_url if access else url).host
        while True:
            own = access if access and may_share_credentials(access.base_url, url) else None
            secrets = await own.headers(self, method, url) if own else []
            public = [(name, value) for name, value in headers if name.lower() != "host" or url.host == own_host]
            response = await self._send(method, url, [*public, *secrets], form, is_patient=is_patient)
            if 200 <= response.status < 300:
                return response
            async with response:
                if own and may_retry and (again := await own.handle_error(self, response)):
                    url, may_retry = again, False
                    continue
                if response.status not in _REDIRECTS or "Location" not in response.headers or form:
                    raise status_error(response, await error_body(response), redirected=redirects > 0)
            if (redirects := redirects + 1) > _MAX_REDIRECTS:
                raise SourceError(f"{shown(first)} redirects more than {_MAX_REDIRECTS} times. Check the address.")
            try:
                url = split_login(parse_url(response.headers["Location"], url))[0]
            except SettingError:
                raise SourceError(f"{shown(url)} redirects to what is not an http(s) URL. Check the server.") from None

    async def fetch(
        self,
        url: URL,
        access: Access | None = None,
        headers: Sequence[tuple[str, str]] = (),
        form: Mapping[str, str] | None = None,
    ) -> bytes:
        """GET a short document, with retries; POST if there is a form."""

        async def once() -> bytes:
            return await read_small(await self.request("POST" if form else "GET", url, access, headers, form), 4 * MIB)

        return await self.retrying(once)


@asynccontextmanager
async def connect(network: Network) -> AsyncIterator[Client]:
    # No `trust_env`: aiohttp would take credentials from ~/.netrc.
    async with (
        aiohttp.ClientSession(
            headers={"User-Agent": _USER_AGENT, "Accept-Encoding": "identity"},
            cookie_jar=aiohttp.CookieJar(unsafe=True, quote_cookie=False),  # `unsafe` admits hosts named by address.
            auto_decompress=False,
            read_bufsize=MIB,
            max_line_size=64 * KIB,
            max_field_size=64 * KIB,
        ) as session,
        background() as tasks,
    ):
        yield Client(session, network, tasks)
