"""An object in Google Cloud Storage. The source uses only the credentials that it is given."""

import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

import msgspec
from yarl import URL

from cdi_async.images.errors import SettingError, SourceError
from cdi_async.images.sources.base import Stream
from cdi_async.images.sources.client import Access, Client, Headers, Response, connect
from cdi_async.images.sources.download import Download
from cdi_async.images.sources.network import Network, object_url, parse_url, shown, split_login

_ENDPOINT = "https://storage.googleapis.com"
_SCOPE = "https://www.googleapis.com/auth/devstorage.read_only"


class _Credentials(msgspec.Struct, frozen=True):
    type: str
    token_uri: str = "https://oauth2.googleapis.com/token"
    client_email: str = ""
    private_key: str = ""
    private_key_id: str = ""
    client_id: str = ""
    client_secret: str = ""
    refresh_token: str = ""


class _Token(msgspec.Struct, frozen=True):
    access_token: str


def _grant(text: str) -> tuple[URL, dict[str, str]]:
    """The token endpoint, and the form to post to it."""
    try:
        key = msgspec.json.decode(text.lstrip("\ufeff"), type=_Credentials)
    except msgspec.DecodeError:
        raise SettingError(
            "The GCS credentials are not a key in JSON form. Use a service account's key file."
        ) from None
    if key.type == "authorized_user":
        names = ("client_id", "client_secret", "refresh_token")
        return parse_url(key.token_uri), {"grant_type": "refresh_token", **{name: getattr(key, name) for name in names}}
    if key.type != "service_account":  # The other kinds run programs, or ask a metadata server.
        raise SettingError(f"GCS credentials of type {key.type[:40]!r} are not supported. Use a service account's key.")
    import jwt

    now = int(time.time())
    claims = {"iss": key.client_email, "scope": _SCOPE, "aud": key.token_uri, "iat": now, "exp": now + 3600}
    try:
        assertion = jwt.encode(claims, key.private_key, "RS256", {"kid": key.private_key_id})
    except (jwt.PyJWTError, ValueError, TypeError, AttributeError):
        raise SettingError("The private key in the GCS credentials is damaged. Make a new key.") from None
    return parse_url(key.token_uri), {
        "grant_type": "urn:ietf:params:oauth:grant-type:jwt-bearer",
        "assertion": assertion,
    }


class _OAuth(Access):
    def __init__(self, base_url: URL, credentials: str) -> None:
        super().__init__(base_url)
        self._credentials = credentials
        self._token: str | None = None

    async def headers(self, client: Client, method: str, url: URL) -> Headers:
        if not self._token:
            token_url, form = _grant(self._credentials)
            try:
                self._token = msgspec.json.decode(await client.fetch(token_url, form=form), type=_Token).access_token
            except msgspec.DecodeError:
                raise SourceError(f"{shown(token_url)} gave no access token. Check the credentials.") from None
        return [("Authorization", f"Bearer {self._token}")]

    async def handle_error(self, client: Client, response: Response) -> URL | None:
        if response.status != 401:
            return None
        self._token = None  # It lasts an hour, and a download may take longer.
        return response.url


class GcsSource(msgspec.Struct, frozen=True):
    """`gs://<bucket>/<key>` or `http(s)://<endpoint>/<bucket>/<key>`. Without credentials, it is read anonymously."""

    url: str
    credentials: str | None = None  # The JSON of a service account's key, or of an authorized user.
    endpoint: str | None = None  # For a gs:// URL. Default: Google's.
    network: Network = Network()

    def __repr__(self) -> str:
        return "GcsSource(...)"

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Iterable[Stream]]:
        if self.url.strip().lower().startswith("gs://"):
            url = object_url(self.url, self.endpoint or _ENDPOINT)
        else:
            url = split_login(parse_url(self.url))[0]
        access = _OAuth(url, self.credentials) if self.credentials else Access(url)
        # An object that is stored with gzip encoding keeps its length and its ranges only if it is asked for as such.
        headers = [("Accept-Encoding", "gzip")]
        async with connect(self.network) as client, Download(client, url, access, headers).open() as stream:
            yield [stream]
