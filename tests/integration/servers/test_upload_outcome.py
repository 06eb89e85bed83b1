"""What the proxy answers when an upload is held up, or its pod is lost."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from cdi_async.api import names
from cdi_async.api.storage import Claim
from cdi_async.net.https import Body, Server
from cdi_async.pki import tls
from cdi_async.servers import upload_pods, upload_proxy
from tests.support.uploads import LOOPBACK, MIB, Uploads, begin, receiving, status_of
from tests.support.waiting import eventually

READY = {names.UPLOAD_TARGET: "", names.POD_READY: "true", names.POD_PHASE: "Running"}


@pytest.fixture
async def uploads(kube, tmp_path):
    async with Uploads(kube, tmp_path) as uploads:
        yield uploads


async def test_a_synchronous_200_waits_for_the_record(uploads, kube, monkeypatch):
    for name, change, status, words in (
        ("recorded", {names.POD_PHASE: "Succeeded", names.POD_RESTARTS: "1"}, 200, ""),
        ("replaced", {names.POD_PHASE: "Pending"}, 502, "was lost before the upload was on record. Send the image"),
        ("restarted", {names.POD_RESTARTS: "1"}, 502, "was lost"),
        ("deleted", None, 502, "was deleted during the upload"),
    ):
        async with uploads.pod(name, recorded=False) as pod:
            sending = asyncio.create_task(uploads.send(b"\0x", name))
            await pod.outcome()
            await (kube.annotate(Claim, name, change) if change else kube.delete(Claim, name))
            answer = await sending
        assert (answer[0], words in answer[1]) == (status, True), answer

    monkeypatch.setattr(upload_proxy, "RECORD_SECONDS", 0.1)
    async with uploads.pod(recorded=False), uploads.pod("other", recorded=False):
        status, text = await uploads.send(b"\0x")
        assert (status, "not marked Succeeded within 0.1 s" in text, "explain pvc/disk" in text) == (504, True, True)
        assert await uploads.send(b"\0x", "other", route="/v1beta1/upload-async") == (200, "")


class SlowPod:
    """Takes the start of a body, and answers when it is `released`. While `frozen`, it answers no probe either."""

    def __init__(self):
        self.released, self.frozen, self.probes = asyncio.Event(), False, 0

    @web.middleware
    async def answer(self, request, handler):
        if request.path == "/healthz":
            self.probes += 1
        else:
            await anext(aiter(Body(request)))
        if self.frozen or request.path != "/healthz":
            await self.released.wait()
        return web.Response()

    @asynccontextmanager
    async def running(self, uploads):
        server, host = Server("slow"), uploads.host("disk")
        server.app.middlewares.append(self.answer)
        secured = tls.server_context(uploads.servers.issue(uploads.directory / "slow", "pod", host))
        await uploads.kube.claim("disk", annotations=READY)
        async with server.listening(*LOOPBACK, secured) as uploads.names.ports[host]:
            try:
                yield self
            finally:
                self.released.set()


@pytest.mark.parametrize("size", [1, 32 * MIB], ids=["after the transfer", "during it"])
async def test_a_pod_that_falls_silent_is_given_up(uploads, monkeypatch, size):
    monkeypatch.setattr(upload_pods, "PROBE_SECONDS", 0.02)
    async with SlowPod().running(uploads) as pod:
        reader, writer = await begin(uploads.port, uploads.public.trust(), "/v1beta1/upload", size, uploads.token())
        writer.write(bytes(size))
        await eventually(lambda: pod.probes)
        monkeypatch.setattr(upload_pods, "SILENCE_SECONDS", 0.1)
        seen = pod.probes
        await eventually(lambda: pod.probes > seen)
        pod.frozen = True
        answer = await reader.readuntil(b"is ready.")
        writer.transport.abort()
    assert answer.startswith(b"HTTP/1.1 502")
    assert b"the upload pod of PVC disk has not answered for 0.1 s. Check its node" in answer


async def test_a_long_conversion_is_not_cut_even_if_the_pod_loses_its_name(uploads, monkeypatch):
    monkeypatch.setattr(upload_pods, "PROBE_SECONDS", 0.1)
    monkeypatch.setattr(upload_pods, "SILENCE_SECONDS", 2)
    async with SlowPod().running(uploads) as pod:
        sending = asyncio.create_task(uploads.send(b"x", route="/v1beta1/upload-async"))
        await eventually(lambda: pod.probes)
        uploads.names.ports.clear()
        await eventually(lambda: pod.probes > 21 or sending.done())
        pod.released.set()
        assert await sending == (200, "")


async def test_a_token_opens_only_so_many_requests(uploads, monkeypatch):
    async with uploads.pod() as pod:
        running = await begin(uploads.port, uploads.public.trust(), "/v1beta1/upload", 2 * MIB, uploads.token())
        running[1].write(b"\xff" * MIB)
        await receiving(pod)
        for limit, name, scope in (
            ("REQUESTS_PER_CLAIM", "disk", "for PVC disk"),
            ("REQUESTS_PER_NAMESPACE", "other", "in namespace"),
            ("REQUESTS", "other", "through this proxy"),
        ):
            with monkeypatch.context() as patched:
                patched.setattr(upload_proxy, limit, 1)
                status, text = await uploads.send(b"x", name)
            assert (status, f"under way {scope}" in text) == (503, True), text
        running[1].write(bytes(MIB))
        assert await status_of(*running) == 200
