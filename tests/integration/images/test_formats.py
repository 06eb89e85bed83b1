import gzip
import os
import random
import struct
from uuid import UUID

import pytest

from cdi_async.images import (
    ConverterError,
    FileSource,
    FileTarget,
    InvalidImageError,
    NotADiskError,
    Spool,
    SpoolFullError,
    TooLargeError,
    TruncatedError,
    WebPageError,
    import_image,
    virtual_size,
)
from tests.support.disks import KIB, MIB, converted, disk, gpt_disk, imported, no_space, stream, tar, tool

DATA = disk(2 * MIB)
FORMATS = {
    "raw": ("raw",),
    "qcow2": ("qcow2",),
    "qcow2, compressed": ("qcow2", "-c"),
    "vmdk": ("vmdk",),
    "vmdk, stream": ("vmdk", "-o", "subformat=streamOptimized"),
    "vdi": ("vdi",),
    "vdi, static": ("vdi", "-o", "static=on"),
    "vhd": ("vpc", "-o", "force_size=on"),
    "vhd, fixed": ("vpc", "-o", "force_size=on,subformat=fixed"),
    "vhdx": ("vhdx", "-o", "block_size=1M"),
}
FRAMED = {name: how for name, how in FORMATS.items() if name not in ("raw", "vhd, fixed")}


@pytest.mark.parametrize("how", FORMATS.values(), ids=FORMATS)
async def test_every_format_gives_the_same_disk_bare_or_compressed(tmp_path, out, how):
    image = converted(tmp_path, DATA, *how)
    (packed := tmp_path / "packed").write_bytes(gzip.compress(image.read_bytes(), 1))
    for path in (image, packed):
        assert await imported(FileSource(path), out) == DATA
        assert await virtual_size(path) == len(DATA)
    assert [path.name for path in out.iterdir()] == ["disk.img"]


@pytest.mark.parametrize("how", FRAMED.values(), ids=FRAMED)
async def test_a_truncated_image_is_refused(tmp_path, out, how):
    image = converted(tmp_path, DATA, *how).read_bytes()
    content = len(image.rstrip(b"\0"))
    for end in (100, 1000, content // 2, content - 600):
        with pytest.raises(InvalidImageError, match="truncated"):
            await imported(image[:end], out)
    assert not list(out.iterdir())


@pytest.mark.parametrize("how", FORMATS.values(), ids=FORMATS)
async def test_an_image_fits_exactly_or_is_refused_with_its_size(tmp_path, out, how):
    source = FileSource(converted(tmp_path, DATA, *how))
    with pytest.raises(TooLargeError, match="A larger PVC is required") as refusal:
        await import_image(source, FileTarget(out / "disk", max_size=MIB))
    assert (refusal.value.room, refusal.value.exact) == (MIB, True)
    assert refusal.value.size - len(DATA) in (0, 512)  # A fixed VHD's footer is not seen before the end.
    assert (await import_image(source, FileTarget(out / "disk", max_size=len(DATA)))).size == len(DATA)


@pytest.mark.parametrize("step", [100, 511, 513, 4096])
async def test_a_fixed_vhd_loses_its_footer_wherever_the_chunks_end(tmp_path, out, step):
    image = converted(tmp_path, data := disk(8 * KIB), *FORMATS["vhd, fixed"]).read_bytes()
    assert await imported(stream(image, step), out) == data


@pytest.mark.parametrize(
    "data", [b"x", bytes(5000), b"<html>\0binary", disk(1001) + b"conectix".ljust(512, b"x")], ids=len
)
async def test_anything_else_is_raw_to_the_byte(out, data):
    assert await imported(data, out) == data


async def test_a_sparse_file_is_read_with_its_holes(tmp_path, out):
    with (path := tmp_path / "sparse").open("wb") as file:
        for offset in (5 * MIB + 1, 11 * MIB):
            file.seek(offset)
            file.write(b"data")
        file.truncate(17 * MIB + 3)
    assert await imported(FileSource(path), out) == path.read_bytes()


async def test_an_iso_must_be_as_long_as_it_says(out):
    descriptor = b"\1CD001\1".ljust(80, b"\0") + struct.pack("<I", 40) + struct.pack(">I", 40)
    iso = (bytes(32 * KIB) + descriptor.ljust(128, b"\0") + b"\0\x08\x08\0").ljust(40 * 2048, b"x")
    assert await imported(iso, out) == iso
    with pytest.raises(TruncatedError):
        await imported(iso[:-2048], out)


@pytest.mark.parametrize(
    "page",
    [
        b"<!DOCTYPE html><title>Log in</title>",
        b"\xef\xbb\xbf\r\n <HTML lang='en'>",
        "<html><body>Log in".encode("utf-16"),
        b'<?xml version="1.0"?><Error/>',
    ],
)
async def test_a_web_page_is_not_a_disk(out, page):
    for content in (page, gzip.compress(page)):
        with pytest.raises(WebPageError, match=f"web page of {len(page)} bytes"):
            await imported(content, out)


@pytest.mark.parametrize(("content", "cause"), [(b"", "empty"), (gzip.compress(b"", mtime=0), "empty")])
async def test_what_is_no_disk_is_refused(out, content, cause):
    with pytest.raises(InvalidImageError, match=cause):
        await imported(content, out)
    assert not list(out.iterdir())


NO_DISKS = {
    "archive has no disk": tar(("README", b"Boot me.")),
    "A text of 10 bytes": b"Not Found\n",
    "format dmg": gpt_disk() + (b"koly" + struct.pack(">II", 4, 512)).ljust(512, b"\0"),
    "format Macrium Reflect": DATA[: 64 * KIB] + b"MACRIUM_FILE",
    "only its first part: it has 131072 bytes": gpt_disk()[: 128 * KIB],
    "has a partition that ends at 262144": gpt_disk(sector=4 * KIB)[:-512],
}


@pytest.mark.parametrize(("cause", "content"), NO_DISKS.items(), ids=NO_DISKS)
async def test_a_refusal_holds_beneath_a_compression_and_yields_to_verbatim(tmp_path, out, cause, content):
    for image in (content, gzip.compress(content, 1)):
        (path := tmp_path / "image").write_bytes(image)
        for attempt in (lambda path: imported(FileSource(path), out), virtual_size):
            with pytest.raises(NotADiskError, match=cause):
                await attempt(path)
        assert not list(out.iterdir())
        await import_image(stream(image), FileTarget(tmp_path / "as-is", "replace", verbatim=True))
        assert (tmp_path / "as-is").read_bytes() == image
        assert await virtual_size(path, verbatim=True) == len(image)


@pytest.mark.parametrize("name", ["qcow2", "vhd, fixed"])
async def test_verbatim_converts_nothing(tmp_path, out, name):
    image = converted(tmp_path, DATA, *FORMATS[name])
    await import_image(FileSource(image), FileTarget(out / "disk", verbatim=True))
    assert (out / "disk").read_bytes() == image.read_bytes()


async def test_a_gpt_needs_only_its_partitions_and_counts_only_if_intact(out):
    whole = gpt_disk()
    for data in (whole, whole[:1030] + b"?" + whole[1031 : 128 * KIB]):
        assert await imported(data, out) == data


async def test_the_last_part_of_a_vhd_is_refused(tmp_path, out):
    with pytest.raises(NotADiskError, match="only a part of a disk"):
        await imported(converted(tmp_path, DATA, *FORMATS["vhd, fixed"]).read_bytes()[MIB:], out)


async def test_a_part_of_a_split_vmdk_is_refused(tmp_path, out):
    converted(tmp_path, DATA, "vmdk", "-o", "subformat=twoGbMaxExtentSparse")
    with pytest.raises(InvalidImageError, match="one part of a VMDK"):
        await imported(FileSource(tmp_path / "image-s001"), out)


async def test_a_differencing_vhdx_is_refused(tmp_path, out):
    image = bytearray(converted(tmp_path, DATA, *FORMATS["vhdx"]).read_bytes())
    table = image.index(b"metadata")
    parameters = image.index(UUID("caa16737-fa36-4d43-b3b6-33f0aa44e76b").bytes_le, table)
    image[table + struct.unpack_from("<I", image, parameters + 16)[0] + 4] |= 2
    with pytest.raises(InvalidImageError, match="a differencing VHDX"):
        await imported(bytes(image), out)


def sealed(block):
    """A VHDX structure with its CRC-32C."""
    crc = 0xFFFFFFFF
    for byte in block[:4] + bytes(4) + block[8:]:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return block[:4] + struct.pack("<I", crc ^ 0xFFFFFFFF) + block[8:]


async def test_a_vhdxs_log_is_replayed_but_not_in_the_users_file(tmp_path, out):
    path, log_id = converted(tmp_path, DATA, *FORMATS["vhdx"]), b"an unwritten log"
    image = bytearray(path.read_bytes())
    (table,) = struct.unpack_from("<Q", image, image.index(UUID("2dc27766-f623-4200-9d64-115e9bfd4a08").bytes_le) + 16)
    page, image[table : table + 4096] = image[table : table + 4096], bytes(4096)  # Only the log has the block table.
    entry = struct.pack("<4s4xIIQI4x16sQQ", b"loge", 8192, 0, 1, 1, log_id, len(image), len(image))
    entry += b"desc" + page[-4:] + page[:8] + struct.pack("<QQ", table, 1)
    (log,) = struct.unpack_from("<Q", image, 64 * KIB + 72)
    image[log : log + 8192] = sealed(entry.ljust(4096, b"\0") + b"data" + bytes(4) + page[8:-4] + b"\1\0\0\0")
    for at in (64 * KIB, 128 * KIB):
        image[at : at + 4096] = sealed(image[at : at + 48] + log_id + image[at + 64 : at + 4096])
    path.write_bytes(image)
    assert await imported(FileSource(path), out) == DATA
    assert path.read_bytes() == image


@pytest.mark.parametrize(("creator", "size"), [(b"vbox", 2 * MIB), (b"vpc ", 2040 * KIB), (b"qemu", 2040 * KIB)])
async def test_a_vhds_geometry_counts_only_for_two_creators(tmp_path, out, creator, size):
    image = converted(tmp_path, DATA, *FORMATS["vhd"]).read_bytes()
    footer = bytearray(image[:512])
    footer[28:32], footer[56:60], footer[64:68] = creator, struct.pack(">HBB", 60, 4, 17), bytes(4)
    footer[64:68] = struct.pack(">I", ~sum(footer) & 0xFFFFFFFF)
    assert await imported(bytes(footer) + image[512:-512] + footer, out) == DATA[:size]


KEY = "--object secret,id=key,data=abc"
UNSAFE = {
    "qcow2 with a backing file": ("-f qcow2 -b {base} -F vmdk", "invalid backing file"),
    "qcow2 with a data file": ("-f qcow2 -o data_file={base}.data", "external data file"),
    "encrypted qcow2": (f"-f qcow2 {KEY} -o encrypt.format=aes,encrypt.key-secret=key", "encrypted"),
    "vmdk with a parent": ("-f vmdk -b {base} -F vmdk", "invalid backing file"),
    "flat vmdk": ("-f vmdk -o subformat=monolithicFlat", "descriptor"),
    "split vmdk": ("-f vmdk -o subformat=twoGbMaxExtentSparse", "descriptor"),
    "qcow": ("-f qcow", "Invalid format qcow"),
    "qed": ("-f qed", "Invalid format qed"),
}


@pytest.mark.parametrize(("options", "cause"), UNSAFE.values(), ids=UNSAFE)
async def test_links_and_encryption_are_refused_without_qemu_img(tmp_path, out, monkeypatch, options, cause):
    base = converted(tmp_path, DATA, "vmdk")
    tool("qemu-img", "create", *options.format(base=base).split(), image := tmp_path / "top", "2M")
    monkeypatch.setenv("PATH", str(out))
    with pytest.raises(InvalidImageError, match=cause):
        await imported(FileSource(image), out)


PATCHES = {
    "a vmdk header in front of a descriptor": ("vmdk", 12, bytes(8)),
    "a differencing vhd": ("vhd", 60, struct.pack(">I", 4)),
    "a vdi snapshot": ("vdi", 76, struct.pack("<I", 4)),
}


@pytest.mark.parametrize(("name", "offset", "patch"), PATCHES.values(), ids=PATCHES)
async def test_headers_that_point_elsewhere_are_refused(tmp_path, out, name, offset, patch):
    image = converted(tmp_path, DATA, *FORMATS[name]).read_bytes()
    with pytest.raises(InvalidImageError, match="other files"):
        await imported(image[:offset] + patch + image[offset + len(patch) :], out)


async def test_a_full_spool_asks_for_enough_room(tmp_path, out):
    image = converted(tmp_path, DATA, "vmdk").read_bytes()
    for source in (lambda: stream(image, length=len(image)), lambda: stream(gzip.compress(image, 1))):
        with pytest.raises(SpoolFullError) as refusal:
            await imported(source(), out, spool=Spool(tmp_path, 100 * KIB))
        assert await imported(source(), out, spool=Spool(tmp_path, refusal.value.wanted_bytes)) == DATA


async def test_a_spool_that_fills_early_is_not_blamed_on_the_target(tmp_path, out, monkeypatch):
    image = converted(tmp_path, DATA, "vmdk").read_bytes()
    monkeypatch.setattr(os, "pwrite", no_space)
    with pytest.raises(SpoolFullError) as refusal:
        await imported(stream(image, length=len(image)), out, spool=Spool(tmp_path))
    assert refusal.value.wanted_bytes == len(image)
    assert "filled up" in str(refusal.value)
    assert not list(out.iterdir())


async def test_a_missing_qemu_img_is_named(tmp_path, out, monkeypatch):
    image = converted(tmp_path, DATA, "vdi")
    monkeypatch.setenv("PATH", str(out))
    with pytest.raises(ConverterError, match="Install qemu-utils"):
        await imported(FileSource(image), out)


@pytest.mark.parametrize("name", ["vmdk", "vdi", "vhd"])
async def test_a_damaged_header_ends_in_a_disk_or_a_refusal(tmp_path, out, name):
    image, rng, refused = converted(tmp_path, DATA, *FORMATS[name]).read_bytes(), random.Random(name), 0
    places = [at for at in range(8, 600) if any(image[at - 2 : at + 3])]
    for _ in range(12):
        damaged = bytearray(image)
        for place in rng.sample(places, 4):
            damaged[place] = rng.choice([0, 0xFF, rng.randrange(256)])
        try:
            await import_image(stream(bytes(damaged)), FileTarget(out / "disk", "discard", max_size=64 * MIB))
        except (InvalidImageError, TooLargeError):
            refused += 1
            assert not list(out.iterdir())
    assert refused
