"""Which proxy, if any, the usual environment variables choose for a URL."""

import ipaddress
import os
from collections.abc import Mapping
from contextlib import suppress

from yarl import URL

from cdi_async.errors import UserError

_LOOPBACK = ("localhost", "127.0.0.0/8", "::1")


def proxy_setting(url: URL, environment: Mapping[str, str]) -> str | None:
    """The proxy for `url`, with a scheme. `no_proxy` takes `*`, CIDRs, and hosts and suffixes with optional ports."""

    def setting(name: str) -> str:
        return (environment.get(name) or environment.get(name.upper()) or "").strip()

    proxy = setting(f"{url.scheme}_proxy")
    if not proxy or any(_covers(entry, url) for entry in setting("no_proxy").lower().replace(",", " ").split()):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def proxy_for(url: URL, environment: Mapping[str, str] = os.environ) -> URL | None:
    """The proxy for `url` as kubectl chooses it: loopback addresses get none."""
    if not (proxy := proxy_setting(url, environment)) or any(_covers(entry, url) for entry in _LOOPBACK):
        return None
    with suppress(ValueError):
        chosen = URL(proxy)
        if chosen.host and chosen.scheme in ("http", "https", "socks5", "socks5h"):
            return chosen
    raise UserError(f"{url.scheme.upper()}_PROXY is not a proxy's URL. Write it as http://HOST:PORT, or unset it.")


def _covers(entry: str, url: URL) -> bool:
    host = (url.raw_host or "").lower().rstrip(".")
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    except ValueError:
        name = entry.removesuffix(f":{url.port}").lstrip("*.").strip("[]")
        return entry == "*" or host == name or host.endswith(f".{name}")
