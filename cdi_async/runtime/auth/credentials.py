"""Turns a kubeconfig's context into a Cluster, through kubernetes-asyncio's loader and around its traps."""

import base64
import binascii
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import quote

from yarl import URL

from cdi_async.runtime.auth import library
from cdi_async.runtime.auth.cluster import REREAD_SECONDS, Cluster, Credential, CredentialCache, header_safe, read_file
from cdi_async.runtime.auth.exec_plugin import run_plugin
from cdi_async.runtime.auth.kubeconfig import AuthProvider, Selection, UserEntry
from cdi_async.runtime.auth.oidc import Oidc, seconds_left
from cdi_async.runtime.errors import ConfigError
from cdi_async.runtime.objects import Json


@dataclass
class _Loaded:
    """What the library's loader fills in, in place of its own `Configuration`."""

    host: str = ""
    verify_ssl: bool = True
    tls_server_name: str | None = None
    proxy: str | None = None
    api_key: dict[str, str] = field(default_factory=dict, repr=False)


async def cluster_of(selection: Selection) -> Cluster:
    entry, user = selection.cluster, selection.user
    authority = _pem(entry.certificate_authority_data, entry.certificate_authority, "certificate-authority")
    server = _server(selection, has_authority=bool(authority))
    secure = server.startswith("https:")
    oidc = _oidc(selection) if secure else None

    async def fetch() -> Credential:
        if not secure:  # As with kubectl, credentials never travel in the clear.
            return Credential()
        chain = _pem(user.client_certificate_data, user.client_certificate, "client-certificate")
        key = _pem(user.client_key_data, user.client_key, "client-key")
        token, good_for = _token(user), REREAD_SECONDS
        if oidc and not token:
            token = await oidc.token()
            good_for = max(1, min(good_for, seconds_left(token)))
        authorization = header_safe((await _load(selection, server, token)).api_key.get("BearerToken", ""))
        if user.exec and not (authorization or chain):
            return await run_plugin(user.exec, selection, authority)
        return Credential(authorization, chain and chain + b"\n" + key, good_for)

    loaded = await _load(selection, server)
    cluster = Cluster(
        server=loaded.host,
        credentials=CredentialCache(fetch),
        authority=authority,
        verify=loaded.verify_ssl,
        server_name=loaded.tls_server_name if secure else None,
        proxy=_proxy(loaded.proxy),
        namespace=selection.namespace,
    )
    return replace(cluster, headers=_impersonation(user)) if secure else cluster


def _token(user: UserEntry) -> str:
    if user.token_file and not (user.token and not Path(user.token_file).exists()):
        return read_file(Path(user.token_file), "the tokenFile").decode(errors="replace").strip()
    return user.token.strip()


async def _load(selection: Selection, server: str, token: str = "") -> _Loaded:
    """The library's view of the context.

    Certificates are kept from it, because it leaves private keys in temporary files, and so are plugins, which it runs
    with no deadline and never again.
    """
    entry, user = selection.cluster, selection.user
    cluster = {
        "server": server,
        "insecure-skip-tls-verify": entry.insecure_skip_tls_verify,
        "tls-server-name": entry.tls_server_name,
        "proxy-url": entry.proxy_url,
    }
    credentials: Json = {"token": token}
    if user.username:
        credentials |= {"username": user.username, "password": user.password}
    document = {
        "current-context": "it",
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "clusters": [{"name": "it", "cluster": {name: value for name, value in cluster.items() if value}}],
        "users": [{"name": "it", "user": credentials}],
    }
    loaded = _Loaded()
    await library.kube_config().load_kube_config_from_dict(document, client_configuration=loaded)
    return loaded


def _oidc(selection: Selection) -> Oidc | None:
    match selection.user.auth_provider:
        case None:
            return None
        case AuthProvider(name="oidc", config=config):
            name = "idp-certificate-authority"
            return Oidc(selection.user_name, config, _pem(config.get(f"{name}-data", ""), config.get(name, ""), name))
        case other:
            raise ConfigError(
                f"Cannot log in as {selection.user_name!r}: kubectl, too, has dropped the auth-provider "
                f"{other.name!r}. Get a kubeconfig that uses your cloud's credential plugin."
            )


def _pem(data: str, path: str, name: str) -> bytes:
    if not data:
        return read_file(Path(path), f"the {name}") if path else b""
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except (binascii.Error, ValueError):
        raise ConfigError(f"The kubeconfig's {name}-data is not base64. Get a fresh kubeconfig.") from None


def _server(selection: Selection, *, has_authority: bool) -> str:
    server, user = selection.cluster.server.strip(), selection.user
    if "://" not in server:
        has_certificate = user.client_certificate or user.client_certificate_data
        secure = has_authority or has_certificate or selection.cluster.insecure_skip_tls_verify
        server = f"{'https' if secure else 'http'}://{server}"
    return str(_url(server, "server", ("https", "http")).with_user(None))


def _proxy(proxy: str | None) -> str | None:
    return proxy and str(_url(proxy, "proxy-url", ("http", "https", "socks5")))


def _url(text: str, name: str, schemes: tuple[str, ...]) -> URL:
    try:
        url = URL(text)
        if url.scheme in schemes and url.host and url.port != 0:
            return url
    except ValueError:
        pass
    raise ConfigError(f"The kubeconfig's {name} is not a URL. Write it as {' or '.join(schemes)}, then ://HOST:PORT.")


def _impersonation(user: UserEntry) -> tuple[tuple[str, str], ...]:
    headers = [("Impersonate-User", user.as_user), ("Impersonate-Uid", user.as_uid)]
    headers += [("Impersonate-Group", group) for group in user.as_groups]
    for name, values in user.as_user_extra.items():
        headers += [(f"Impersonate-Extra-{quote(name, safe='')}", value) for value in values]
    if not all(value.isprintable() for _, value in headers):
        raise ConfigError("A name to impersonate (as, as-groups) holds a control character. Correct the kubeconfig.")
    return tuple((name, value) for name, value in headers if value)
