import asyncio
import gzip
import io
import random
import re
import ssl
import tarfile
from datetime import UTC, datetime, timedelta

import aiohttp
import anyio
import pytest

from cdi_async.api import names
from cdi_async.api.cdiconfig import CDIConfig
from cdi_async.pki import tokens
from cdi_async.protocol.outcomes import Result
from cdi_async.servers import upload_pods, upload_proxy
from tests.support.disks import converted
from tests.support.program import CDI_ASYNC, started
from tests.support.uploads import MIB, Signer, Uploads, begin, receiving, request_token, signing_key, status_of
from tests.support.waiting import eventually

DISK = random.Random(2).randbytes(5 * MIB)
GROWN = DISK.ljust(8 * MIB, b"\0")


@pytest.fixture
async def uploads(kube, tmp_path):
    async with Uploads(kube, tmp_path) as uploads:
        yield uploads


async def in_pieces(data):
    for start in range(0, len(data), 100_000):
        yield data[start : start + 100_000]


def as_form(data):
    form = aiohttp.FormData({"note": "first"})
    form.add_field("file", io.BytesIO(data), filename="disk.img")
    return form


@pytest.mark.parametrize(
    ("route", "body", "options"),
    [
        ("/v1beta1/upload", io.BytesIO, {"headers": {"Content-Type": "application/x-www-form-urlencoded"}}),
        ("/v1alpha1/upload-async", in_pieces, {"expect100": True}),
        ("/v1beta1/upload-form", as_form, {}),
        ("/v1beta1/upload-form-async", as_form, {}),
    ],
)
async def test_every_route_gets_the_bytes_onto_the_volume(uploads, route, body, options):
    name = "a.long-name" * 8
    async with uploads.pod(name) as pod:
        assert await uploads.send(body(DISK), name, route=route, **options) == (200, "")
        assert (await pod.outcome()).result is Result.COMPLETE
    assert uploads.disk(name).read_bytes() == GROWN


async def test_a_qcow2_needs_no_scratch(uploads, tmp_path):
    image = converted(tmp_path, DISK, "qcow2").read_bytes()
    async with uploads.pod(spool_limit=0):
        assert await uploads.send(None, route="/v1beta1/upload-async", method="HEAD") == (200, "")
        assert await uploads.send(io.BytesIO(gzip.compress(image, 0))) == (200, "")
    assert uploads.disk().read_bytes() == GROWN


async def test_an_archive_claim_turns_every_route_into_the_archive_route(uploads, tmp_path):
    (tmp_path / "hello").write_text("world")
    with tarfile.open(tmp_path / "tar", "w:gz") as archive:
        archive.add(tmp_path / "hello", "in/hello")
    async with uploads.pod(archive=True):
        assert (await uploads.send(None, route="/v1beta1/upload-async", method="HEAD"))[0] == 404
        assert (await uploads.send(b"x", route="/v1beta1/upload-archive"))[0] == 404
        assert await uploads.send((tmp_path / "tar").read_bytes()) == (200, "")
    assert (uploads.disk().parent / "in/hello").read_text() == "world"


async def test_only_a_good_upload_token_gets_through(uploads):
    def signed(grant):
        return tokens.sign(grant, signing_key(), datetime.now(UTC))

    here = uploads.kube.namespace
    clone = tokens.Grant.clone(tokens.CLAIMS, here, "disk", target_namespace=here, target_name="disk")
    snapshot = tokens.Grant(operation="Upload", namespace=here, name="disk", resource=tokens.SNAPSHOTS)
    head, _, signature = uploads.token("other").split(".")
    async with uploads.pod():
        for authorization, status in (
            ("", 400),
            (f"Basic {uploads.token()}", 400),
            (f"Bearer {head}.{uploads.token().split('.')[1]}.{signature}", 401),
            (f"Bearer {signed(clone)}", 400),
            (f"Bearer {signed(snapshot)}", 400),
            (f"Bearer {uploads.token('')}", 400),
        ):
            assert await uploads.send(b"x", headers={"Authorization": authorization}) == (status, "")
        expired = uploads.token(age=timedelta(seconds=20), lifetime=timedelta(seconds=5))
        assert await uploads.send(b"x", token=expired) == (401, "The token has expired. Request a new one.")
        assert (await uploads.send(b"x", token="x" * 40000))[0] == 400
        assert not uploads.disk().exists()
        assert (await uploads.send(b"x", headers={"Authorization": f"bEARER {uploads.token()}"}))[0] == 200


async def test_an_upload_outlasts_its_token_and_a_later_one_is_told_that_it_expired(uploads, kube, monkeypatch):
    verify = tokens.verify
    async with uploads.aggregated_api(token_lifetime=timedelta(minutes=1)), uploads.pod() as pod:
        token = await request_token(kube.client, kube.namespace)
        running = await begin(uploads.port, uploads.public.trust(), "/v1beta1/upload", len(DISK), token)
        running[1].write(DISK[:MIB])
        await receiving(pod)
        monkeypatch.setattr(tokens, "verify", lambda token, keys, now: verify(token, keys, now + timedelta(minutes=2)))
        assert await uploads.send(b"x", token=token) == (401, "The token has expired. Request a new one.")
        running[1].write(DISK[MIB:])
        assert await status_of(*running) == 200
    assert uploads.disk().read_bytes() == GROWN


async def test_a_claim_that_cannot_take_an_upload_says_why(uploads, kube, monkeypatch):
    monkeypatch.setattr(upload_proxy, "READY_SECONDS", 0)
    monkeypatch.setattr(upload_pods, "CONNECT_SECONDS", 0)
    target = {names.UPLOAD_TARGET: ""}
    for name, annotations, status, words in (
        ("plain", {}, 503, "PVC plain is not an upload target"),
        ("done", target | {names.POD_PHASE: "Succeeded"}, 503, "PVC done that already finished uploading"),
        ("odd", target | {names.CONTENT_TYPE: "<b>"}, 503, "upload content-type &lt;b&gt; is invalid"),
        ("early", target, 503, "timed out waiting for the upload pod"),
        ("gone", target | {names.POD_READY: "true"}, 502, "error in upload-proxy: .*no such host"),
        ("absent", None, 503, "rejecting Upload Request for PVC absent that doesn't exist"),
    ):
        if annotations is not None:
            await kube.claim(name, annotations=annotations)
        answer = await uploads.send(b"x", name)
        assert (answer[0], bool(re.search(words, answer[1]))) == (status, True), answer


async def test_the_proxy_waits_for_a_pod_and_its_name(uploads, kube, monkeypatch):
    monkeypatch.setattr(upload_proxy, "READY_SECONDS", 60)
    monkeypatch.setattr(upload_pods, "CONNECT_SECONDS", 60)
    lookups, resolve = [], uploads.names.resolve

    async def resolve_late(host, *more, **options):
        lookups.append(host)
        return await resolve(host if len(lookups) > 2 else "unknown")

    monkeypatch.setattr(uploads.names, "resolve", resolve_late)
    await kube.claim("disk", annotations={names.UPLOAD_TARGET: ""})
    sending = asyncio.create_task(uploads.send(io.BytesIO(DISK)))
    async with uploads.pod(make_claim=False):
        assert await sending == (200, "")
    assert uploads.disk().read_bytes() == GROWN


async def test_a_refusal_reaches_a_client_that_is_still_sending(uploads):
    async with uploads.pod(size=MIB):
        status, text = await uploads.send(in_pieces(DISK * 8))
    assert (status, "A larger PVC is required" in text) == (400, True), text


@pytest.mark.parametrize("chunked", [False, True])
async def test_a_cut_upload_harms_neither_another_volume_nor_the_next_try(uploads, chunked):
    async with uploads.pod() as pod, uploads.pod("other"):
        length = None if chunked else 7 * MIB
        _, writer = await begin(uploads.port, uploads.public.trust(), "/v1beta1/upload", length, uploads.token())
        writer.write(b"600000\r\n" + b"\xff" * 6 * MIB + b"\r\n")
        await receiving(pod)
        await writer.drain()
        writer.transport.abort()
        assert await uploads.send(io.BytesIO(DISK), "other") == (200, "")

        async def accepted():
            return await uploads.send(b"\0short") == (200, "")

        await eventually(accepted)
    assert uploads.disk().read_bytes() == b"\0short".ljust(8 * MIB, b"\0")
    assert uploads.disk("other").read_bytes() == GROWN


@pytest.mark.parametrize(("size", "chunked"), [(1000, False), (len(DISK), False), (len(DISK), True)])
async def test_a_client_may_leave_after_its_last_byte(uploads, size, chunked):
    async with uploads.pod() as pod:
        length = None if chunked else size
        _, writer = await begin(uploads.port, uploads.public.trust(), "/v1beta1/upload", length, uploads.token())
        if chunked:
            writer.writelines([b"%x\r\n%s\r\n" % (len(piece), piece) async for piece in in_pieces(DISK)])
        writer.write(b"0\r\n\r\n" if chunked else DISK[:size])
        writer.close()
        assert (await asyncio.wait_for(pod.outcome(), 60)).result is Result.COMPLETE
    assert uploads.disk().read_bytes() == DISK[:size].ljust(8 * MIB, b"\0")


async def test_a_cancelled_proxy_lets_an_upload_finish(uploads):
    async def serve(*, task_status):
        with anyio.CancelScope() as scope:
            async with uploads.proxy() as port:
                task_status.started((port, scope))
                await anyio.sleep_forever()

    async def refuses():
        try:
            (await asyncio.open_connection("127.0.0.1", port))[1].close()
        except ConnectionError:
            return True

    async with uploads.pod() as pod, anyio.create_task_group() as tasks:
        port, scope = await tasks.start(serve)
        running = await begin(port, uploads.public.trust(), "/v1beta1/upload", len(DISK), uploads.token())
        running[1].write(DISK[:MIB])
        try:
            await receiving(pod)
        finally:
            scope.cancel()
        await eventually(refuses)
        running[1].write(DISK[MIB:])
        assert await status_of(*running) == 200
    assert uploads.disk().read_bytes() == GROWN


async def test_all_certificates_rotate_without_a_restart(uploads, tmp_path, monkeypatch):
    monkeypatch.setattr(upload_pods, "CONNECT_SECONDS", 0)
    head = {"route": "/v1beta1/upload-async", "method": "HEAD"}
    async with uploads.pod():
        servers = Signer(tmp_path / "new-servers.crt")
        servers.issue(tmp_path / "disk/tls", "pod", uploads.host("disk"))
        assert (await uploads.send(None, **head))[0] == 502
        uploads.servers.bundle.write_text(servers.pem)
        assert (await uploads.send(None, **head))[0] == 200

        (uploads.tls / "tls.key").write_text("half written")
        assert (await uploads.send(None, **head))[0] == 200

        public, clients = Signer(tmp_path / "new-public.crt"), Signer(tmp_path / "disk/tls/ca.crt")
        public.issue(uploads.tls, "proxy", "localhost")
        clients.issue(uploads.proxy_identity, "client.upload-server.cdi.kubevirt.io")
        assert await uploads.send(b"x", ssl=public.trust()) == (200, "")


async def test_the_tls_profile_applies_at_once(uploads, kube):
    async def cipher():
        context = uploads.public.trust()
        context.maximum_version = ssl.TLSVersion.TLSv1_2
        try:
            _, writer = await asyncio.open_connection("localhost", uploads.port, ssl=context)
        except ssl.SSLError as error:
            return error.reason
        name = writer.get_extra_info("cipher")[0]
        writer.close()
        return name

    async def becomes(wanted):
        return await cipher() == wanted

    chosen, refused = "ECDHE-ECDSA-CHACHA20-POLY1305", "TLSV1_ALERT_PROTOCOL_VERSION"
    assert await cipher() not in (refused, chosen)
    await kube.create(CDIConfig, "config", spec={"tlsSecurityProfile": {"type": "Modern"}})
    try:
        await eventually(lambda: becomes(refused))
        custom = {"ciphers": ["TLS_AES_128_GCM_SHA256", "made-up", chosen], "minTLSVersion": "VersionTLS12"}
        await kube.patch(CDIConfig, "config", {"spec": {"tlsSecurityProfile": {"type": "Custom", "custom": custom}}})
        await eventually(lambda: becomes(chosen))
    finally:
        await kube.delete(CDIConfig, "config")


async def test_browsers_may_upload(uploads):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    async with uploads.http.options(f"{uploads.url}/v1beta1/upload", headers=asking) as answer:
        allowed = [answer.headers[f"Access-Control-Allow-{each}"] for each in ("Origin", "Methods", "Headers")]
        assert (answer.status, allowed) == (200, ["*", "POST", "authorization"])
    async with uploads.http.post(f"{uploads.url}/v1beta1/upload") as answer:
        assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (400, "*")


async def test_the_command_serves_metrics_logs_no_token_and_ends_on_sigterm(uploads, kube):
    flags = {
        "address": "127.0.0.1:0",
        "tls-dir": uploads.tls,
        "client-tls-dir": uploads.proxy_identity,
        "server-ca": uploads.servers.bundle,
        "public-key": uploads.directory / "id_rsa.pub",
        "kubeconfig": kube.sandbox.kubeconfig,
    }
    async with started(
        *CDI_ASYNC, "serve", "uploadproxy", *(f"--{key}={value}" for key, value in flags.items())
    ) as proxy:
        await proxy.says('"address"')
        uploads.url = "https://localhost:" + re.search(r'127\.0\.0\.1:(\d+)"', proxy.output)[1]
        assert (await uploads.send(b"x"))[0] == 503
        assert (await uploads.send(b"x", token="hunter2" * 5000))[0] == 400
        metrics = (await uploads.send(None, route="/metrics", method="GET"))[1]
        assert 'cdi_uploadproxy_requests_total{code="503",route="/v1beta1/upload"} 1.0' in metrics
        proxy.process.terminate()
        assert await proxy.ended() == 0
    assert "hunter2" not in proxy.output
