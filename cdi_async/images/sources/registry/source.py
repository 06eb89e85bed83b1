"""Resolves an image's name to its layers, checking index, manifest and configuration against their digests."""

import hashlib
import platform
import re
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from itertools import starmap
from typing import TypeVar

import msgspec
from yarl import URL

from cdi_async.images.checksum import verified
from cdi_async.images.chunks import Reader
from cdi_async.images.errors import HttpStatusError, InvalidImageError, SourceError, TlsError, TransferError
from cdi_async.images.sources import container_disk
from cdi_async.images.sources.base import Stream, Version
from cdi_async.images.sources.client import Client, connect
from cdi_async.images.sources.download import Download
from cdi_async.images.sources.network import Login, Network, parse_url
from cdi_async.images.sources.registry.auth import RegistryAccess
from cdi_async.images.sources.registry.layers import DiskFinder
from cdi_async.images.sources.registry.reference import DIGEST, Reference, RegistryLogin, login_for, parse_reference

T = TypeVar("T")
_Find = Callable[[Reader], Reader | None]

_ACCEPT = [
    (
        "Accept",
        "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, "
        "application/vnd.docker.distribution.manifest.list.v2+json, "
        "application/vnd.docker.distribution.manifest.v2+json",
    )
]
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_MAX_INDEX_DEPTH = 3
_MAX_LINK_DEPTH = 3  # Each link that is followed costs another download.
_TITLE = "org.opencontainers.image.title"
_BOOTC_LABELS = ("containers.bootc", "ostree.bootable")


class _Platform(msgspec.Struct, frozen=True):
    architecture: str = ""
    os: str = "linux"


class _Descriptor(msgspec.Struct, frozen=True):
    digest: str
    size: int | None = None
    platform: _Platform | None = None
    annotations: dict[str, str] | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(DIGEST, self.digest):
            raise ValueError("a digest is malformed")


class _Manifest(msgspec.Struct, frozen=True):
    manifests: list[_Descriptor] | None = None
    config: _Descriptor | None = None
    layers: list[_Descriptor] | None = None


class _Settings(msgspec.Struct, frozen=True, rename="pascal"):
    env: list[str] | None = None
    labels: dict[str, str] | None = None


class _Configuration(msgspec.Struct, frozen=True):
    architecture: str = ""
    config: _Settings | None = None


def _decode(body: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise SourceError(f"The registry sent what is not an image's description ({error}). Check its name.") from error


def _digest_of(manifest: bytes) -> str:
    return f"sha256:{hashlib.sha256(manifest).hexdigest()}"


def _wrong_architecture(wanted: str, offered: Iterable[str]) -> InvalidImageError:
    names = ", ".join(sorted({name[:20] for name in offered if name.isalnum()} - {"unknown"})[:20]) or "none"
    return InvalidImageError(
        f"The container image is not for the architecture {wanted} (no image found in image index for architecture "
        f'"{wanted}"). It is for: {names}.'
    )


def _choose(index: list[_Descriptor], architecture: str) -> _Descriptor:
    fitting = [each for each in index if each.platform and each.platform.architecture == architecture]
    fitting.sort(key=lambda each: each.platform != _Platform(architecture))  # Linux first.
    if choices := fitting or [each for each in index if not each.platform]:
        return choices[0]
    raise _wrong_architecture(architecture, (each.platform.architecture for each in index if each.platform))


class _Repository:
    def __init__(self, client: Client, reference: Reference, login: RegistryLogin, scheme: str) -> None:
        self.client = client
        self._base = f"{scheme}://{reference.api_host}/v2/{reference.repository}"
        self.access = RegistryAccess(parse_url(self._base), reference.repository, login)

    def url(self, kind: str, name: str) -> URL:
        return parse_url(f"{self._base}/{kind}/{name}")

    async def read(self, kind: str, name: str) -> bytes:
        body = await self.client.fetch(self.url(kind, name), self.access, _ACCEPT if kind == "manifests" else ())
        return b"".join(verified([body], name)) if ":" in name else body


class RegistrySource(msgspec.Struct, frozen=True):
    """`docker://registry/repository:tag`. Without a login or a matching entry, it is pulled anonymously."""

    url: str
    login: Login | None = None
    docker_config: str | None = None  # The text of a .dockerconfigjson.
    architecture: str | None = None  # Default: this machine's from an index, and any from a single image.
    insecure_registries: tuple[str, ...] = ()  # Each a host[:port] that may have a bad certificate, or no TLS.
    pin: str | None = None  # A Version's digest; the same as `@digest` in the URL.
    network: Network = Network()

    def __repr__(self) -> str:
        return "RegistrySource(...)"

    @asynccontextmanager
    async def _top_manifest(self) -> AsyncIterator[tuple[_Repository, bytes]]:
        reference = parse_reference(f"{self.url.strip().partition('@')[0]}@{self.pin}" if self.pin else self.url)
        name = reference.digest or reference.tag
        login = self.login or (login_for(reference, self.docker_config) if self.docker_config else None)
        listed = {re.sub(r"^\w+://", "", each.strip().lower()).rstrip("/") for each in self.insecure_registries}
        insecure = self.network.insecure or reference.registry in listed
        async with connect(msgspec.structs.replace(self.network, insecure=insecure)) as client:
            repository = _Repository(client, reference, login, "https")
            if insecure and not await _speaks_tls(repository):
                repository = _Repository(client, reference, login, "http")
            try:
                body = await repository.read("manifests", name)
            except HttpStatusError as error:
                if self.docker_config and not login and error.status in (401, 403, 404):
                    missing = f"The credentials have no entry for the registry {reference.registry}. Add one."
                    raise HttpStatusError(f"{missing} {error}", error.status) from error
                raise
            except TlsError as error:
                raise TlsError(f"{error} Or list {reference.registry} as an insecure registry.") from error
            yield repository, body

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Iterable[Stream]]:
        wanted = (self.architecture or platform.machine()).lower()
        wanted = _ARCHITECTURES.get(wanted, wanted)
        async with self._top_manifest() as (repository, body):
            manifest = _decode(body, _Manifest)
            for _ in range(_MAX_INDEX_DEPTH):
                if manifest.manifests is not None:
                    chosen = _choose(manifest.manifests, wanted)
                    manifest = _decode(await repository.read("manifests", chosen.digest), _Manifest)
            if not manifest.config:
                raise InvalidImageError("The image is not in OCI or Docker schema 2 form. Build and push it again.")
            configuration = _decode(await repository.read("blobs", manifest.config.digest) or b"{}", _Configuration)
            if self.architecture and configuration.architecture not in (wanted, ""):
                raise _wrong_architecture(wanted, [configuration.architecture])
            settings = configuration.config or _Settings()
            if any((settings.labels or {}).get(label, "").lower() in ("1", "true") for label in _BOOTC_LABELS):
                raise InvalidImageError("The image is a bootc image, not a containerDisk. Build a disk from it first.")
            environment = {name: value for name, _, value in (line.partition("=") for line in settings.env or ())}
            with ExitStack() as cleanup:

                def stream_of(layer: _Descriptor, find_image: _Find) -> Stream:
                    url = repository.url("blobs", layer.digest)
                    download = Download(repository.client, url, repository.access, is_verified=True)
                    cleanup.callback(download.close)
                    return Stream(
                        chunks=download.chunks(),
                        length=layer.size,
                        checksum=layer.digest,
                        digest=_digest_of(body),
                        find_image=find_image,
                        environment=environment,
                    )

                searches = _searches(manifest.layers or [], is_artifact=not configuration.architecture)
                yield starmap(stream_of, searches)

    async def version(self) -> Version:
        """The current version: the digest of the image's index or, without one, of its manifest."""
        async with self._top_manifest() as (_, body):
            _decode(body, _Manifest)
            return Version(_digest_of(body))


async def _speaks_tls(repository: _Repository) -> bool:
    try:
        (await repository.client.request("GET", repository.access.base_url.with_path("/v2/"))).close()
    except (TlsError, TransferError):
        return False
    except HttpStatusError:
        pass
    return True


def _name_of(layer: _Descriptor) -> tuple[str, str | None]:
    title = (layer.annotations or {}).get(_TITLE)
    return title or layer.digest, title


def _searches(layers: list[_Descriptor], *, is_artifact: bool) -> Iterator[tuple[_Descriptor, _Find]]:
    """The layers to read, and how to find the disk in each. Some images need more than one pass over them."""

    def search(finder: DiskFinder) -> Iterator[tuple[_Descriptor, _Find]]:
        for layer in reversed(layers):
            yield layer, partial(finder.in_artifact, *_name_of(layer)) if is_artifact else finder

    finder = DiskFinder(_name_of(layers[0])[0] if is_artifact and len(layers) == 1 else None)
    yield from search(finder)
    for _ in range(_MAX_LINK_DEPTH):
        if finder.linked and not finder.has_found:
            finder = DiskFinder(places=finder.places | finder.linked)
            yield from search(finder)
    if finder.files and not finder.has_found:
        # Read the likeliest file after all: it is searched if it is an archive, and else refused by name.
        yield from search(DiskFinder(container_disk.choose(finder.files), finder.places))
