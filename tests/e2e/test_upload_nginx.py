"""Resumable uploads through a real nginx as ingress. The proxy and the pod run in this process, with no node."""

import asyncio
import io
import random
from contextlib import asynccontextmanager

import pytest
from tusclient.client import TusClient

from cdi_async.admin.proxy_route import RouteOptions
from cdi_async.admin.upload import Upload, upload
from cdi_async.protocol.routes import RESUMABLE_PATH
from tests.e2e.harness.ingress import STREAMING, nginx_before
from tests.integration.conftest import kube, sandbox  # noqa: F401
from tests.support.link import link_to
from tests.support.uploads import MIB, Uploads, in_own_task

DISK = random.Random(6).randbytes(24 * MIB)
SETTINGS = {"streaming": STREAMING, "buffering": "client_max_body_size 0;", "nginx's defaults": ""}


@pytest.fixture
async def uploads(kube, tmp_path):  # noqa: F811
    async with Uploads(kube, tmp_path) as uploads, in_own_task(uploads.aggregated_api()):
        yield uploads


@asynccontextmanager
async def breaking_link(uploads, settings):
    with nginx_before(uploads.port, uploads.tls, uploads.directory / "nginx", settings) as port:
        async with link_to(port) as link:
            link.faults = dict.fromkeys(range(5 * MIB, 3 * len(DISK), 5 * MIB), link.reset)
            yield link, link.server.replace("127.0.0.1", "localhost")


async def test_tuspy_goes_on_after_each_cut(uploads, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(uploads.public.bundle))
    monkeypatch.setenv("NO_PROXY", "localhost")
    async with uploads.pod(size=len(DISK)) as pod, breaking_link(uploads, STREAMING) as (link, url):
        client = TusClient(url + RESUMABLE_PATH, {"Authorization": f"Bearer {uploads.token()}"})
        await asyncio.to_thread(client.uploader(file_stream=io.BytesIO(DISK), retries=12, retry_delay=0).upload)
        await pod.outcome()
    assert uploads.disk().read_bytes() == DISK
    assert link.carried < 2 * len(DISK)


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
async def test_the_command_gets_through_however_nginx_is_set_up(uploads, tmp_path, settings):
    (tmp_path / "image").write_bytes(DISK)
    async with uploads.pod(size=len(DISK)), breaking_link(uploads, settings) as (link, url):
        route = RouteOptions(url=url, ca_file=uploads.public.bundle)
        wish = Upload(path=tmp_path / "image", name="disk", namespace=uploads.kube.namespace, route=route)
        await upload(uploads.kube.client, wish, print)
    assert uploads.disk().read_bytes() == DISK
    assert link.carried < 2 * len(DISK)
