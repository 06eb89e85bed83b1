"""The kubeconfig's `oidc` auth-provider."""

import base64
import ssl
import time
from collections.abc import Mapping

import aiohttp
import msgspec
from yarl import URL

from cdi_async.net.proxies import proxy_for
from cdi_async.runtime.auth.cluster import tls_context
from cdi_async.runtime.errors import ConfigError

_REFRESH_SECONDS = 30
_LEEWAY_SECONDS = 10


class _Claims(msgspec.Struct):
    exp: float


class _Discovery(msgspec.Struct):
    token_endpoint: str


class _Tokens(msgspec.Struct):
    id_token: str
    refresh_token: str | None = None


def seconds_left(token: str) -> float:
    try:
        claims = msgspec.json.decode(base64.urlsafe_b64decode(token.split(".")[1] + "=="), type=_Claims)
    except (IndexError, ValueError):
        return 0
    return claims.exp - time.time() - _LEEWAY_SECONDS


class Oidc:
    """Keeps the tokens that it refreshes in memory: the user's kubeconfig is never written."""

    def __init__(self, user_name: str, settings: Mapping[str, str], authority: bytes) -> None:
        self._user_name, self._settings, self._authority = user_name, settings, authority
        self._id_token, self._refresh_token = settings.get("id-token", ""), settings.get("refresh-token", "")

    async def token(self) -> str:
        if seconds_left(self._id_token) > 0:
            return self._id_token
        if not (self._refresh_token and self._settings.get("idp-issuer-url") and self._settings.get("client-id")):
            raise self._failure("refresh-token, client-id or idp-issuer-url is not set")
        try:
            tokens = await self._refresh()
        except aiohttp.ClientResponseError as error:
            raise self._failure(f"the issuer answered {error.status}") from None
        except ssl.CertificateError:
            raise self._failure("the issuer's certificate is not trusted") from None
        except (aiohttp.ClientError, OSError):
            raise self._failure("the issuer cannot be reached") from None
        except ValueError:
            raise self._failure("the issuer gave no ID token") from None
        self._id_token, self._refresh_token = tokens.id_token, tokens.refresh_token or self._refresh_token
        return self._id_token

    async def _refresh(self) -> _Tokens:
        issuer = self._settings["idp-issuer-url"].rstrip("/")
        client = {"client_id": self._settings["client-id"]}
        grant = {"grant_type": "refresh_token", "refresh_token": self._refresh_token}
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=tls_context("the OIDC issuer", self._authority)),
            timeout=aiohttp.ClientTimeout(_REFRESH_SECONDS),
            raise_for_status=True,
        ) as session:
            url = URL(f"{issuer}/.well-known/openid-configuration")
            async with session.get(url, proxy=proxy_for(url)) as answer:
                url = URL(msgspec.json.decode(await answer.read(), type=_Discovery).token_endpoint)
            secret = self._settings.get("client-secret", "")
            login = url.with_user(client["client_id"]).with_password(secret)
            try:
                answer = await session.post(login, data=grant, proxy=proxy_for(url))
            except aiohttp.ClientResponseError:  # Some issuers want the client named in the body instead.
                client |= {"client_secret": secret} if secret else {}
                answer = await session.post(url, data=grant | client, proxy=proxy_for(url))
            return msgspec.json.decode(await answer.read(), type=_Tokens)

    def _failure(self, cause: str) -> ConfigError:
        return ConfigError(
            f"Cannot log in as {self._user_name!r}: the OIDC token has expired and cannot be refreshed ({cause}). "
            "Log in again, or choose another context with --context."
        )
