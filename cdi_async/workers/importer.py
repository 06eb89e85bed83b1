"""The importer: one image, from its origin onto a volume."""

import re
from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path

import anyio
import msgspec

from cdi_async import images
from cdi_async.images.sources import container_disk
from cdi_async.net import footprint
from cdi_async.protocol.jobs import NODE_PULL_ADDRESS, SHARED_DIRECTORY, ImportJob
from cdi_async.protocol.outcomes import Outcome, Result
from cdi_async.workers import job as common

_MARK = "KUBEVIRT_IO_"
_HYPERVISORS = ("imageio", "vddk")


async def fetch(job: ImportJob) -> Outcome:
    """Run an import. A failure's message starts with the phrase by which tools know its kind.

    One without an outcome of its own is raised, so that the kubelet retries.
    """
    try:
        return await (_migrate(job) if job.origin.kind in _HYPERVISORS else _import(job))
    except images.ChecksumError as error:
        return Outcome(result=Result.FATAL, reason="ChecksumError", message=f"checksum validation failed: {error}")
    except (images.TooLargeError, images.OutOfSpaceError) as error:
        return common.too_small(error, job.volume)
    except images.SpoolFullError as error:
        return common.spool_full(error, job.scratch)
    except images.InvalidImageError as error:
        return Outcome(result=Result.RETRY, message=f"Unable to process data: {error}")
    except images.SourceError as error:
        return _unreadable(job.origin.kind, error)


def _unreadable(kind: str, error: images.SourceError) -> Outcome:
    if kind == "registry":
        return Outcome(result=Result.RETRY, reason="ImagePullFailed", message=f"failed to pull image: {error}")
    answer = ""
    if isinstance(error, images.HttpStatusError):
        phrase = next((f" {known.phrase}" for known in HTTPStatus if known == error.status), "")
        answer = f"expected status code 200, got {error.status}. Status: {error.status}{phrase}. "
    return Outcome(result=Result.RETRY, message=f"Unable to connect to {kind} data source: {answer}{error}")


async def _migrate(job: ImportJob) -> Outcome:
    footprint.import_aiohttp()
    from cdi_async.workers.migration import migrate

    return await migrate(job)


async def _import(job: ImportJob) -> Outcome:
    origin, volume = job.origin, job.volume
    if job.checkpoint and job.checkpoint.previous:  # Going on would replace the disk that is to be kept.
        raise images.SettingError("Only imageio and vddk sources have deltas. Remove the checkpoints.")
    if origin.kind == "none":
        return common.complete("Import Complete", await images.create_blank(common.disk_target(volume)))
    footprint.import_aiohttp()
    from cdi_async.images.remote import HttpSource, Network
    from cdi_async.workers.origin import source_of

    environment = None
    if origin.kind == "node":
        urls, environment = await _pulled_image(Path(SHARED_DIRECTORY))
        direct = Network(proxy_variables={}, connections=1)
        source = await container_disk.disk_among({path: HttpSource(url, network=direct) for path, url in urls.items()})
    else:
        source = source_of(origin)
    imported = await images.import_image(
        source,
        common.target(volume),
        spool=common.spool(job.scratch),
        checksum=origin.checksum or None,
        member=volume.member or None,
        on_progress=common.ProgressLog(),
    )
    labels = labels_from(environment or imported.environment)
    return msgspec.structs.replace(common.complete("Import Complete", imported), labels=labels)


async def _pulled_image(shared: Path) -> tuple[dict[str, str], dict[str, str]]:
    """Wait, however long the kubelet takes, for the container that serves the image.

    Returns the URLs of the files under /disk, by one path each, and the image's environment.
    """
    while not (shared / "ready").exists():  # noqa: ASYNC110
        await anyio.sleep(0.05)
    paths = dict(re.findall(r"^(\d+-\d+) (.+)", (shared / "files").read_text(errors="replace"), re.MULTILINE))
    if not paths:
        raise images.InvalidImageError(
            f"{container_disk.NO_DISK} It must lie under /disk/, where user 107 can read it."
        )
    urls = {path: f"http://{NODE_PULL_ADDRESS}/{inode}" for inode, path in paths.items()}
    lines = (shared / "environment").read_text(errors="replace").splitlines()
    return urls, {name: value for name, _, value in (line.partition("=") for line in lines)}


def release_disk_server() -> None:
    """Let the container that serves a pulled image end, if there is one."""
    if (shared := Path(SHARED_DIRECTORY)).joinpath("busybox").exists():
        (shared / "done").touch()


def labels_from(environment: Mapping[str, str]) -> dict[str, str]:
    """Labels from an image's environment: `INSTANCETYPE_KUBEVIRT_IO_A_B` names `instancetype.kubevirt.io/a-b`."""
    labels = {}
    for name, value in environment.items():
        domain, found, rest = name.partition(_MARK)
        if found:
            labels[f"{domain.replace('_', '.')}kubevirt.io/{rest.replace('_', '-')}".lower()] = value
    return labels
