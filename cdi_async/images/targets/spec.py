"""The three kinds of target, as plain values."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec

Existing = Literal["refuse", "replace", "discard"]
"""What to do with old content: fail, remove it once the new is whole, or remove it first to make room."""

GrowTo = int | Callable[[int], int] | None
"""The size that a smaller disk is grown to, or a function from the room to that size. A disk is never shrunk."""


class FileTarget(msgspec.Struct, frozen=True):
    """A raw file, which appears under its name only when it is whole and synced.

    The room is the lesser of `max_size` and the free space, measured after a killed run's leftovers are removed.
    """

    path: Path
    existing: Existing = "refuse"
    max_size: int | None = None
    grow_to: GrowTo = None
    preallocate: bool = False
    mode: int | None = None  # None: that of the file it replaces, or what the umask leaves.
    verbatim: bool = False  # The image is raw, whatever it looks like: nothing is decompressed, converted or refused.


class DeviceTarget(msgspec.Struct, frozen=True):
    """A block device. Zeros are really zeroed, up to the disk's end or `grow_to`; what lies beyond is left alone.

    The room is the lesser of `max_size` and the device's size. After a failure, what was written is wiped: all of it
    where the device can do that cheaply, else its first and last MiB, and the rest by the next disk.
    """

    path: Path
    max_size: int | None = None
    grow_to: GrowTo = None
    preallocate: bool = False
    verbatim: bool = False  # As for a file.


class DirectoryTarget(msgspec.Struct, frozen=True):
    """A directory that a tar archive is unpacked into. `lost+found` is never touched.

    "replace" removes only the top-level names that the archive has; "discard" empties the directory.
    """

    path: Path
    existing: Existing = "refuse"
    max_size: int | None = None


DiskTarget = FileTarget | DeviceTarget
Target = DiskTarget | DirectoryTarget
