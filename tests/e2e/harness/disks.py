"""Disks with known contents."""

import random
from contextlib import contextmanager
from pathlib import Path

from tests.e2e.harness.cluster import run
from tests.e2e.harness.volumes import MIB


def make_disk(directory, disk_format="raw", mib=8, seed=0):
    """Write a disk of which every other MiB is a hole. Returns its path, and the bytes that a guest would see."""
    generator = random.Random(seed)
    content = b"".join(bytes(MIB) if index % 2 else generator.randbytes(MIB) for index in range(mib))
    raw = directory / f"disk-{seed}.raw"
    raw.write_bytes(content)
    path = raw.with_suffix(f".{disk_format}")
    if path != raw:
        run("qemu-img", "convert", "-f", "raw", "-O", disk_format, raw, path)
    return path, content


def assert_holds(volume, content):
    """The volume starts with the disk. Says where they differ, without printing either."""
    assert len(volume) >= len(content), f"the volume has {len(volume)} bytes of the disk's {len(content)}"
    for offset in range(0, len(content), 4096):
        block = content[offset : offset + 4096]
        if volume[offset : offset + len(block)] != block:
            raise AssertionError(f"the volume differs from the disk in the block at {offset}")


@contextmanager
def loop_device(backing, *options):
    name = run("losetup", "--find", "--show", *options, backing).stdout.strip()
    try:
        yield Path(name)
    finally:
        run("losetup", "--detach", name)
