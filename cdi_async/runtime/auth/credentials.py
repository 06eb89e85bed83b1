"""Turns a kubeconfig's context into a Cluster and its credentials."""

import base64
import binascii
from pathlib import Path
from urllib.parse import quote

from cdi_async.runtime.auth.cluster import (
    REREAD_SECONDS,
    Cluster,
    Credential,
    CredentialCache,
    header_safe,
    proxy_url,
    read_file,
    server_url,
)
from cdi_async.runtime.auth.exec_plugin import run_plugin
from cdi_async.runtime.auth.kubeconfig import AuthProvider, Selection, UserEntry
from cdi_async.runtime.auth.oidc import Oidc, seconds_left
from cdi_async.runtime.errors import ConfigError


def cluster_of(selection: Selection) -> Cluster:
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
        authorization = header_safe(f"Bearer {token}" if token else _basic(user))
        if user.exec and not (authorization or chain):
            return await run_plugin(user.exec, selection, authority)
        return Credential(authorization, chain and chain + b"\n" + key, good_for)

    return Cluster(
        server=server,
        credentials=CredentialCache(fetch),
        authority=authority,
        verify=not entry.insecure_skip_tls_verify,
        server_name=(entry.tls_server_name or None) if secure else None,
        proxy=proxy_url(entry.proxy_url, "The kubeconfig's proxy-url"),
        headers=_impersonation(user) if secure else (),
        namespace=selection.namespace,
    )


def _token(user: UserEntry) -> str:
    if user.token_file and not (user.token and not Path(user.token_file).exists()):
        return read_file(Path(user.token_file), "the tokenFile").decode(errors="replace").strip()
    return user.token.strip()


def _basic(user: UserEntry) -> str:
    pair = f"{user.username}:{user.password}".encode()
    return f"Basic {base64.b64encode(pair).decode()}" if user.username else ""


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
    return server_url(server, "The kubeconfig's server")


def _impersonation(user: UserEntry) -> tuple[tuple[str, str], ...]:
    headers = [("Impersonate-User", user.as_user), ("Impersonate-Uid", user.as_uid)]
    headers += [("Impersonate-Group", group) for group in user.as_groups]
    for name, values in user.as_user_extra.items():
        headers += [(f"Impersonate-Extra-{quote(name, safe='')}", value) for value in values]
    if not all(value.isprintable() for _, value in headers):
        raise ConfigError("A name to impersonate (as, as-groups) holds a control character. Correct the kubeconfig.")
    return tuple((name, value) for name, value in headers if value)
