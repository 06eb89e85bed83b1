"""Imports a disk, or one checkpoint of it, from oVirt or vSphere.

No failure is final, even one that cannot pass: Forklift notices only a worker that keeps restarting.
"""

from pathlib import Path

import msgspec

from cdi_async import images
from cdi_async.images import errors
from cdi_async.images.extents import import_extents
from cdi_async.images.ranges import ExtentSource
from cdi_async.protocol import jobs
from cdi_async.protocol.jobs import Checkpoint, ImportJob
from cdi_async.protocol.outcomes import Outcome, Progress, Result
from cdi_async.workers import job as common
from cdi_async.workers.origin import network_of, required_login

_LIBRARY = "vmware-vix-disklib-distrib"
_CONFIG_FILE = "vddk-config-file"
_IMAGEIO_STALL_SECONDS = 180  # The daemon maps the whole disk before it lists the first extent.


async def migrate(job: ImportJob) -> Outcome:
    """Run the import. A failure that has no reason of its own is raised."""
    if job.volume.archive:
        raise images.SettingError(f"The {job.origin.kind} source is a disk, not an archive. Remove contentType.")
    checkpoint = job.checkpoint or Checkpoint(current="")
    if checkpoint.previous and not checkpoint.current:
        raise images.SettingError("A checkpoint has `previous` but no `current`. Give it both.")
    try:
        return await (_from_vsphere if job.origin.kind == "vddk" else _from_ovirt)(job, checkpoint)
    except errors.ImageError as error:
        if not (outcome := _explained(error)):
            raise
        return outcome


def _explained(error: errors.ImageError) -> Outcome | None:
    def failed(reason: str) -> Outcome:
        return Outcome(result=Result.RETRY, reason=reason, message=str(error))

    match error:
        case errors.LoginError():
            return failed("LoginRefused")
        case errors.TlsError():
            return failed("CertificateNotTrusted")
        case errors.UnknownDiskError():
            return failed("SourceDiskNotFound")
        case errors.UnknownCheckpointError():
            return failed("CheckpointNotFound")
        case errors.DeltaError():
            return failed("CheckpointMismatch")
        case errors.ChangeTrackingError():
            return failed("ChangeTrackingOff")
        case errors.VddkError():
            return failed("VDDKFailed")
    return None


async def _copy(source: ExtentSource, job: ImportJob) -> Outcome:
    target = common.disk_target(job.volume)
    if job.checkpoint and isinstance(target, images.DeviceTarget):
        # The machine's disk may be extended before a later stage, which must then find zeros there.
        target = msgspec.structs.replace(target, grow_to=lambda room: room)
    return common.complete("Import Complete", await import_extents(source, target, on_progress=common.ProgressLog()))


def _report_lock(message: str) -> None:
    line = Progress(progress=None, waiting_reason="DiskLocked", waiting_message=message)
    print(msgspec.json.encode(line).decode(), flush=True)


async def _from_ovirt(job: ImportJob, checkpoint: Checkpoint) -> Outcome:
    from cdi_async.images.sources.imageio.source import ImageioSource

    origin = job.origin
    source = ImageioSource(
        url=origin.url,
        login=required_login(origin),
        disk_id=origin.disk.strip(),
        current=checkpoint.current,
        previous=checkpoint.previous,
        network=msgspec.structs.replace(network_of(origin), stall_seconds=_IMAGEIO_STALL_SECONDS),
        on_locked=_report_lock,
    )
    return await _copy(source, job)


async def _from_vsphere(job: ImportJob, checkpoint: Checkpoint) -> Outcome:
    from cdi_async.images.sources.vddk.source import VddkSource

    origin, config_file = job.origin, Path(jobs.VDDK_ARGUMENTS_DIRECTORY, _CONFIG_FILE)
    source = VddkSource(
        url=origin.url,
        login=required_login(origin),
        machine_uuid=origin.machine_uuid,
        backing_file=origin.disk,
        library=Path(jobs.VDDK_DIRECTORY, _LIBRARY),
        thumbprint=origin.thumbprint,
        config_file=config_file if config_file.is_file() else None,
        current=checkpoint.current,
        previous=checkpoint.previous,
        network=network_of(origin),
    )
    outcome = await _copy(source, job)
    return msgspec.structs.replace(outcome, vddk_version=source.log.version, vddk_host=source.log.host)
