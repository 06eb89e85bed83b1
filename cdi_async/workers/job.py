"""What all workers share: reading the job, the volume as an image target, progress lines and the outcome."""

import logging
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from cdi_async import images
from cdi_async.api import names
from cdi_async.errors import UserError
from cdi_async.protocol import jobs, sizes
from cdi_async.protocol.jobs import Scratch, Volume
from cdi_async.protocol.outcomes import Outcome, Progress, Receipt, Result

log = logging.getLogger(__name__)

J = TypeVar("J", bound=jobs.Message)

TOO_SMALL = "DataVolume too small to contain image"

_TERMINATION_BYTES = 4096


def read_job(kind: type[J]) -> J:
    variable = jobs.JOB_VARIABLE
    if not (text := os.environ.get(variable)):
        raise UserError(f"{variable} is not set. A worker runs in a pod that the controller makes.")
    try:
        return msgspec.json.decode(os.fsencode(text), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{variable} is not a valid job: {error}. Use the controller's own worker image.") from error


def disk_target(volume: Volume) -> images.DiskTarget:
    """The volume as a disk target. Old content, left by a killed run, is removed first to free its space."""
    path, request = Path(volume.path), volume.requested_bytes or None
    if volume.block:
        return images.DeviceTarget(path, max_size=request, preallocate=volume.preallocate)
    return images.FileTarget(
        path / jobs.DISK_FILE,
        existing="discard",
        max_size=request,
        grow_to=partial(sizes.usable, overhead=volume.overhead),
        preallocate=volume.preallocate,
        mode=0o660,
    )


def target(volume: Volume) -> images.Target:
    """The volume as the target of an import or upload, after checking its format and content type."""
    if volume.format not in ("", "auto", "raw"):
        raise images.SettingError(
            f"The PVC's annotation {names.IMPORT_FORMAT} cannot be {volume.format!r}. "
            "Remove it to have the format detected, or set it to raw to have the bytes written as they are."
        )
    verbatim = volume.format == "raw"
    if not volume.archive:
        return msgspec.structs.replace(disk_target(volume), verbatim=verbatim)
    if verbatim:
        raise images.SettingError(
            f"An archive is unpacked, so it cannot be raw. Remove the PVC's annotation {names.IMPORT_FORMAT}."
        )
    if volume.block:
        raise images.SettingError("An archive cannot be unpacked onto a Block volume. Use volumeMode Filesystem.")
    return images.DirectoryTarget(Path(volume.path), existing="discard", max_size=volume.requested_bytes or None)


def spool(scratch: Scratch) -> images.Spool:
    return images.Spool(Path(scratch.path), scratch.limit_bytes)


def complete(message: str, imported: images.Imported) -> Outcome:
    """The outcome of an import or upload that has filled the volume, with its receipt."""
    return Outcome(
        result=Result.COMPLETE,
        message=message,
        preallocation_applied=imported.preallocated,
        receipt=Receipt(digest=imported.digest, format=imported.format, disk_bytes=imported.virtual_size),
        transferred_bytes=imported.received_bytes,
    )


def too_small(error: images.TooLargeError | images.OutOfSpaceError, volume: Volume) -> Outcome:
    if isinstance(error, images.OutOfSpaceError):
        return Outcome(result=Result.RETRY, message=f"{TOO_SMALL}. {error}")
    least, required = "at least" if error.exact else "more than", sizes.required(error.size, volume.overhead)
    disk, claim = sizes.readable(error.size), sizes.readable(required)
    if required > volume.requested_bytes:
        size = disk if disk == claim else f"{disk} under storage, or {claim} under pvc"
        return Outcome(result=Result.RETRY, message=f"{TOO_SMALL}: {error}: ask for {least} {size}.")
    # The request is large enough, so naming a size would tell the user to shrink it.
    remedy = "Expand the volume" if volume.block else "Delete the other files on the volume, or expand it"
    return Outcome(
        result=Result.RETRY,
        message=f"{TOO_SMALL}: the image needs {least} {disk}, and although the PVC asks for "
        f"{sizes.readable(volume.requested_bytes)}, its volume has only {error.room} bytes free. "
        f"{remedy} by {least} {sizes.readable(error.size - error.room)}.",
    )


def spool_full(error: images.SpoolFullError, scratch: Scratch) -> Outcome:
    """The outcome of a full spool: ask for a scratch claim or, if there is one, tell the user to enlarge it."""
    if scratch.limit_bytes is not None:
        return Outcome(result=Result.NEEDS_SCRATCH, message=str(error), scratch_bytes=error.wanted_bytes)
    remedy = f"Put a larger number of bytes in the PVC's annotation {names.SCRATCH_SIZE}."
    return Outcome(result=Result.RETRY, message=f"{error} {remedy}")


class ProgressLog:
    """An `on_progress` callback that prints `Progress` lines, at most one a second."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._last = clock(), 0

    def __call__(self, progress: images.Progress) -> None:
        now, done, total = self._clock(), progress.done_bytes, progress.total_bytes
        then, done_then = self._last
        if now - then < 1:
            return
        self._last = now, done
        line = Progress(
            progress=round(100 * done / total, 2) if total else None,
            done_bytes=done,
            total_bytes=total,
            bytes_per_second=max(0, round((done - done_then) / (now - then))),
        )
        print(msgspec.json.encode(line).decode(), flush=True)


def termination_message(outcome: Outcome) -> bytes:
    """The outcome as JSON within the kubelet's limit. The message is shortened first, then labels are dropped."""
    while len(encoded := msgspec.json.encode(outcome)) > _TERMINATION_BYTES:
        if len(outcome.message) > 256 or not outcome.labels:
            outcome = msgspec.structs.replace(outcome, message=outcome.message[: len(outcome.message) * 3 // 4] + "...")
        else:
            outcome = msgspec.structs.replace(outcome, labels=dict(list(outcome.labels.items())[:-1]))
    return encoded


def finish(work: Callable[[], Outcome], termination_log: Path) -> int:
    """Do a worker's whole job, leave its outcome, and return the exit status. A `UserError` becomes a retry."""
    try:
        outcome = work()
    except UserError as error:
        outcome = Outcome(result=Result.RETRY, message=str(error))
    # A file name from an archive may not be valid text.
    outcome = msgspec.structs.replace(outcome, message=outcome.message.encode(errors="replace").decode())
    failed = outcome.result in (Result.RETRY, Result.FATAL)
    log.log(logging.ERROR if failed else logging.INFO, outcome.message, extra={"result": outcome.result.value})
    # The kubelet makes the file. Outside a pod there is none, and /dev is no place to make one.
    if termination_log != Path(jobs.TERMINATION_LOG) or termination_log.exists():
        try:
            termination_log.write_bytes(termination_message(outcome))
        except OSError as error:
            raise UserError(f"Cannot leave the outcome in {termination_log}: {error.strerror}.") from error
    return 1 if outcome.result is Result.RETRY else 0
