"""Every way an import can fail. No message holds a secret."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from cdi_async.errors import UserError


class ImageError(UserError):
    """An import failed. `retryable` says whether the same request may succeed later."""

    retryable = False


class SettingError(ImageError):
    """A URL, header, checksum, certificate or credential is malformed."""


class InvalidImageError(ImageError):
    """The content is damaged, unsafe or not a disk."""


class TruncatedError(InvalidImageError):
    """The content ends before its format says it does."""

    def __init__(self, what: str) -> None:
        super().__init__(f"The {what} is truncated: it ends too early. Get a complete copy of the image.")


class NotADiskError(InvalidImageError):
    """The content is text, or is known to be something other than a whole disk in a format that we convert."""


class WebPageError(NotADiskError):
    """A login or error page came in place of the image."""

    retryable = True


class LateManifestError(InvalidImageError):
    """An archive's manifest came after a file that was not hashed for it. A second pass would need `algorithms`."""

    def __init__(self, quoted_name: str, algorithms: frozenset[str]) -> None:
        self.algorithms = algorithms
        super().__init__(
            f"The archive's manifest comes too late to check {quoted_name} in one pass. "
            "Pack the archive again with the .ovf and .mf files first, or unpack the disk."
        )


class ChecksumError(ImageError):
    def __init__(self, expected: str, calculated: str) -> None:
        super().__init__(f"checksum mismatch: expected {expected}, calculated {calculated}")


class TooLargeError(ImageError):
    """The disk needs `size` bytes and the target has `room`. Unless `exact`, `size` is only what was seen so far."""

    def __init__(self, size: int, room: int, *, exact: bool = True) -> None:
        self.size, self.room, self.exact = size, room, exact
        super().__init__(
            f"virtual image size {size}{'' if exact else ' or more'} is larger than the reported available storage "
            f"{room}. A larger PVC is required"
        )


class SpoolFullError(ImageError):
    """The image must be spooled and does not fit. `wanted_bytes` is enough, or None if that cannot be told."""

    def __init__(self, directory: object, room: int | None, wanted_bytes: int | None) -> None:
        """`room` is None if the storage ran out before the room that was measured had been used."""
        self.wanted_bytes = wanted_bytes
        state = "has filled up" if room is None else f"has room for {room} bytes"
        wanted = f"up to {wanted_bytes} bytes" if wanted_bytes else "more"
        super().__init__(
            f"This image cannot be converted as it arrives, and the spool in {directory} {state}. "
            f"It needs {wanted}: give it a larger spool."
        )


class TargetError(ImageError):
    """The target or the spool cannot be written."""

    retryable = True


class TargetExistsError(TargetError):
    retryable = False


class OutOfSpaceError(TargetError):
    """The target's storage filled up during the import."""


class DevicePermissionError(TargetError):
    def __init__(self, path: object) -> None:
        super().__init__(
            f"No permission to open the block device {path}. Run as a user who may write to it; in a pod, turn on "
            "device_ownership_from_security_context in the node's container runtime."
        )


class ConverterError(ImageError):
    """qemu-img is missing or was killed."""

    retryable = True


class SourceError(ImageError):
    """The source cannot be read."""

    retryable = True


class DnsError(SourceError):
    """The host's name does not resolve."""


class TlsError(SourceError):
    """The server's certificate is not trusted, or the handshake failed."""


class TransferError(SourceError):
    """The connection was refused, broke or stalled."""


class HttpStatusError(SourceError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class RestartError(SourceError):
    """A download cannot be resumed. `import_image` starts over a few times before it raises this."""


class VersionGoneError(SourceError):
    """The source no longer has the version that the import was pinned to."""

    retryable = False


class NoVersionError(SourceError):
    """The source has no checksum, ETag or date by which to tell its versions apart."""


class LoginError(SourceError):
    """A hypervisor has refused the user, or what the user asked for."""


class UnknownDiskError(SourceError):
    """A hypervisor has no such machine or disk."""


class UnknownCheckpointError(SourceError):
    """A hypervisor has no such snapshot of the disk."""


class ChangeTrackingError(SourceError):
    """A hypervisor cannot tell what has changed since a checkpoint."""


class VddkError(SourceError):
    """VMware's library, or the nbdkit that runs it, is missing or has failed."""


class DeltaError(ImageError):
    """A delta does not belong on what the target holds."""


class StoppedError(Exception):
    """Unwinds a thread whose import was cancelled. It never reaches a caller."""


@contextmanager
def writing(path: object) -> Iterator[None]:
    """Turn an OSError into a TargetError that names `path`."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise OutOfSpaceError(f"No space left for {path}. Free some, or use a larger volume.") from error
        raise TargetError(f"Cannot write {path}: {error.strerror or error}.") from error
