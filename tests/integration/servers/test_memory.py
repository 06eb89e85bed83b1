"""Each server as a process of its own, with a thousand unfinished connections and one good client."""

import io
import random
import re
import sys
from contextlib import asynccontextmanager

import msgspec
import pytest

from cdi_async.protocol.outcomes import Result
from tests.support.loiterers import habits, loitering, peak_mib
from tests.support.program import CDI_ASYNC, started
from tests.support.uploads import MIB, Pods, Uploads, begin, status_of

DISK = random.Random(4).randbytes(8 * MIB)
UPLOAD = "/v1beta1/upload"
LIMIT_MIB = 150

# The command, with every pod's name leading to one port on loopback.
PROXY = """
import os, aiohttp
from cdi_async.cli import main

class Resolver:
    async def resolve(self, *_):
        return [{"host": "127.0.0.1", "port": int(os.environ["POD_PORT"])}]

aiohttp.ThreadedResolver = Resolver
main()
"""


@pytest.fixture
async def uploads(kube, tmp_path):
    async with Uploads(kube, tmp_path) as uploads:
        yield uploads


@asynccontextmanager
async def crowded(command, trust, route, env=None):
    """Yields the port. The server must stay small and quiet."""
    async with started(*command, env=env) as server:
        await server.says('"address"')
        port = int(re.search(r'127\.0\.0\.1:(\d+)"', server.output)[1])
        async with loitering(port, trust, list(habits(route).values())):
            yield port, server
    assert not re.search("Traceback|Warning|error", server.output), server.output


def serve(uploads, name, **flags):
    flags |= {"address": "127.0.0.1:0", "tls_dir": uploads.tls, "kubeconfig": uploads.kube.sandbox.kubeconfig}
    return ("serve", name, *(f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()))


async def test_the_proxy(uploads):
    files = {"client_tls_dir": uploads.proxy_identity, "server_ca": uploads.servers.bundle}
    arguments = serve(uploads, "uploadproxy", public_key=uploads.directory / "id_rsa.pub", **files)
    command = (sys.executable, "-c", PROXY, *arguments)
    async with (
        uploads.pod() as pod,
        crowded(command, uploads.public.trust(), UPLOAD, {"POD_PORT": pod.port}) as (port, proxy),
    ):
        uploads.url = f"https://localhost:{port}"
        assert await uploads.send(io.BytesIO(DISK)) == (200, "")
        assert peak_mib(proxy.process) < LIMIT_MIB
        assert (await pod.outcome()).result is Result.COMPLETE
    assert uploads.disk().read_bytes() == DISK


async def test_the_api_server(uploads):
    command = (*CDI_ASYNC, *serve(uploads, "apiserver", signing_key=uploads.directory / "id_rsa"))
    webhook = "/cdi-validate"
    review = msgspec.json.encode({"request": {"uid": "good", "filler": "x" * 3 * MIB}})
    async with crowded(command, uploads.public.trust(), webhook) as (port, server):
        async with uploads.http.post(f"https://localhost:{port}{webhook}", data=io.BytesIO(review)) as answer:
            assert (await answer.json())["response"]["uid"] == "good"
        assert peak_mib(server.process) < LIMIT_MIB


async def test_the_upload_pod(tmp_path):
    pods = Pods(tmp_path)
    command = (*CDI_ASYNC, "worker", "upload", "--termination-log", tmp_path / "outcome")
    env = {"CDI_JOB": msgspec.json.encode(pods.job()).decode()}
    async with crowded(command, pods.servers.trust(), UPLOAD, env) as (port, worker):
        reader, writer = await begin(port, pods.servers.trust(pods.proxy_identity), UPLOAD, len(DISK))
        writer.write(DISK[:-1])
        await writer.drain()
        assert peak_mib(worker.process) < LIMIT_MIB  # The last byte ends the process.
        writer.write(DISK[-1:])
        assert await status_of(reader, writer) == 200
        assert await worker.ended() == 0
    assert pods.disk().read_bytes() == DISK
