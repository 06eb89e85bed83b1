"""The part of oVirt's engine API that finds a disk, and opens and closes a download of it."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import msgspec
from yarl import URL

from cdi_async.errors import printable
from cdi_async.images.chunks import KIB, MIB
from cdi_async.images.errors import (
    HttpStatusError,
    LoginError,
    SourceError,
    UnknownCheckpointError,
    UnknownDiskError,
)
from cdi_async.images.sources.client import Access, Client, Headers, Response, read_small
from cdi_async.images.sources.network import Login, shown

_SCOPE = "ovirt-app-api"
_XML = (("Accept", "application/xml"), ("Content-Type", "application/xml"), ("Version", "4"))
_JSON = (("Accept", "application/json"),)
_LONGEST_ANSWER = 32 * MIB  # A storage domain lists the snapshots of all its disks.
_INACTIVITY_SECONDS = 60  # After which the engine unlocks the disk of a worker that was killed.
_LOCKED = re.compile(r"\b(is|are) locked|operation is currently in progress", re.IGNORECASE)


class DiskLockedError(SourceError):
    """Another operation has the disk."""


class Volume(msgspec.Struct, frozen=True):
    """A disk as it is now, or one of its snapshots."""

    element: str  # How a transfer refers to it.
    id: str
    size: int | None  # As the guest sees it.


class Transfer(msgspec.Struct, frozen=True):
    id: str
    phase: str
    urls: tuple[str, ...]  # The host's daemon, then the engine's proxy for it.


class _Token(msgspec.Struct, frozen=True):
    access_token: str = ""
    error: str = ""
    error_description: str = ""


class _SingleSignOn(Access):
    """Lets the token service's refusal be read: it has the status 400."""

    def __init__(self, base_url: URL) -> None:
        super().__init__(base_url)
        self.refusal = b""

    async def handle_error(self, client: Client, response: Response) -> URL | None:
        if response.status in (400, 401, 403):
            self.refusal = await read_small(response, 64 * KIB)
        return None


class _Session(Access):
    """A bearer token, which is fetched when it is first needed and again when it has expired."""

    def __init__(self, base_url: URL, login: Login) -> None:
        super().__init__(base_url)
        self._login = login.trimmed()
        self.token = ""

    def _quoted(self, text: str) -> str:
        for secret in filter(None, (self.token, self._login.password)):
            text = text.replace(secret, "***")
        return printable(" ".join(text.split()).strip("[]. ")[:300])

    async def _log_in(self, client: Client) -> str:
        url, sign_on = self.base_url.with_path("/ovirt-engine/sso/oauth/token"), _SingleSignOn(self.base_url)
        form = {"grant_type": "password", "scope": _SCOPE, "username": self._login.user}
        try:
            answer = await client.fetch(url, sign_on, _JSON, {**form, "password": self._login.password})
        except HttpStatusError:
            if not (answer := sign_on.refusal):
                raise
        try:
            token = msgspec.json.decode(answer, type=_Token)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise _not_an_engine(url) from None
        if not token.access_token:
            raise LoginError(
                f"oVirt at {url.origin()} refused the login ({self._quoted(token.error_description or token.error)}). "
                "Check the Secret: accessKeyId is the user, as in admin@internal, and secretKey the password."
            )
        return token.access_token

    async def headers(self, client: Client, method: str, url: URL) -> Headers:
        self.token = self.token or await self._log_in(client)
        return [("Authorization", f"Bearer {self.token}")]

    async def handle_error(self, client: Client, response: Response) -> URL | None:
        if response.status == 401:
            self.token = ""
            return response.url
        if response.status not in (400, 403, 409):
            return None
        detail = ""
        with suppress(ElementTree.ParseError):
            detail = ElementTree.fromstring(await read_small(response, 64 * KIB)).findtext(".//detail", "")
        if _LOCKED.search(detail):
            raise DiskLockedError(self._quoted(detail))
        answer = f"{shown(response.url)} answered HTTP {response.status} ({self._quoted(detail) or 'no detail'})."
        if response.status == 403:
            raise LoginError(f"{answer} Give the user the right to transfer this disk.")
        raise HttpStatusError(f"{answer} Look at the disk in oVirt.", response.status)


def _not_an_engine(url: URL) -> SourceError:
    return SourceError(f"{shown(url)} does not answer as an oVirt engine. Give a URL that ends in /ovirt-engine/api.")


def _size(volume: Element) -> int | None:
    text = volume.findtext("provisioned_size", "").strip()
    return int(text) if text.isdecimal() else None


class Engine:
    def __init__(self, client: Client, url: URL, login: Login) -> None:
        self._client, self._url = client, url
        self._session = _Session(url, login)

    async def _request(self, *path: str, body: Element | None = None) -> bytes:
        method, document = ("GET", None) if body is None else ("POST", ElementTree.tostring(body))

        async def once() -> bytes:
            response = await self._client.request(method, self._url.joinpath(*path), self._session, _XML, document)
            return await read_small(response, _LONGEST_ANSWER)

        return await self._client.retrying(once)

    @contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except ElementTree.ParseError:
            raise _not_an_engine(self._url) from None

    async def _element(self, tag: str, *path: str, body: Element | None = None) -> Element:
        with self._parsing():
            element = ElementTree.fromstring(await self._request(*path, body=body))
        if element.tag != tag:
            raise _not_an_engine(self._url)
        return element

    async def find(self, disk_id: str, snapshot_id: str) -> Volume:
        """The disk's snapshot, or the disk itself if none is named or if its newest layer has that ID."""
        try:
            disk = await self._element("disk", "disks", disk_id)
        except HttpStatusError as error:
            if error.status != 404:
                raise
            await self._element("api")  # The URL may be what is wrong.
            raise UnknownDiskError(f"oVirt shows this user no disk {disk_id}. Check diskId, and the rights.") from None
        if not snapshot_id:
            return Volume("image", disk_id, _size(disk))
        for domain in disk.iterfind("storage_domains/storage_domain[@id]"):
            listing = await self._request("storagedomains", domain.attrib["id"], "disksnapshots")
            with self._parsing():
                for _, element in ElementTree.iterparse(io.BytesIO(listing)):
                    if element.tag != "disk_snapshot":
                        continue
                    owners = [each.get("id") for each in element.iterfind("disk")]
                    if element.get("id") == snapshot_id and owners in ([], [disk_id]):
                        return Volume("snapshot", snapshot_id, _size(element))
                    element.clear()
        if disk.findtext("image_id") == snapshot_id:
            return Volume("image", disk_id, _size(disk))
        raise UnknownCheckpointError(
            f"The disk {disk_id} has no snapshot {snapshot_id!r}. A checkpoint is the ID of a disk snapshot, which "
            "must be kept until it has been copied."
        )

    async def _transfer(self, *path: str, body: Element | None = None) -> Transfer:
        found = await self._element("image_transfer", "imagetransfers", *path, body=body)
        urls = (found.findtext("transfer_url"), found.findtext("proxy_url"))
        return Transfer(found.get("id", ""), found.findtext("phase", "unknown"), tuple(filter(None, urls)))

    async def start_transfer(self, volume: Volume, *, as_layer: bool) -> Transfer:
        """Lock the volume for a download: of the guest's view of it, or of its qcow2 file alone."""
        request = Element("image_transfer")
        SubElement(request, volume.element, id=volume.id)
        SubElement(request, "direction").text = "download"
        SubElement(request, "format").text = "cow" if as_layer else "raw"
        SubElement(request, "inactivity_timeout").text = str(_INACTIVITY_SECONDS)
        return await self._transfer(body=request)

    async def refresh(self, transfer: Transfer) -> Transfer:
        return msgspec.structs.replace(await self._transfer(transfer.id), id=transfer.id)

    async def act(self, transfer: Transfer, action: str) -> None:
        await self._request("imagetransfers", transfer.id, action, body=Element("action"))

    async def log_out(self) -> None:
        if self._session.token:
            url = self._url.with_path("/ovirt-engine/services/sso-logout")
            form = {"scope": _SCOPE, "token": self._session.token}
            (await self._client.request("POST", url, None, _JSON, form)).close()
