"""Small disks and images, and short ways to import them."""

import errno
import io
import random
import struct
import subprocess
import tarfile
import zlib

from cdi_async.images import FileTarget, StreamSource, import_image

KIB, MIB = 1 << 10, 1 << 20


def disk(size=2 * MIB, seed=0):
    """Random bytes, text and zeros, in runs that ignore every alignment. It starts and ends with data."""
    rng, parts, length = random.Random(seed), [b"boot"], 4
    while length < size:
        count = rng.randrange(1, max(2, size // 8))
        parts.append(rng.choice([rng.randbytes(count), bytes(count), (b"%d disk " % count * count)[:count]]))
        length += count
    return b"".join(parts)[: size - 3] + b"end"


def gpt_disk(size=256 * KIB, sector=512):
    """It has one partition, which ends with the disk, and no backup table."""
    table = struct.pack("<16s16xQQ", b"type", 40, size // sector - 1).ljust(128 * 128, b"\0")
    fields = struct.pack("<52xQIII", 2, 128, 128, zlib.crc32(table))
    start = b"EFI PART" + struct.pack("<II", 0x10000, 92)
    header = start + struct.pack("<I", zlib.crc32(start + bytes(4) + fields)) + fields
    mbr = (bytes(450) + b"\xee").ljust(510, b"\0") + b"\x55\xaa"
    return (mbr.ljust(sector, b"\0") + header.ljust(sector, b"\0") + table).ljust(size, b"\1")


def tool(*command, stdin=None):
    return subprocess.run([str(each) for each in command], input=stdin, stdout=subprocess.PIPE, check=True).stdout


def converted(directory, data, driver, *options):
    """The path of `data` as an image that qemu-img has made."""
    (source := directory / "source.raw").write_bytes(data)
    tool("qemu-img", "convert", "-f", "raw", "-O", driver, *options, source, path := directory / "image")
    return path


def as_qemu_reads(path):
    tool("qemu-img", "convert", "-O", "raw", path, reference := path.with_name("reference.raw"))
    return reference.read_bytes()


def entry(name, kind=tarfile.REGTYPE, **fields):
    info = tarfile.TarInfo(name)
    info.type = kind
    for field, value in fields.items():
        setattr(info, field, value)
    return info


def tar(*members):
    """Each member is an `entry`, or a pair of a name or entry and the file's bytes."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for member in members:
            info, data = member if isinstance(member, tuple) else (member, b"")
            info = entry(info) if isinstance(info, str) else info
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def stream(data, step=100_003, length=None):
    """A source that can be read once, forwards, and tells no length unless given one."""

    async def chunks():
        for start in range(0, len(data), step):
            yield data[start : start + step]

    return StreamSource(chunks(), length)


async def imported(source, directory, **options):
    """The bytes that a source, or an image in memory, leaves in a file."""
    path = directory / "disk.img"
    await import_image(stream(source) if isinstance(source, bytes) else source, FileTarget(path, "replace"), **options)
    return path.read_bytes()


def allocated(path):
    return path.stat().st_blocks * 512


def no_space(*_):
    """Stands in for a system call on storage that is full."""
    raise OSError(errno.ENOSPC, "No space left on device")
