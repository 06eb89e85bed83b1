"""The copy, over real TLS. A regular file stands in for a block device; real ones are in tests/e2e."""

import json
import os
import random
import re
import socket
from pathlib import Path

import aiohttp
import msgspec
import pytest
from msgspec.structs import replace

from cdi_async.errors import UserError
from cdi_async.protocol.jobs import CLONE_PATH, SendJob, Volume
from cdi_async.protocol.outcomes import Result
from cdi_async.transfer.worker_log import last_progress
from cdi_async.workers import job as common
from cdi_async.workers.clone import content, receiver, sender, wire
from cdi_async.workers.upload import upload_server
from tests.support.disks import no_space
from tests.support.program import CDI_ASYNC, run, started
from tests.support.uploads import MIB, Pods

# It starts like a qcow2 image, as any guest may make it.
DISK = b"QFI\xfb\0\0\0\3" + random.Random(1).randbytes(MIB - 8) + bytes(2 * MIB) + b"text" * (MIB // 4)
SERVER, CLIENT = "one.clone-target", "clone-source-one"


class Copies(Pods):
    def __init__(self, directory):
        super().__init__(directory)
        self.root = directory / "source"
        self.root.mkdir()
        (self.root / "disk.img").write_bytes(DISK)

    def source(self, block=False, **more):
        return Volume(path=str(self.root / "disk.img" if block else self.root), block=block, **more)

    def target(self, block=False, **options):
        job = self.job(host=SERVER, client_name=CLIENT, clone=True, **options)
        if block:
            self.disk().write_bytes(b"\xa5" * 6 * MIB)
            job = replace(job, volume=replace(job.volume, path=str(self.disk()), block=True))
        return job

    def sending(self, port, volume=None, *, name=CLIENT, server_name=SERVER, **more):
        tls = self.clients.issue(self.directory / name, name)
        (tls / "ca.crt").write_text(self.servers.pem)
        volume = volume or self.source()
        return SendJob(
            volume=volume, host="127.0.0.1", port=port, server_name=server_name, tls_directory=str(tls), **more
        )

    async def post(self, port, body, path=CLONE_PATH):
        context = self.servers.trust(self.clients.issue(self.directory / CLIENT, CLIENT))
        url, data = f"https://127.0.0.1:{port}{path}", aiohttp.BytesPayload(body)
        async with (
            aiohttp.ClientSession() as http,
            http.post(url, data=data, ssl=context, server_hostname=SERVER) as it,
        ):
            return it.status, await it.text()


@pytest.fixture
def copies(tmp_path):
    return Copies(tmp_path)


def listing(root):
    def facts(path):
        status = path.lstat()
        if path.is_symlink():
            return os.readlink(path)
        return (
            (status.st_mode, status.st_nlink, int(status.st_mtime), path.read_bytes())
            if path.is_file()
            else status.st_mode
        )

    return {path.relative_to(root): facts(path) for path in root.rglob("*")}


@pytest.mark.parametrize("to_block", [False, True])
@pytest.mark.parametrize("from_block", [False, True])
async def test_the_bytes_arrive_as_they_are_in_every_pair_of_modes(copies, from_block, to_block):
    async with upload_server(copies.target(to_block)) as server:
        await sender.send_copy(copies.sending(server.port, copies.source(from_block), disk_only=to_block))
        assert (await server.outcome()).result is Result.COMPLETE
    assert copies.disk().read_bytes() == DISK + (b"\xa5" * 2 * MIB if to_block else b"")
    assert to_block or copies.disk().stat().st_blocks * 512 < 3 * MIB


async def test_a_disk_keeps_its_length_to_the_byte(copies):
    (copies.root / "disk.img").write_bytes(DISK[:61])
    async with upload_server(copies.target()) as server:
        await sender.send_copy(copies.sending(server.port))
    assert copies.disk().read_bytes() == DISK[:61]


async def test_two_processes_copy_every_file_and_leave_both_lost_and_found_alone(copies, tmp_path):
    source, job = copies.root, copies.target(size=len(DISK))
    target = Path(job.volume.path)
    (source / "disk.img").chmod(0o660)
    (source / "deep/er").mkdir(parents=True)
    (source / "deep" / os.fsdecode(b"not utf-8 \xff")).write_bytes(b"odd")
    (source / "empty").touch(0o400)
    os.link(source / "empty", source / "deep/er/twin")
    (source / "link").symlink_to("/etc/tls/tls.key")
    os.mkfifo(source / "pipe")
    expected = listing(source)
    (source / "lost+found").mkdir(0o000)
    (target / "lost+found").mkdir(0o000)
    (target / "stale").touch()

    def worker(name, job):
        command = (*CDI_ASYNC, "worker", name, "--termination-log", tmp_path / name)
        return command, {"CDI_JOB": msgspec.json.encode(job).decode()}

    command, env = worker("upload", job)
    async with started(*command, env=env) as server:
        await server.says('"address"')
        command, env = worker("send", copies.sending(int(re.search(r"127\.0\.0\.1:(\d+)", server.output)[1])))
        status, output = await run(*command, env=env)
        assert (status, await server.ended()) == (0, 0), output
    for name in ("upload", "send"):
        outcome = json.loads((tmp_path / name).read_text())
        assert (outcome.pop("transferredBytes", 0) > 0) == (name == "upload")
        assert outcome == {"result": "complete", "message": "Clone Complete"}
    for root in (source, target):
        assert (root / "lost+found").stat().st_mode & 0o777 == 0
        (root / "lost+found").rmdir()
    assert listing(source) == expected
    copied = listing(target)
    assert copied.pop(Path("disk.img"))[::3] == expected.pop(Path("disk.img"))[::3]
    assert copied == expected


def test_holes_are_not_read_zeros_are_not_sent_and_the_rest_is_compressed(copies):
    with (copies.root / "disk.img").open("r+b") as disk:
        disk.seek(1 << 40)
        disk.write(b"end")
    assert MIB < sum(map(len, wire.encode(content.records(copies.source())))) < MIB + 4096
    assert content.measure_disk(copies.source()).disk_bytes == (1 << 40) + 3


def test_a_long_run_of_written_zeros_keeps_the_connection_alive(copies):
    (copies.root / "disk.img").write_bytes(bytes(33 * MIB))
    assert list(content.records(copies.source(block=True)))[2:] == [(16 * MIB, b""), (32 * MIB, b"")]


def test_a_source_that_changes_while_it_is_read_is_not_sent_as_whole(copies):
    records = content.records(copies.source())
    assert [type(next(records)) for _ in range(3)] == [wire.Header, wire.Entry, wire.Data]
    os.utime(copies.root / "disk.img", (1, 1))
    with pytest.raises(UserError, match="changed while it was read"):
        list(records)


async def test_the_server_logs_progress(copies, monkeypatch, capsys):
    monkeypatch.setattr(receiver, "ProgressLog", lambda: common.ProgressLog(iter(range(100)).__next__))
    async with upload_server(copies.target()) as server:
        await sender.send_copy(copies.sending(server.port))
    lines = capsys.readouterr().out.encode().splitlines()
    assert [last_progress(line).progress for line in lines] == [None, 25, 100]


async def test_each_side_talks_only_to_the_other(copies):
    async with upload_server(copies.target()) as server:
        with pytest.raises(UserError, match="answered 401"):
            await sender.send_copy(copies.sending(server.port, name="clone-source-two"))
        with pytest.raises(UserError, match="not this clone's target, so nothing was sent"):
            await sender.send_copy(copies.sending(server.port, server_name="two.clone-target"))
        assert (await copies.post(server.port, b"image", "/v1beta1/upload"))[0] == 404
    assert not copies.disk().exists()


async def test_a_stream_that_is_not_whole_leaves_nothing_and_can_be_sent_again(copies, tmp_path):
    (copies.root / "notes").write_text("a file")
    pieces = list(wire.encode(content.records(copies.source())))
    whole, opening = b"".join(pieces), wire.Header(1)
    outside = wire.Entry(type=wire.Type.FILE, name=b"../../outside")
    spoiled = {
        "ended early": b"".join(pieces[:-1]),
        "does not match": whole[:5000] + bytes([whole[5000] ^ 1]) + whole[5001:],
        "length and digest": b"".join(pieces[:-2] + pieces[-1:]),
        "that close it": whole + b"more",
        "oversized": b"\xff" * 100,
        "unknown kind": b"".join(wire.encode([wire.Header(1, version=2)])),
        "out of order": b"".join(wire.encode([opening, wire.Entry(type=wire.Type.DISK, size=1), wire.Data(1, b"x")])),
        "leads outside": b"".join(wire.encode([opening, outside])),
    }
    async with upload_server(copies.target()) as server:
        for text, body in spoiled.items():
            status, said = await copies.post(server.port, body)
            assert (status, text in said) == (500, True), said
            assert not list(copies.disk().parent.iterdir())
        assert await copies.post(server.port, whole) == (200, "")
    assert sorted(path.name for path in copies.disk().parent.iterdir()) == ["disk.img", "notes"]


async def test_a_target_that_is_too_small_says_what_is_needed_and_writes_nothing(copies):
    async with upload_server(copies.target(size=2 * MIB)) as server:
        with pytest.raises(UserError, match=r"too small.*ask for at least 4Mi"):
            await sender.send_copy(copies.sending(server.port))
        outcome = await server.outcome()
    assert (outcome.result, "at least 4Mi" in outcome.message) == (Result.RETRY, True)
    assert not list(copies.disk().parent.iterdir())


async def test_a_target_that_fills_during_the_copy_says_so_and_keeps_nothing(copies, monkeypatch):
    monkeypatch.setattr(os, "pwrite", no_space)
    async with upload_server(copies.target()) as server:
        with pytest.raises(UserError, match="No space left"):
            await sender.send_copy(copies.sending(server.port))
        outcome = await server.outcome()
    assert (outcome.result, "No space left" in outcome.message) == (Result.RETRY, True)
    assert not list(copies.disk().parent.iterdir())


async def test_a_link_is_no_disk_for_a_device(copies):
    (copies.root / "disk.img").rename(copies.root / "other")
    (copies.root / "disk.img").symlink_to("other")
    assert content.measure_disk(copies.source()).disk_bytes == 0
    async with upload_server(copies.target(block=True)) as server:
        with pytest.raises(UserError, match=r"has no disk\.img"):
            await sender.send_copy(copies.sending(server.port, disk_only=True))
    assert copies.disk().read_bytes() == b"\xa5" * 6 * MIB


async def test_a_target_that_cannot_be_reached_is_named(copies, monkeypatch):
    monkeypatch.setattr(sender, "RETRY_SECONDS", 0.2)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match=r"Cannot reach the target's pod at 127\.0\.0\.1.*NetworkPolicy"):
            await sender.send_copy(copies.sending(unheard.getsockname()[1]))
