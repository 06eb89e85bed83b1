"""An image at an http(s) URL."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from pathlib import PurePosixPath

import msgspec
from yarl import URL

from cdi_async.images.checksum import checksum_line, parse_checksum
from cdi_async.images.errors import NoVersionError
from cdi_async.images.sources.base import Stream, Version
from cdi_async.images.sources.client import Access, Headers, connect
from cdi_async.images.sources.download import Download, fetch_headers, validator_of, version_of
from cdi_async.images.sources.network import Login, Network, parse_headers, parse_url, shown, split_login

_ALWAYS_SECRET = ("authorization", "cookie", "proxy-authorization")


def checksum_in(listing: str, name: str) -> str | None:
    """The checksum for a file name in a listing such as SHA256SUMS. Of several, SHA-256, or else the longest."""
    exact, elsewhere = set(), set()
    for listed, checksum in filter(None, map(checksum_line, listing.splitlines())):
        path = PurePosixPath(listed)
        if str(path) == name:
            exact.add(checksum)
        elif path.name == name:
            elsewhere.add(checksum)
    found = exact or elsewhere
    if len({len(each) for each in found}) < len(found):  # Files of that name in several directories.
        return None
    return max(found, key=lambda each: (each.startswith("sha256:"), len(each)), default=None)


class HttpSource(msgspec.Struct, frozen=True):
    """An http(s) URL. Headers are `Name: value` lines. `login` and `secret_headers` never go to another origin."""

    url: str
    login: Login | None = None
    headers: tuple[str, ...] = ()
    secret_headers: tuple[str, ...] = ()
    pin: str | None = None  # A Version's validator.
    network: Network = Network()

    def __repr__(self) -> str:
        return "HttpSource(...)"

    def _request(self) -> tuple[URL, Access, Headers]:
        url, in_url = split_login(parse_url(self.url))
        headers, secrets = parse_headers(self.headers), parse_headers(self.secret_headers)
        secrets += [header for header in headers if header[0].lower() in _ALWAYS_SECRET]
        if (login := self.login or in_url) and not any(name.lower() == "authorization" for name, _ in secrets):
            secrets.append(("Authorization", login.basic()))
        return url, Access(url, secrets), [header for header in headers if header not in secrets]

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Iterable[Stream]]:
        async with connect(self.network) as client, Download(client, *self._request(), pin=self.pin).open() as stream:
            yield [stream]

    async def version(self, *, checksum_url: str | None = None, checksum: str | None = None) -> Version:
        """The current version, from the first of: a checksum listing, a fixed checksum, an ETag, Last-Modified."""
        url, access, headers = self._request()
        async with connect(self.network) as client:
            if checksum_url:
                listing_url, login = split_login(parse_url(checksum_url))
                access = Access(listing_url, [("Authorization", login.basic())]) if login else access
                listing = (await client.fetch(listing_url, access, headers)).decode("utf-8-sig", "replace")
                if not (checksum := checksum_in(listing, url.name)):
                    raise NoVersionError(
                        f"{shown(listing_url)} has no single checksum for {url.name!r}. Check both URLs."
                    )
            if checksum:
                checksum = parse_checksum(checksum)
                if checksum.startswith("sha256:"):
                    return Version(checksum, checksum=checksum)
                return version_of(self.url, checksum, checksum=checksum)
            if validator := validator_of(await fetch_headers(client, url, access, headers)):
                return version_of(self.url, validator, validator=validator)
        raise NoVersionError(
            f"{shown(url)} has neither a strong ETag nor Last-Modified, so its versions cannot be told apart. "
            "Name a file of checksums for it."
        )
