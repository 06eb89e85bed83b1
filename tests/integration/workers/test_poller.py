import hashlib

import msgspec
import pytest

from cdi_async.protocol.jobs import Origin, PollJob
from cdi_async.protocol.outcomes import Outcome, Result, Version
from cdi_async.workers.job import termination_message
from cdi_async.workers.poller import look_up
from tests.support.image_server import File, serving


@pytest.fixture
async def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    async with serving() as server:
        yield server


async def poll(url, kind="http", checksum_url="", **origin):
    outcome = await look_up(PollJob(origin=Origin(kind=kind, url=url, **origin), checksum_url=checksum_url))
    return msgspec.json.decode(termination_message(outcome), type=Outcome)


@pytest.mark.parametrize("kind", ["http", "s3"])
async def test_the_digest_changes_with_the_validator_only(server, kind):
    url = server.add("/bucket/disk", b"disk")
    first, again = await poll(url, kind), await poll(url, kind)
    server.add("/bucket/disk", File(b"disk", {"ETag": '"two"'}))
    changed = await poll(url, kind)
    assert first.version.digest == again.version.digest != changed.version.digest
    assert (changed.result, changed.version.validator) == (Result.COMPLETE, 'etag:"two"')
    assert {request.method for request in server.requests} == {"HEAD"}


async def test_a_listing_of_checksums_outranks_the_template(server):
    digits = hashlib.sha256(b"disk").hexdigest()
    listing = server.add("/SHA256SUMS", f"{digits}  disk\r\n".encode())
    outcome = await poll(f"{server.url}/disk", checksum_url=listing, checksum=f"md5:{'0' * 32}")
    assert outcome.version == Version(digest=f"sha256:{digits}", checksum=f"sha256:{digits}")


async def test_a_validator_too_long_to_hand_on_still_tells_the_version(server):
    outcome = await poll(server.add("/disk", File(b"disk", {"ETag": f'"{"x" * 5000}"'})))
    assert (outcome.version.digest[:7], outcome.version.validator) == ("sha256:", "")


@pytest.mark.parametrize(("path", "text"), [("/absent", "HTTP 404"), ("/disk", "cannot be told apart")])
async def test_a_failure_says_why_without_the_secret(server, path, text):
    server.add("/disk", File(b"disk", {}))
    outcome = await poll(f"http://me:sesame@{server.host}{path}?signature=sesame")
    assert (outcome.result, outcome.version) == (Result.FATAL, None)
    assert text in outcome.message
    assert "sesame" not in outcome.message
