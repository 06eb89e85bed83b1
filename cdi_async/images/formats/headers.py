"""Checks the headers of the formats that qemu-img converts, to refuse links to other files before it follows them."""

import re
import struct
from contextlib import suppress
from uuid import UUID

from cdi_async.images.chunks import KIB, MIB, SECTOR, Reader
from cdi_async.images.errors import InvalidImageError, TruncatedError

HEAD_BYTES = 4 * MIB  # With the metadata of a VHDX, where Hyper-V and qemu-img put it.
_FLATTEN = "Make one self-contained image of it with qemu-img convert."
_SELF_CONTAINED_VMDK = ("monolithicsparse", "streamoptimized")
_DIFFERENCING_VHD = 4
_STANDALONE_VDI = (1, 2)  # Dynamic and static.
_VHDX_HEADERS = (64 * KIB, 128 * KIB)
_VHDX_REGIONS = 192 * KIB
_VHDX_TABLE = 64 * KIB
_VHDX_METADATA = UUID("8b7ca206-4790-4b9a-b8fe-575f050f886e").bytes_le
_VHDX_PARAMETERS = UUID("caa16737-fa36-4d43-b3b6-33f0aa44e76b").bytes_le
_VHDX_HAS_PARENT = 2 << 32
_VHDX_DISK_SIZE = UUID("2fa54224-cd1b-4876-b211-5dbed83bf4b8").bytes_le


def backing_file_error(name: str) -> InvalidImageError:
    return InvalidImageError(f"Image is invalid because it has invalid backing file {name[:200]!r}. {_FLATTEN}")


def other_files_error(what: str) -> InvalidImageError:
    return InvalidImageError(f"The image is {what}, so its data is in other files. {_FLATTEN}")


def encrypted_error() -> InvalidImageError:
    return InvalidImageError("The image is encrypted. Decrypt it with qemu-img convert first.")


def _vmdk(head: bytes) -> int:
    sectors, _, start, length = struct.unpack_from("<QQQQ", head, 12)
    if len(head) < min(HEAD_BYTES, (start + length) * SECTOR):
        raise TruncatedError("vmdk image")
    descriptor = head[start * SECTOR : (start + length) * SECTOR].partition(b"\0")[0].decode("latin-1")
    # qemu-img looks for a parent just after the header, wherever the descriptor is said to be.
    searched = descriptor + head[SECTOR : SECTOR + 10 * KIB].decode("latin-1")
    if parent := re.search(r'parentFileNameHint[\s="]*([^"\n]*)', searched, re.IGNORECASE):
        raise backing_file_error(parent[1])
    if re.search(r"^[ \t]*encryption\.", descriptor, re.IGNORECASE | re.MULTILINE):
        raise encrypted_error()
    if re.search(r"^[ \t]*parentCID[ \t]*=[ \t]*(?!ffffffff)\w", descriptor, re.IGNORECASE | re.MULTILINE):
        raise other_files_error("a VMDK snapshot")
    kind = re.search(r'createType\s*=\s*"(\w+)"', descriptor, re.IGNORECASE)
    extents = re.findall(r"^[ \t]*(?:RW|RDONLY|NOACCESS)[ \t]+\d+[ \t]+(\w+)", descriptor, re.MULTILINE)
    if not sectors or not kind or kind[1].lower() not in _SELF_CONTAINED_VMDK or extents != ["SPARSE"]:
        raise other_files_error("one part of a VMDK, or a descriptor")
    return int(sectors * SECTOR)


def stated_size(name: str, head: bytes) -> int | None:
    """Check an image's header, and return the disk's size if the header has it."""
    if len(head) < SECTOR:
        raise TruncatedError(f"{name} image")
    match name:
        case "vmdk":
            return _vmdk(head)
        case "vdi":
            if int.from_bytes(head[76:80], "little") not in _STANDALONE_VDI or any(head[424:456]):
                raise other_files_error("a VDI snapshot")
            return int.from_bytes(head[368:376], "little")
        case "vhd":
            if int.from_bytes(head[60:64]) == _DIFFERENCING_VHD:
                raise other_files_error("a differencing VHD")
            return int.from_bytes(head[48:56])
        case "vhdx":
            with suppress(TruncatedError):  # Its metadata may lie further in. qemu-img opens none that has a parent.
                vhdx_size(Reader([head]))
    return None


def vhdx_may_have_log(head: bytes) -> bool:
    """Whether the newer of a VHDX's two headers names a log, as it does while a machine has the file open."""
    copies = [head[at : at + 64] for at in _VHDX_HEADERS if head.startswith(b"head", at)]
    return any(max(copies, key=lambda copy: int.from_bytes(copy[8:16], "little"), default=b"")[48:])


def vhdx_size(reader: Reader) -> int:
    """Follow the region table to the metadata table, and that to the disk's size. A differencing disk is refused."""

    def field(table: bytes, key: bytes, size: int) -> int:
        if (at := table.find(key)) < 0:
            raise InvalidImageError("The vhdx image is damaged: it does not tell its size. Get a good copy.")
        return int.from_bytes(table[at + 16 : at + 16 + size], "little")

    def read(offset: int, size: int) -> bytes:
        reader.skip(offset - reader.position, "vhdx image")
        return reader.read(size, "vhdx image")

    metadata = field(read(_VHDX_REGIONS, _VHDX_TABLE), _VHDX_METADATA, 8)
    table = read(metadata, _VHDX_TABLE)
    places = sorted((field(table, key, 4), key) for key in (_VHDX_PARAMETERS, _VHDX_DISK_SIZE))
    items = {key: int.from_bytes(read(metadata + offset, 8), "little") for offset, key in places}
    if items[_VHDX_PARAMETERS] & _VHDX_HAS_PARENT:
        raise other_files_error("a differencing VHDX")
    return items[_VHDX_DISK_SIZE]
