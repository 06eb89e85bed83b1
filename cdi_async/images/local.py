"""The work of `cdi-async import`: turns its arguments and environment into a source and a target."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from urllib.parse import unquote

import msgspec

from cdi_async.images.errors import SettingError, TargetExistsError, TooLargeError
from cdi_async.images.pipeline import Imported, Progress, import_image
from cdi_async.images.sources.base import FileSource, ImageSource
from cdi_async.images.spool import Spool
from cdi_async.images.targets.spec import DeviceTarget, DirectoryTarget, Existing, FileTarget, Target
from cdi_async.net import footprint


class LocalImport(msgspec.Struct, frozen=True, kw_only=True):
    """The arguments of `cdi-async import`."""

    source: str
    dest: Path
    size: int | None = None
    force: bool = False
    archive: bool = False
    verbatim: bool = False
    preallocate: bool = False
    checksum: str | None = None
    member: str | None = None
    digest: bool = False
    spool: Path | None = None
    ca_files: tuple[Path, ...] = ()
    insecure: bool = False
    headers: tuple[str, ...] = ()
    user: str | None = None
    auth_file: Path | None = None
    endpoint: str | None = None
    architecture: str | None = None
    connections: int | None = None


def _read(path: Path | str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise SettingError(f"Cannot read the credentials in {path}: {error.strerror}.") from error


def _docker_config(request: LocalImport, variables: Mapping[str, str]) -> str | None:
    if named := request.auth_file or variables.get("REGISTRY_AUTH_FILE"):
        return _read(named)
    usual = Path(variables.get("DOCKER_CONFIG") or Path(variables.get("HOME", "/"), ".docker"), "config.json")
    return _read(usual) if os.access(usual, os.R_OK) else None


def _file_path(url: str) -> Path:
    text = unquote(url.strip(), errors="surrogateescape")
    if not (match := re.fullmatch(r"file://(?:localhost)?(/[^\0]*)", text, re.IGNORECASE)):
        raise SettingError("The URL does not name a file on this machine. Write it as file:///path, or give the path.")
    return Path(match[1])


def source_of(request: LocalImport, variables: Mapping[str, str]) -> ImageSource:
    text = request.source
    if not (scheme := re.match(r"\s*([A-Za-z][\w+.-]*)://", text)):
        return FileSource(Path("/dev/stdin" if text == "-" else text))
    footprint.import_aiohttp()
    from cdi_async.images.remote import GcsSource, HttpSource, Login, Network, RegistrySource, S3Source

    network = Network(ca_paths=request.ca_files, insecure=request.insecure, proxy_variables=variables)
    if request.connections:
        network = msgspec.structs.replace(network, connections=request.connections)
    login = None
    if request.user:
        user, colon, password = request.user.partition(":")
        login = Login(user, password if colon else variables.get("CDI_ASYNC_PASSWORD", ""))
    match scheme[1].lower():
        case "file":
            return FileSource(_file_path(text))
        case "http" | "https":
            return HttpSource(text, login, secret_headers=request.headers, network=network)
        case "s3":
            if not login and (key := variables.get("AWS_ACCESS_KEY_ID")):
                login = Login(key, variables.get("AWS_SECRET_ACCESS_KEY", ""))
            return S3Source(
                text,
                login,
                session_token=None if request.user else variables.get("AWS_SESSION_TOKEN"),
                endpoint=request.endpoint or variables.get("AWS_ENDPOINT_URL_S3") or variables.get("AWS_ENDPOINT_URL"),
                region=variables.get("AWS_REGION") or variables.get("AWS_DEFAULT_REGION"),
                network=network,
            )
        case "gs":
            key_file = request.auth_file or variables.get("GOOGLE_APPLICATION_CREDENTIALS")
            endpoint = request.endpoint or variables.get("STORAGE_EMULATOR_HOST")
            if endpoint and "://" not in endpoint:
                endpoint = f"{'https' if request.endpoint else 'http'}://{endpoint}"
            return GcsSource(text, _read(key_file) if key_file else None, endpoint, network)
        case "docker" | "oci-archive":
            config = None if login else _docker_config(request, variables)
            return RegistrySource(text, login, config, request.architecture, network=network)
    raise SettingError(f"{scheme[1]}:// is not a kind of source. Use a file, http(s)://, s3://, gs:// or docker://.")


def target_of(request: LocalImport) -> Target:
    dest, size = request.dest, request.size
    existing: Existing = "replace" if request.force else "refuse"
    if request.archive:
        if request.verbatim:
            raise SettingError("An archive is unpacked, so it cannot be raw. Leave out --archive or --format raw.")
        return DirectoryTarget(dest, existing, size)
    if os.path.isdir(dest):
        raise SettingError(f"{dest} is a directory. Name the disk file, or add --archive to unpack files into it.")
    if os.path.lexists(dest) and not request.force:
        raise TargetExistsError(f"{dest} already exists.")
    if os.path.exists(dest) and dest.is_block_device():
        return DeviceTarget(dest, size, _within_room(size), request.preallocate, request.verbatim)
    return FileTarget(dest, existing, size, size, request.preallocate, verbatim=request.verbatim)


def _within_room(size: int | None) -> Callable[[int], int]:
    def grow_to(room: int) -> int:
        if size and size > room:
            raise SettingError(f"--size is {size} bytes, but the device has only {room}. Ask for less.")
        return size or 0

    return grow_to


async def import_locally(request: LocalImport, on_progress: Callable[[Progress], None] | None = None) -> Imported:
    """Like `import_image`, with errors that name the command's flags."""
    try:
        source, target = source_of(request, os.environ), target_of(request)
        if isinstance(source, FileSource) and isinstance(target, DeviceTarget) and _same(source.path, target.path):
            raise SettingError(f"{target.path} is both the source and the target. Name another target.")
        spool = Spool(request.spool) if request.spool else None
        return await import_image(
            source,
            target,
            spool=spool,
            checksum=request.checksum,
            member=request.member,
            digest=request.digest,
            on_progress=on_progress,
        )
    except TargetExistsError as error:
        if request.force:
            raise
        raise TargetExistsError(f"{error} Add --force to write over it.") from error
    except TooLargeError as error:
        needs = f"The image is too large: its size of {'' if error.exact else 'at least '}{error.size} bytes"
        if error.room == request.size:
            raise SettingError(f"{needs} is larger than --size, {error.room} bytes. Raise --size.") from error
        raise SettingError(
            f"{needs} is larger than the room at {request.dest}, {error.room} bytes. Make room."
        ) from error


def _same(one: Path, other: Path) -> bool:
    return os.path.exists(one) and one.stat().st_rdev == other.stat().st_rdev
