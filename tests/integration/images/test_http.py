import asyncio
import gzip
import hashlib
import itertools
import logging
import socket
import struct
import traceback
import zlib

import pytest
from msgspec.structs import replace
from yarl import URL

from cdi_async.images import (
    ChecksumError,
    DnsError,
    FileTarget,
    HttpStatusError,
    NotADiskError,
    NoVersionError,
    SettingError,
    SourceError,
    TlsError,
    TransferError,
    VersionGoneError,
    import_image,
)
from cdi_async.images.remote import HttpSource, Login
from cdi_async.images.sources.client import Access, connect
from cdi_async.images.sources.download import Download
from tests.support.disks import MIB, converted, disk, imported
from tests.support.image_server import QUICK, File, answer, self_signed, serving
from tests.support.waiting import eventually

DATA, NEWER = disk(MIB), disk(MIB, seed=1)
MODIFIED = {"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}


def source(url, network=QUICK, **options):
    return HttpSource(url, network=network, **options)


async def test_a_bare_server_is_enough(tmp_path, out, server):
    image = converted(tmp_path, DATA, "qcow2").read_bytes()
    url = server.add("/disk", File(image, {"Content-Type": "text/html"}, ranges=False, length=False))
    assert await imported(source(url + "?sig=a%2Fb%2Bc"), out) == DATA
    (request,) = server.requests
    assert (request.method, request.raw_path) == ("GET", "/disk?sig=a%2Fb%2Bc")
    assert request.headers["Accept-Encoding"] == "identity"


@pytest.mark.parametrize("body", [DATA, gzip.compress(DATA, 1)], ids=["raw", "gzip"])
@pytest.mark.parametrize(("headers", "length"), [({"ETag": '"one"'}, True), (MODIFIED, True), ({"ETag": '"1"'}, False)])
async def test_a_download_resumes_as_long_as_it_advances(out, server, body, headers, length):
    url = server.add("/disk", file := File(body, headers, length=length, faults=[("cut", len(body) // 8)] * 6))
    assert await imported(source(url), out, checksum=f"sha256:{hashlib.sha256(body).hexdigest()}") == DATA
    assert ["Range" in request.headers for request in server.requests] == [False] + [True] * 6
    assert file.sent == len(body)


async def test_bytes_that_wait_for_a_slow_target_survive_a_break(server):
    url = server.add("/disk", file := File(DATA, faults=[("cut", 1000)]))
    async with connect(QUICK) as client:
        download = Download(client, URL(url), Access(URL(url)))
        async with download.open() as stream:
            await eventually(download._response.content.exception)
            assert b"".join([chunk async for chunk in stream.chunks]) == DATA
    assert file.sent == len(DATA)


async def test_a_stall_is_noticed_and_resumed(out, server):
    url = server.add("/disk", File(DATA, faults=[("stall", 600_000)]))
    assert await imported(source(url, replace(QUICK, stall_seconds=1, attempts=20)), out) == DATA
    assert "bytes=600000-" in [request.headers.get("Range") for request in server.requests]


async def test_a_server_may_be_silent_for_longer_before_its_headers(out, server):
    async def scanning(request):
        if not file.sent:
            await asyncio.sleep(1)  # Longer than a stall.
        return await file(request)

    file = File(DATA, faults=[("stall", 600_000)])
    url = server.add("/disk", scanning)
    assert await imported(source(url, replace(QUICK, stall_seconds=0.5, attempts=20)), out) == DATA
    assert sum("Range" not in request.headers for request in server.requests) == 1
    url = server.add("/never", lambda _: asyncio.Event().wait())
    with pytest.raises(SourceError, match="it does not answer"):
        await imported(source(url, replace(QUICK, first_byte_seconds=0.1)), out)
    assert sum(request.path == "/never" for request in server.requests) <= 1


async def test_a_cookie_goes_back_to_a_host_that_is_named_by_its_address(out, server):
    greeting = answer(302, Location="/disk", Set_Cookie="visited=1")
    url = server.add("/disk", lambda request: (File(DATA) if request.cookies.get("visited") else greeting)(request))
    assert await imported(source(url), out) == DATA


CHANGES = {
    "a new ETag": ({"ETag": '"one"'}, {"headers": {"ETag": '"two"'}}),
    "ranges are ignored": ({"ETag": '"one"'}, {"ranges": False}),
    "no validator": ({}, {}),
    "a weak ETag": ({"ETag": 'W/"one"'}, {}),
}


@pytest.mark.parametrize(("headers", "change"), CHANGES.values(), ids=CHANGES)
async def test_two_versions_are_never_joined(out, server, headers, change):
    file = File(DATA, headers, faults=[("cut", 600_000)])
    file.after_fault = lambda: vars(file).update(change, body=NEWER)
    assert await imported(source(server.add("/disk", file)), out) == NEWER


async def test_a_server_that_ignores_if_range_is_caught(out, server):
    old, new = File(DATA, faults=[("cut", 600_000)]), File(NEWER, {"ETag": '"two"', "X-Accepts": '"one"'})
    url = server.add("/disk", lambda request: (old if old.faults else new)(request))
    assert await imported(source(url), out) == NEWER


@pytest.mark.parametrize("ranges", [True, False])
async def test_a_download_that_never_advances_fails(out, server, ranges):
    url = server.add("/disk", File(DATA, ranges=ranges, faults=[("cut", 1000)] + [("cut", 0)] * 50))
    with pytest.raises(SourceError, match="Check the server") as failure:
        await imported(source(url), out)
    assert failure.value.retryable
    assert not list(out.iterdir())


async def test_a_dead_mirror_is_passed_over_and_the_good_one_kept(out, server, other_server):
    good = other_server.add("/good", File(DATA, faults=[("cut", 600_000)]))
    mirrors = itertools.cycle([other_server.url + "/dead", good])
    url = server.add("/disk", lambda request: answer(302, Location=next(mirrors))(request))
    assert await imported(source(url), out) == DATA
    assert [request.path for request in other_server.requests] == ["/dead", "/good", "/good"]


async def test_an_expired_link_is_renewed_through_the_redirect(out, server):
    file, links = File(DATA, faults=[("cut", 600_000)]), iter(["/first", "/second"])
    server.add("/first", lambda request: (file if file.faults else answer(403))(request))
    server.add("/second", file)
    url = server.add("/disk", lambda request: answer(307, Location=next(links))(request))
    assert await imported(source(url), out) == DATA
    assert file.sent == len(DATA)


async def test_credentials_follow_a_redirect_only_within_their_origin(out, server, other_server):
    server.add("/near", answer(302, Location=other_server.add("/far", File(DATA, faults=[("cut", 1000)]))))
    url = server.add("/disk", answer(301, Location="near"))
    options = {"login": Login("u\n", "p\n"), "headers": ("X-Open: 1", "Cookie: c"), "secret_headers": ("X-Key: k\n",)}
    assert await imported(source(url, **options), out) == DATA
    names = ("X-Open", "Authorization", "X-Key", "Cookie")
    assert [[each.headers.get(name) for name in names] for each in server.requests] == [
        ["1", "Basic dTpw", "k", "c"]
    ] * 2
    assert [[each.headers.get(name) for name in names] for each in other_server.requests] == [
        ["1", None, None, None]
    ] * 2


@pytest.mark.parametrize(("location", "cause"), [("/disk", "more than 10 times"), ("file:///disk", "not an http")])
async def test_bad_redirects_are_refused(out, server, location, cause):
    with pytest.raises(SourceError, match=cause):
        await imported(source(server.add("/disk", answer(302, Location=location))), out)


@pytest.mark.parametrize(("status", "requests"), [(404, 1), (401, 1), (204, 1), (503, 3)])
async def test_a_status_is_reported_without_secrets(out, server, caplog, status, requests):
    caplog.set_level(logging.DEBUG, "cdi_async")
    secret = "hunter2"
    url = server.add("/disk", answer(status)).replace("//", f"//user:{secret}@") + f"?sig={secret}"
    with pytest.raises(HttpStatusError, match=f"/disk answered HTTP {status}") as failure:
        await imported(source(url), out)
    assert (failure.value.status, len(server.requests)) == (status, requests)
    assert "Authorization" in server.requests[0].headers
    logged = [vars(record) for record in caplog.records if record.name.startswith("cdi_async")]
    assert secret not in "".join(traceback.format_exception(failure.value)) + str(logged)


async def test_a_closed_port_and_an_unknown_name_are_told_apart(out, monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(TransferError, match="connection refused"):
            await imported(source(f"http://127.0.0.1:{unused.getsockname()[1]}/disk"), out)

    def unknown(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    with pytest.raises(DnsError, match=r"images\.invalid"):
        await imported(source("http://images.invalid/disk"), out)


async def test_an_own_ca_is_trusted_only_when_given(tmp_path, out):
    context, pem = self_signed(tmp_path)
    (authorities := tmp_path / "authorities").mkdir()
    (authorities / "any name").write_bytes(b"\xef\xbb\xbf# Ours\r\n" + pem.replace(b"\n", b"\r\n"))
    (authorities / "notes").write_text("no certificate")
    async with serving(context) as server:
        url = server.add("/disk", DATA)
        with pytest.raises(TlsError, match="not trusted"):
            await imported(source(url), out)
        with pytest.raises(SettingError, match="no PEM certificate"):
            await imported(source(url, replace(QUICK, ca_paths=(authorities / "notes",))), out)
        assert await imported(source(url, replace(QUICK, ca_paths=(authorities,))), out) == DATA
        assert await imported(source(url, replace(QUICK, insecure=True)), out) == DATA


async def test_http_goes_through_the_proxy_unless_exempt(out, server, other_server):
    url = server.add("/disk", DATA)
    other_server.add("/disk", NEWER)
    variables = {"http_proxy": f"http://u:p@{other_server.host}"}
    assert await imported(source(url, replace(QUICK, proxy_variables=variables)), out) == NEWER
    assert other_server.requests[0].headers["Proxy-Authorization"] == "Basic dTpw"
    variables["NO_PROXY"] = "127.0.0.0/8"
    assert await imported(source(url, replace(QUICK, proxy_variables=variables)), out) == DATA


async def test_https_is_tunnelled_through_the_proxy(tmp_path, out):
    context, _ = self_signed(tmp_path)
    asked = []

    async def relay(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def tunnel(reader, writer):
        asked.append(await reader.readuntil(b"\r\n\r\n"))
        far_reader, far_writer = await asyncio.open_connection(*server.host.split(":"))
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(relay(reader, far_writer), relay(far_reader, writer), return_exceptions=True)

    async with serving(context) as server:
        proxy = await asyncio.start_server(tunnel, "127.0.0.1", 0)
        variables = {"HTTPS_PROXY": f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}"}
        network = replace(QUICK, proxy_variables=variables, ca_paths=(tmp_path / "certificate.pem",))
        assert await imported(source(server.add("/disk", DATA), network, login=Login("u", "p")), out) == DATA
        proxy.close()
    assert asked[0].startswith(f"CONNECT {server.host} ".encode())
    assert b"\r\nUser-Agent: cdi-golang-importer cdi-async/" in asked[0]
    assert b"dTpw" not in asked[0]


@pytest.mark.parametrize(
    ("before", "after"), [({"ETag": '"1"'}, {"ETag": '"2"'}), (MODIFIED, {"Last-Modified": "later"})]
)
@pytest.mark.parametrize("head_status", [None, 403, 405])
async def test_a_version_pins_an_import(out, server, before, after, head_status):
    file = File(DATA, before)
    url = server.add("/disk", lambda r: (answer(head_status) if head_status and r.method == "HEAD" else file)(r))
    version = await source(url).version()
    assert version.digest == "sha256:" + hashlib.sha256(f"{url}\n{version.validator}".encode()).hexdigest()
    assert await imported(source(url, pin=version.validator), out) == DATA
    assert {"If-Match", "If-Unmodified-Since"} & set(server.requests[-1].headers)
    file.headers = after
    assert (await source(url).version()).digest != version.digest
    with pytest.raises(VersionGoneError):
        await imported(source(url, pin=version.validator), out)


async def test_checksums_outrank_headers_as_a_version(server):
    url, digits = server.add("/my disk.img", File(DATA, {"ETag": 'W/"weak"'})), "a" * 64
    listing = server.add("/SHA256SUMS", f"\ufeff{digits} *my disk.img\r\n".encode())
    version = await source(url).version(checksum_url=listing, checksum="md5:" + "b" * 32)
    assert version.digest == version.checksum == f"sha256:{digits}"
    fixed = await source(url).version(checksum="md5:" + "b" * 32)
    assert (fixed.digest[:7], fixed.checksum) == ("sha256:", "md5:" + "b" * 32)
    with pytest.raises(NoVersionError):
        await source(url).version()
    with pytest.raises(NoVersionError):
        await source(server.url + "/other.img").version(checksum_url=listing)


@pytest.mark.parametrize("ending", ["close", "reset"])
async def test_a_body_that_ends_with_its_connection_is_whole_only_after_a_clean_close(server, ending):
    has_begun = asyncio.Event()

    async def unframed(request):
        if "Range" in request.headers:
            return await File(DATA)(request)
        request.transport.write(b'HTTP/1.0 200 OK\r\nETag: "one"\r\n\r\n' + DATA[:1000])
        await has_begun.wait()
        if ending == "reset":
            linger = struct.pack("ii", 1, 0)
            request.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        request.transport.abort()
        return await asyncio.Event().wait()

    received = b""
    async with source(server.add("/disk", unframed)).open() as (stream,):
        async for chunk in stream.chunks:
            received += chunk
            has_begun.set()
    assert len(received) == (len(DATA) if ending == "reset" else 1000)
    assert DATA.startswith(received)


async def test_a_given_host_header_does_not_reach_a_mirror_on_resuming(out, server, other_server):
    mirror = other_server.add("/disk", File(DATA, faults=[("cut", 1000)])).replace("127.0.0.1", "localhost")
    url = server.add("/disk", answer(302, Location=mirror))
    assert await imported(source(url, headers=("Host: images.test",)), out) == DATA
    assert [request.host for request in server.requests] == ["images.test"]
    assert [request.url.host for request in other_server.requests] == ["localhost"] * 2


ENCODINGS = [
    ("gzip", gzip.compress),
    ("X-GZIP, aws-chunked", gzip.compress),
    ("deflate", zlib.compress),
    ("deflate", lambda data: zlib.compress(data, wbits=-15)),
    ("deflate, gzip", lambda data: gzip.compress(zlib.compress(data))),
    ("gzip", bytes),  # Claimed, but not applied.
    ("UTF-8", bytes),
]


@pytest.mark.parametrize(("encoding", "encode"), ENCODINGS)
async def test_a_content_encoding_is_undone_and_either_checksum_will_do(out, server, encoding, encode):
    file = gzip.compress(data := disk(MIB // 8))
    body = encode(file) if encode is not bytes else (file := data)
    url = server.add("/disk", File(body, {"Content-Encoding": encoding, "ETag": '"1"'}, faults=[("cut", 1000)]))
    for content in (file, body):
        assert await imported(source(url), out, checksum=f"md5:{hashlib.md5(content).hexdigest()}") == data
    with pytest.raises(ChecksumError, match=hashlib.md5(file).hexdigest()):
        await imported(source(url), out, checksum="md5:" + "0" * 32)
    await import_image(source(url), FileTarget(out / "as-is", verbatim=True))
    assert (out / "as-is").read_bytes() == file


async def test_an_unknown_content_encoding_is_refused(out, server):
    with pytest.raises(SourceError, match="Content-Encoding 'br'"):
        await imported(source(server.add("/disk", File(DATA, {"Content-Encoding": "br"}))), out)


async def test_an_error_with_status_200_is_shown_without_our_secrets(out, server):
    url = server.add("/disk", b"Neither hunter2 nor swordfish is valid")
    with pytest.raises(NotADiskError, match=r"'Neither \.\.\. nor \.\.\. is valid'"):
        await imported(source(f"{url}?a=hunter2", secret_headers=("X-Pass: swordfish",)), out)
