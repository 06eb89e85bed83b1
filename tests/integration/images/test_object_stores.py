import json

import jwt
import pytest
from aiohttp import web
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from msgspec.structs import replace

from cdi_async.images import HttpStatusError, SettingError, VersionGoneError
from cdi_async.images.remote import GcsSource, Login, S3Source
from tests.support.disks import KIB, disk, imported
from tests.support.image_server import QUICK, File, answer

DATA, NEWER = disk(200 * KIB), disk(200 * KIB, seed=1)


async def test_without_credentials_both_stores_are_read_anonymously(out, server, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "not ours")
    url = server.add("/bucket/a b+c.img", DATA)
    for source in (
        S3Source(url, network=QUICK),
        S3Source("s3://bucket/a b+c.img", endpoint=server.url, network=QUICK),
        GcsSource("gs://bucket/a b+c.img", endpoint=server.url, network=QUICK),
    ):
        assert await imported(source, out) == DATA
    seen = [(request.raw_path, "Authorization" in request.headers) for request in server.requests]
    assert seen == [("/bucket/a%20b%2Bc.img", False)] * 3


@pytest.mark.parametrize(
    "correction",
    [answer(301, x_amz_bucket_region="eu-north-1"), answer(400, b"<Error><Region>eu-north-1</Region></Error>")],
    ids=["in a header", "in the body"],
)
async def test_s3_signs_again_for_the_region_that_the_server_names(out, server, correction):
    file = File(DATA, faults=[("cut", 1000)])
    url = server.add("/b/k", lambda r: (file if "/eu-north-1/s3/" in r.headers["Authorization"] else correction)(r))
    assert await imported(S3Source(url, Login("id", "secret"), network=QUICK), out) == DATA
    assert len(server.requests) == 3


@pytest.mark.parametrize("busy_at", [0, 1], ids=["on starting", "on resuming"])
async def test_s3_keeps_to_the_endpoint_of_the_named_region_when_it_tries_again(out, server, busy_at):
    file = File(DATA, faults=[("cut", 1000)])
    answers = [file, file]
    answers[busy_at:busy_at] = [answer(503)] * 2

    def proxied(request):
        is_right = request.host == "s3.eu-north-1.amazonaws.com" and "Authorization" in request.headers
        return (answers.pop(0) if is_right else answer(301, x_amz_bucket_region="eu-north-1"))(request)

    server.add("/b/k", proxied)
    network = replace(QUICK, proxy_variables={"http_proxy": server.url})
    source = S3Source("s3://b/k", Login("id", "secret"), endpoint="http://s3.amazonaws.com", network=network)
    assert await imported(source, out) == DATA
    assert not answers


async def test_s3_tries_the_usual_region_when_its_guess_is_rejected(out, server):
    file, rejection = File(DATA), answer(400, b"<Error><Code>InvalidRegionName</Code></Error>")
    url = server.add("/b/k", lambda r: (file if "/us-east-1/s3/" in r.headers["Authorization"] else rejection)(r))
    assert await imported(S3Source(url, Login("id", "secret"), region="storage", network=QUICK), out) == DATA


@pytest.mark.parametrize("code", ["InvalidRegionName", "XAmzContentSHA256Mismatch"])
async def test_s3_names_the_code_of_a_bad_request_too(out, server, code):
    url = server.add("/b/k", answer(400, f"<Error><Code>{code}</Code></Error>".encode()))
    with pytest.raises(HttpStatusError, match=code):
        await imported(S3Source(url, Login("id", "secret"), network=QUICK), out)


async def test_s3_errors_name_their_code(out, server):
    url = server.add("/b/k", answer(403, b"<Error><Code>SignatureDoesNotMatch</Code><Key>id</Key></Error>"))
    with pytest.raises(HttpStatusError, match=r"403 Forbidden \(SignatureDoesNotMatch\)"):
        await imported(S3Source(url, Login("id", "secret"), network=QUICK), out)


async def test_s3_pins_a_version_id_or_else_an_etag(out, server):
    versions = {None: File(DATA, {"ETag": '"1"', "x-amz-version-id": "a+/b"})}
    url = server.add("/b/k", lambda request: versions.get(request.query.get("versionId"), answer(404))(request))
    by_id = await S3Source(url, network=QUICK).version()
    versions = {"a+/b": versions[None], None: File(NEWER, {"ETag": '"2"', "x-amz-version-id": "null"})}
    by_etag = await S3Source(url, network=QUICK).version()
    for version, data in ((by_id, DATA), (by_etag, NEWER)):
        assert await imported(S3Source(url, pin=version.validator, network=QUICK), out) == data
    versions = {None: File(DATA, {"ETag": '"3"'})}
    for version in (by_id, by_etag):
        with pytest.raises(VersionGoneError):
            await imported(S3Source(url, pin=version.validator, network=QUICK), out)


async def test_gcs_trades_its_key_for_a_token_and_renews_it(out, server, other_server):
    key, tokens = rsa.generate_private_key(65537, 2048), []
    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())

    async def issue(request):
        claims = jwt.decode((await request.post())["assertion"], key.public_key(), ["RS256"], audience=token_uri)
        tokens.append(f"{claims['iss']}-{len(tokens)}")
        return web.json_response({"access_token": tokens[-1]})

    token_uri = other_server.add("/token", issue)
    file = File(DATA, faults=[("cut", 1000)], after_fault=lambda: tokens.append("expired"))
    url = server.add(
        "/b/k", lambda r: (file if r.headers["Authorization"] == f"Bearer {tokens[-1]}" else answer(401))(r)
    )
    account = {"type": "service_account", "client_email": "robot", "private_key": pem.decode(), "token_uri": token_uri}
    assert await imported(GcsSource(url, json.dumps(account), network=QUICK), out) == DATA
    assert tokens == ["robot-0", "expired", "robot-2"]


@pytest.mark.parametrize("credentials", ["{", '{"type": "external_account"}', '{"type": "service_account"}'])
async def test_gcs_refuses_credentials_that_are_no_key(out, server, credentials):
    credentials = credentials.replace("}", f', "token_uri": "{server.url}/token"}}')
    with pytest.raises(SettingError):
        await imported(GcsSource(server.add("/b/k", DATA), credentials, network=QUICK), out)
    assert not server.requests
