"""A scripted oVirt engine that checks the login, in front of the real imageio daemon. Both speak TLS."""

import asyncio
import json
import socket
import ssl
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

import aiohttp
from aiohttp import web

from tests.support.disks import tool
from tests.support.waiting import PATIENCE, eventually

USER, PASSWORD = "admin@internal", "p&ss wörd+1"
DISK = "0f7b9c1e-disk"
API = "/ovirt-engine/api"

_CONFIG = """
[daemon]
run_dir = {directory}
drop_privileges = false
systemd_enable = false
poll_interval = 0.05
[tls]
key_file = {key}
cert_file = {certificate}
[remote]
host = {host}
port = {port}
[local]
enable = false
[control]
socket = {directory}/control
[handlers]
keys = stderr
[logger_root]
handlers = stderr
level = WARNING
"""


def server_context(certificate, key):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context


@asynccontextmanager
async def listening(handle, host, tls):
    """The URL of a server that gives every request to `handle`."""
    runner = web.ServerRunner(web.Server(handle), shutdown_timeout=0.01)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, 0, ssl_context=tls).start()
        yield f"https://{host}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


@dataclass
class Daemon:
    host: str
    port: int
    directory: Path
    tls: ssl.SSLContext

    async def control(self, method, ticket, body=None):
        async with (
            aiohttp.ClientSession(connector=aiohttp.UnixConnector(str(self.directory / "control"))) as session,
            session.request(method, f"http://daemon/tickets/{ticket}", json=body) as response,
        ):
            assert response.ok, await response.text()
            return json.loads(await response.text() or "null")

    @asynccontextmanager
    async def serving(self, image, *, as_file):
        """A ticket's ID. As on a host, qemu-nbd turns a chain of layers into the guest's view."""
        ticket, size = str(uuid.uuid4()), image.stat().st_size
        async with AsyncExitStack() as cleanup:
            url = f"file://{image}"
            if not as_file:
                info = json.loads(tool("qemu-img", "info", "-U", "--output=json", image))
                path, pidfile = self.directory / ticket[:8], self.directory / f"{ticket}.pid"
                options = ("--read-only", "--persistent", "--shared=8", f"--pid-file={pidfile}", f"--socket={path}")
                exporter = cleanup.enter_context(subprocess.Popen(["qemu-nbd", *options, "-f", info["format"], image]))
                cleanup.callback(exporter.kill)
                await eventually(path.exists)
                url, size = f"nbd:unix:{path}", info["virtual-size"]
            body = {"uuid": ticket, "size": size, "url": url, "timeout": 3000, "ops": ["read"]}
            await self.control("PUT", ticket, body)
            yield ticket


@contextmanager
def running_daemon(certificate, key, host="127.0.0.1"):
    with tempfile.TemporaryDirectory(dir="/tmp") as name:  # A socket's path must be short.
        with socket.create_server((host, 0)) as probe:
            port = probe.getsockname()[1]
        directory = Path(name)
        (directory / "conf.d").mkdir()
        settings = {"directory": directory, "key": key, "certificate": certificate, "host": host, "port": port}
        (directory / "conf.d/test.conf").write_text(_CONFIG.format(**settings))
        with subprocess.Popen([Path(sys.executable).with_name("ovirt-imageio"), "--conf-dir", directory]) as process:
            try:
                deadline = time.monotonic() + PATIENCE
                while not (directory / "control").exists():
                    assert process.poll() is None
                    assert time.monotonic() < deadline
                    time.sleep(0.02)
                yield Daemon(host, port, directory, server_context(certificate, key))
            finally:
                process.kill()


def _xml(text, status=200):
    return web.Response(text=text, status=status, content_type="application/xml")


def fault(status, detail):
    return _xml(f"<fault><detail>[{detail}]</detail><reason>Operation Failed</reason></fault>", status)


@dataclass
class Transfer:
    ticket: str
    cleanup: AsyncExitStack
    phase: str = "initializing"
    actions: list = field(default_factory=list)


class Engine:
    """One disk, whose layers are files named by their IDs. The last is the active one, and the others snapshots.

    As in oVirt, the disk is locked for as long as a transfer is open.
    """

    def __init__(self, daemon, layers):
        self.daemon, self.layers = daemon, layers
        self.url = ""
        self.transfers, self.tokens = [], set()
        self.is_locked = False  # By somebody else.
        self.serves_files = False  # Whatever format is asked for, as engines before 4.4 do.
        self.next_phase = "transferring"
        self.ports = {"transfer_url": daemon.port}
        self.scripted = {}  # By the last word of a path: answers to give first.

    @property
    def open_transfers(self):
        return [each for each in self.transfers if not each.phase.startswith("finished")]

    async def end_transfers(self):
        """As the inactivity timeout does."""
        for transfer in self.open_transfers:
            await self._end(transfer, "finished_failure")

    async def sent_bytes(self):
        return (await self.daemon.control("GET", self.transfers[-1].ticket))["transferred"]

    async def _end(self, transfer, phase):
        transfer.phase = phase
        await transfer.cleanup.aclose()

    async def handle(self, request):
        if answers := self.scripted.get(request.path.rpartition("/")[2]):
            return answers.pop(0)
        if request.path == "/ovirt-engine/sso/oauth/token":
            return self._log_in(await request.post())
        if request.path == "/ovirt-engine/services/sso-logout":
            self.tokens.remove((await request.post())["token"])
            return web.json_response({})
        if not request.path.startswith(API):
            return web.Response(status=404)
        if request.headers.get("Authorization", "").removeprefix("Bearer ") not in self.tokens:
            return web.Response(status=401)
        match request.method, *request.path.removeprefix(API).split("/")[1:]:
            case ("GET",):
                return _xml("<api/>")
            case "GET", "disks", disk if disk == DISK:
                domains = '<storage_domains><storage_domain id="empty"/><storage_domain id="data"/></storage_domains>'
                active = self.layers[-1]
                return _xml(f'<disk id="{DISK}"><image_id>{active.name}</image_id>{_size(active)}{domains}</disk>')
            case "GET", "storagedomains", domain, "disksnapshots":
                listed = [(each.name, _size(each), DISK) for each in self.layers[:-1]] + [("foreign", "", "other")]
                entries = ('<disk_snapshot id="{}">{}<disk id="{}"/></disk_snapshot>'.format(*each) for each in listed)
                return _xml(f"<disk_snapshots>{''.join(entries) if domain == 'data' else ''}</disk_snapshots>")
            case "POST", "imagetransfers":
                return await self._start(ElementTree.fromstring(await request.read()))
            case "GET", "imagetransfers", number:
                if self.transfers[int(number)].phase == "initializing":
                    self.transfers[int(number)].phase = self.next_phase
                return self._described(int(number))
            case "POST", "imagetransfers", number, ("extend" | "finalize" | "cancel") as action:
                (transfer := self.transfers[int(number)]).actions.append(action)
                if action != "extend":
                    await self._end(transfer, "finished_success" if action == "finalize" else "finished_failure")
                return _xml("<action><status>complete</status></action>")
        return web.Response(status=404)

    def _log_in(self, form):
        if dict(form) != {"grant_type": "password", "scope": "ovirt-app-api", "username": USER, "password": PASSWORD}:
            refusal = {"error_code": "access_denied", "error": "Cannot authenticate user: Invalid user credentials."}
            return web.json_response(refusal, status=400)
        self.tokens.add(token := uuid.uuid4().hex)
        return web.json_response({"access_token": token})

    async def _start(self, asked):
        if self.is_locked or self.open_transfers:
            return fault(409, "Cannot transfer Virtual Disk: The following disks are locked: vm_Disk1.")
        assert asked.findtext("direction") == "download"
        if (snapshot := asked.find("snapshot")) is not None:
            (image,) = (each for each in self.layers[:-1] if each.name == snapshot.get("id"))
        else:
            assert asked.find("image").get("id") == DISK
            image = self.layers[-1]
        cleanup, as_file = AsyncExitStack(), self.serves_files or asked.findtext("format") == "cow"
        ticket = await cleanup.enter_async_context(self.daemon.serving(image, as_file=as_file))
        self.transfers.append(Transfer(ticket, cleanup))
        return self._described(len(self.transfers) - 1)

    def _described(self, number):
        transfer = self.transfers[number]
        urls = "".join(
            f"<{tag}>https://{self.daemon.host}:{port}/images/{transfer.ticket}</{tag}>"
            for tag, port in self.ports.items()
            if transfer.phase == "transferring"
        )
        return _xml(f'<image_transfer id="{number}"><phase>{transfer.phase}</phase>{urls}</image_transfer>')


def _size(image):
    with image.open("rb") as file:
        head = file.read(32)
    size = int.from_bytes(head[24:]) if head.startswith(b"QFI\xfb") else image.stat().st_size
    return f"<provisioned_size>{size}</provisioned_size>"


@asynccontextmanager
async def running_engine(daemon, layers):
    engine = Engine(daemon, layers)
    async with listening(engine.handle, daemon.host, daemon.tls) as url:
        engine.url = url + API
        try:
            yield engine
        finally:
            await engine.end_transfers()


@asynccontextmanager
async def faulty_link(engine, *, after, stall=False):
    """Each connection to the daemon is cut, or stalls, after so many bytes. Yields the list of those that were."""
    faults, tasks = [], set()

    async def pass_on(reader, writer, most):
        with suppress(OSError):
            while most > 0 and (data := await reader.read(min(most, 65536))):
                writer.write(data)
                await writer.drain()
                most -= len(data)
            if most <= 0:
                faults.append(writer)
                if stall:
                    await asyncio.Future()

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(engine.daemon.host, engine.daemon.port)
        both = {
            asyncio.create_task(pass_on(*each)) for each in ((reader, far_writer, 1 << 60), (far_reader, writer, after))
        }
        tasks.update(both)
        await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
        writer.close()
        far_writer.close()

    server = await asyncio.start_server(relay, engine.daemon.host, 0)
    engine.ports["transfer_url"] = server.sockets[0].getsockname()[1]
    try:
        yield faults
    finally:
        server.close()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
