"""Takes the connection from a host application's kubernetes-asyncio `Configuration` or `ApiClient`.

Importing that library costs 40 MiB, so this module is loaded only for a host that has done so already.
"""

from pathlib import Path

import anyio
from kubernetes_asyncio.client import ApiClient, Configuration

from cdi_async.runtime.auth.cluster import (
    Cluster,
    Credential,
    CredentialCache,
    header_safe,
    proxy_url,
    read_file,
    server_url,
)
from cdi_async.runtime.errors import ConfigError

HOOK_SECONDS = 60
_REREAD_SECONDS = 1  # The library calls the hook for every request, so hooks renew a token only just in time.
_OUR_HEADERS = ("accept", "accept-encoding", "authorization", "content-type", "user-agent")


def cluster_of(given: Configuration | ApiClient) -> Cluster:
    """The server and its trust are read once. The token and the client certificate are followed as they change."""
    if not isinstance(given, Configuration | ApiClient):
        raise TypeError(f"configuration is a kubernetes_asyncio Configuration or ApiClient, not {type(given).__name__}")
    settings = given.configuration if isinstance(given, ApiClient) else given
    server = server_url(settings.host or "", "The Configuration's host")
    secure = server.startswith("https:")
    if settings.proxy_headers:
        raise ConfigError("The Configuration's proxy_headers are not supported. Put the proxy's login in its URL.")

    async def fetch() -> Credential:
        if not secure:  # As with kubectl, credentials never travel in the clear.
            return Credential()
        authorization = await _token(settings) or _default_headers(given).get("authorization", "")
        pair = (_read(settings.cert_file, "cert_file"), _read(settings.key_file, "key_file"))
        return Credential(header_safe(authorization), pair[0] and b"\n".join(pair), _REREAD_SECONDS)

    headers = tuple(header for header in _default_headers(given).items() if header[0] not in _OUR_HEADERS)
    return Cluster(
        server=server,
        credentials=CredentialCache(fetch),
        authority=_read(settings.ssl_ca_cert, "ssl_ca_cert"),
        verify=settings.verify_ssl,
        server_name=settings.tls_server_name if secure else None,
        proxy=proxy_url(settings.proxy, "The Configuration's proxy"),
        proxy_from_environment=settings.trust_env,
        headers=headers if secure else (),
    )


async def _token(settings: Configuration) -> str | None:
    try:
        with anyio.fail_after(HOOK_SECONDS):
            token: str | None = await settings.get_api_key_with_prefix("BearerToken")  # It calls the refresh hook.
    except Exception as error:  # Its text is left out, because it may quote a secret.
        raise ConfigError(
            f"The Configuration's refresh_api_key_hook failed with {type(error).__name__}. Call it by hand to see why."
        ) from error
    return token


def _default_headers(given: Configuration | ApiClient) -> dict[str, str]:
    if not isinstance(given, ApiClient):
        return {}
    headers = {name.lower(): value for name, value in given.default_headers.items()}
    return headers | ({"cookie": given.cookie} if given.cookie else {})


def _read(path: str | None, setting: str) -> bytes:
    return read_file(Path(path), f"the Configuration's {setting}") if path else b""
