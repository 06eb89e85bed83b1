"""Answers a registry's challenge, with a password or with a token from its token service."""

import re

import msgspec
from yarl import URL

from cdi_async.images.errors import HttpStatusError, SettingError, SourceError
from cdi_async.images.sources.client import Access, Client, Response
from cdi_async.images.sources.network import parse_url, shown, split_login
from cdi_async.images.sources.registry.reference import IdentityToken, RegistryLogin


class _Token(msgspec.Struct, frozen=True):
    token: str | None = None
    access_token: str | None = None


class RegistryAccess(Access):
    def __init__(self, base_url: URL, repository: str, login: RegistryLogin) -> None:
        super().__init__(base_url)
        self._repository, self._login = repository, login

    async def _ask(self, client: Client, realm: URL, query: dict[str, str]) -> bytes:
        if not isinstance(self._login, IdentityToken):
            access = Access(realm, [("Authorization", self._login.basic())] if self._login else [])
            return await client.fetch(realm.update_query(query), access)
        grant = {"grant_type": "refresh_token", "refresh_token": self._login.value, "client_id": "cdi-async"}
        try:
            return await client.fetch(realm, form=query | grant)
        except HttpStatusError as error:
            if error.status not in (400, 401, 403, 404, 405):
                raise
            raise HttpStatusError(
                f"{shown(realm)} did not take the credentials' identitytoken (HTTP {error.status}). "
                "Log in again for a new one, or use a password.",
                error.status,
            ) from error

    async def _token(self, client: Client, challenge: str) -> str:
        found = re.findall(r'(\w+)=(?:"([^"]*)"|([^\s,]*))', challenge)
        fields = {name.lower(): quoted or bare for name, quoted, bare in found}
        try:
            realm = split_login(parse_url(fields.get("realm", "")))[0]
        except SettingError:
            raise SourceError(f"{self.base_url.origin()} names no valid token service. Check the registry.") from None
        if self._login and (self.base_url.scheme, realm.scheme) == ("https", "http") and not client.network.insecure:
            raise SourceError(
                f"{self.base_url.origin()} wants the password sent to {shown(realm)} without TLS. Fix that."
            )
        query = {"scope": f"repository:{self._repository}:pull"}
        if "service" in fields:
            query["service"] = fields["service"]
        try:
            answer = msgspec.json.decode(await self._ask(client, realm, query), type=_Token)
        except msgspec.DecodeError:
            answer = _Token()
        if not (token := answer.token or answer.access_token):
            raise SourceError(f"{shown(realm)} gave no token. Check the registry's token service.")
        return token

    async def handle_error(self, client: Client, response: Response) -> URL | None:
        if response.status != 401:
            return None
        challenges = ", ".join(response.headers.getall("WWW-Authenticate", []))
        if bearer := re.search(r"(?:^|, *)bearer +(.*)", challenges, re.IGNORECASE):
            own = re.split(r", *basic +", bearer[1], flags=re.IGNORECASE)[0]
            self._headers = [("Authorization", f"Bearer {await self._token(client, own)}")]
        elif isinstance(self._login, IdentityToken):
            raise SettingError(f"{self.base_url.origin()} takes no identitytoken. Give it a user and password instead.")
        elif self._login and not self._headers:
            self._headers = [("Authorization", self._login.basic())]
        else:
            return None
        return response.url
