"""Imports onto a real block device. These need root and losetup, but no cluster."""

import os

import pytest

from cdi_async.images import ChecksumError, DeviceTarget, FileSource, TargetError, create_blank, import_image
from tests.e2e.harness.disks import loop_device
from tests.support.disks import MIB, allocated, converted, disk, imported, stream, tool
from tests.support.program import CDI_ASYNC, run

SIZE = 32 * MIB
OLD = b"\xff"
DATA = disk(6 * MIB) + bytes(12 * MIB) + disk(2 * MIB + 512, seed=1) + bytes(2 * MIB)


@pytest.fixture(params=[512, 4096], ids=["512-byte sectors", "4 KiB sectors"])
def device(request, tmp_path):
    """A loop device full of old data, over the file `backing`."""
    (backing := tmp_path / "backing").write_bytes(OLD * SIZE)
    with loop_device(backing, f"--sector-size={request.param}") as path:
        yield path


@pytest.mark.parametrize("how", [("raw",), ("qcow2",), ("qcow2", "-c"), ("vmdk",), ("vdi",)], ids=" ".join)
@pytest.mark.parametrize("preallocate", [False, True])
async def test_no_old_data_shows_through(tmp_path, device, how, preallocate):
    image = converted(tmp_path, DATA, *how).read_bytes()
    await import_image(stream(image), DeviceTarget(device, preallocate=preallocate))
    assert device.read_bytes() == (tmp_path / "backing").read_bytes() == DATA.ljust(SIZE, OLD)
    assert (allocated(tmp_path / "backing") >= SIZE) is preallocate


async def test_a_failed_import_is_wiped(device):
    with pytest.raises(ChecksumError):
        await import_image(stream(DATA), DeviceTarget(device), checksum="md5:" + "0" * 32)
    assert not device.read_bytes().strip(b"\0" + OLD)


@pytest.fixture
def device_without_discard(tmp_path):
    """ramfs cannot punch holes, so neither can a loop device over it."""
    tool("mount", "--mkdir", "-t", "ramfs", "ramfs", directory := tmp_path / "ramfs")
    try:
        (backing := directory / "backing").write_bytes(OLD * SIZE)
        with loop_device(backing) as path:
            yield path
    finally:
        tool("umount", "--lazy", directory)


@pytest.mark.parametrize("driver", ["raw", "vmdk"])
async def test_without_discard_the_next_disk_zeroes_what_a_failed_one_left(tmp_path, device_without_discard, driver):
    device, small = device_without_discard, disk(2 * MIB)
    with pytest.raises(ChecksumError):
        await import_image(stream(b"x" * 20 * MIB), DeviceTarget(device), checksum="md5:" + "0" * 32)
    assert b"x" * MIB in device.read_bytes()
    await import_image(stream(converted(tmp_path, small, driver).read_bytes()), DeviceTarget(device))
    after = device.read_bytes()
    assert after[: 19 * MIB] == small.ljust(19 * MIB, b"\0")
    assert b"x" not in after[19 * MIB :]
    assert after[20 * MIB :] == OLD * (SIZE - 20 * MIB)


async def test_a_blank_device_is_zeroed_only_as_far_as_asked(device):
    await create_blank(DeviceTarget(device))
    assert device.read_bytes() == OLD * SIZE
    await create_blank(DeviceTarget(device, grow_to=lambda room: room, preallocate=True))
    assert device.read_bytes() == bytes(SIZE)


async def test_a_device_in_use_is_left_alone(device):
    with open(os.open(device, os.O_RDONLY | os.O_EXCL), "rb"), pytest.raises(TargetError, match="in use"):
        await import_image(stream(DATA), DeviceTarget(device))


async def test_a_device_may_be_the_source(tmp_path, device):
    assert await imported(FileSource(device), tmp_path) == OLD * SIZE


async def test_the_command_needs_force_and_room(tmp_path, device):
    command = (*CDI_ASYNC, "import", converted(tmp_path, DATA, "qcow2"), device)
    for flags, cause in (([], "--force"), (["--force", "--size", "1Gi"], f"has only {SIZE}")):
        status, output = await run(*command, *flags)
        assert (status, cause in output) == (1, True), output
    assert device.read_bytes() == OLD * SIZE
    assert (await run(*command, "--force", "--size", "30Mi"))[0] == 0
    assert device.read_bytes() == DATA.ljust(30 * MIB, b"\0").ljust(SIZE, OLD)
