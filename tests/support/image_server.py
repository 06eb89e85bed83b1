"""A web server on loopback that serves files as a good server does, until it is told to misbehave."""

import asyncio
import re
import ssl
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from cdi_async.images.remote import Network
from cdi_async.pki.certificates import bundle_pem, key_pem

# One connection, so that no count of requests depends on the speed of the machine.
QUICK = Network(proxy_variables={}, first_pause_seconds=0.001, attempts=3, connections=1)


@dataclass
class File:
    body: bytes
    headers: dict = field(default_factory=lambda: {"ETag": '"one"'})
    ranges: bool = True
    length: bool = True
    faults: list = field(default_factory=list)  # One for each GET: ("cut" or "stall", bytes sent before it).
    after_fault: object = None
    sent: int = 0

    async def __call__(self, request):
        start, end, status, headers = 0, len(self.body), 200, dict(self.headers)
        if request.headers.get("If-Match", headers.get("ETag")) != headers.get("ETag"):
            return web.Response(status=412)
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))
        if wanted and self.ranges and request.headers.get("If-Range") in (None, *headers.values()):
            start, end, status = int(wanted[1]), min(end, int(wanted[2] or end) + 1), 206
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(self.body)}"
        response = web.StreamResponse(status=status, headers=headers)
        if self.length:
            response.content_length = end - start
        await response.prepare(request)
        if request.method == "HEAD":
            return response
        fault, count = self.faults.pop(0) if self.faults else (None, end - start)
        self.sent += count
        await response.write(self.body[start : start + count])
        if fault and self.after_fault:
            self.after_fault()
        if fault == "stall":
            await asyncio.Event().wait()
        if fault == "cut":
            request.transport.close()
        return response


def answer(status, body=b"", **headers):
    async def handler(_):
        return web.Response(status=status, body=body, headers={k.replace("_", "-"): v for k, v in headers.items()})

    return handler


@dataclass
class Server:
    url: str = ""
    routes: dict = field(default_factory=dict)
    requests: list = field(default_factory=list)

    @property
    def host(self):
        return self.url.partition("://")[2]

    def add(self, path, handler):
        self.routes[path] = File(handler) if isinstance(handler, bytes) else handler
        return self.url + path

    async def handle(self, request):
        self.requests.append(request)
        return await self.routes.get(request.path, answer(404))(request)


@asynccontextmanager
async def serving(tls=None):
    server = Server()
    runner = web.ServerRunner(web.Server(server.handle, handler_cancellation=True), shutdown_timeout=0.01)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{runner.addresses[0][1]}"
        yield server
    finally:
        await runner.cleanup()


def self_signed(directory):
    """A server's TLS context for 127.0.0.1, and its certificate, which is also written to certificate.pem."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=images")
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(days=1), now + timedelta(days=1))
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), critical=False)
        .sign(key, hashes.SHA256())
    )
    (directory / "certificate.pem").write_text(pem := bundle_pem([certificate]))
    (directory / "key.pem").write_bytes(key_pem(key))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "certificate.pem", directory / "key.pem")
    return context, pem.encode()
