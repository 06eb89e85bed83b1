"""Downloads by parallel ranges. A script stands in for the tuner, so that nothing depends on the machine's speed."""

import asyncio
import gzip
import hashlib
import random
import re

import pytest
from aiohttp import web
from msgspec.structs import replace

from cdi_async.images import HttpStatusError
from cdi_async.images.errors import RestartError
from cdi_async.images.remote import GcsSource, HttpSource, Login, RegistrySource, S3Source
from cdi_async.images.sources import download, read_ahead, reserve
from tests.support.disks import MIB, imported, tar
from tests.support.image_server import QUICK, File, answer
from tests.support.registry import blob_path, push
from tests.support.waiting import eventually

DATA, NEWER = (random.Random(seed).randbytes(6 * MIB + 512) for seed in range(2))
NETWORK = replace(QUICK, connections=8)
WINDOW = 2 * MIB
DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


class Script:
    """Asks for four connections from the first byte, and for one after a refusal."""

    def __init__(self):
        self.connections, self.refusals, self.most = 4, 0, None

    def start(self, most, _):
        self.most, self.connections = most, min(most, self.connections)
        return self

    def observe(self, *_, **__):
        pass

    def refused(self, _):
        self.connections, self.refusals = 1, self.refusals + 1


@pytest.fixture(autouse=True)
def tuner(monkeypatch):
    script = Script()
    monkeypatch.setattr(read_ahead, "Tuner", script.start)
    for module in (read_ahead, download):
        monkeypatch.setattr(module, "WINDOW", WINDOW)
    return script


@pytest.fixture
def head_start(monkeypatch):
    """The stream goes on only once the ranges in the window have arrived or failed, so that they always take over."""
    aheads, create, stream = [], download.ReadAhead, download.Download._stream

    async def patient(self, position):
        async for chunk in stream(self, position):
            yield chunk
            while any(each.request for ahead in aheads for each in ahead._ranges):  # noqa: ASYNC110
                await asyncio.sleep(0.001)

    monkeypatch.setattr(download, "ReadAhead", lambda *arguments: aheads.append(create(*arguments)) or aheads[-1])
    monkeypatch.setattr(download.Download, "_stream", patient)


def split(whole, ranges):
    """A handler that gives requests with a Range to `ranges`."""
    return lambda request: (ranges if "Range" in request.headers else whole)(request)


def only_start(body, **options):
    """A stream that stalls early, so that only ranges can bring the rest."""
    return File(body, faults=[("stall", MIB)], **options)


def asked(server):
    """The first and last byte of each range so far. The last is None if the range is open."""
    found = (re.fullmatch(r"bytes=(\d+)-(\d*)", each.headers.get("Range", "")) for each in server.requests)
    return [(int(each[1]), int(each[2]) if each[2] else None) for each in found if each]


async def read(url, *, at=3 * MIB, then=None, network=NETWORK):
    """Download, and call `then` with the position once `at` bytes have come."""
    received = bytearray()
    async with HttpSource(url, network=network).open() as (stream,):
        async for chunk in stream.chunks:
            received += chunk
            if then and len(received) >= at:
                if asyncio.iscoroutine(result := then(len(received))):
                    await result
                then = None
    return hashlib.sha256(received).hexdigest()


WHOLE = hashlib.sha256(DATA).hexdigest()
SOURCES = {
    "http": lambda url: HttpSource(url, Login("u", "p"), network=NETWORK),
    "s3": lambda url: S3Source(url, Login("u", "p"), network=NETWORK),
    "gcs": lambda url: GcsSource(url, network=NETWORK),
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
async def test_ranges_lie_beneath_the_decompressor_and_the_checksum(out, server, head_start, source):
    body = gzip.compress(DATA, 0)
    url = server.add("/bucket/disk", split(only_start(body), ranges := File(body)))
    assert await imported(source(url), out, checksum=f"sha256:{hashlib.sha256(body).hexdigest()}") == DATA
    assert ranges.sent < len(body)
    assert all(last for _, last in asked(server))
    assert len({"Authorization" in request.headers for request in server.requests}) == 1
    assert len({id(request.protocol) for request in server.requests}) <= 5  # Connections are used again.


async def test_a_layers_digest_stands_in_for_a_validator(out, server, head_start):
    push(server, layer := tar(("disk/a.img", DATA)))
    server.add(blob_path(layer), split(only_start(layer, headers={}), File(layer, {})))
    source = RegistrySource(f"docker://{server.host}/os", insecure_registries=(server.host,), network=NETWORK)
    assert await imported(source, out) == DATA
    assert all(last for _, last in asked(server))


@pytest.mark.parametrize(("allowed", "ranges"), [(1, None), (2, 2), (3, 2), (8, 7)])
async def test_the_stream_counts_towards_the_cap(server, tuner, allowed, ranges):
    assert await read(server.add("/disk", DATA), network=replace(QUICK, connections=allowed)) == WHOLE
    assert tuner.most == ranges


async def test_nothing_is_requested_past_the_window_while_the_reader_waits(server, head_start):
    async def wait(position):
        await eventually(lambda: max(last for _, last in asked(server)) >= position + WINDOW * 3 // 5)
        assert max(last for _, last in asked(server)) < position + WINDOW

    assert await read(server.add("/disk", DATA), at=MIB, then=wait) == WHOLE


async def test_ranges_run_at_once_and_may_end_in_any_order(server, head_start):
    waiting, file = [], File(DATA)

    async def backwards(request):
        if len(waiting) < 3:
            waiting.append(turn := asyncio.Event())
            if len(waiting) < 3:
                await turn.wait()
            response = await file(request)
            if index := waiting.index(turn):
                waiting[index - 1].set()
            return response
        return await file(request)

    assert await read(server.add("/disk", split(only_start(DATA), backwards))) == WHOLE


async def shifted(request):
    headers = {"ETag": '"one"', "Content-Range": f"bytes 0-99/{len(DATA)}"}
    return web.Response(status=206, body=DATA[:100], headers=headers)


async def nameless(request):
    return await File(NEWER, {"X-Accepts": '"one"'})(request)


UNHELPFUL = {
    "a link that is good for one request": answer(403),
    "a limit on connections": answer(429, Retry_After="60"),
    "an overloaded server": answer(503),
    "ranges are refused": answer(416),
    "ranges are ignored": File(DATA, ranges=False),
    "another range is sent": shifted,
    "ranges have no body": File(DATA, faults=[("cut", 0)] * 100),
    "another version": File(NEWER, {"ETag": '"two"'}),
    "another version, and If-Range is ignored": File(NEWER, {"ETag": '"two"', "X-Accepts": '"one"'}),
    "another length": File(NEWER + b"more"),
    "a version without a name": nameless,
}


@pytest.mark.parametrize("ranges", UNHELPFUL.values(), ids=UNHELPFUL)
async def test_the_stream_goes_on_when_the_first_ranges_fail(server, head_start, tuner, ranges):
    assert await read(server.add("/disk", split(stream := File(DATA), ranges))) == WHOLE
    assert (stream.sent, tuner.refusals) == (len(DATA), 1)
    assert len(asked(server)) <= 3


@pytest.mark.parametrize("ranges", UNHELPFUL.values(), ids=UNHELPFUL)
@pytest.mark.parametrize("at", [MIB, 3 * MIB])
async def test_the_stream_takes_over_again_when_later_ranges_fail(server, head_start, tuner, monkeypatch, ranges, at):
    monkeypatch.setattr("cdi_async.images.sources.client._LONGEST_PAUSE", 0)
    url = server.add("/disk", DATA)
    assert await read(url, at=at, then=lambda _: server.add("/disk", ranges)) == WHOLE
    assert tuner.refusals == 1


async def test_ranges_that_are_never_answered_hold_nothing_up(server):
    url = server.add("/disk", split(File(DATA), lambda _: asyncio.Event().wait()))
    assert await read(url, at=MIB, then=lambda _: eventually(lambda: asked(server))) == WHOLE


@pytest.mark.parametrize(
    "headers",
    [{}, {"ETag": 'W/"one"'}, {"Last-Modified": DATE, "Date": DATE}, {"ETag": '"one"', "Accept-Ranges": "none"}],
)
async def test_a_file_without_a_sure_version_or_ranges_comes_in_one_request(server, head_start, headers):
    assert await read(server.add("/disk", File(DATA, headers))) == WHOLE
    assert len(server.requests) == 1


async def test_an_earlier_date_is_a_version(server, head_start):
    headers = {"Last-Modified": DATE}
    assert await read(server.add("/disk", split(only_start(DATA, headers=headers), File(DATA, headers)))) == WHOLE


async def test_a_range_that_is_cut_is_resumed(server, head_start, tuner):
    ranges = File(DATA, faults=[("cut", 100_001)] * 3)
    assert await read(server.add("/disk", split(only_start(DATA), ranges))) == WHOLE
    assert not tuner.refusals
    assert ranges.sent < len(DATA)


@pytest.mark.parametrize("size", [300_000, len(DATA)], ids=["less", "more"])
async def test_a_server_may_send_another_amount_than_was_asked_for(server, head_start, tuner, size):
    async def wilful(request):
        body = DATA[(start := request.http_range.start) : start + size]
        headers = {"ETag": '"one"', "Content-Range": f"bytes {start}-{start + len(body) - 1}/{len(DATA)}"}
        return web.Response(status=206, body=body, headers=headers)

    assert await read(server.add("/disk", split(only_start(DATA), wilful))) == WHOLE
    assert not tuner.refusals


async def test_a_redirect_renews_links_that_are_good_for_one_request(server, head_start, tuner):
    async def redirect(request):
        path = f"/link-{len(server.requests)}"
        file = File(DATA) if "Range" in request.headers else only_start(DATA)
        server.add(path, lambda once: server.add(path, answer(403)) and file(once))
        return await answer(302, Location=path)(request)

    assert await read(server.add("/disk", redirect)) == WHOLE
    assert not tuner.refusals


async def test_the_number_of_connections_may_change_at_any_point(server, head_start, tuner):
    rng = random.Random(0)
    tuner.observe = lambda *_, **__: rng.random() < 0.15 and setattr(tuner, "connections", rng.choice([1, 2, 4, 7]))
    url = server.add("/disk", DATA)
    assert [await read(url) for _ in range(5)] == [WHOLE] * 5


async def test_a_stream_that_is_far_behind_is_replaced(server, head_start, tuner):
    url = server.add("/disk", split(only_start(DATA), File(DATA)))
    assert await read(url, at=4 * MIB, then=lambda _: setattr(tuner, "connections", 1)) == WHOLE
    assert [last for _, last in asked(server)].count(None) == 1


@pytest.mark.parametrize("cut", [1000, MIB], ids=["before the ranges take over", "after"])
async def test_a_stream_that_was_cut_is_resumed(server, head_start, tuner, cut):
    url = server.add("/disk", split(File(DATA, faults=[("cut", cut)]), File(DATA)))
    assert await read(url, at=2 * MIB, then=lambda _: setattr(tuner, "connections", 1)) == WHOLE


@pytest.mark.parametrize(
    ("after", "error"), [(File(NEWER, {"ETag": '"two"'}), RestartError), (answer(403), HttpStatusError)]
)
async def test_without_the_first_stream_or_ranges_nothing_is_made_up(server, head_start, after, error):
    stream, ranges = File(DATA, faults=[("cut", 200_000)] * 50), File(DATA)
    url = server.add("/disk", lambda request: (ranges if request.http_range.stop else stream)(request))
    with pytest.raises(error):
        await read(url, then=lambda _: server.add("/disk", after))


async def test_the_first_stream_is_kept_alive_behind_the_ranges(server, head_start, monkeypatch):
    reserves, create = [], download.Reserve
    monkeypatch.setattr(reserve, "_KEEP_ALIVE_SECONDS", 0.001)
    monkeypatch.setattr(download, "Reserve", lambda *arguments: reserves.append(create(*arguments)) or reserves[-1])

    async def expire(_):
        await eventually(lambda: reserves[0].lag == 0)
        server.add("/disk", answer(403))

    assert await read(server.add("/disk", DATA), at=2 * MIB, then=expire) == WHOLE
