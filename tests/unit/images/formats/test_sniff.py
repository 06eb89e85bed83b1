"""What is a disk and what is not. The headers are written out from the formats' descriptions."""

import lzma
import random
import struct
import tarfile
import zlib

import pytest

from cdi_async.images import NotADiskError
from cdi_async.images.chunks import Reader
from cdi_async.images.formats import sniff, text
from tests.support.disks import KIB, MIB, gpt_disk, tar

NOISE = random.Random(0).randbytes(64 * KIB)
TAR = tar(("disk.raw", gpt_disk()))


def format_of(data):
    return sniff.format_of(Reader([data]))


def patched(data, offset, patch):
    return data[:offset] + patch + data[offset + len(patch) :]


HEADERS = [
    ("tar", TAR),
    ("tar", patched(TAR, 257, bytes(8))),
    ("tar", tarfile.TarInfo("n" * 200).tobuf(tarfile.GNU_FORMAT)),
    ("ova", tar(("vm.ovf", b"<Envelope/>"))),
    ("xva", tar(("ova.xml", b"<value/>"))),
    ("zip", b"PK\3\4"),
    ("zip", b"PK\7\x08PK\3\4"),
    ("7z", bytes.fromhex("377abcaf271c")),
    ("rar", b"Rar!\x1a\7\1\0"),
    ("cpio", b"070701" + b"000041ed" * 13),
    ("cpio", b"070707" + b"0" * 70),
    ("cpio", struct.pack("<13H", 0o70707, 1, 2, 0o100644, 0, 0, 1, 0, 3, 4, 5, 0, 9) + b"disk\0"),
    ("ar", b"!<arch>\ndisk.img/"),
    ("deb", b"!<arch>\ndebian-binary"),
    ("rpm", bytes.fromhex("edabeedb0300")),
    ("xar", b"xar!\0\x1c"),
    ("cab", b"MSCF" + bytes(4)),
    ("wim", b"MSWIM" + bytes(3)),
    ("lz4", struct.pack("<I", 0x184D2204)),
    ("lz4", struct.pack("<I", 0x184C2102)),
    ("lzop", bytes.fromhex("894c5a4f000d0a1a0a")),
    ("lzip", b"LZIP\1"),
    ("lzma", lzma.compress(b"disk", lzma.FORMAT_ALONE, preset=0)),
    ("compress (.Z)", bytes.fromhex("1f9d90")),
    ("zlib (deflate)", zlib.compress(NOISE)),
    ("dmg", zlib.compress(bytes(512)) * 2),
    ("openssl enc", b"Salted__"),
    ("age", b"age-encryption.org/v1\n"),
    ("OpenPGP", bytes.fromhex("8c0d04090302")),
    ("OpenPGP", bytes.fromhex("85018c03" + "ab" * 8 + "01")),
    ("Proxmox vma", b"VMA\0" + struct.pack(">I", 1)),
    ("Proxmox Backup Server", bytes([47, 127, 65, 237, 145, 253, 15, 205])),
    ("Veeam", struct.pack("<III", 13, 1, 3) + b"md5"),
    ("ZFS send stream", struct.pack("<IIQ", 0, 0, 0x2F5BACBAC)),
    ("ZFS send stream", struct.pack(">IIQ", 0, 700, 0x2F5BACBAC)),
    ("btrfs send stream", b"btrfs-stream\0"),
    ("Ceph rbd export", b"rbd image v2\n"),
    ("Ceph rbd diff", b"rbd diff v1\n"),
    ("partclone (Clonezilla)", b"partclone-image\0"),
    ("ntfsclone", b"\0ntfsclone-image"),
    ("e2image", patched(b"\x10\xb7\x2b\x7fExt2 Image 1.0".ljust(2 * KIB, b"\0"), 1080, b"\x53\xef")),
    ("dump", struct.pack("<I20xI", 1, 60012)),
    ("vmdk sesparse", struct.pack("<Q", 0xCAFEBABE)),
    ("vmdk vmfsSparse", b"COWD"),
    ("qcow", b"QFI\xfb" + struct.pack(">I", 1)),
    ("parallels", b"WithouFreSpacExt"),
    ("Android sparse", struct.pack("<I", 0xED26FF3A)),
    ("EWF (EnCase)", bytes.fromhex("455646090d0aff00")),
    ("QEMU saved state", b"LibvirtQemudSave"),
    ("Office document or Windows installer", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"),
    ("PDF", b"%PDF-1.7"),
    ("vmdk descriptor", b"# Disk DescriptorFile\r\nversion=1".ljust(4 * KIB, b"\0")),
    ("git-lfs pointer", b"version https://git-lfs.github.com/spec/v1\n".ljust(4 * KIB)),
    ("ovf descriptor", b'<?xml version="1.0"?>\n<Envelope xmlns="http://schemas.dmtf.org/ovf/">'.ljust(4 * KIB)),
]


@pytest.mark.parametrize(("name", "header"), HEADERS, ids=[name for name, _ in HEADERS])
def test_what_is_known_to_be_no_disk_is_refused_by_name(name, header):
    with pytest.raises(NotADiskError, match=r"--format raw, .*storage\.import\.format: raw") as refusal:
        format_of(header + NOISE)
    assert str(refusal.value).startswith(f"Invalid format {name} for image: ")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize(
    ("content", "shown"),
    [
        ('{"error": "this link has expired"}', '{"error": "this link has expired"}'),
        ("Not Found", "Not Found"),
        ("e3b0c442" * 8 + "  vm.qcow2\r\n", "e3b0c442... vm.qcow2"),
        ("a.img\nb.img\n\0", "a.img b.img"),
        ("Zugriff verweigert für Sie", "Zugriff verweigert f"),
        ("log line\n" * 120_000, "at least 1048576 bytes"),
        ("\n", "A text"),
    ],
    ids=["json", "words", "checksum", "listing", "not ascii", "long", "a line's end"],
)
def test_text_is_refused_and_shown(encoding, content, shown):
    with pytest.raises(NotADiskError, match="--format raw") as refusal:
        format_of(content.encode(encoding))
    assert shown in str(refusal.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_text_need_not_be_latin(encoding):
    with pytest.raises(NotADiskError, match="链接已过期"):
        format_of("链接已过期".encode(encoding))


@pytest.mark.parametrize(
    "content",
    [
        '{"access_token": "hunter2"}',
        "Authorization: Bearer hunter2",
        "<SessionToken>hunter2</SessionToken>",
        "No file at /disk?x=hunter2",
        "See https://me:hunter2@example.test/",
        "eyJhbGciOiJhunter2IUzI1NiIsInR5cCI6",
    ],
)
def test_a_quotation_leaves_out_what_may_be_secret(content):
    assert "hunter2" not in text.quoted(content)


def test_a_quotation_is_one_short_line():
    assert text.quoted("\x1b[2Ja\r\n" + "b " * 500) == f"'[2Ja {'b ' * 47}b...'"


DISKS = {
    "zeros": bytes(MIB),
    "ones": b"\xff" * MIB,
    "one letter": b"A" * MIB,
    "one digit": b"0" * MIB,
    "a test pattern": b"\x55\xaa" * MIB,
    "a label on zeros": b"my disk\n".ljust(MIB, b"\0"),
    "a long label": (b"my disk\n" * KIB + NOISE),
    "a byte order mark by chance": b"\xff\xfe" + NOISE,
    "a zlib header by chance": b"\x78\x9c" + NOISE,
    "gpt": gpt_disk(),
    "luks": b"LUKS\xba\xbe\0\2" + NOISE,
    "xfs": b"XFSB" + NOISE,
    "squashfs": b"hsqs" + NOISE,
    "ntfs": b"\xebR\x90NTFS    " + NOISE,
    "an mbr over a tar": patched(TAR, 446, b"\x80".ljust(64, b"\0") + b"\x55\xaa"),
    "ext4 over a zip": patched(b"PK\3\4" + bytes(MIB), 1080, b"\x53\xef"),
    "an iso that is a program too": patched(b"\x7fELF\2\1\1" + NOISE, 32 * KIB, b"\1CD001\1"),
}


@pytest.mark.parametrize("data", DISKS.values(), ids=DISKS)
def test_a_disk_is_raw(data):
    assert format_of(data) == "raw"


def test_random_bytes_are_raw():
    rng = random.Random(1)
    assert {format_of(rng.randbytes(512)) for _ in range(2000)} == {"raw"}
