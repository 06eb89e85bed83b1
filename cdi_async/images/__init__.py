"""Turns a disk image, from wherever it comes, into a raw disk.

    imported = await import_image(
        StreamSource(request.content.iter_any(), request.content_length),
        FileTarget(Path("/data/disk.img"), existing="discard", max_size=requested, grow_to=usable, mode=0o660),
        spool=Spool(Path("/scratch"), limit_bytes=limit),
        on_received=received.set,
    )

`import_image` is the whole pipeline, `create_blank` makes an empty disk, and `virtual_size` measures a local image.
A caller that has raw bytes and their offsets writes them through `open_disk`. Every failure is an `ImageError`.
Importing this package loads no decompressor and no HTTP client: HTTP, S3, GCS and registry sources are in `remote`.
"""

from cdi_async.images.errors import (
    ChecksumError,
    ConverterError,
    DevicePermissionError,
    DnsError,
    HttpStatusError,
    ImageError,
    InvalidImageError,
    NotADiskError,
    NoVersionError,
    OutOfSpaceError,
    SettingError,
    SourceError,
    SpoolFullError,
    TargetError,
    TargetExistsError,
    TlsError,
    TooLargeError,
    TransferError,
    TruncatedError,
    VersionGoneError,
    WebPageError,
)
from cdi_async.images.measure import virtual_size
from cdi_async.images.pipeline import Imported, Progress, create_blank, import_image, open_disk
from cdi_async.images.sources.base import FileSource, ImageSource, StreamSource, Version
from cdi_async.images.spool import Spool
from cdi_async.images.targets.disk import Disk
from cdi_async.images.targets.spec import DeviceTarget, DirectoryTarget, DiskTarget, FileTarget, Target

__all__ = [
    "ChecksumError",
    "ConverterError",
    "DevicePermissionError",
    "DeviceTarget",
    "DirectoryTarget",
    "Disk",
    "DiskTarget",
    "DnsError",
    "FileSource",
    "FileTarget",
    "HttpStatusError",
    "ImageError",
    "ImageSource",
    "Imported",
    "InvalidImageError",
    "NoVersionError",
    "NotADiskError",
    "OutOfSpaceError",
    "Progress",
    "SettingError",
    "SourceError",
    "Spool",
    "SpoolFullError",
    "StreamSource",
    "Target",
    "TargetError",
    "TargetExistsError",
    "TlsError",
    "TooLargeError",
    "TransferError",
    "TruncatedError",
    "Version",
    "VersionGoneError",
    "WebPageError",
    "create_blank",
    "import_image",
    "open_disk",
    "virtual_size",
]
