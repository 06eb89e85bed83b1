"""Tells the disks in an archive from the files that travel with them."""

import re
from enum import Enum, auto
from typing import NamedTuple

from cdi_async.images.chunks import MIB, SECTOR, Reader
from cdi_async.images.errors import InvalidImageError
from cdi_async.images.formats import signatures, sniff, text
from cdi_async.images.formats.compression import HEAD_BYTES, decompressed
from cdi_async.images.threads import ThreadPool

# Only their names give these away: macOS's metadata, firmware and its variables, saved memory, floppies and kernels.
_COMPANION = re.compile(
    r"(^|/)(__MACOSX/|\._)|\.(nvram|fd|rom|vmgs|vmrs|vmem|flp)$|(^|[/_-])(vmlinu[xz]|initrd|initramfs)[^/]*$",
    re.IGNORECASE,
)
_NAME_END = r"(\.(gz|xz|zst|bz2))?$"
_DISK_NAME = re.compile(r"(\.(raw|img|dd|iso|vhd)|-flat\.vmdk)" + _NAME_END, re.IGNORECASE)
_BLAND_NAME = re.compile(r"(^|/)[^./]+(\.bin)?" + _NAME_END, re.IGNORECASE)


class Role(Enum):
    DISK = auto()
    ARCHIVE = auto()
    OTHER = auto()


class Look(NamedTuple):
    role: Role
    format: str  # Or "text" or "data".


def _is_raw_disk(name: str, content: Reader) -> bool:
    """Whether binary data with no signature is a disk. A blank or encrypted one has nothing else to show."""
    if _DISK_NAME.search(name) or signatures.is_disk(content.peek(signatures.HEAD_BYTES)):
        return True
    size = content.length or len(content.peek(MIB))
    return size % SECTOR == 0 and (size >= MIB or bool(_BLAND_NAME.search(name)))


def _by_content(name: str, content: Reader) -> Look:
    if converted := sniff.converted_format_of(content):
        return Look(Role.DISK, converted)
    if signature := sniff.signature_of(content):
        if signature.name in signatures.OPENED_ARCHIVES:
            return Look(Role.ARCHIVE, signature.name)
        return Look(Role.DISK if signature.kind in signatures.DISK_KINDS else Role.OTHER, signature.name)
    if not content.peek(1) or text.is_text(content):
        return Look(Role.OTHER, "text")
    return Look(Role.DISK, "raw") if _is_raw_disk(name, content) else Look(Role.OTHER, "data")


def look_at(name: str, file: Reader) -> Look:
    """Judge a file by its name, length and first HEAD_BYTES, which stay unread."""
    head = Reader([file.peek(HEAD_BYTES)], file.length)
    try:
        look = _by_content(name, decompressed(head, ThreadPool(1))[0])
    except InvalidImageError:
        look = Look(Role.DISK, "data")  # Importing it will tell what is wrong with it.
    return Look(Role.OTHER, look.format) if _COMPANION.search(name) else look
