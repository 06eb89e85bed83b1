import asyncio
import errno
import gzip
import hashlib
import itertools
import os
import random
import signal
import sys
import threading

import pytest

from cdi_async.images import (
    ChecksumError,
    DevicePermissionError,
    DeviceTarget,
    FileTarget,
    OutOfSpaceError,
    SettingError,
    StreamSource,
    TargetError,
    TargetExistsError,
    TooLargeError,
    TransferError,
    create_blank,
    import_image,
    open_disk,
)
from cdi_async.images.targets import device as device_module
from cdi_async.images.targets import direct, writer
from cdi_async.images.targets import file as file_module
from tests.support.disks import KIB, MIB, allocated, converted, disk, imported, stream
from tests.support.program import run
from tests.support.waiting import eventually

DATA = disk(MIB) + bytes(6 * MIB) + disk(MIB, seed=1)
KILLED_BEFORE_THE_END = """
import asyncio, os, pathlib, signal, sys
from cdi_async.images import DeviceTarget, Disk, FileSource, import_image
Disk.finish = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
image, device = map(pathlib.Path, sys.argv[1:])
asyncio.run(import_image(FileSource(image), DeviceTarget(device)))
"""


async def test_a_file_is_sparse_grown_and_given_its_mode(out):
    target = FileTarget(out / "disk", max_size=20 * MIB, grow_to=lambda room: room - MIB, mode=0o660)
    result = await import_image(stream(DATA), target)
    assert (result.virtual_size, result.size) == (len(DATA), 19 * MIB)
    assert target.path.read_bytes() == DATA.ljust(19 * MIB, b"\0")
    assert allocated(target.path) <= 2 * MIB
    assert target.path.stat().st_mode & 0o777 == 0o660


async def test_a_disk_is_never_shrunk(out):
    assert (await import_image(stream(DATA), FileTarget(out / "disk", grow_to=MIB))).size == len(DATA)


async def test_preallocation_covers_holes_and_the_grown_tail(out):
    result = await import_image(stream(DATA), FileTarget(out / "disk", grow_to=10 * MIB, preallocate=True))
    assert result.preallocated
    assert allocated(out / "disk") >= 10 * MIB
    assert (out / "disk").read_bytes() == DATA.ljust(10 * MIB, b"\0")


async def test_a_blank_disk_needs_a_size(out):
    await create_blank(FileTarget(out / "disk", grow_to=MIB))
    assert (out / "disk").read_bytes() == bytes(MIB)
    with pytest.raises(SettingError, match="too small"):
        await create_blank(FileTarget(out / "none", grow_to=0))


@pytest.mark.parametrize(("existing", "left"), [("refuse", True), ("replace", True), ("discard", False)])
async def test_a_failure_keeps_the_old_file_unless_it_was_to_be_discarded(out, existing, left):
    (out / "disk").write_bytes(b"old")
    with pytest.raises(TargetExistsError if existing == "refuse" else TransferError):
        await import_image(stream(DATA, length=len(DATA) + 1), FileTarget(out / "disk", existing))
    assert [path.read_bytes() for path in out.iterdir()] == [b"old"] * left


def test_a_file_that_appears_meanwhile_is_not_replaced(out):
    with open_disk(FileTarget(out / "disk")) as target:
        (out / "disk").write_bytes(b"theirs")
        with pytest.raises(TargetExistsError):
            target.finish(10)
    assert [path.read_bytes() for path in out.iterdir()] == [b"theirs"]


def test_two_imports_cannot_share_a_target(out):
    with open_disk(FileTarget(out / "disk")) as first:
        with pytest.raises(TargetError, match="Another import"), open_disk(FileTarget(out / "disk")):
            pass
        first.finish(3)
    assert (out / "disk").read_bytes() == bytes(3)


async def test_leftovers_are_reclaimed_before_the_room_is_measured(out, monkeypatch):
    (out / ".disk.img.cdi-async-partial").write_bytes(b"x" * len(DATA))
    monkeypatch.setattr(file_module, "free_bytes", lambda _: len(DATA) - sum(p.stat().st_size for p in out.iterdir()))
    assert await imported(DATA, out) == DATA


async def test_an_endless_stream_stops_at_the_room(out):
    member = gzip.compress(bytes(MIB), 1)

    async def endless():
        while True:
            yield member

    with pytest.raises(TooLargeError) as refusal:
        await import_image(StreamSource(endless()), FileTarget(out / "disk", max_size=5 * MIB))
    assert not refusal.value.exact


@pytest.mark.parametrize("call", ["pwrite", "fdatasync", "fsync"])
async def test_no_failed_write_or_flush_is_lost(out, monkeypatch, call):
    real, calls = getattr(os, call), []

    def fail_once(fd, *arguments):
        if not os.path.isdir(fd) and not calls:
            calls.append(fd)
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(fd, *arguments)

    monkeypatch.setattr(writer, "FLUSH_BYTES", 16 * KIB)
    monkeypatch.setattr(os, call, fail_once)
    with pytest.raises(OutOfSpaceError):
        await imported(DATA, out)
    assert not list(out.iterdir())


async def test_without_direct_writes_unflushed_data_stays_bounded(out, monkeypatch):
    pwrite, written, flushed, worst = os.pwrite, 0, 0, 0

    def count(fd, data, offset):
        nonlocal written, worst
        written += len(data)
        worst = max(worst, written - flushed)
        return pwrite(fd, data, offset)

    def slow_flush(_):
        nonlocal flushed
        before = written
        threading.Event().wait(0.01)
        flushed = before

    monkeypatch.setattr(direct, "_SHORTEST_DIRECT", 1 << 40)
    monkeypatch.setattr(writer, "FLUSH_BYTES", 256 * KIB)
    monkeypatch.setattr(os, "pwrite", count)
    monkeypatch.setattr(os, "fdatasync", slow_flush)
    assert await imported(b"x" * 8 * MIB, out) == b"x" * 8 * MIB
    assert 0 < worst <= 3 * 256 * KIB


@pytest.fixture
def device(tmp_path):
    """A file stands in; tests/e2e has the real thing."""
    (path := tmp_path / "device").write_bytes(b"\xff" * 10 * MIB)
    return path


@pytest.mark.parametrize("seed", range(4))
def test_writes_may_come_in_any_order_and_alignment(out, device, seed):
    rng, data = random.Random(seed), disk(9 * MIB + 17, seed)
    cuts = sorted({0, len(data), *(rng.randrange(len(data)) for _ in range(30))})
    pieces = list(itertools.pairwise(cuts))
    for target in (FileTarget(out / "disk"), DeviceTarget(device)):
        with open_disk(target) as opened:
            for start, end in rng.sample(pieces, len(pieces)):
                if data[start:end].strip(b"\0"):
                    opened.write(start, data[start:end])
            opened.finish(len(data))
        assert target.path.read_bytes()[: len(data)] == data


@pytest.mark.parametrize("driver", ["raw", "qcow2", "vdi", "vmdk", "vhdx"])
async def test_a_device_is_zeroed_up_to_the_disks_end_and_no_further(tmp_path, device, driver):
    await import_image(stream(converted(tmp_path, DATA, driver).read_bytes()), DeviceTarget(device, grow_to=9 * MIB))
    assert device.read_bytes() == DATA.ljust(9 * MIB, b"\0") + b"\xff" * MIB


async def test_a_mismatch_leaves_nothing_to_boot_from(device):
    with pytest.raises(ChecksumError, match=f"expected md5:{'0' * 32}, calculated md5:{hashlib.md5(DATA).hexdigest()}"):
        await import_image(stream(DATA), DeviceTarget(device), checksum="md5:" + "0" * 32)
    assert device.read_bytes()[:MIB] == bytes(MIB)


@pytest.fixture
def no_discard(monkeypatch):
    monkeypatch.setattr(device_module, "punch_hole", lambda *_: False)


@pytest.mark.parametrize("then", ["raw", "qcow2", "vdi", "blank"])
async def test_the_next_disk_zeroes_what_failed_ones_left_past_its_end(tmp_path, device, no_discard, then):
    for mib in (8, 4):
        with pytest.raises(TransferError):
            await import_image(stream(b"x" * mib * MIB, length=9 * MIB), DeviceTarget(device))
    assert b"x" * MIB in device.read_bytes()
    small = b"" if then == "blank" else disk(MIB)
    if small:
        await import_image(stream(converted(tmp_path, small, then).read_bytes()), DeviceTarget(device))
    else:
        await create_blank(DeviceTarget(device))
    assert device.read_bytes()[: 7 * MIB] == small.ljust(7 * MIB, b"\0")
    assert b"x" not in device.read_bytes()[7 * MIB :]  # How much of the last MiB was ever written varies.
    assert device.read_bytes()[8 * MIB :] == b"\xff" * 2 * MIB


@pytest.mark.parametrize("driver", ["raw", "vmdk"])
async def test_a_killed_import_leaves_nothing_to_boot_from_and_the_next_zeroes_the_rest(tmp_path, device, driver):
    image = converted(tmp_path, b"boot\1" * 4 * MIB, driver)  # More than the writer's buffers hold.
    device.write_bytes(b"\xff" * 24 * MIB)
    assert (await run(sys.executable, "-c", KILLED_BEFORE_THE_END, image, device))[0] == -signal.SIGKILL
    assert b"boot" in device.read_bytes()[2 * MIB :]
    assert b"boot" not in device.read_bytes()[: 4 * KIB]
    await import_image(stream(b"\1short"), DeviceTarget(device))
    assert device.read_bytes()[: 20 * MIB] == b"\1short".ljust(20 * MIB, b"\0")


async def test_what_a_failure_left_is_zeroed_only_within_the_room(device, no_discard):
    with pytest.raises(TransferError):
        await import_image(stream(b"x" * 8 * MIB, length=9 * MIB), DeviceTarget(device))
    await import_image(stream(b"\1short"), DeviceTarget(device, max_size=2 * MIB))
    assert device.read_bytes()[: 3 * MIB] == b"\1short".ljust(2 * MIB, b"\0") + b"x" * MIB


@pytest.mark.parametrize("size", [512, 4 * KIB, 4 * KIB + 512])
async def test_a_tiny_disk_reaches_a_device_through_qemu_img(tmp_path, device, size):
    await import_image(stream(converted(tmp_path, b"x" * size, "vdi").read_bytes()), DeviceTarget(device))
    assert device.read_bytes() == (b"x" * size).ljust(10 * MIB, b"\xff")


async def test_a_refusal_before_any_write_leaves_a_device_alone(device):
    with pytest.raises(TooLargeError):
        await import_image(stream(DATA, length=len(DATA)), DeviceTarget(device, max_size=MIB))
    assert device.read_bytes() == b"\xff" * 10 * MIB


async def test_a_forbidden_device_names_the_runtime_setting(device, monkeypatch):
    def forbid(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", forbid)
        with pytest.raises(DevicePermissionError, match="device_ownership_from_security_context"):
            await create_blank(DeviceTarget(device))


async def test_cancelling_leaves_no_file_and_no_thread(out):
    async def stalled():
        yield gzip.compress(b"x" * 16 * MIB, 1)
        await asyncio.Event().wait()

    task = asyncio.create_task(imported(StreamSource(stalled()), out, threads=2))
    await eventually(lambda: any(path.stat().st_size for path in out.iterdir()))
    assert not (out / "disk.img").exists()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert not list(out.iterdir())
    assert not [thread for thread in threading.enumerate() if thread.name.startswith(("image", "write", "flush"))]


@pytest.mark.parametrize("driver", ["raw", "qcow2", "vmdk"])
async def test_receipt_is_signalled_once_and_only_for_good_data(tmp_path, out, driver):
    image, signals, reports = converted(tmp_path, DATA, driver).read_bytes(), [], []
    options = {"on_received": lambda: signals.append((out / "disk.img").exists()), "on_progress": reports.append}
    with pytest.raises(ChecksumError):
        await imported(image, out, checksum="md5:" + "0" * 32, **options)
    assert not signals
    await imported(stream(image, length=len(image)), out, checksum=f"sha1:{hashlib.sha1(image).hexdigest()}", **options)
    assert signals == [False]
    assert (reports[-1].stage, reports[-1].done_bytes, reports[-1].total_bytes) == ("convert", len(image), len(image))


async def test_damage_in_transit_is_told_as_a_mismatch(out):
    packed = gzip.compress(DATA, 1)
    damaged = packed[:20] + bytes(100) + packed[120:]
    with pytest.raises(ChecksumError):
        await imported(stream(damaged, length=len(damaged)), out, checksum=f"md5:{hashlib.md5(packed).hexdigest()}")
