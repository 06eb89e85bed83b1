"""The signatures of files that must not be written as a raw disk, and what to do with each instead.

A signature is long enough that random bytes, as on an encrypted disk, all but never match it. That rules out the
general libraries, which accept two bytes, and which know few of the hypervisors' formats.
"""

import re
import zlib
from enum import Enum
from typing import NamedTuple


class Kind(Enum):
    """What a file is, and the remedy."""

    ARCHIVE = "an archive", "Unpack it and import the disk inside."
    COMPRESSED = "compressed in a way that is not supported", "Decompress it, or use gzip, xz, zstd or bzip2."
    ENCRYPTED = "an encrypted file", "Decrypt it first."
    BACKUP = "a backup", "Restore it with the program that made it, and import the restored disk."
    DELTA = "only the changes to another disk", "Merge it with its base, and import the whole disk."
    PART = "only a part of a disk", "Join the parts into one image, or export the disk again."
    QEMU_DISK = "a disk in a format that is not supported", "Convert it to qcow2 with qemu-img."
    OTHER_DISK = "a disk in a format that is not supported", "Convert it to raw with the program that made it."
    MEMORY = "the saved state of a virtual machine", "Import the machine's disk instead."
    OTHER = "not a disk", "Check that the source is the right file."

    def __init__(self, description: str, remedy: str) -> None:
        self.description, self.remedy = description, remedy


class Signature(NamedTuple):
    name: str
    kind: Kind


# The oldest form has no magic, only octal fields that end in the header's checksum.
_TAR = rb"(.{257}ustar(\x0000|  \0)|[^\0].{99}[0-7 \0]{48}[0-7 ]{5}[0-7](\0 | \0|[0-7]\0))"
TAR_NAMES = ("ova", "xva", "tar")
OPENED_ARCHIVES = ("ova", "tar", "zip")  # An XVA has its disk in thousands of pieces.
# These cannot be imported, but ignoring one might import a base image without its changes.
DISK_KINDS = (Kind.DELTA, Kind.QEMU_DISK, Kind.OTHER_DISK)

# Each is matched at a file's first byte. The first match counts.
_HEADERS = {
    Kind.ARCHIVE: {
        "ova": rb"(?=[^\0]{1,96}\.(?i:ovf)\0)" + _TAR,
        "xva": rb"(?=ova\.xml\0)" + _TAR,
        "tar": _TAR,
        "zip": rb"PK(\x03\x04|\x05\x06|\x07\x08)",
        "7z": rb"7z\xbc\xaf\x27\x1c",
        "rar": rb"Rar!\x1a\x07",
        "cpio": rb"07070[127][0-9A-Fa-f]{70}|(\xc7\x71.{18}[^\0]\0|\x71\xc7.{18}\0[^\0]).{4}[ -~]+\0",
        "deb": rb"!<arch>\ndebian-binary",
        "ar": rb"!<(arch|thin)>\n",
        "rpm": rb"\xed\xab\xee\xdb[\x03\x04]",
        "xar": rb"xar!\0",
        "cab": rb"MSCF\0\0\0\0|ISc\(",
        "wim": rb"(MSWIM|WLPWM)\0\0\0",
        "lha": rb"..-l[hz][0-7ds]-",
        "zpaq": rb"7kSt\xa0\x31\x83\xd3|zPQ[\x01\x02]\x01",
    },
    Kind.COMPRESSED: {
        "lz4": rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18",
        "lzop": rb"\x89LZO\0\r\n\x1a\n",
        "lzip": rb"LZIP[\0\x01]",
        "lzma": rb"\x5d\0(?!\0\0\0)...(\xff{8}|.{5}\0\0\0)\0",
        "lrzip": rb"LRZI\0",
        "compress (.Z)": rb"\x1f\x9d[\x8c-\x90]",
        "bzip3": rb"BZ3v1",
        "snappy": rb"\xff\x06\0\0(sNaPpY|S2sTwO)|\x82SNAPPY\0",
        "lzfse": rb"bvx[-12n]",
        "zchunk": rb"\0ZCK1",
    },
    Kind.ENCRYPTED: {
        "openssl enc": rb"Salted__",
        "age": rb"age-encryption\.org/v1\n",
        "OpenPGP": rb"[\x8c\xc3][\x04-\x50](\x04[\x01-\x0d][\0\x01\x03][\x01-\x0b]|\x05[\x07-\x09][\x01-\x03]\x03)"
        rb"|(\x84[\x5e\x7e\x8c\x9e\xc2]|\x85[\x01-\x04][\x0b-\x0e\x8b-\x8e]"
        rb"|\xc1(\x5e|[\xc0-\xc3][\x4b-\x4e\xcb-\xce]))\x03.{8}[\x01\x02\x10\x12]",
        "AES Crypt": rb"AES[\x01-\x03]\0",
        "encrypted dmg": rb"encrcdsa",
    },
    Kind.BACKUP: {
        "Proxmox vma": rb"VMA\0\0\0\0\x01",
        "Proxmox Backup Server": rb"\x42\xab\x38\x07\xbe\x83\x70\xa1|\x31\xb9\x58\x42\x6f\xb6\xa3\x7f"
        rb"|\x7b\x67\x85\xbe\x22\x2d\x4c\xf0|\xe6\x59\x1b\xbf\x0b\xbf\xd8\x0b"
        rb"|\x2f\x7f\x41\xed\x91\xfd\x0f\xcd|\x1c\x91\x4e\xa5\x19\xba\xb3\xcd",
        "Veeam": rb"[\x01-\x20]\0\0\0[\0\x01]\0\0\0(\x03\0\0\0md5|[\x04-\x08]\0\0\0sha)",
        "ZFS send stream": rb"\0{4}.{4}(\xac\xcb\xba\xf5\x02\0\0\0|\0\0\0\x02\xf5\xba\xcb\xac)",
        "btrfs send stream": rb"btrfs-stream\0",
        "Ceph rbd export": rb"rbd image v2\n",
        "partclone (Clonezilla)": rb"partclone-image",
        "partimage": rb"PaRtImAgE-VoLuMe",
        "ntfsclone": rb"\0ntfsclone-image",
        "fsarchiver": rb"FsA0",
        "e2image": rb".{4}Ext2 Image 1\.0",
        "dump": rb"\x01\0\0\0.{20}(\x6c\xea\0\0|\x19\x01\x54\x19)|\0\0\0\x01.{20}(\0\0\xea\x6c|\x19\x54\x01\x19)",
        "xfsdump": rb"xFSdump0",
        "xfs_metadump": rb"XFSM",
        "Acronis": rb"\xce\x24\xb9\xa2\x20\0\0\0",
        "Norton Ghost": rb"\xfe\xef[\x01\x09][\0-\x0a]",
        "Microsoft Tape Format": rb"TAPE..\0\0",
        "Borg": rb"BORG_SEG",
    },
    Kind.DELTA: {
        "vmdk sesparse": rb"\xbe\xba\xfe\xca\0\0\0\0",
        "vmdk vmfsSparse": rb"COWD",
        "Ceph rbd diff": rb"rbd (diff v[12]|image diffs v2)\n",
        "Hyper-V replica log": rb"msctlog",
        "LVM snapshot": rb"SnAp[\0\x01]\0\0\0",
        "User-mode Linux cow": rb"OOOM\0\0\0",
        "xdelta": rb"\xd6\xc3\xc4\0",
        "bsdiff": rb"BSDIFF40",
        "rdiff": rb"rs\x026",
    },
    Kind.QEMU_DISK: {
        "qcow": rb"QFI\xfb\0\0\0\x01",
        "qed": rb"QED\0",
        "parallels": rb"WithoutFreeSpace|WithouFreSpacExt",
        "bochs": rb"Bochs Virtual HD Image",
        "cloop": rb"#!/bin/sh\n#[VLZ]\d\.\d Format",
    },
    Kind.OTHER_DISK: {
        "Android sparse": rb"\x3a\xff\x26\xed",
        "EWF (EnCase)": rb"[EL]VF\t\r\n\xff\0|(EVF|LEF)2\r\n\x81\0",
        "AFF": rb"AFF10\r\n\0",
        "Apple sparse image": rb"sprs\0\0\0",
        "Apple ASIF": rb"shdw\0\0\0",
        "Windows FFU": rb".{4}SignedImage ",
        "CD image with raw sectors": rb"\0\xff{10}\0\0\x02\0[\x01\x02]",
        "compressed ISO": rb"[CZ]ISO[\0\x18]\0\0\0|IsZ!|DAA\0{5}",
        "CHD": rb"MComprHD",
    },
    Kind.MEMORY: {
        "QEMU saved state": rb"QEVM\0\0\0|LibvirtQemud(Save|Part)",
        "Xen saved state": rb"LinuxGuestRecord|XenSavedDom|Xen saved domain",
        "VMware saved state": rb"[\xd0\xd2]\xbe\xd2\xbe|\xd1\xba\xd1\xba|\xd3\xbe\xd3\xbe",
        "VirtualBox saved state": rb"\x7fVirtualBox SavedState",
    },
    Kind.OTHER: {
        "ELF program": rb"\x7fELF[\x01\x02]{2}\x01",
        "Windows program": rb"MZ.{76,78}This program ",
        "Office document or Windows installer": rb"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1",
        "PDF": rb"%PDF-\d",
        "PNG": rb"\x89PNG\r\n\x1a\n",
        "JPEG": rb"\xff\xd8\xff.{3}(JFIF|Exif)\0",
        "GIF": rb"GIF8[79]a",
    },
}

DMG = Signature("dmg", Kind.QEMU_DISK)

# Each is matched at the start of a file's last 512 bytes.
_TRAILERS = {
    rb"koly\0\0\0\x04\0\0\x02\0": DMG,
    rb".{504}cdsaencr": Signature("encrypted dmg", Kind.ENCRYPTED),
    rb".{500}MACRIUM_FILE": Signature("Macrium Reflect", Kind.BACKUP),
    rb".*PK\x05\x06(?!\0\0).{16}\0\0\Z": Signature("end of a split zip", Kind.PART),
}

# Partitioning and formatting leave a disk's first bytes alone, so these outrank what was there before.
_DISKS = (
    rb".{446}([\0\x80].{15}){4}\x55\xaa",  # An MBR, or the one in front of a GPT.
    rb"(?!.{4}Ext2 Image).{1048}[\0-\x06]\0\0\0.{28}\x53\xef",  # ext2 to ext4, but not their e2image.
    rb".{32768}\x01CD001\x01",
)
HEAD_BYTES = 32768 + 7


def matches(pattern: bytes, data: bytes) -> bool:
    return re.match(pattern, data, re.DOTALL) is not None


def _is_zlib(head: bytes) -> bool:
    """Whether this starts a zlib stream. The magic is only two bytes, so the data must inflate too."""
    try:
        return matches(rb"\x78[\x01\x5e\x9c\xda]", head) and bool(zlib.decompressobj().decompress(head[:4096]))
    except zlib.error:
        return False


def is_disk(head: bytes) -> bool:
    return any(matches(pattern, head) for pattern in _DISKS)


def by_header(head: bytes) -> Signature | None:
    if is_disk(head):
        return None
    for kind, patterns in _HEADERS.items():
        for name, pattern in patterns.items():
            if matches(pattern, head):
                return Signature(name, kind)
    if _is_zlib(head):
        # A dmg is named only by its last sector. It starts with a run of zlib streams.
        first = zlib.decompressobj()
        first.decompress(head[:4096])
        return DMG if first.unused_data else Signature("zlib (deflate)", Kind.COMPRESSED)
    return None


def by_trailer(sector: bytes) -> Signature | None:
    return next((signature for pattern, signature in _TRAILERS.items() if matches(pattern, sector)), None)
