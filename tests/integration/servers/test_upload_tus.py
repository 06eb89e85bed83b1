"""Resumable uploads through the proxy, and what every route shares with them: displacement and annotations."""

import asyncio
import base64
import gzip
import io
import random
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime

import pytest
from aiohttp import web
from tusclient.client import TusClient

from cdi_async.api import names
from cdi_async.api.storage import Claim
from cdi_async.protocol.routes import CHECKSUM_HEADER
from cdi_async.workers import upload, upload_attempts, upload_stream
from cdi_async.workers.upload_tus import TusRoutes
from tests.support.disks import converted
from tests.support.link import link_to
from tests.support.uploads import MIB, Uploads, begin, receiving, sha256, status_of
from tests.support.waiting import eventually

DISK = random.Random(4).randbytes(3 * MIB)
GROWN = DISK.ljust(8 * MIB, b"\0")
ROUTE = "/v1beta1/upload-resumable"
BYTES = "application/offset+octet-stream"


class Tus:
    """Single requests of the protocol. Each has a new token."""

    def __init__(self, uploads):
        self.uploads = uploads

    async def ask(self, method, path=ROUTE, data=None, claim="disk", **headers):
        headers = {"Tus-Resumable": "1.0.0", **{name.replace("_", "-"): str(value) for name, value in headers.items()}}
        headers["Authorization"] = f"Bearer {self.uploads.token(claim)}"
        body = data and io.BytesIO(data)
        async with self.uploads.http.request(method, self.uploads.url + path, data=body, headers=headers) as answer:
            answer.said = await answer.text()
            return answer

    async def create(self, length=None, **headers):
        answer = await self.ask("POST", Upload_Length=length or len(DISK), **headers)
        assert answer.status == 201, answer.said
        return answer.headers["Location"]

    async def patch(self, path, offset, data, **more):
        return await self.ask("PATCH", path, data, Upload_Offset=offset, **{"Content_Type": BYTES, **more})

    async def offset(self, path):
        return int((await self.ask("HEAD", path)).headers["Upload-Offset"])

    async def half_sent(self, path, pod):
        """A request that has sent the first MiB, and stays open."""
        uploads, more = self.uploads, f"Tus-Resumable: 1.0.0\r\nUpload-Offset: 0\r\nContent-Type: {BYTES}\r\n"
        method = "PATCH" if path.startswith(ROUTE) else "POST"
        stream = await begin(
            uploads.port, uploads.public.trust(), path, len(DISK), uploads.token(), method=method, more=more
        )
        stream[1].write(DISK[:MIB])
        await receiving(pod, MIB)
        return stream


@pytest.fixture
async def uploads(kube, tmp_path):
    async with Uploads(kube, tmp_path) as uploads:
        yield uploads


@pytest.fixture
def tus(uploads):
    return Tus(uploads)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(upload_attempts, "SILENCE_SECONDS", 0.05)


@pytest.mark.parametrize(("driver", "spool_limit"), [("raw", 0), ("qcow2", 0), ("vmdk", 8 * MIB)])
async def test_tuspy_goes_on_after_cuts_with_no_more_spool_than_usual(
    uploads, tmp_path, monkeypatch, driver, spool_limit
):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(uploads.public.bundle))
    monkeypatch.setenv("NO_PROXY", "localhost")
    image = gzip.compress(DISK if driver == "raw" else converted(tmp_path, DISK, driver).read_bytes(), 0)
    async with uploads.pod(spool_limit=spool_limit) as pod, link_to(uploads.port) as link:
        link.faults = {MIB: link.reset, 2 * MIB: link.reset}
        client = TusClient(
            link.server.replace("127.0.0.1", "localhost") + ROUTE, {"Authorization": f"Bearer {uploads.token()}"}
        )
        sender = client.uploader(file_stream=io.BytesIO(image), retries=5, retry_delay=0, metadata={"filename": "é"})
        await asyncio.to_thread(sender.upload)
        outcome = await pod.outcome()
    assert uploads.disk().read_bytes() == GROWN
    assert (link.faults, outcome.receipt.digest, outcome.transferred_bytes) == ({}, sha256(image), len(image))


async def test_an_upload_is_created_described_and_finished_as_the_protocol_says(uploads, tus):
    metadata = f"filename {base64.b64encode(b'disk.img').decode()},flag"
    async with uploads.pod() as pod:
        path = await tus.create(Upload_Metadata=metadata)
        answer = await tus.patch(path, 0, DISK[:1000])
        assert (answer.status, answer.headers["Upload-Offset"]) == (204, "1000")
        left = parsedate_to_datetime(answer.headers["Upload-Expires"]) - datetime.now(UTC)
        assert timedelta(hours=5) < left <= timedelta(hours=6)
        answer = await tus.ask("HEAD", path)
        shown = ("Upload-Offset", "Upload-Length", "Upload-Metadata", "Cache-Control", "Tus-Resumable")
        assert [answer.headers[name] for name in shown] == ["1000", str(len(DISK)), metadata, "no-store", "1.0.0"]
        rest = {"Upload_Offset": 1000, "Content_Type": BYTES, "X_HTTP_Method_Override": "PATCH"}
        assert (await tus.ask("POST", path, DISK[1000:], **rest)).status == 204
        await pod.outcome()
    assert uploads.disk().read_bytes() == GROWN


async def test_a_wrong_request_is_refused_and_harms_no_upload(uploads, tus):
    async with uploads.pod() as pod, uploads.pod("other"):
        path = await tus.create()
        await tus.patch(path, 0, DISK[:10])
        for request, status, words in (
            (tus.patch(path, 9, b"x"), 409, "at offset 10"),
            (tus.patch(path, -1, b"x"), 400, "number of bytes"),
            (tus.patch(path, 10, b"x", Content_Type="text/plain"), 415, BYTES),
            (tus.patch(path, 10, b"x", Tus_Resumable="0.2.2"), 412, "1.0.0"),
            (tus.patch(path, 10, b"x", Upload_Length=11), 400, "cannot be changed"),
            (tus.patch(path, 10, b"x", claim="other"), 404, "no such upload"),
            (tus.ask("DELETE", path, claim="other"), 404, "no such upload"),
            (tus.patch(f"{ROUTE}/0123", 10, b"x"), 404, "no such upload"),
            (tus.patch(ROUTE, 10, b"x"), 405, "POST"),
            (tus.ask("POST"), 400, "Upload-Length"),
            (tus.ask("POST", Upload_Length=0), 400, "empty"),
            (tus.ask("POST", Upload_Length=1, Upload_Metadata="a !"), 400, "base64"),
            (tus.ask("POST", Upload_Length=1, Upload_Metadata="checksum eA=="), 400, "not a checksum"),
        ):
            answer = await request
            assert (answer.status, words in answer.said) == (status, True), answer.said
        async with uploads.http.head(uploads.url + path) as answer:
            assert (answer.status, "Upload-Offset" in answer.headers) == (400, False)
        await tus.patch(path, 10, DISK[10:])
        await pod.outcome()
    assert uploads.disk().read_bytes() == GROWN


@pytest.mark.parametrize(
    ("image", "words"),
    [(gzip.compress(DISK, 0)[: len(DISK)], "truncated"), (DISK + b"x", "More bytes came than")],
    ids=["damaged", "too long"],
)
async def test_a_bad_image_never_looks_finished(uploads, tus, image, words):
    async with uploads.pod():
        path = await tus.create()
        answer = await tus.patch(path, 0, image)
        assert (answer.status, words in answer.said) == (400, True), answer.said
        assert (await tus.ask("HEAD", path)).status == 410
        assert not uploads.disk().exists()


async def test_an_upload_that_is_cancelled_or_expires_leaves_nothing_and_says_so(uploads, tus, monkeypatch, caplog):
    async with uploads.pod():
        cancelled = await tus.create()
        await tus.patch(cancelled, 0, DISK[:MIB])
        assert (await tus.ask("DELETE", cancelled)).status == 204
        assert not list(uploads.disk().parent.iterdir())

        monkeypatch.setattr(upload_stream, "AWAY_SECONDS", 0)
        monkeypatch.setattr(upload_stream, "EXPIRY_SECONDS", 0.05)
        expired = await tus.create()
        await eventually(lambda: "The upload failed: The upload expired" in caplog.text)
        assert "The upload failed: its sender left after 0 bytes, and may continue it until" in caplog.text
        for path, words in ((cancelled, "cancelled"), (expired, "expired")):
            answer = await tus.patch(path, 0, DISK)
            assert (answer.status, words in answer.said) == (410, True), answer.said
        assert not list(uploads.disk().parent.iterdir())


async def test_a_silent_request_gives_way_to_its_own_continuation(uploads, tus, impatient):
    async with uploads.pod() as pod:
        path = await tus.create()
        _, silent = await tus.half_sent(path, pod)
        assert await tus.offset(path) == MIB
        silent.write(b"\xff" * 1000)  # The link is back, too late.
        assert (await tus.patch(path, MIB, DISK[MIB:])).status == 204
        silent.close()
        await pod.outcome()
    assert uploads.disk().read_bytes() == GROWN


@pytest.mark.parametrize(("first", "second"), [("upload", "upload"), ("upload-async", "tus"), ("tus", "upload")])
async def test_a_silent_upload_gives_way_to_another(uploads, tus, impatient, first, second):
    async with uploads.pod() as pod:
        silent = await tus.half_sent(await tus.create() if first == "tus" else f"/v1beta1/{first}", pod)
        if second == "tus":
            assert (await tus.patch(await tus.create(4), 0, b"\0new")).status == 204
        else:
            assert await uploads.send(b"\0new") == (200, "")
        await status_of(*silent)
        await pod.outcome()
    assert uploads.disk().read_bytes() == b"\0new".ljust(8 * MIB, b"\0")


async def test_a_sender_that_is_not_silent_keeps_its_place(uploads, tus, monkeypatch):
    monkeypatch.setattr(upload_attempts, "WAIT_SECONDS", 0.05)
    monkeypatch.setattr(upload_attempts, "SILENCE_SECONDS", 60)
    async with uploads.pod() as pod:
        path = await tus.create()
        running = await tus.half_sent(path, pod)
        assert (await tus.patch(path, MIB, b"x")).status == 423
        assert (await uploads.send(b"x"))[0] == (await tus.ask("POST", Upload_Length=1)).status == 503
        running[1].write(DISK[MIB:])
        assert await status_of(*running) == 204
        await pod.outcome()
    assert uploads.disk().read_bytes() == GROWN


async def test_a_checksum_annotation_reaches_a_pod_that_is_running(uploads, tus, kube):
    async with uploads.pod():
        unchecked = await tus.create()
        await kube.annotate(Claim, "disk", {names.IMPORT_CHECKSUM: "sha256:é"})
        assert "annotation" in (await tus.patch(unchecked, 0, DISK)).said
        await kube.annotate(Claim, "disk", {names.IMPORT_CHECKSUM: f" {sha256(DISK).upper()}\n"})
        answer = await tus.patch(unchecked, 0, DISK)
        assert (answer.status, "was changed" in answer.said) == (410, True)

        other = base64.b64encode(sha256(b"x").encode()).decode()
        assert "Leave out one" in (await tus.ask("POST", Upload_Length=1, Upload_Metadata=f"checksum {other}")).said
        assert "checksum mismatch" in (await tus.patch(await tus.create(1), 0, b"x")).said
        status, text = await uploads.send(b"x", route="/v1beta1/upload-async", headers={CHECKSUM_HEADER: sha256(b"x")})
        assert (status, "checksum mismatch" in text, uploads.disk().exists()) == (500, True, False)
        assert await uploads.send(io.BytesIO(DISK)) == (200, "")


async def test_a_pod_of_an_earlier_release_gets_nothing_that_it_would_ignore(uploads, tus, kube, monkeypatch):
    monkeypatch.setattr(upload, "RESUMABLE_ROUTES", ())
    async with uploads.pod():
        answer = await tus.ask("POST", Upload_Length=1)
        assert (answer.status, "Delete that pod" in answer.said) == (501, True)
        await kube.annotate(Claim, "disk", {names.IMPORT_CHECKSUM: sha256(b"y")})
        status, text = await uploads.send(b"x")
        assert (status, "would ignore" in text) == (503, True)


async def test_a_pod_cannot_send_a_client_elsewhere(uploads, tus, monkeypatch):
    async def answer(*_):
        headers = {"Location": f"https://localhost:1{ROUTE}/0", "Set-Cookie": "a=b", "Upload-Offset": "0"}
        return web.Response(status=201, headers=headers)

    monkeypatch.setattr(TusRoutes, "handle", answer)
    async with uploads.pod():
        headers = (await tus.ask("POST")).headers
    assert [name in headers for name in ("Location", "Set-Cookie", "Upload-Offset")] == [False, False, True]


async def test_browsers_may_ask_without_a_token_and_read_the_answers(uploads):
    asking = {"Access-Control-Request-Method": "PATCH", "Access-Control-Request-Headers": "authorization,upload-offset"}
    async with uploads.http.options(f"{uploads.url}{ROUTE}/0123", headers=asking) as answer:
        allowed = [answer.headers[f"Access-Control-Allow-{each}"] for each in ("Origin", "Methods", "Headers")]
        assert allowed == ["*", *asking.values()]
    async with uploads.http.options(uploads.url + ROUTE) as answer:
        assert (answer.status, answer.headers["Tus-Version"]) == (204, "1.0.0")
        assert {"creation", "termination"} <= set(answer.headers["Tus-Extension"].split(","))
        exposed = set(answer.headers["Access-Control-Expose-Headers"].split(", "))
        assert {"Location", "Upload-Offset", "Upload-Length", "Tus-Resumable"} <= exposed
