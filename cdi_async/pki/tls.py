"""TLS contexts and keys that follow their files, so that rotation needs no restart.

Workers import this module, so it must not import `runtime`.
"""

import logging
import ssl
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from cdi_async.errors import UserError

log = logging.getLogger(__name__)

T = TypeVar("T")


class TlsSettings(NamedTuple):
    minimum_version: ssl.TLSVersion = ssl.TLSVersion.TLSv1_2
    ciphers: str = "ECDHE+AESGCM:ECDHE+CHACHA20"  # Up to TLS 1.2; those of TLS 1.3 cannot be chosen.


class Reloading(Generic[T]):
    """A value that is rebuilt whenever its inputs change.

    The first attempt must work. A later failure, as from a half-written file, leaves the last good value in use.
    """

    def __init__(self, what: str, inputs: Callable[[], object], make: Callable[[], T]) -> None:
        self._what, self._inputs, self._make = what, inputs, make
        try:
            self._seen = inputs()
            self._value = make()
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot load {what}: {error}. Check that the files are there and hold PEM.") from error

    def __call__(self) -> T:
        try:
            if (inputs := self._inputs()) != self._seen:
                self._seen = inputs
                self._value = self._make()
                log.info("Reloaded %s", self._what)
        except (OSError, ValueError, UserError) as error:
            log.warning("Cannot reload %s, so the last good one stays in use: %s", self._what, error)
        return self._value


def reloading_file(path: Path, parse: Callable[[bytes], T]) -> Reloading[T]:
    return Reloading(str(path), path.read_bytes, lambda: parse(path.read_bytes()))


class _ReloadingContext(ssl.SSLContext):
    """Hands each new connection to the current context. An SNI callback would be too late to change TLS versions."""

    current: Reloading[ssl.SSLContext]

    def wrap_bio(self, *args: Any, **kwargs: Any) -> ssl.SSLObject:
        return self.current().wrap_bio(*args, **kwargs)

    def wrap_socket(self, *args: Any, **kwargs: Any) -> ssl.SSLSocket:
        return self.current().wrap_socket(*args, **kwargs)


def server_context(
    directory: Path,
    client_authorities: Callable[[], str] = str,
    settings: Callable[[], TlsSettings] = TlsSettings,
) -> ssl.SSLContext:
    """A server context with tls.crt and tls.key. A client certificate is optional, for probes, but must verify."""

    def make() -> ssl.SSLContext:
        context = _context(ssl.PROTOCOL_TLS_SERVER, directory, client_authorities(), settings())
        context.verify_mode = ssl.CERT_OPTIONAL if client_authorities() else ssl.CERT_NONE
        # A client that closes with a ticket unread sends a reset, which can cost the end of what it has sent.
        context.num_tickets = 0
        return context

    context = _ReloadingContext(ssl.PROTOCOL_TLS_SERVER)
    context.current = Reloading(
        f"the server certificate in {directory}", lambda: (_pair(directory), client_authorities(), settings()), make
    )
    return context


def client_context(directory: Path, server_authorities: Path) -> ssl.SSLContext:
    """A client context that presents tls.crt and tls.key, and trusts only the given bundle."""
    context = _ReloadingContext(ssl.PROTOCOL_TLS_CLIENT)
    context.current = Reloading(
        f"the client certificate in {directory} with the authorities in {server_authorities}",
        lambda: (_pair(directory), server_authorities.read_bytes()),
        lambda: _context(ssl.PROTOCOL_TLS_CLIENT, directory, read_authorities(server_authorities), TlsSettings()),
    )
    return context


def read_authorities(path: Path) -> str:
    # OpenSSL wants ASCII, which a byte order mark or a comment may not be.
    pem = path.read_bytes().decode("ascii", "ignore")
    if "-----BEGIN" not in pem:
        raise ValueError(f"{path} holds no certificate")
    return pem


def peer_name(certificate: dict[str, Any] | None) -> str | None:
    """The common name in a connection's verified `peercert`; None if the peer showed no certificate."""
    if not certificate:
        return None
    names = [value for part in certificate.get("subject", ()) for key, value in part if key == "commonName"]
    return names[-1] if names else ""


def _pair(directory: Path) -> tuple[bytes, bytes]:
    return (directory / "tls.crt").read_bytes(), (directory / "tls.key").read_bytes()


def _context(protocol: Any, directory: Path, authorities: str, settings: TlsSettings) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # An old version was asked for.
        context.minimum_version = settings.minimum_version
    context.set_ciphers(settings.ciphers)
    # The empty password makes an encrypted key fail, where OpenSSL would prompt.
    context.load_cert_chain(directory / "tls.crt", directory / "tls.key", password="")
    if authorities:
        context.load_verify_locations(cadata=authorities)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # As in Kubernetes, a bundle need not hold a root.
    return context
