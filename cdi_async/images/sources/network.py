"""Settings for reaching a server, and the rules about URLs, headers and proxies."""

import base64
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from urllib.parse import quote, unquote

import msgspec
from yarl import URL

from cdi_async.images.errors import SettingError
from cdi_async.net.proxies import proxy_setting

DEFAULT_CONNECTIONS = 8

_HEADER = re.compile(r"([!#$%&'*+.^_`|~0-9A-Za-z-]+)[ \t]*:[ \t]*([^\x00-\x08\x0a-\x1f\x7f]*)")
_OUR_HEADERS = frozenset({"range", "if-range", "accept-encoding", "content-length", "transfer-encoding"})


class Network(msgspec.Struct, frozen=True, kw_only=True):
    """TLS trust, proxy, connection, timeout and retry settings."""

    ca_paths: tuple[Path, ...] = ()  # PEM files, or directories of them, trusted beside the system's roots.
    insecure: bool = False  # Do not check certificates.
    # http_proxy, https_proxy and no_proxy, in either case. None: the process's environment.
    proxy_variables: Mapping[str, str] | None = None
    connections: int = DEFAULT_CONNECTIONS  # The most that one download uses.
    stall_seconds: float = 45
    first_byte_seconds: float = 600  # A proxy that scans for viruses is silent until it has the whole file.
    attempts: int = 5  # In a row, without a byte of progress.
    first_pause_seconds: float = 0.25  # It doubles with each attempt.

    def __repr__(self) -> str:
        return "Network(...)"  # A proxy's address may hold a password.


class Login(msgspec.Struct, frozen=True):
    """A user and password, or an access key's id and secret."""

    user: str
    password: str

    def __repr__(self) -> str:
        return "Login(...)"

    def trimmed(self) -> "Login":
        """Without the line ends that `echo` leaves in a Secret."""
        return Login(self.user.strip("\ufeff\r\n"), self.password.strip("\ufeff\r\n"))

    def basic(self) -> str:
        login = self.trimmed()
        return "Basic " + base64.b64encode(f"{login.user}:{login.password}".encode(errors="replace")).decode()


def shown(url: URL) -> str:
    """A URL without its user, password and query, any of which may be a secret."""
    return f"{url.origin()}{url.raw_path[:300]}"


def parse_url(text: str, base: URL | None = None) -> URL:
    """An http(s) URL with its escapes exactly as written, since a signature may cover them."""
    try:
        escaped = re.sub(r"[^\x21-\x7e]+", lambda match: quote(match[0], errors="surrogateescape"), text.strip())
        url = URL(escaped, encoded=True)
        if url.absolute and url.scheme:
            url = URL.build(
                scheme=url.scheme.lower(),
                authority=URL(text.strip()).raw_authority,  # Here the host is checked, and spelled for DNS.
                path=url.raw_path or "/",
                query_string=url.raw_query_string,
                encoded=True,
            )
        elif base is not None:
            url = base.join(url).with_fragment(None)
        if url.scheme in ("http", "https") and url.raw_host and url.port:
            url.raw_host.encode("idna")
            return url
    except ValueError:
        pass
    raise SettingError("The URL is not valid. Write it as http://host/path or https://host/path.")


def object_url(text: str, endpoint: str) -> URL:
    """Where `s3://bucket/key` or `gs://bucket/key` is. As in those services' own tools, the key is not escaped."""
    scheme, _, name = text.strip().partition("://")
    bucket, _, key = name.partition("/")
    if not re.fullmatch(r"[\w.-]+", bucket) or not key:
        raise SettingError(f"The URL is not valid. Write it as {scheme}://bucket/key.")
    base = split_login(parse_url(endpoint))[0]
    return base.with_path(f"{base.raw_path.rstrip('/')}/{quote(name, errors='surrogateescape')}", encoded=True)


def split_login(url: URL) -> tuple[URL, Login | None]:
    if url.raw_user is None and url.raw_password is None:
        return url, None
    return url.with_user(None), Login(unquote(url.raw_user or ""), unquote(url.raw_password or ""))


def parse_headers(lines: Iterable[str]) -> list[tuple[str, str]]:
    """Parse lines of `Name: value`, dropping headers that the download sets itself, such as Range."""
    headers = []
    for number, line in enumerate(lines, 1):
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        if not (match := _HEADER.fullmatch(line)):
            raise SettingError(f"Extra header number {number} is not one line of the form 'Name: value'.")
        if match[1].lower() not in _OUR_HEADERS:
            headers.append((match[1], match[2]))
    return headers


def may_share_credentials(first: URL, other: URL) -> bool:
    """Whether credentials may follow a redirect: within one origin, or from http to https on the same host."""
    if first.raw_host != other.raw_host:
        return False
    return (first.scheme, first.port) == (other.scheme, other.port) or (first.scheme, other.scheme) == ("http", "https")


def proxy_for(url: URL, network: Network) -> URL | None:
    proxy = proxy_setting(url, os.environ if network.proxy_variables is None else network.proxy_variables)
    try:
        return parse_url(proxy) if proxy else None
    except SettingError:
        raise SettingError(f"{url.scheme}_proxy is not valid. Write it as http://host:port.") from None
