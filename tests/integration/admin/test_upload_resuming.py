"""`cdi-async upload` over links that break, from pipes, and to servers that cannot resume."""

import asyncio
import bz2
import gzip
import lzma
import os
import random
import shlex
import threading
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

import pytest

from cdi_async.admin import upload_image, upload_requests, upload_resumable
from cdi_async.admin.proxy_route import RouteOptions
from cdi_async.admin.upload import Upload, upload
from cdi_async.api import names
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.errors import UserError
from cdi_async.protocol import routes
from cdi_async.runtime import Key
from cdi_async.servers import upload_pods
from cdi_async.workers import upload as upload_worker
from cdi_async.workers import upload_attempts
from tests.support.archives import ova, zipped
from tests.support.disks import allocated, converted, tar, tool
from tests.support.link import link_to
from tests.support.program import CDI_ASYNC, run
from tests.support.uploads import MIB, Uploads, in_own_task, receiving, sha256
from tests.support.waiting import eventually

DISK = random.Random(5).randbytes(8 * MIB)


@pytest.fixture
async def uploads(kube, tmp_path, monkeypatch):
    monkeypatch.setattr(upload_attempts, "SILENCE_SECONDS", 0.2)
    async with Uploads(kube, tmp_path) as uploads, in_own_task(uploads.aggregated_api()):
        yield uploads


@pytest.fixture
async def link(uploads):
    async with link_to(uploads.port) as link:
        yield link


@pytest.fixture
def send(uploads, link, tmp_path):
    """Runs the command's function through `link`, and keeps what it says."""
    (tmp_path / "image").write_bytes(DISK)
    route = RouteOptions(url=link.server.replace("127.0.0.1", "localhost"), ca_file=uploads.public.bundle)
    wish = Upload(path=tmp_path / "image", name="disk", namespace=uploads.kube.namespace, route=route)

    def send(**changes):
        return upload(uploads.kube.client, replace(wish, **changes), send.said.append)

    send.said, send.path, send.route = [], wish.path, route
    return send


@asynccontextmanager
async def piped(tmp_path, data):
    def write():
        with suppress(BrokenPipeError), open(ends[1], "wb") as pipe:
            pipe.write(data)

    ends, writer = os.pipe(), threading.Thread(target=write)
    writer.start()
    try:
        yield tmp_path / f"/dev/fd/{ends[0]}"
    finally:
        os.close(ends[0])
        await asyncio.to_thread(writer.join)


async def interrupt(sending, link, pod, after=3 * MIB):
    """Stop the command once the pod has some of the image, as Ctrl-C would."""
    link.faults = {link.carried + after: link.mute}
    task = asyncio.create_task(sending)
    await receiving(pod, after - MIB // 4)
    task.cancel()
    await asyncio.wait([task])
    link.reset()
    link.carried = 0


async def test_a_link_that_keeps_breaking_costs_little_and_tokens_are_renewed(uploads, link, send, monkeypatch):
    monkeypatch.setattr(upload_requests, "_TOKEN_SECONDS", 0)
    tokens, request_token = [], upload_requests.request_token

    async def noted(*arguments):
        tokens.append(await request_token(*arguments))
        return tokens[-1]

    monkeypatch.setattr(upload_requests, "request_token", noted)
    send.path.write_bytes(image := DISK * 3)
    link.faults = dict.fromkeys(range(3 * MIB, 40 * MIB, 3 * MIB), link.reset)
    async with uploads.pod(size=len(image)):
        await send(checksum=sha256(image))
    assert uploads.disk().read_bytes() == image
    assert link.carried <= 1.2 * len(image)
    assert len(set(tokens)) > 8


async def test_a_link_that_falls_silent_is_given_up_for_a_new_one(uploads, link, send, monkeypatch):
    monkeypatch.setattr(upload_resumable, "STALL_SECONDS", 1)
    link.faults = {5 * MIB: link.mute}
    async with uploads.pod():
        await send()
    assert uploads.disk().read_bytes() == DISK
    assert link.carried <= 1.2 * len(DISK)


def answer_instead(monkeypatch, statuses):
    """The requests with these numbers, from 0, get a bare status as from an Ingress. Returns every request's path."""
    paths, request = [], upload_requests.ProxyClient.request

    async def intercepted(self, method, path, *arguments, **options):
        paths.append(path)
        if status := statuses.get(len(paths) - 1):
            return upload_requests.Answer(status, "", {})
        return await request(self, method, path, *arguments, **options)

    monkeypatch.setattr(upload_requests.ProxyClient, "request", intercepted)
    monkeypatch.setattr("cdi_async.admin.upload._FIRST_PAUSE_SECONDS", 0)
    return paths


async def test_an_ingress_that_fails_for_a_while_does_not_end_resuming(uploads, send, monkeypatch):
    paths = answer_instead(monkeypatch, {0: 429, 2: 404, 5: 500, 6: 404, 7: 408, 8: 522})
    async with uploads.pod():
        await send()
    assert uploads.disk().read_bytes() == DISK
    assert all(path.startswith(routes.RESUMABLE_PATH) for path in paths)


async def test_a_server_that_cannot_resume_is_waited_for_while_it_is_busy(uploads, send, monkeypatch):
    paths = answer_instead(monkeypatch, dict(enumerate([404, 503] * 6 + [404])))
    async with uploads.pod():
        await send()
    assert (uploads.disk().read_bytes() == DISK, paths.count("/v1beta1/upload-async")) == (True, 7)


async def test_a_server_that_cannot_resume_gets_nothing_that_it_would_write_wrongly(uploads, send, kube, monkeypatch):
    paths = answer_instead(monkeypatch, dict.fromkeys(range(9), 404))
    archive = tar(("disk.img", DISK + DISK[:MIB][::-1]))
    async with uploads.pod():
        for image in (
            archive,
            zipped(("disk.img", DISK[:MIB])),
            gzip.compress(archive, 1),
            bz2.compress(archive[: 2 * MIB]),
            lzma.compress(archive[: 2 * MIB], preset=0),
            bz2.compress(DISK[:MIB]),
            gzip.compress(bz2.compress(DISK[:MIB])),
            tool("zstd", stdin=archive),
        ):
            send.path.write_bytes(image)
            with pytest.raises(UserError, match="Unpack it"):
                await send()
        await kube.annotate(Claim, "disk", {names.IMPORT_FORMAT: "raw"})
        with pytest.raises(UserError, match="would unpack this zstd"):
            await send(verbatim=True)
    assert set(paths) == {routes.RESUMABLE_PATH}


async def test_a_pod_that_stops_during_a_request_is_followed_by_the_next(uploads, send, monkeypatch):
    monkeypatch.setattr(upload_pods, "CONNECT_SECONDS", 0)
    read, resume = upload_image._File._read, asyncio.Event()

    async def held(self, offset, size):
        if offset >= 6 * MIB:
            await resume.wait()
        return await read(self, offset, size)

    monkeypatch.setattr(upload_image._File, "_read", held)
    async with uploads.pod() as pod:
        sending = asyncio.create_task(send())
        await receiving(pod, 5 * MIB)
    resume.set()
    async with uploads.pod(make_claim=False):
        await sending
    assert uploads.disk().read_bytes() == DISK
    assert any(line.startswith("Starting over") for line in send.said)


@pytest.mark.parametrize("kind", ["ova", "zip", "tar.gz"])
async def test_a_member_arrives_through_cuts_and_the_receipt_is_of_the_archive(uploads, link, send, tmp_path, kind):
    wanted = converted(tmp_path, DISK[: 2 * MIB], "vmdk" if kind == "ova" else "qcow2").read_bytes()
    disks = ("a.img", DISK[-MIB:]), ("b.img", wanted), ("c.img", DISK[-2 * MIB :])
    archive = {"ova": ova(*disks), "zip": zipped(*disks, streamed=True), "tar.gz": gzip.compress(tar(*disks), 0)}[kind]
    send.path.write_bytes(archive)
    with pytest.raises(UserError, match=r"a\.img.*b\.img.*--member"):
        await send()
    assert await uploads.kube.get(Claim, "disk") is None
    link.faults = dict.fromkeys((link.carried + 2 * MIB, link.carried + 4 * MIB), link.reset)
    pod = asyncio.create_task(uploads.run_pod(size=2 * MIB))
    await send(member="b.img", checksum=sha256(archive))
    assert uploads.disk().read_bytes() == DISK[: 2 * MIB]
    assert ((await pod).receipt.digest, link.faults) == (sha256(archive), {})
    assert (await uploads.kube.client.get(Claim, Key(uploads.kube.namespace, "disk"))).spec.requested_bytes < 3 * MIB


async def test_a_link_that_stays_down_ends_the_command(uploads, link, send):
    link.faults = {MIB: link.cut}
    async with uploads.pod():
        with pytest.raises(UserError, match=r"failed 5 times: the connection .* Run the command again"):
            await send(wait_seconds=1)


async def test_holes_are_not_sent_but_count_for_the_checksum_and_the_receipt(uploads, link, send):
    with send.path.open("wb") as file:
        for offset, data in ((0, DISK[:MIB]), (2 * MIB, bytes(3 * MIB)), (90 * MIB + 7, DISK[-MIB:])):
            file.seek(offset)
            file.write(data)
        file.truncate(100 * MIB)
    digest, link.faults = sha256(send.path.read_bytes()), {3 * MIB // 2: link.reset}
    async with uploads.pod(size=100 * MIB) as pod:
        await send(checksum=digest)
        assert (await pod.outcome()).receipt.digest == sha256(uploads.disk().read_bytes()) == digest
    assert max(link.carried, allocated(uploads.disk())) < 3 * MIB


@pytest.mark.parametrize("source", ["file", "pipe"])
async def test_a_second_run_continues(uploads, link, send, tmp_path, source):
    async with uploads.pod() as pod, piped(tmp_path, DISK) as first, piped(tmp_path, DISK) as second:
        await interrupt(send(path=first if source == "pipe" else send.path), link, pod)
        await send(path=second if source == "pipe" else send.path)
    assert uploads.disk().read_bytes() == DISK
    assert link.carried < 6 * MIB
    assert any(line.startswith("Continuing") for line in send.said)


async def test_another_file_of_the_same_name_size_and_time_starts_over(uploads, link, send):
    other, before = DISK[: 2 * MIB] + b"other" + DISK[2 * MIB + 5 :], send.path.stat()
    async with uploads.pod() as pod:
        await interrupt(send(), link, pod)
        send.path.write_bytes(other)
        os.utime(send.path, ns=(before.st_atime_ns, before.st_mtime_ns))
        await send()
    assert uploads.disk().read_bytes() == other


async def test_a_file_that_changes_on_the_way_is_not_finished(uploads, link, send, monkeypatch):
    monkeypatch.setattr(upload_image._File, "request_bytes", MIB)
    link.faults = {2 * MIB: lambda: os.truncate(send.path, 7 * MIB)}
    async with uploads.pod():
        with pytest.raises(UserError, match="changed while it was being sent"):
            await send()
    assert not uploads.disk().exists()


async def test_a_pod_that_was_replaced_gets_a_file_again_but_no_pipe(uploads, link, send, tmp_path, monkeypatch):
    monkeypatch.setattr(upload_pods, "CONNECT_SECONDS", 0)
    monkeypatch.setattr(upload_image, "KEPT_CHUNKS", 2)

    async def across_two_pods(name, path):
        link.faults = {link.carried + 4 * MIB: link.mute}
        async with uploads.pod(name) as pod:
            sending = asyncio.create_task(send(name=name, path=path))
            await receiving(pod, 7 * MIB // 2)
            link.cut()
        async with uploads.pod(name, make_claim=False):
            link.mend()
            await asyncio.wait([sending])
        await sending

    await across_two_pods("disk", send.path)
    assert uploads.disk().read_bytes() == DISK
    async with piped(tmp_path, DISK) as pipe:
        with pytest.raises(UserError, match="cannot be read twice"):
            await across_two_pods("other", pipe)


async def test_a_pipe_survives_cuts_and_the_wait_for_scratch_space(uploads, link, send, tmp_path, monkeypatch):
    monkeypatch.setattr(upload_pods, "CONNECT_SECONDS", 0)

    async def controller():
        first = await uploads.run_pod(spool_limit=MIB)
        link.faults = {link.carried + 5 * MIB: link.reset}
        return first.result, (await uploads.run_pod(spool_limit=None)).result

    pods = asyncio.create_task(controller())
    async with piped(tmp_path, converted(tmp_path, DISK, "vmdk").read_bytes()) as pipe:
        with pytest.raises(UserError, match="--size"):
            await send(path=pipe)
        await send(path=pipe, size=len(DISK))
    assert await pods == ("needsScratch", "complete")
    assert uploads.disk().read_bytes() == DISK


async def test_a_lost_last_answer_is_made_up_for_by_the_receipt(uploads, link, send):
    async with uploads.pod(recorded=False) as pod:
        link.faults = {len(DISK): link.lose_answers}
        sending = asyncio.create_task(send())
        await uploads.record("disk", await pod.outcome())
        link.cut()
        await sending
    assert uploads.disk().read_bytes() == DISK


async def test_the_command_reads_standard_input_and_makes_a_data_volume(uploads, kube, send):
    flags = ("--uploadproxy-url", uploads.url, "--ca-file", uploads.public.bundle, "-n", kube.namespace)
    command = (*CDI_ASYNC, "upload", "-", "disk", "--size=8Mi", "--data-volume", f"--checksum={sha256(DISK)}", *flags)
    line = f"cat {shlex.quote(str(send.path))} | {shlex.join(map(str, command))}"
    running = asyncio.create_task(run("sh", "-c", line, env={"KUBECONFIG": kube.sandbox.kubeconfig}))
    volume = await eventually(lambda: kube.get(DataVolume, "disk"))
    async with uploads.pod():
        status, output = await running
    assert (status, uploads.disk().read_bytes() == DISK) == (0, True), output
    assert volume["spec"]["source"] == {"upload": {}}
    assert volume["spec"]["storage"]["resources"]["requests"] == {"storage": str(len(DISK))}
    assert names.BIND_IMMEDIATELY in volume["metadata"]["annotations"]


async def test_a_wrong_checksum_fails_in_the_pod(uploads, send):
    async with uploads.pod():
        with pytest.raises(UserError, match=f"refused .* checksum mismatch: .* calculated {sha256(DISK)}"):
            await send(checksum=sha256(b""))
        assert not uploads.disk().exists()


@pytest.mark.parametrize("old", ["proxy", "pod"])
async def test_a_server_that_cannot_resume_gets_the_whole_file_checked_here(kube, tmp_path, monkeypatch, old):
    monkeypatch.setattr(routes if old == "proxy" else upload_worker, "RESUMABLE_ROUTES", ())
    (tmp_path / "image").write_bytes(DISK)
    async with (
        Uploads(kube, tmp_path) as uploads,
        uploads.aggregated_api(),
        uploads.pod(),
        link_to(uploads.port) as link,
    ):
        route = RouteOptions(url=link.server, insecure=True)
        wish = Upload(path=tmp_path / "image", name="disk", namespace=kube.namespace, route=route)
        for change, words in (({"checksum": sha256(b"")}, "checksum mismatch"), ({"member": "a"}, "Unpack it")):
            with pytest.raises(UserError, match=words):
                await upload(kube.client, replace(wish, **change), print)
        assert (await kube.get(Claim, "disk"))["metadata"]["annotations"][names.POD_PHASE] == "Running"
        link.faults = {link.carried + MIB: link.reset}
        await upload(kube.client, replace(wish, checksum=sha256(DISK)), print)
    assert uploads.disk().read_bytes() == DISK
