import gzip
import hashlib
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import zstandard

from cdi_async.images import SettingError
from cdi_async.images.local import LocalImport, source_of
from cdi_async.images.remote import Login
from tests.support.disks import KIB, MIB, converted, disk, tar, tool
from tests.support.image_server import File
from tests.support.program import CDI_ASYNC, run, started
from tests.support.waiting import eventually

DATA = disk(MIB)
IMPORT = (*CDI_ASYNC, "import")
DIRECT = {"no_proxy": "*"}


async def test_a_url_is_imported_and_grown(tmp_path, out, server):
    image = converted(tmp_path, DATA, "qcow2").read_bytes()
    flags = ["--size", "16Mi", "--checksum", f"sha256:{hashlib.sha256(image).hexdigest()}", "-H", "X-Key: k"]
    status, output = await run(*IMPORT, server.add("/disk", image), out / "disk", *flags, env=DIRECT)
    assert (status, output) == (0, f"Imported qcow2 to {out}/disk: {16 * MIB} bytes.\n")
    assert (out / "disk").read_bytes() == DATA.ljust(16 * MIB, b"\0")
    assert server.requests[0].headers["X-Key"] == "k"


async def test_an_existing_file_needs_force_and_survives_a_failure(tmp_path, out):
    (source := tmp_path / "source").write_bytes(DATA)
    (dest := out / "disk").write_bytes(b"old")
    for flags, cause in (([], "Add --force"), (["--force", "--size", "1000"], f"{MIB} bytes is larger than --size")):
        status, output = await run(*IMPORT, source, dest, *flags)
        assert (status, output.count("\n"), dest.read_bytes()) == (1, 1, b"old")
        assert cause in output
    assert (await run(*IMPORT, source, dest, "--force"))[0] == 0
    assert [path.read_bytes() for path in out.iterdir()] == [DATA]


async def test_format_raw_takes_what_is_otherwise_refused(tmp_path, out):
    (source := tmp_path / "source").write_bytes(packed := gzip.compress(tar(("a", DATA), ("b", DATA)), 1))
    for flags, cause in (
        ([], "more than one disk: 'a', 'b'"),
        (["--format", "vmdk"], "is not one of"),
        (["--format", "raw", "--archive"], "cannot be raw"),
    ):
        status, output = await run(*IMPORT, source, out / "disk", *flags)
        assert (status != 0, cause in output, os.listdir(out)) == (True, True, []), output
    assert (await run(*IMPORT, source, out / "disk", "--format", "RAW"))[0] == 0
    assert (out / "disk").read_bytes() == packed


async def test_a_member_is_chosen_and_the_archives_digest_printed(tmp_path, out):
    (source := tmp_path / "source").write_bytes(archive := tar(("a.img", bytes(512)), ("b.img", DATA)))
    status, output = await run(*IMPORT, source, out / "disk", "--member", "b.img", "--digest")
    assert (status, (out / "disk").read_bytes()) == (0, DATA)
    assert output.startswith("Imported raw ('b.img' in the archive) to ")
    assert output.endswith(f"\nsha256:{hashlib.sha256(archive).hexdigest()}\n")


def test_an_archive_may_come_from_a_pipe(out):
    tool(*IMPORT, "-", out, "--archive", stdin=gzip.compress(tar(("a", DATA))))
    assert (out / "a").read_bytes() == DATA


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
async def test_a_stopped_import_leaves_no_disk_and_the_next_one_cleans_up(out, server, stop):
    url = server.add("/disk", File(DATA, faults=[("stall", MIB // 2)]))
    async with started(*IMPORT, url, out / "disk", env=DIRECT) as program:
        await eventually(lambda: list(out.iterdir()))
        program.process.send_signal(stop)
        assert await program.ended() != 0
    assert os.listdir(out) == ([".disk.cdi-async-partial"] if stop == signal.SIGKILL else [])
    assert (await run(*IMPORT, url, out / "disk", env=DIRECT))[0] == 0
    assert [path.read_bytes() for path in out.iterdir()] == [DATA]


def test_a_terminal_shows_a_progress_bar(tmp_path, out):
    (source := tmp_path / "source").write_bytes(DATA)
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as terminal, open(theirs, "wb") as screen:
        subprocess.run([*IMPORT, source, out / "disk"], stderr=screen, env={**os.environ, "TERM": "xterm"}, check=True)
        screen.write(b"done")
        screen.flush()
        shown = b""
        while not shown.endswith(b"done"):
            shown += terminal.read(65536)
    assert b"100%" in shown


PEAK = """
import asyncio, pathlib, re, sys
from cdi_async.images import FileSource, FileTarget, import_image
for name in sys.argv[2:]:
    target = FileTarget(pathlib.Path(sys.argv[1]), "replace")
    size = asyncio.run(import_image(FileSource(pathlib.Path(name)), target, threads=8)).size
    print(size, re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


def sizes_and_peaks(target, *images):
    """One process imports them in turn. For each: the disk's size, and the most memory that was used so far."""
    numbers = [int(word) for word in tool(sys.executable, "-c", PEAK, target, *images).split()]
    return numbers[::2], [kib * KIB for kib in numbers[1::2]]


def test_memory_does_not_follow_the_images_size_or_ratio(tmp_path, out):
    part = b"x".ljust(16 * MIB, b"\0")
    blocks = tool("xz", "-0", "-T2", "--block-size=4MiB", stdin=part)
    images = {"gz": gzip.compress(part * 2) * 10, "zst": zstandard.compress(part * 20), "xz": blocks * 20}
    for name, image in images.items():
        (tmp_path / name).write_bytes(image)
    sizes, peaks = sizes_and_peaks(out / "disk", *(tmp_path / name for name in images))
    assert sizes == [320 * MIB] * 3
    assert peaks[-1] < 150 * MIB


XZ = {
    "one block": (["-T1"], 1, 24 * MIB),
    "one block that states its size": (["-T2", "--block-size=256MiB"], 1, 24 * MIB),
    "many blocks": (["-T2", "--block-size=4MiB"], 64, 100 * MIB),  # Up to 76 MiB of them wait their turn.
}


@pytest.mark.parametrize(("flags", "blocks", "allowance"), XZ.values(), ids=XZ)
def test_memory_does_not_grow_with_an_xz_image(tmp_path, out, flags, blocks, allowance):
    # No zeros, which would take no memory wherever they were kept.
    data = b"".join(b"%07d\1" % index * (8 * KIB) for index in range(4096))
    for name, content in (("small", data[: 16 * MIB]), ("large", data)):
        (tmp_path / name).write_bytes(tool("xz", "-0", *flags, stdin=content))
    assert tool("xz", "--robot", "--list", tmp_path / "large").split(b"totals")[1].split()[1] == b"%d" % blocks
    sizes, (small, large) = sizes_and_peaks(out / "disk", tmp_path / "small", tmp_path / "large")
    assert sizes == [16 * MIB, 256 * MIB]
    assert hashlib.sha256((out / "disk").read_bytes()).digest() == hashlib.sha256(data).digest()
    (out / "disk").unlink()
    assert large - small < allowance


def test_the_package_loads_nothing_heavy():
    loaded = tool(sys.executable, "-c", "import sys, cdi_async.images; print(*sys.modules)").decode().split()
    assert not {"aiohttp", "isal", "zstandard", "rich", "jwt", "tarfile"} & set(loaded)


def test_credentials_come_from_flags_or_the_usual_variables(tmp_path):
    def source(text, variables, **flags):
        return source_of(LocalImport(source=text, dest=Path(), **flags), {"HOME": str(tmp_path), **variables})

    aws = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "key", "AWS_ENDPOINT_URL": "http://127.0.0.1"}
    assert (source("s3://b/k", aws).login, source("s3://b/k", aws).endpoint) == (Login("id", "key"), "http://127.0.0.1")
    assert source("s3://b/k", aws, user="a:b:c").login == Login("a", "b:c")
    assert source("https://h.test/", {"CDI_ASYNC_PASSWORD": "p"}, user="u").login == Login("u", "p")
    assert (source("gs://b/k", {}).credentials, source("docker://a", {}).docker_config) == (None, None)
    (config := tmp_path / "config.json").write_text("{}")
    assert source("gs://b/k", {"GOOGLE_APPLICATION_CREDENTIALS": str(config)}).credentials == "{}"
    assert source("docker://a", {"DOCKER_CONFIG": str(tmp_path)}).docker_config == "{}"
    with pytest.raises(SettingError, match="not a kind of source"):
        source("ftp://h.test/", {})


@pytest.mark.parametrize("url", ["file:///a%20b/disk", " FILE://localhost/a b/disk\n"])
def test_a_file_url_names_a_path(url):
    assert source_of(LocalImport(source=url, dest=Path()), {}).path == Path("/a b/disk")


@pytest.mark.parametrize("url", ["file://images/disk", "file://[disk", "file:///a%00b"])
def test_a_file_url_that_names_no_local_path_is_refused(url):
    with pytest.raises(SettingError, match="file:///path"):
        source_of(LocalImport(source=url, dest=Path()), {})
