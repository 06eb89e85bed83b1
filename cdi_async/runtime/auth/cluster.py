"""Where an API server is, how to trust it, and who we are to it."""

import os
import ssl
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import anyio
from yarl import URL

from cdi_async.runtime.errors import ConfigError

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
REREAD_SECONDS = 50.0


@dataclass(frozen=True)
class Credential:
    """An Authorization header, a client certificate or both, and the seconds for which to use them."""

    authorization: str = field(default="", repr=False)
    certificate: bytes = field(default=b"", repr=False)  # PEM: the chain, then the key.
    good_for: float = field(default=REREAD_SECONDS, compare=False)


class CredentialCache:
    """Keeps a credential until it expires or the server rejects it. Callers that need a new one share the fetch."""

    def __init__(self, fetch: Callable[[], Awaitable[Credential]]) -> None:
        self._fetch = fetch
        self._lock = anyio.Lock()
        self._credential = Credential()
        self._expires = 0.0

    async def current(self) -> Credential:
        # Wall time, because tokens go on ageing while a laptop sleeps.
        if time.time() >= self._expires:
            async with self._lock:
                if time.time() >= self._expires:
                    self._credential = await self._fetch()
                    self._expires = time.time() + self._credential.good_for
        return self._credential

    def rejected(self, credential: Credential) -> None:
        if credential is self._credential:
            self._expires = 0.0


@dataclass(frozen=True)
class Cluster:
    """All that is needed to connect to one API server."""

    server: str
    credentials: CredentialCache
    authority: bytes = b""  # PEM. Empty: the system's roots.
    verify: bool = True
    server_name: str | None = None
    proxy: str | None = field(default=None, repr=False)
    proxy_from_environment: bool = True  # Used if `proxy` is not set.
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    namespace: str = "default"

    def tls(self, certificate: bytes) -> ssl.SSLContext:
        context = tls_context(self.server, self.authority, verify=self.verify)
        if certificate:
            try:
                with _as_file(certificate) as path:
                    context.load_cert_chain(path, password="")
            except ssl.SSLError as error:
                raise ConfigError(
                    f"The client certificate and key for {self.server} are not a matching, unencrypted PEM pair. "
                    "Get a fresh kubeconfig."
                ) from error
        return context


def tls_context(peer: str, authority: bytes, *, verify: bool = True) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Not create_default_context: older cluster CAs fail 3.13's.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        if not verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        elif authority:
            context.load_verify_locations(cadata=authority.decode("ascii", "ignore"))
        else:
            context.load_default_certs()
    except (ssl.SSLError, ValueError) as error:
        raise ConfigError(
            f"The certificate authority for {peer} is not a PEM certificate. Get a fresh kubeconfig."
        ) from error
    return context


@contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """The ssl module reads keys only from files. Linux has one that needs no disk, which a pod may not write to."""
    if hasattr(os, "memfd_create"):
        with open(os.memfd_create("key"), "wb", buffering=0) as memory:
            memory.write(content)
            yield f"/proc/self/fd/{memory.fileno()}"
    else:
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(content)
            yield file.name


def read_file(path: Path, purpose: str) -> bytes:
    """A credential file's content, less the byte order mark that some editors add."""
    try:
        return path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise ConfigError(
            f"Cannot read {purpose} {path}: {error.strerror}. Restore it, or correct its path."
        ) from error


def server_url(text: str, setting: str) -> str:
    """The API server's URL, without a user or a trailing slash. `setting` names its origin in an error."""
    return str(_url(text, setting, ("https", "http")).with_user(None)).rstrip("/")


def proxy_url(text: str | None, setting: str) -> str | None:
    return str(_url(text, setting, ("http", "https", "socks5"))) if text else None


def _url(text: str, setting: str, schemes: tuple[str, ...]) -> URL:
    try:
        url = URL(text)
        if url.scheme in schemes and url.host and url.port != 0:
            return url
    except ValueError:
        pass
    raise ConfigError(f"{setting} is not a URL. Write it as {' or '.join(schemes)}, then ://HOST:PORT.")


def header_safe(authorization: str) -> str:
    authorization = authorization.strip()
    if not (authorization.isascii() and authorization.isprintable()):
        raise ConfigError("The token holds a line break or another character that no token has. Log in again.")
    return authorization


def in_cluster(account: Path = SERVICE_ACCOUNT) -> Cluster | None:
    """The cluster that this pod runs in, if any."""
    host, port = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT")
    if not (host and port and (account / "token").exists()):
        return None

    async def fetch() -> Credential:
        token = read_file(account / "token", "the service account token").decode(errors="replace")
        return Credential(header_safe(f"Bearer {token.strip()}"))

    namespace = account / "namespace"
    return Cluster(
        server=f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}",
        credentials=CredentialCache(fetch),
        authority=read_file(account / "ca.crt", "the cluster's certificate authority"),
        namespace=namespace.read_text().strip() if namespace.exists() else "default",
    )
