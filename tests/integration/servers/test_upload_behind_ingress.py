"""An upload to a DataVolume, through a reverse proxy that gives up on a connection while the disk is converted."""

import asyncio
import ssl
import threading
from contextlib import asynccontextmanager, suppress

import aiohttp
import msgspec
import pytest

from cdi_async.api.datavolume import DataVolume
from cdi_async.images import Disk
from cdi_async.workers.upload import upload_server
from tests.support.disks import MIB, converted, disk
from tests.support.uploads import Uploads
from tests.support.volumes import open_volumes
from tests.support.waiting import PATIENCE, eventually

DATA = disk(5 * MIB)
POD = "cdi-upload-disk"
IDLE_SECONDS = 2


class Ingress:
    """Ends TLS, opens its own to the upload proxy, and resets both when nothing has passed for a while."""

    def __init__(self, uploads, converting):
        self._uploads, self._converting = uploads, converting
        self.open = self.dropped = 0

    async def accept(self, client_reader, client_writer):
        self.open += 1
        reader, writer = await asyncio.open_connection(
            "127.0.0.1", self._uploads.port, ssl=self._uploads.public.trust(), server_hostname="localhost"
        )
        active = asyncio.Event()

        async def carry(source, sink):
            with suppress(OSError):
                while chunk := await source.read(MIB):
                    active.set()
                    sink.write(chunk)
                    await sink.drain()

        ways = [asyncio.create_task(carry(*pair)) for pair in ((client_reader, writer), (reader, client_writer))]
        while not (await asyncio.wait(ways, timeout=IDLE_SECONDS, return_when=asyncio.FIRST_COMPLETED))[0]:
            # A pause before conversion is only a busy machine's.
            if self._converting.is_set() and not active.is_set():
                self.dropped += 1
                break
            active.clear()
        for each in (writer, client_writer):
            (each.transport.abort if self.dropped else each.close)()
        await asyncio.gather(*ways)
        self.open -= 1


@asynccontextmanager
async def behind_ingress(uploads, converting):
    ingress, context = Ingress(uploads, converting), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(uploads.tls / "tls.crt", uploads.tls / "tls.key")
    async with await asyncio.start_server(ingress.accept, "127.0.0.1", 0, ssl=context) as listener:
        uploads.url = f"https://localhost:{listener.sockets[0].getsockname()[1]}"
        yield ingress


@pytest.fixture
def conversion(monkeypatch):
    """Two events: a disk has come to its last step, and it may take it."""
    held, released, finish = threading.Event(), threading.Event(), Disk.finish

    def finish_later(disk, size):
        held.set()
        released.wait(PATIENCE)
        return finish(disk, size)

    monkeypatch.setattr(Disk, "finish", finish_later)
    return held, released


@pytest.mark.parametrize("route", ["upload-async", "upload"])
async def test_conversion_outlives_the_connection_and_the_volume_succeeds(kube, tmp_path, conversion, route):
    held, released = conversion
    image = aiohttp.BytesPayload(converted(tmp_path, DATA, "qcow2").read_bytes())
    async with (
        open_volumes(kube, tmp_path) as volumes,
        volumes.running(),
        Uploads(volumes.kube, tmp_path) as uploads,
        behind_ingress(uploads, held) as ingress,
        upload_server(uploads.job(host=uploads.host("disk"))) as pod,
    ):
        uploads.names.ports[uploads.host("disk")] = pod.port
        await volumes.data_volume("disk", {"upload": {}})
        await volumes.kube.bind("disk")
        await volumes.kubelet.run(POD)
        await volumes.phase("disk", "UploadReady")
        try:
            if route == "upload-async":
                assert await uploads.send(image, route="/v1beta1/upload-async") == (200, "")
            else:
                with pytest.raises(aiohttp.ClientConnectionError):
                    await uploads.send(image)
                assert ingress.dropped == 1
            await eventually(lambda: held.is_set() and not ingress.open)
            assert not uploads.disk().exists()
            assert (await volumes.kube.get(DataVolume, "disk"))["status"]["phase"] == "UploadReady"
        finally:
            released.set()
        await volumes.kubelet.finish(POD, msgspec.to_builtins(await asyncio.wait_for(pod.outcome(), PATIENCE)))
        await volumes.phase("disk", "Succeeded")
    assert uploads.disk().read_bytes() == DATA.ljust(8 * MIB, b"\0")
