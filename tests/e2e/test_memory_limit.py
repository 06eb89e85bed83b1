"""The importer under a real memory limit, with a slow target. These need root and cgroup v1, but no cluster."""

import asyncio
import hashlib
import json
import os
import random
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest

from cdi_async.protocol.jobs import JOB_VARIABLE
from tests.e2e.harness.disks import loop_device
from tests.support.disks import KIB, MIB, converted, tool
from tests.support.image_server import serving
from tests.support.program import CDI_ASYNC, started

LIMIT = 160 * MIB
SIZE = 3 * LIMIT
BYTES_PER_SECOND = 80 * MIB
MOST_UNFLUSHED = 80 * MIB  # Two flushes of 32 MiB, and what the file system adds.


@contextmanager
def cgroup(controller, settings):
    """A new one below our own, whose limits still apply."""
    memberships = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    (own,) = (path for _, name, path in memberships if name == controller)
    (group := Path(f"/sys/fs/cgroup/{controller}{own}", f"cdi-async-{uuid.uuid4().hex[:8]}")).mkdir()
    try:
        for name, value in settings.items():
            (group / f"{controller}.{name}").write_text(str(value))
        yield group
    finally:
        group.rmdir()


def figures(path):
    return {name: int(value) for name, value in map(str.split, path.read_text().splitlines())}


@pytest.fixture
def volume(tmp_path):
    """A device, and the directory where its file system is mounted."""
    (backing := tmp_path / "backing").touch()
    os.truncate(backing, SIZE * 5 // 4)
    tool("mkfs.ext4", "-q", "-m0", "-b4096", backing)
    with loop_device(backing) as device:
        tool("mount", "--mkdir", device, directory := tmp_path / "volume")
        yield device, directory
        tool("umount", directory)
    backing.unlink()


CASES = {
    "long runs, which pass the cache": ("raw", MIB),
    "short runs, which go through it": ("raw", 60 * KIB),
    "a spool and qemu-img": ("vmdk", MIB),
}


@pytest.mark.parametrize(("driver", "run_bytes"), CASES.values(), ids=CASES)
async def test_an_image_of_three_times_the_limit_reaches_a_slow_target(tmp_path, volume, driver, run_bytes):
    device, directory = volume
    unit = random.Random(0).randbytes(run_bytes) + bytes(-run_bytes % (64 * KIB))
    image = unit * (SIZE // len(unit))
    digest = hashlib.sha256(image).digest()
    if driver != "raw":
        image = (path := converted(tmp_path, image, driver)).read_bytes()
        for each in (path, tmp_path / "source.raw"):
            each.unlink()
    number = device.stat().st_rdev
    throttle = {"throttle.write_bps_device": f"{os.major(number)}:{os.minor(number)} {BYTES_PER_SECOND}"}
    with cgroup("memory", {"limit_in_bytes": LIMIT}) as memory, cgroup("blkio", throttle) as blkio:
        async with serving() as server:
            job = {
                "origin": {"kind": "http", "url": server.add("/disk", image), "connections": 1},  # However slow it is.
                "volume": {"path": str(directory), "requestedBytes": SIZE},
                "scratch": {"path": str(tmp_path)},
            }
            enter = ("sh", "-c", 'echo $$ >"$1/cgroup.procs" && echo $$ >"$2/cgroup.procs" && shift 2 && exec "$@"')
            command = (*enter, "sh", memory, blkio, *CDI_ASYNC, "worker", "import")
            async with started(*command, env={JOB_VARIABLE: json.dumps(job), "no_proxy": "127.0.0.1"}) as worker:
                ended, samples = asyncio.create_task(worker.ended()), []
                while not (await asyncio.wait([ended], timeout=0.01))[0]:
                    samples.append(figures(memory / "memory.stat"))
        assert ended.result() == 0, worker.output
        assert figures(memory / "memory.oom_control")["oom_kill"] == 0
    with (directory / "disk.img").open("rb") as written:
        assert hashlib.file_digest(written, "sha256").digest() == digest
    assert 0 < max(each["rss"] for each in samples) < LIMIT // 2
    assert max(each["dirty"] + each["writeback"] for each in samples) < MOST_UNFLUSHED
