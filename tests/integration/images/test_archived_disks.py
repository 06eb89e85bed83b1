"""Disks inside tar, OVA and zip archives."""

import gzip
import hashlib
import lzma
import random
import struct
import tarfile
import threading
import zipfile
import zlib

import inflate64
import pytest

from cdi_async.images import (
    ChecksumError,
    DeviceTarget,
    DirectoryTarget,
    FileSource,
    FileTarget,
    InvalidImageError,
    SettingError,
    Spool,
    TooLargeError,
    import_image,
    virtual_size,
)
from cdi_async.images.archives import package, search
from cdi_async.images.formats.qcow2 import backlog
from cdi_async.images.remote import HttpSource
from tests.support.archives import descriptor, manifest, ova, zipped
from tests.support.disks import KIB, MIB, allocated, converted, disk, entry, gpt_disk, imported, stream, tar, tool
from tests.support.image_server import QUICK

DATA, OTHER = disk(128 * KIB), disk(128 * KIB, seed=1)
DISK, README = ("disk.raw", DATA), ("README", b"Boot me.\n")
ISO = (bytes(32 * KIB) + b"\1CD001\1").ljust(64 * KIB, b"\0")
each_archive = pytest.mark.parametrize("pack", [tar, zipped])


async def refused(content, out, cause, kind=InvalidImageError, **options):
    with pytest.raises(kind, match=cause):
        await imported(content, out, **options)
    assert not list(out.iterdir())


@pytest.mark.parametrize("driver", ["raw", "qcow2"])
async def test_raw_and_qcow2_need_no_spool(tmp_path, out, driver):
    file = ("vm/disk", converted(tmp_path, DATA, driver).read_bytes())
    for archive in (lzma.compress(tar(README, file), preset=0), zipped(file, README, streamed=True), ova(file)):
        result = await import_image(stream(archive), FileTarget(out / "disk", "replace"), spool=Spool(out / "missing"))
        assert ((out / "disk").read_bytes(), result.format, result.member) == (DATA, driver, "vm/disk")
        assert (result.digest, result.received_bytes) == (f"sha256:{hashlib.sha256(archive).hexdigest()}", len(archive))


async def test_a_qcow2s_late_tables_are_fetched_from_inside_an_archive(tmp_path, out, server, monkeypatch):
    monkeypatch.setattr(backlog, "MEMORY_BYTES", 0)
    image = converted(tmp_path, DATA, "qcow2").read_bytes()
    archive = zipped(README, ("vm.tar", tar(README, ("disk", image))), method=zipfile.ZIP_STORED)
    assert await imported(HttpSource(server.add("/vm", archive), network=QUICK), out) == DATA
    ranges = [request.http_range for request in server.requests[1:]]
    assert ranges[0].start == archive.index(image) + int.from_bytes(image[40:48])


async def test_a_clouds_sparse_tarball_keeps_its_holes(tmp_path, out):
    with (tmp_path / "disk.raw").open("wb") as file:
        file.seek(5 << 30)
        file.write(DATA)
        file.truncate(10 << 30)
    tool("tar", "--format=oldgnu", "-Sczf", path := tmp_path / "disk.raw.tar.gz", "-C", tmp_path, "disk.raw")
    assert await virtual_size(path) == 10 << 30
    with pytest.raises(TooLargeError, match=f"size {10 << 30} is larger"):
        await import_image(FileSource(path), FileTarget(out / "disk", max_size=MIB))


COMPANIONS = [
    README,
    ("empty.img", b""),
    ("SHA256SUMS.gz", gzip.compress(b"0123abcd" * 8 + b"  disk.raw\n")),
    ("disk.raw.sig", OTHER[:511] + b"\1"),
    ("manual.pdf", b"%PDF-1.7" + OTHER[8:]),
    ("vm.nvram", OTHER * 8),
    ("Virtual Machines/1234.vmgs", gpt_disk()),
    ("__MACOSX/._disk.raw", b"\0\5\x16\7" + OTHER[:4092]),
    ("vmlinuz-6.1", gpt_disk()),
    ("firmware.dat", OTHER * 8 + b"\1"),
    ("drivers.zip", zipped(README)),
    ("META-INF/MANIFEST.MF", b"Manifest-Version: 1.0\n"),
    ("disk.vmdk", b'# Disk DescriptorFile\ncreateType="monolithicFlat"\n'),
]


@each_archive
async def test_the_files_that_travel_with_a_disk_are_passed_over(out, pack):
    for files in ([*COMPANIONS, DISK], [DISK, *COMPANIONS]):
        assert await imported(pack(*files), out) == DATA


async def test_links_to_the_disk_are_no_more_disks(out):
    links = [entry(f"{kind}.raw", kind, linkname="disk.raw") for kind in (tarfile.SYMTYPE, tarfile.LNKTYPE)]
    assert await imported(tar(entry("vm", tarfile.DIRTYPE), DISK, *links), out) == DATA


@each_archive
@pytest.mark.parametrize("driver", ["raw", "qcow2", "vmdk"])
async def test_several_disks_are_all_listed_and_nothing_is_left(tmp_path, out, pack, driver):
    archive = pack(("a", converted(tmp_path, DATA, driver).read_bytes()), README, ("b.img", OTHER), ("c/d", bytes(512)))
    received = []
    await refused(archive, out, "more than one disk: 'a', 'b.img', 'c/d'. .*--member", on_received=received.append)
    assert not received


async def test_a_second_disk_leaves_no_first_one_on_a_device(tmp_path):
    (device := tmp_path / "device").write_bytes(bytes(MIB))
    with pytest.raises(InvalidImageError, match="more than one disk"):
        await import_image(stream(tar(DISK, ("b.img", OTHER))), DeviceTarget(device))
    assert device.read_bytes() == bytes(MIB)


async def test_a_descriptor_with_two_disks_spares_the_download(out):
    await refused(ova(("a.vmdk", DATA), ("b.vmdk", OTHER))[: 4 * KIB], out, "more than one disk: 'a.vmdk', 'b.vmdk'")


CHOICES = {
    "b.img": OTHER,
    "./b.img": OTHER,
    "old/b.img": DATA,
    "old\\b.img": DATA,
    "caf\u00e9.img": bytes(4096),
    "vm.ova": ISO,
    "vm.ova/cd.iso": ISO,
    "odd.dat": OTHER[:1001] + b"\1",
}


@each_archive
async def test_a_member_is_chosen_by_its_whole_name(tmp_path, out, pack):
    files = [("./old/b.img", DATA), ("b.img", OTHER), ("cafe\u0301.img", bytes(4096)), ("odd.dat", CHOICES["odd.dat"])]
    (path := tmp_path / "archive").write_bytes(pack(*files, ("vm.ova", ova(("cd.iso", ISO)))))
    await refused(
        FileSource(path), out, "no disk named 'B.img'.* 'old/b.img', 'b.img', 'caf.\\.img', 'vm.ova'", member="B.img"
    )
    for member, data in CHOICES.items():
        assert await imported(FileSource(path), out, member=member) == data
        assert await virtual_size(path, member=member) == len(data)
    with pytest.raises(InvalidImageError, match="more than one disk"):
        await virtual_size(path)


async def test_a_member_makes_sense_only_for_a_disk_in_an_archive(out):
    await refused(DATA, out, "format is raw, not tar, OVA or zip", member="a")
    for target in (DirectoryTarget(out), FileTarget(out / "disk", verbatim=True)):
        with pytest.raises(SettingError, match="Leave out --member"):
            await import_image(stream(tar(DISK)), target, member="disk.raw")


def patched_zip(offset, value):
    archive = bytearray(zipped(DISK))
    archive[offset] = value
    return bytes(archive)


def split_descriptor(size):
    name, document = descriptor("a")
    return name, document.replace(b"<File ", f'<File ovf:chunkSize="50000" ovf:size="{size}" '.encode())


PARTS = [(f"a.{number:09}", DATA[number * 50_000 :][:50_000]) for number in range(3)]
ZIP = zipped(DISK)
REFUSED = {
    "no disk. Its files are 'README'.*--member.*--archive.*--format raw": tar(README),
    "no disk. It has no files": zipped(),
    "The format of 'disk.7z' is 7z": zipped(("disk.7z", b"7z\xbc\xaf\x27\x1c" + DATA)),
    "of the same name": tar(DISK, ("./disk.raw", OTHER)),
    "more than one disk: 'disk.raw', 'delta'": tar(DISK, ("delta", b"COWD\1")),
    "more than one disk: 'disk.raw', 'more.zip/disk.raw'": tar(DISK, ("more.zip", ZIP)),
    "'a.zip/b.tar' is an archive more than 2 deep": tar(("a.zip", zipped(("b.tar", tar(DISK))))),
    "compressed more than 2 times": gzip.compress(gzip.compress(tar(("disk.gz", gzip.compress(DATA))))),
    "Invalid format xva": tar(("ova.xml", b"<value/>"), ("Ref:1/00000000", DATA)),
    "Invalid format qed": tar(("disk", b"QED\0" + DATA)),
    "only its first part": zipped(("disk.raw", gpt_disk()[: 128 * KIB])),
    "'disk.raw' is encrypted": patched_zip(6, 1),
    "by method 98": patched_zip(8, 98),
    "does not match its size and CRC": patched_zip(14, ZIP[14] ^ 1),
    "does not list the files": ZIP[: ZIP.index(b"PK\1\2")] + zipped(),
    "more follows its end": ZIP + zipped(README),
    "in parts, and does not tell its size": tar(split_descriptor(""), *PARTS),
    "lacks 'a.000000002'": tar(split_descriptor(len(DATA)), *PARTS[:2]),
    "lacks 'a.000000001', or has it out of order": tar(split_descriptor(len(DATA)), PARTS[0], PARTS[2], PARTS[1]),
    "larger than the OVF descriptor says": tar(split_descriptor(len(DATA) - 512), *PARTS),
    "lacks 'gone.iso', which its manifest lists": tar(manifest(DISK, ("gone.iso", b"")), DISK),
    "has a line that is not a file's checksum": tar(descriptor("disk.raw"), ("vm.mf", b"SHA1(disk.raw)= 12\n"), DISK),
}


@pytest.mark.parametrize(("cause", "archive"), REFUSED.items(), ids=REFUSED)
async def test_a_refusal_names_its_cause(out, cause, archive):
    before = set(threading.enumerate())
    await refused(archive, out, cause, threads=2)
    assert not [thread for thread in set(threading.enumerate()) - before if thread.name.startswith(("image", "hash"))]


async def test_neither_end_of_a_split_zip_is_a_disk(tmp_path, out):
    (tmp_path / "disk.raw").write_bytes(random.Random(0).randbytes(100_000))
    tool("zip", "-qj", "-s", "64k", tmp_path / "vm.zip", tmp_path / "disk.raw")
    await refused(FileSource(tmp_path / "vm.z01"), out, "truncated")
    await refused(FileSource(tmp_path / "vm.zip"), out, "end of a split zip.* Join the parts")


async def test_a_compressed_disk_may_lie_in_an_ova_in_a_compressed_archive(out):
    inner = ova(("disk.raw.gz", gzip.compress(DATA) + b"# not signed\n"))
    for archive in (zipped(README, ("vm.ova", inner)), gzip.compress(tar(("vm.ova", inner), README))):
        result = await import_image(stream(archive), FileTarget(out / "disk", "replace"))
        assert ((out / "disk").read_bytes(), result.member) == (DATA, "vm.ova/disk.raw.gz")


async def test_an_archive_of_many_files_is_not_searched(out, monkeypatch):
    monkeypatch.setattr(search, "MAX_ENTRIES", 3)
    await refused(tar(README, README, README, DISK), out, "more than 3 entries")
    assert await imported(tar(README, README, DISK), out) == DATA


async def test_an_exabyte_of_holes_is_not_read(tmp_path, out):
    def sparse(name, data):
        fields = {"major": "1", "minor": "0", "name": name, "realsize": str(1 << 60)}
        header = entry("GNUSparseFile.1/a", pax_headers={f"GNU.sparse.{key}": each for key, each in fields.items()})
        return header, (b"1\n0\n%d\n" % len(data)).ljust(512, b"\0") + data

    await refused(tar(sparse("disk", converted(tmp_path, DATA, "qcow2").read_bytes())), out, "larger", TooLargeError)
    assert await imported(tar(descriptor("disk.raw"), sparse("vm.nvram", OTHER), DISK), out) == DATA


async def test_a_descriptor_tells_a_disk_from_a_cd(out):
    files = ("my disk.dat", DATA), ("seed.iso", ISO)
    late = descriptor("disk.raw", attached=["seed.iso"])
    await refused(zipped(files[1], DISK, late), out, "more than one disk")
    assert await imported(tar(descriptor("my%20disk.dat", attached=["seed.iso"]), *files), out) == DATA
    assert await imported(zipped(DISK, files[1], late), out) == DATA


@each_archive
@pytest.mark.parametrize("listed", [PARTS, [("a", DATA)]], ids=["parts", "whole"])
async def test_a_disk_in_parts_is_joined_and_checked(out, pack, listed):
    ovf, sums = split_descriptor(len(DATA)), manifest(*listed)
    changed = [PARTS[0], (PARTS[1][0], OTHER[:50_000]), PARTS[2]]
    for files in ([ovf, sums, *changed], [ovf, *changed, sums]):
        await refused(pack(*files), out, "mismatch", ChecksumError, threads=2)
    for files in ([ovf, sums, *PARTS, README], [ovf, *PARTS, sums]):
        assert await imported(pack(*files), out, member="a", threads=2) == DATA


@each_archive
@pytest.mark.parametrize("order", ["omd", "odm", "dmo", "mdo"])
@pytest.mark.parametrize("algorithm", ["sha1", "sha256", "sha512"])
async def test_a_manifest_is_checked_wherever_it_lies(out, pack, order, algorithm):
    ovf = descriptor("disk.raw")
    files = {"o": ovf, "m": manifest(ovf, DISK, algorithm=algorithm), "d": DISK}
    for key, changed in (("d", ("disk.raw", OTHER)), ("o", ("vm.ovf", ovf[1] + b"\n"))):
        archive = pack(*((files | {key: changed})[each] for each in order))
        await refused(archive, out, f"expected {algorithm}:.* for '{changed[0]}'", ChecksumError, threads=2)
    assert await imported(pack(*(files[each] for each in order)), out, threads=2) == DATA


SPELLINGS = {
    "VirtualBox": lambda digits: f"SHA256 (disk.raw) = {digits}\n".encode(),
    "OpenSSL 3": lambda digits: f"SHA2-256(./disk.raw)= {digits}".encode(),
    "sha256sum": lambda digits: f"{digits} *disk.raw\n{'0' * 64}  vm.mf\n".encode(),
    "Notepad": lambda digits: f"sha256(disk.raw)= {digits.upper()}\r\n\r\n".encode("utf-8-sig"),
    "PowerShell": lambda digits: f"SHA256(disk.raw)= {digits}\r\n".encode("utf-16"),
}


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
async def test_a_manifest_is_read_as_programs_write_it(out, spell):
    def archive(hashed):
        return zipped(("vm/vm.mf", spell(hashlib.sha256(hashed).hexdigest())), ("vm/disk.raw", DATA))

    await refused(archive(OTHER), out, "mismatch", ChecksumError)
    assert await imported(archive(DATA), out) == DATA


async def test_an_unannounced_manifest_after_a_large_disk_costs_a_second_pass(tmp_path, out, monkeypatch):
    monkeypatch.setattr(package, "_SMALL_FILE", KIB)
    (path := tmp_path / "vm.ova").write_bytes(tar(DISK, manifest(("disk.raw", OTHER))))
    await refused(FileSource(path), out, "mismatch", ChecksumError)
    path.write_bytes(archive := tar(DISK, manifest(DISK, algorithm="md5")))
    await refused(archive, out, "too late to check 'disk.raw'")
    result = await import_image(FileSource(path), FileTarget(out / "disk"))
    assert ((out / "disk").read_bytes(), result.received_bytes) == (DATA, 2 * len(archive))
    assert result.digest == f"sha256:{hashlib.sha256(archive).hexdigest()}"
    vmdk = ("disk.vmdk", converted(tmp_path, DATA, "vmdk", "-o", "subformat=streamOptimized").read_bytes())
    for announced in (tar(descriptor("disk.raw"), DISK, manifest(DISK)), tar(vmdk, manifest(vmdk))):
        assert await imported(announced, out) == DATA


@pytest.mark.parametrize(("algorithm", "passes"), [("sha1", 1), ("sha256", 1), ("sha512", 2)])
async def test_only_a_source_that_is_read_once_is_hashed_in_every_way(tmp_path, out, monkeypatch, algorithm, passes):
    monkeypatch.setattr(package, "_SMALL_FILE", KIB)
    (path := tmp_path / "vm.ova").write_bytes(tar(descriptor("disk.raw"), DISK, manifest(DISK, algorithm=algorithm)))
    assert await imported(path.read_bytes(), out) == DATA
    result = await import_image(FileSource(path), FileTarget(out / "disk"))
    assert ((out / "disk").read_bytes(), result.received_bytes) == (DATA, passes * path.stat().st_size)


METHODS = {"stored": 0, "deflate": 8, "bzip2": 12, "lzma": 14}


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("zip64", [False, True])
async def test_every_form_of_zip_entry(out, method, streamed, zip64):
    data = DATA[:5000] + zipped(README, streamed=True) + DATA[5000:20_000]  # With a descriptor that is not its own.
    archive = zipped(("a/", b""), README, ("a/b.img", data), ("c", b""), method=method, streamed=streamed, zip64=zip64)
    assert await imported(stream(archive, step=997), out) == data


def by_hand(method, packed, data, descriptor=None):
    numbers = struct.pack("<III", zlib.crc32(data), len(packed), len(data))
    start = struct.pack("<HHH4x", 20, 0 if descriptor is None else 8, method)
    local = b"PK\3\4" + start + (numbers if descriptor is None else bytes(12)) + b"\5\0\0\0a.img" + packed
    local += b"" if descriptor is None else descriptor + numbers
    central = b"PK\1\2\0\0" + start + numbers + b"\5\0" + bytes(16) + b"a.img"
    return local + central + b"PK\5\6" + struct.pack("<4xHHIIH", 1, 1, len(central), len(local), 0)


async def test_the_zip_entries_that_python_cannot_write(tmp_path, out):
    deflater = inflate64.Deflater()
    deflated_64 = deflater.deflate(DATA) + deflater.flush()
    for archive in (by_hand(9, deflated_64, DATA), by_hand(8, zlib.compress(DATA, wbits=-15), DATA, b"")):
        (path := tmp_path / "a.zip").write_bytes(archive)
        assert await imported(archive, out) == tool("unzip", "-p", path) == DATA
    for method, packed in ((9, deflated_64), (93, tool("zstd", stdin=DATA)), (95, lzma.compress(DATA, preset=0))):
        assert await imported(by_hand(method, packed, DATA, b"PK\7\x08"), out) == DATA


SMALL = disk(1024)
WHOLE = {
    "zip": zipped(README, ("a.img", SMALL)),
    "streamed zip": zipped(("a.img", SMALL), README, streamed=True, zip64=True),
    "stored, streamed zip": zipped(("a.img", SMALL), README, method=zipfile.ZIP_STORED, streamed=True),
    "ova": ova(("a.img", SMALL)).rstrip(b"\0") + bytes(512),
}


@pytest.mark.parametrize("archive", WHOLE.values(), ids=WHOLE)
async def test_a_cut_or_a_flipped_bit_never_gives_another_disk(tmp_path, archive):
    (path := tmp_path / "archive").write_bytes(archive)
    assert await virtual_size(path) == len(SMALL)
    rng, refusals = random.Random(len(archive)), 0
    for end in (*rng.sample(range(300, len(archive)), 15), len(archive) - 1):
        path.write_bytes(archive[:end])
        with pytest.raises(InvalidImageError, match="truncated"):
            await virtual_size(path)
    for _ in range(25):
        damaged = bytearray(archive)
        damaged[rng.randrange(265 if archive[:2] != b"PK" else 4, len(archive))] ^= 1 << rng.randrange(8)
        try:
            assert await imported(bytes(damaged), tmp_path) == SMALL
        except (InvalidImageError, ChecksumError):
            refusals += 1
    assert refusals > 3


FORMATS = [
    ("raw", "raw"),
    ("qcow2", "qcow2"),
    ("qcow2", "qcow2", "-c"),
    ("vmdk", "vmdk", "-o", "subformat=streamOptimized"),
    ("vdi", "vdi"),
    ("vhd", "vpc", "-o", "force_size=on"),
    ("vhdx", "vhdx", "-o", "block_size=1M"),
]
PACKERS = [
    "tar --format=oldgnu -Szcf ../archive",
    "tar --format=gnu -S --zstd -cf ../archive",
    "tar --format=ustar -jcf ../archive",
    "tar --format=v7 -cf ../archive",
    "tar --format=posix -S --sparse-version=0.0 -cf ../archive",
    "tar --format=posix -S --sparse-version=0.1 -cf ../archive",
    "tar --format=posix -S -I 'xz -0' -cf ../archive",
    "bsdtar -cf ../archive",
    "zip -q1 ../archive.",
    "zip -q0 -fz ../archive.",
    "zip -q -Z bzip2 ../archive.",
    "zip -q1 - {} | cat >../archive",
    "zip -q0 - {} | cat >../archive",
    "bsdtar --format=zip -cf - {} | cat >../archive",
    "bsdtar --format=zip --options=zip:zip64,zip:compression=store -cf ../archive",
]


@pytest.mark.parametrize("seed", range(len(PACKERS)), ids=PACKERS)
async def test_the_disk_is_the_one_that_the_standard_tools_give(tmp_path, out, seed):
    rng, packer = random.Random(seed), PACKERS[seed]
    suffix, *how = FORMATS[0] if " -S" in packer and seed % 4 == 0 else FORMATS[seed % len(FORMATS)]
    data = disk(rng.randrange(64, 256) * 512, seed) + bytes(MIB) + disk(4 * KIB, seed)
    (files := tmp_path / "files").mkdir()
    converted(tmp_path, data, *how).rename(files / (name := f"my-d\u00efsk.{suffix}"))
    for other, content in (others := rng.sample(COMPANIONS[:5], 3)):
        (files / other).write_bytes(content)
    names = " ".join(rng.sample([name, *dict(others)], 4))
    command = packer.format(names) if "{}" in packer else f"{packer} {names}"
    tool("sh", "-c", f"cd {files} && LC_ALL=C.UTF-8 {command}")
    (archive,) = tmp_path.glob("archive*")
    unpack = ("unzip", "-p", archive, f"*.{suffix}") if "zip" in packer else ("tar", "-xOf", archive, name)
    (tmp_path / "unpacked").write_bytes(tool(*unpack))
    tool("qemu-img", "convert", "-f", how[0], tmp_path / "unpacked", reference := tmp_path / "reference")
    source = stream(archive.read_bytes(), step=rng.randrange(500, 70_000))
    assert await imported(source, out, threads=rng.choice([1, 2])) == reference.read_bytes() == data
    assert allocated(out / "disk.img") < MIB
