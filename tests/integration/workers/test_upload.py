import asyncio
import gzip
import io
import json
import os
import random
import re
import threading
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import aiohttp
import msgspec
import pytest

from cdi_async import images
from cdi_async.api import names
from cdi_async.images import spool
from cdi_async.images.formats import qemu
from cdi_async.net import https
from cdi_async.protocol.jobs import Volume
from cdi_async.protocol.outcomes import Result
from cdi_async.workers import upload, upload_attempts
from tests.support.disks import converted, no_space
from tests.support.program import CDI_ASYNC, run, started
from tests.support.uploads import MIB, Pods, Signer, begin, receiving, sha256, status_of
from tests.support.waiting import PATIENCE

DISK = random.Random(1).randbytes(3 * MIB)
GROWN = DISK.ljust(8 * MIB, b"\0")


@pytest.fixture
def pods(tmp_path):
    return Pods(tmp_path)


@pytest.fixture(scope="module")
def vmdk(tmp_path_factory):
    return converted(tmp_path_factory.mktemp("images"), DISK, "vmdk").read_bytes()


async def send(pods, port, data, route="/v1beta1/upload", method="POST", context=None):
    context = context or pods.servers.trust(pods.proxy_identity)
    async with (
        aiohttp.ClientSession() as http,
        http.request(
            method, f"https://localhost:{port}{route}", data=data and aiohttp.BytesPayload(data), ssl=context
        ) as answer,
    ):
        return answer.status, await answer.text()


@asynccontextmanager
async def half_sent(pods, server):
    reader, writer = await begin(server.port, pods.servers.trust(pods.proxy_identity), "/v1beta1/upload", len(DISK))
    writer.write(DISK[:MIB])
    await receiving(server)
    yield reader, writer
    writer.close()


async def test_only_the_named_client_may_send(pods, tmp_path):
    async with upload.upload_server(pods.job()) as server:
        anonymous = pods.servers.trust()
        other = pods.servers.trust(pods.clients.issue(tmp_path / "other", "a-clone"))
        assert await send(pods, server.port, None, "/healthz", "GET", anonymous) == (200, "OK")
        assert [(await send(pods, server.port, b"x", context=each))[0] for each in (anonymous, other)] == [401, 401]
        foreign = Signer(tmp_path / "foreign.crt").issue(tmp_path / "foreign", pods.job().client_name)
        with pytest.raises(aiohttp.ClientError):
            await send(pods, server.port, b"x", context=pods.servers.trust(foreign))
        for method, route, status in (("HEAD", "upload-async", 200), ("HEAD", "upload", 404), ("PUT", "upload", 404)):
            assert (await send(pods, server.port, None, f"/v1alpha1/{route}", method))[0] == status
    assert not pods.disk().exists()


async def test_bad_uploads_are_explained_and_the_next_one_works(pods, caplog):
    lost = pods.disk().with_name("lost+found")
    job = pods.job()
    lost.mkdir(mode=0)
    async with upload.upload_server(job) as server:
        for data, route, status, words in (
            (gzip.compress(bytes(9 * MIB), 1), "upload-async", 400, "effective image size is larger than the reported"),
            (gzip.compress(DISK, 1)[:-100], "upload-async", 500, "Saving stream failed: .*truncated"),
            (b"", "upload", 500, "Saving stream failed: .*empty"),
            (b"x", "upload-form", 400, "multipart"),
            (b"x", "upload-archive", 500, "contentType archive"),
        ):
            answer = await send(pods, server.port, data, f"/v1beta1/{route}")
            assert answer[0] == status, answer
            assert re.search(words, answer[1]), answer
            assert f"The upload failed: {answer[1].removeprefix('Saving stream failed: ')}" in caplog.messages
            assert not pods.disk().exists()
        assert await send(pods, server.port, DISK) == (200, "")
        assert (await send(pods, server.port, b"other"))[0] == 409
    assert pods.disk().read_bytes() == GROWN
    assert lost.stat().st_mode & 0o777 == 0
    lost.chmod(0o700)


async def test_one_upload_at_a_time_and_the_deadline_lets_it_finish(pods, monkeypatch):
    monkeypatch.setattr(upload_attempts, "WAIT_SECONDS", 0.05)
    monkeypatch.setattr(upload_attempts, "SILENCE_SECONDS", PATIENCE)
    async with upload.upload_server(pods.job(deadline=datetime.now(UTC))) as server, half_sent(pods, server) as first:
        outcome = asyncio.create_task(server.outcome())
        assert (await send(pods, server.port, b"other"))[0] == 503
        first[1].write(DISK[MIB:])
        assert await status_of(*first) == 200
        assert (await outcome).result is Result.COMPLETE
    assert pods.disk().read_bytes() == GROWN


async def test_a_device_gets_the_image_and_keeps_its_size(pods, tmp_path):
    (device := tmp_path / "device").write_bytes(b"\xff" * 6 * MIB)
    job = msgspec.structs.replace(pods.job(), volume=Volume(path=str(device), block=True))
    async with upload.upload_server(job) as server:
        assert await send(pods, server.port, bytes(MIB) + DISK) == (200, "")
    assert device.read_bytes() == bytes(MIB) + DISK + b"\xff" * 2 * MIB


@pytest.mark.parametrize(("block", "remedy"), [(True, "device_ownership_from_security_context"), (False, "fsGroup")])
async def test_a_volume_that_cannot_be_written_stops_the_pod_at_its_start(pods, tmp_path, monkeypatch, block, remedy):
    job = msgspec.structs.replace(pods.job(), volume=Volume(path=str(tmp_path), block=block))
    monkeypatch.setattr(os, "access", lambda *_: False)  # File modes do not stop root.
    with pytest.raises(images.TargetError, match=remedy):
        await upload.receive(job)


async def test_an_idle_pod_ends_at_its_deadline(pods):
    outcome = await upload.receive(pods.job(deadline=datetime.now(UTC)))
    assert (outcome.result, outcome.message, outcome.deadline_passed) == (Result.DEADLINE, "Deadline Passed", True)


async def test_silent_clients_are_dropped(pods, monkeypatch):
    monkeypatch.setattr(https, "IDLE_SECONDS", 0.5)
    async with upload.upload_server(pods.job()) as server:
        reader, writer = await asyncio.open_connection("localhost", server.port, ssl=pods.servers.trust())
        stalled = await begin(server.port, pods.servers.trust(pods.proxy_identity), "/v1beta1/upload", MIB)
        assert await status_of(*stalled) == 500
        assert await reader.read() == b""
        writer.close()


async def test_the_async_route_answers_before_conversion_and_the_client_may_leave(pods, vmdk, monkeypatch):
    answered, convert = threading.Event(), qemu.convert

    def slowly(name, job):
        def received():
            job.received()
            answered.wait(60)

        return convert(name, msgspec.structs.replace(job, received=received))

    monkeypatch.setattr(qemu, "convert", slowly)
    async with upload.upload_server(pods.job()) as server:
        assert await send(pods, server.port, vmdk, "/v1beta1/upload-async") == (200, "")
        assert not pods.disk().exists()
        answered.set()
        assert (await server.outcome()).result is Result.COMPLETE
    assert pods.disk().read_bytes() == GROWN


async def test_a_failure_after_the_answer_ends_the_pod_with_an_error(pods, monkeypatch):
    async def fail_late(*_, on_received, **__):
        on_received()
        raise images.ConverterError("qemu-img was killed")

    monkeypatch.setattr(images, "import_image", fail_late)
    async with upload.upload_server(pods.job()) as server:
        assert (await send(pods, server.port, b"x", "/v1beta1/upload-async"))[0] == 200
        outcome = await server.outcome()
    assert (outcome.result, outcome.message) == (Result.RETRY, "Saving stream failed: qemu-img was killed")


async def test_a_full_spool_asks_for_scratch_and_for_the_image_again(pods, vmdk):
    async with upload.upload_server(pods.job(spool_limit=MIB)) as server:
        status, text = await send(pods, server.port, vmdk)
        outcome = await server.outcome()
    assert (status, outcome.result) == (503, Result.NEEDS_SCRATCH)
    assert "Send it again" in text
    assert outcome.scratch_bytes >= len(vmdk)


@pytest.mark.parametrize("shape", ["form", "gzip", "chunked"])
async def test_an_image_of_unknown_length_hears_at_its_first_bytes_that_it_needs_scratch(pods, tmp_path, shape):
    vmdk = converted(tmp_path, (DISK * 3)[: 8 * MIB], "vmdk").read_bytes()
    start, route, length, headers = vmdk[: 5 * MIB], "/v1beta1/upload", len(vmdk), ""
    if shape == "form":
        start = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n' + start
        route, headers = f"{route}-form", "Content-Type: multipart/form-data; boundary=b\r\n"
    elif shape == "gzip":
        start = gzip.compress(vmdk, 0)[: len(start)]
    else:
        start, length = b"%x\r\n%s\r\n" % (len(start), start), None
    async with upload.upload_server(pods.job(spool_limit=6 * MIB)) as server:
        reader, writer = await begin(server.port, pods.servers.trust(pods.proxy_identity), route, length, more=headers)
        writer.write(start)
        assert b" 503 " in await reader.readuntil(f'{names.REQUIRES_SCRATCH}: "true"'.encode())
        writer.close()
        assert (await server.outcome()).result is Result.NEEDS_SCRATCH


async def test_a_form_that_fits_the_spool_needs_no_scratch(pods, vmdk):
    form = aiohttp.FormData()
    form.add_field("file", io.BytesIO(vmdk), filename="disk.vmdk")
    async with upload.upload_server(pods.job(spool_limit=4 * MIB)) as server, aiohttp.ClientSession() as http:
        url = f"https://localhost:{server.port}/v1beta1/upload-form"
        async with http.post(url, data=form, ssl=pods.servers.trust(pods.proxy_identity)) as answer:
            assert answer.status == 200
    assert pods.disk().read_bytes() == GROWN


async def test_a_volume_that_fills_up_is_told_to_the_sender_and_in_the_outcome(pods, monkeypatch):
    monkeypatch.setattr(os, "pwrite", no_space)
    async with upload.upload_server(pods.job()) as server:
        status, text = await send(pods, server.port, DISK)
        outcome = await asyncio.wait_for(server.outcome(), PATIENCE)
    assert (status, "No space left" in text) == (400, True)
    assert outcome.result is Result.RETRY
    assert outcome.message.startswith("DataVolume too small to contain image. No space left")
    assert not list(pods.disk().parent.iterdir())


async def test_a_scratch_claim_that_fills_up_is_told_with_its_remedy(pods, vmdk, monkeypatch):
    monkeypatch.setattr(spool, "free_bytes", lambda _: MIB)
    async with upload.upload_server(pods.job(spool_limit=None)) as server:
        status, text = await send(pods, server.port, vmdk)
        outcome = await asyncio.wait_for(server.outcome(), PATIENCE)
    assert (status, outcome.result) == (500, Result.RETRY)
    assert all(names.SCRATCH_SIZE in said for said in (text, outcome.message))
    assert not list(pods.disk().parent.iterdir())


async def test_the_command_fills_the_volume_and_leaves_its_outcome(pods, tmp_path):
    command = (*CDI_ASYNC, "worker", "upload", "--termination-log", tmp_path / "outcome")
    async with started(*command, env={"CDI_JOB": msgspec.json.encode(pods.job()).decode()}) as worker:
        await worker.says('"address"')
        port = int(re.search(r"127\.0\.0\.1:(\d+)", worker.output)[1])
        assert await send(pods, port, DISK) == (200, "")
        assert await worker.ended() == 0
    assert json.loads((tmp_path / "outcome").read_text()) == {
        "result": "complete",
        "message": "Upload Complete",
        "receipt": {"digest": sha256(DISK), "format": "raw", "diskBytes": len(DISK)},
        "transferredBytes": len(DISK),
    }
    assert pods.disk().read_bytes() == GROWN

    status, output = await run(*command, env={"CDI_JOB": "{}"})
    assert (status, "Traceback" in output) == (1, False)
    assert "not a valid job" in json.loads((tmp_path / "outcome").read_text())["message"]
