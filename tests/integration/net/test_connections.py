import asyncio
from contextlib import suppress

import pytest
from aiohttp import web

from cdi_async.cli.listening import probes
from cdi_async.net import connections, https
from cdi_async.pki import tls
from tests.support.uploads import LOOPBACK, MIB, Signer, begin, in_own_task, status_of
from tests.support.waiting import PATIENCE, eventually

PROBE = b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n"
LONG_HEAD = PROBE[:-2] + b"X-Filler: %s\r\n" % (b"x" * 4000) * 40


async def whole(request):
    return web.Response(text=str(len(await request.read())))


async def streamed(request):
    return web.Response(text=str(sum([len(chunk) async for chunk in https.Body(request)])))


class Served:
    def __init__(self, directory):
        signer = Signer(directory / "ca.crt")
        self.trust, self.tls = signer.trust(), tls.server_context(signer.issue(directory / "tls", "it", "localhost"))
        self.server, self.writers = https.Server("test"), []
        self.server.app.router.add_post("/whole", whole)
        self.server.add_streaming_route("/streamed", streamed)

    async def connect(self, source="127.0.0.1"):
        reader, writer = await asyncio.open_connection(
            "127.0.0.1", self.port, ssl=self.trust, server_hostname="localhost", local_addr=(source, 0)
        )
        self.writers.append(writer)
        return reader, writer

    async def begun(self, route, length):
        before = self.server.registry.get_sample_value("test_requests_in_flight")
        client = await begin(self.port, self.trust, route, length)
        self.writers.append(client[1])
        await eventually(lambda: self.server.registry.get_sample_value("test_requests_in_flight") > before)
        return client


@pytest.fixture
async def served(tmp_path):
    served = Served(tmp_path)
    async with in_own_task(served.server.listening(*LOOPBACK, served.tls, drain=False)) as served.port:
        yield served
        for writer in served.writers:
            writer.transport.abort()


async def is_closed(reader):
    with suppress(ConnectionError):
        return await reader.read() == b""
    return True


async def test_a_crowd_displaces_only_its_own_oldest(served, monkeypatch):
    monkeypatch.setattr(connections, "ANONYMOUS_CONNECTIONS", 3)
    upload, elsewhere = await served.begun("/streamed", 1), await served.connect("127.0.0.2")
    oldest, *others = [await served.connect() for _ in range(3)]
    assert await is_closed(oldest[0])
    for client, rest in (*((each, PROBE) for each in (elsewhere, *others)), (upload, b"x")):
        client[1].write(rest)
        assert await status_of(*client) == 200


async def test_unfinished_bodies_share_one_allowance(served, monkeypatch):
    monkeypatch.setattr(connections, "ANONYMOUS_BYTES", MIB)
    stalled, good = await served.begun("/whole", MIB), await served.begun("/whole", 600_000)
    for _, writer in (stalled, good):
        writer.write(bytes(599_999))
    assert await is_closed(stalled[0])
    good[1].write(b"x")
    assert await status_of(*good) == 200


async def test_a_body_counts_for_as_long_as_its_connection_idles(served, monkeypatch):
    monkeypatch.setattr(connections, "ANONYMOUS_BYTES", MIB)
    clients = [await served.connect() for _ in range(2)]
    for reader, writer in clients:
        writer.write(b"POST /whole HTTP/1.1\r\nHost: x\r\nContent-Length: 600000\r\n\r\n" + bytes(600_000))
        await reader.readuntil(b"\r\n\r\n600000")
    assert await asyncio.wait_for(is_closed(clients[0][0]), PATIENCE)


async def test_a_connection_is_kept_for_many_bodies(served):
    reader, writer = await served.connect()
    for _ in range(10):
        writer.write(b"POST /whole HTTP/1.1\r\nHost: x\r\nContent-Length: 100000\r\n\r\n" + bytes(100_000))
        assert b"200 OK" in await reader.readuntil(b"\r\n\r\n100000")


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (LONG_HEAD, 431),
        (b"GET /healthz HTTP/1.1\r\nHost: x\r\nContent-Length: 1\r\n\r\n", 413),
        (b"POST /whole HTTP/1.1\r\nHost: x\r\nContent-Length: 8388609\r\n\r\n", 413),
        (b"POST /whole HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n900000\r\n" + bytes(9 * MIB), 413),
    ],
    ids=["headers", "a probe's body", "a declared body", "a chunked body"],
)
async def test_what_is_too_large_is_refused_before_its_end(served, monkeypatch, sent, status):
    monkeypatch.setattr(connections, "_PARSE_SECONDS", 0)
    reader, writer = await served.connect()
    writer.write(sent)
    assert await status_of(reader, writer) == status


async def test_an_unfinished_handshake_is_dropped(served, monkeypatch):
    monkeypatch.setattr(connections, "HANDSHAKE_SECONDS", 0.01)
    reader, writer = await asyncio.open_connection("127.0.0.1", served.port)
    assert await is_closed(reader)
    writer.close()


async def test_the_controllers_probes_have_the_same_limits(monkeypatch):
    monkeypatch.setattr(connections, "ANONYMOUS_CONNECTIONS", 2)
    monkeypatch.setattr(connections, "_PARSE_SECONDS", 0)
    async with probes([web.get("/healthz", whole)], "127.0.0.1:0", None) as url:
        port = int(url.rpartition(":")[2])
        oldest, wordy, good = [await asyncio.open_connection("127.0.0.1", port) for _ in range(3)]
        assert await is_closed(oldest[0])
        oldest[1].close()
        wordy[1].write(LONG_HEAD[: connections.HEAD_BYTES])
        good[1].write(PROBE)
        assert [await status_of(*each) for each in (wordy, good)] == [431, 200]
