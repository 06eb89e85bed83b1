import asyncio
import logging

import pytest
from aiohttp import web

from cdi_async.net import https
from cdi_async.pki import tls
from tests.support.uploads import LOOPBACK, Signer
from tests.support.waiting import eventually


async def echo(request):
    return web.Response(body=await request.read())


@pytest.mark.parametrize(("client", "code"), [("finishes", "200"), ("stalls", "408"), ("leaves", "400")])
async def test_a_body_that_is_not_streamed_cannot_hold_up_the_server(tmp_path, monkeypatch, caplog, client, code):
    signer, server = Signer(tmp_path / "ca.crt"), https.Server("test")
    server.app.router.add_post("/echo", echo)
    secured = tls.server_context(signer.issue(tmp_path / "tls", "localhost", "localhost"))

    def answered():
        return server.registry.get_sample_value("test_requests_total", {"route": "/echo", "code": code})

    async with server.listening(*LOOPBACK, secured, drain=False) as port:
        if client == "stalls":
            monkeypatch.setattr(https, "IDLE_SECONDS", 0.05)
        _, writer = await asyncio.open_connection(LOOPBACK[0], port, ssl=signer.trust(), server_hostname="localhost")
        writer.write(b"POST /echo HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n{")
        if client == "finishes":
            writer.write(b"}")
        elif client == "leaves":
            await eventually(lambda: server.registry.get_sample_value("test_requests_in_flight") == 0)
            writer.transport.abort()
        await eventually(answered)
        writer.transport.abort()
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
