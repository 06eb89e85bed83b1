"""An object in S3 or a compatible service. The source uses only the credentials that it is given."""

import hashlib
import hmac
import re
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from urllib.parse import quote, unquote_to_bytes

import msgspec
from yarl import URL

from cdi_async.images.errors import HttpStatusError, NoVersionError, SettingError, VersionGoneError
from cdi_async.images.sources.base import Stream, Version
from cdi_async.images.sources.client import Access, Client, Headers, Response, connect, error_body, status_error
from cdi_async.images.sources.download import OBJECT_VERSION, Download, fetch_headers, validator_of, version_of
from cdi_async.images.sources.network import Login, Network, object_url, parse_url, shown, split_login

_DEFAULT_REGION = "us-east-1"
_EMPTY_BODY = hashlib.sha256().hexdigest()
_AMAZON = re.compile(r"(?:.+\.)?s3(?:-fips)?(?:\.dualstack)?(?:[.-](?P<region>[a-z0-9-]+))?\.amazonaws\.com(?:\.cn)?")
_REGION = r"[A-Za-z0-9_-]{1,40}"


def guess_region(host: str) -> str:
    """Guess the region from a host name. A wrong guess costs one request, whose error names the right one."""
    if amazon := _AMAZON.fullmatch(host):
        return amazon["region"] or _DEFAULT_REGION
    labels = host.split(".")
    if len(labels) < 3 or labels[-1].isdigit():
        return _DEFAULT_REGION
    return labels[1] if labels[0] == "s3" and len(labels) > 3 else labels[0]


def _region_in(error: str) -> str:
    """The region that an error names, or the usual one if it only rejects ours."""
    if found := re.search(f"(?:<Region>|expecting (?:'|&#39;|&apos;))({_REGION})", error):
        return found[1]
    return _DEFAULT_REGION if "InvalidRegion" in error else ""


def signed_headers(method: str, url: URL, login: Login, token: str | None, region: str, now: datetime) -> Headers:
    """AWS Signature Version 4, for a request with no body."""
    moment = f"{now:%Y%m%dT%H%M%SZ}"
    headers = [
        ("host", url.host_port_subcomponent or ""),
        ("x-amz-content-sha256", _EMPTY_BODY),
        ("x-amz-date", moment),
    ]
    if token:
        headers.append(("x-amz-security-token", token))
    names = ";".join(name for name, _ in headers)
    query = "&".join("=".join(pair) for pair in sorted((quote(k, ""), quote(v, "")) for k, v in url.query.items()))
    lines = [method, url.raw_path, query, *(f"{name}:{value}" for name, value in headers), "", names, _EMPTY_BODY]
    scope = [moment[:8], region, "s3", "aws4_request"]
    summary = ["AWS4-HMAC-SHA256", moment, "/".join(scope), hashlib.sha256("\n".join(lines).encode()).hexdigest()]
    key = f"AWS4{login.password}".encode()
    for part in (*scope, "\n".join(summary)):
        key = hmac.digest(key, part.encode(), "sha256")
    credential = "/".join([login.user, *scope])
    return [
        *headers,
        ("Authorization", f"AWS4-HMAC-SHA256 Credential={credential}, SignedHeaders={names}, Signature={key.hex()}"),
    ]


class _Signer(Access):
    def __init__(self, base_url: URL, source: "S3Source") -> None:
        super().__init__(base_url)
        self._source, self._given_host = source, base_url.raw_host
        self.region = source.region or guess_region(base_url.raw_host or "")

    def locate(self, url: URL) -> URL:
        has_moved = url.raw_host == self._given_host != self.base_url.raw_host
        return url.with_host(self.base_url.raw_host or "") if has_moved else url

    async def headers(self, client: Client, method: str, url: URL) -> Headers:
        if not (login := self._source.login):
            return []
        return signed_headers(method, url, login.trimmed(), self._source.session_token, self.region, datetime.now(UTC))

    async def handle_error(self, client: Client, response: Response) -> URL | None:
        body = await error_body(response) if response.status == 400 else b""
        named = response.headers.get("x-amz-bucket-region") or _region_in(body.decode(errors="replace"))
        if named == self.region or not re.fullmatch(_REGION, named):
            if body:
                raise status_error(response, body)
            return None
        self.region = named
        host = response.url.raw_host or ""
        if not _AMAZON.fullmatch(host):
            return response.url
        # Each of Amazon's regions has an endpoint of its own.
        self.base_url = response.url.with_host(
            re.sub(r"(^|\.)s3(?!.*\.s3).*(?=\.amazonaws\.com)", rf"\1s3.{named}", host)
        )
        return self.base_url


class S3Source(msgspec.Struct, frozen=True):
    """`http(s)://<endpoint>/<bucket>/<key>`, or `s3://<bucket>/<key>`. Without a login, it is read anonymously."""

    url: str
    login: Login | None = None  # The access key's id and secret.
    session_token: str | None = None
    endpoint: str | None = None  # For an s3:// URL. Default: Amazon's.
    region: str | None = None  # Default: guessed from the endpoint, and corrected by its answer.
    pin: str | None = None  # A Version's validator.
    network: Network = Network()

    def __repr__(self) -> str:
        return "S3Source(...)"

    def _url(self) -> URL:
        if self.region and not re.fullmatch(_REGION, self.region):
            raise SettingError(f"{self.region[:50]!r} is not the name of an S3 region.")
        if self.url.strip().lower().startswith("s3://"):
            return object_url(self.url, self.endpoint or f"https://s3.{self.region or _DEFAULT_REGION}.amazonaws.com")
        url = split_login(parse_url(self.url))[0]
        # The signature covers the path in this one spelling.
        return url.with_path(quote(unquote_to_bytes(url.raw_path)), encoded=True, keep_query=True)

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Iterable[Stream]]:
        url, pin = self._url(), self.pin
        if pin and pin.startswith(f"{OBJECT_VERSION}:"):
            url, pin = parse_url(f"{url.with_query(None)}?versionId={quote(pin.partition(':')[2], '')}"), None
        async with connect(self.network) as client:
            try:
                async with Download(client, url, _Signer(url, self), pin=pin).open() as stream:
                    yield [stream]
            except HttpStatusError as error:
                if self.pin and error.status == 404:
                    raise VersionGoneError(f"{shown(url)} no longer has the version that was looked up.") from error
                raise

    async def version(self) -> Version:
        """The current version: the object's version id, or else its ETag."""
        url = self._url()
        async with connect(self.network) as client:
            response = await fetch_headers(client, url, _Signer(url, self), [])
        version_id = response.headers.get("x-amz-version-id", "null")
        validator = validator_of(response) if version_id == "null" else f"{OBJECT_VERSION}:{version_id}"
        if not validator:
            raise NoVersionError(f"{shown(url)} has neither a version id nor an ETag. Check that it is an S3 object.")
        return version_of(self.url, validator, validator=validator)
