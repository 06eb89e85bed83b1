"""The server in an upload pod. It takes one upload at a time, and ends when one has filled the volume."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from aiohttp import hdrs, web
from anyio.abc import TaskGroup
from msgspec.structs import replace
from prometheus_client import Gauge

from cdi_async import images
from cdi_async.images.chunks import Reader
from cdi_async.images.formats.sniff import compression_of
from cdi_async.net.https import Body, Server
from cdi_async.pki import tls
from cdi_async.protocol.jobs import CLONE_PATH, UploadJob, Volume
from cdi_async.protocol.outcomes import Outcome
from cdi_async.protocol.routes import ARCHIVE_ROUTE, IMAGE_ROUTES, RESUMABLE_ROUTES, VERSIONS
from cdi_async.tasks import background
from cdi_async.workers import form
from cdi_async.workers.job import ProgressLog, complete, spool, target
from cdi_async.workers.upload_attempts import Attempts, Fill
from cdi_async.workers.upload_options import Options
from cdi_async.workers.upload_stream import ResumableStream
from cdi_async.workers.upload_tus import TusRoutes

_COMPRESSION_RATIO = 5  # Few disks do better, zeros aside, and those take no room in a spool.


class UploadServer:
    def __init__(self, job: UploadJob, tasks: TaskGroup) -> None:
        self.port = job.port
        self.server = Server("cdi_uploadserver")
        self._job, self._target = job, target(job.volume)
        self._attempts = Attempts(job, tasks)
        self._tus = TusRoutes(self._attempts, job.volume, self._fill_resumably)
        self._received = Gauge(
            "cdi_uploadserver_received_bytes", "Bytes of the latest upload so far.", registry=self.server.registry
        )
        if job.clone:
            self.server.add_streaming_route(CLONE_PATH, self._handle_clone)
            return
        for version in VERSIONS:
            for route in (*IMAGE_ROUTES, ARCHIVE_ROUTE):
                self.server.add_streaming_route(f"/{version}/{route}", partial(self._handle, route))
        for path in RESUMABLE_ROUTES:
            self.server.add_streaming_route(path, self._handle_tus)

    async def outcome(self) -> Outcome:
        return await self._attempts.outcome()

    def _authenticate(self, request: web.Request) -> None:
        if tls.peer_name(request.get_extra_info("peercert")) != self._job.client_name:
            raise web.HTTPUnauthorized(text="This needs the sender's client certificate. Go through the upload proxy.")

    async def _accept(self, request: web.Request, body: Body, fill: Fill) -> web.Response:
        self._authenticate(request)
        answer = await (await self._attempts.start(body, fill))
        return web.Response(status=answer.status, text=answer.text)

    async def _handle(self, route: str, request: web.Request) -> web.Response:
        if request.method == hdrs.METH_HEAD and route.endswith("-async"):
            return web.Response()
        if request.method != hdrs.METH_POST:
            raise web.HTTPNotFound
        body = Body(request)
        return await self._accept(request, body, partial(self._fill, route, request, body))

    async def _handle_tus(self, request: web.Request) -> web.Response:
        self._authenticate(request)
        return await self._tus.handle(request)

    async def _handle_clone(self, request: web.Request) -> web.Response:
        from cdi_async.workers.clone.receiver import receive_copy

        body = Body(request)
        return await self._accept(request, body, lambda _: receive_copy(body, self._job.volume))

    async def _fill(self, route: str, request: web.Request, body: Body, answer_now: Callable[[], None]) -> Outcome:
        if route == ARCHIVE_ROUTE and not self._job.volume.archive:
            raise images.SettingError("This volume takes a disk. For an archive, make one with contentType archive.")
        options, length = Options.of_claim(request.headers, self._job.volume), request.content_length
        source, ratio = images.StreamSource(body, length), _COMPRESSION_RATIO
        if "-form" in route:
            rest = await form.file_part(request.headers.get(hdrs.CONTENT_TYPE, ""), body)
            first = await anext(rest, b"")
            source, ratio = images.StreamSource(_joined(first, rest)), ratio if compression_of(Reader([first])) else 1
        on_received = answer_now if route.endswith("-async") else None
        return complete("Upload Complete", await self._import(source, options, length and length * ratio, on_received))

    async def _fill_resumably(
        self, stream: ResumableStream, options: Options, answer_now: Callable[[], None]
    ) -> Outcome:
        source, unpacked_bytes = images.StreamSource(stream, stream.length), (stream.length or 0) * _COMPRESSION_RATIO
        imported = await self._import(source, options, unpacked_bytes, answer_now, stream)
        return complete("Upload Complete", replace(imported, digest=stream.digest, received_bytes=stream.sent_bytes))

    async def _import(
        self,
        source: images.StreamSource,
        options: Options,
        unpacked_bytes: int | None,
        on_received: Callable[[], None] | None,
        resumable: ResumableStream | None = None,
    ) -> images.Imported:
        """`unpacked_bytes` is an estimate, so that a sender hears of a spool that is too small at its first bytes."""
        progress_log, space = ProgressLog(), spool(self._job.scratch)
        if space.limit_bytes is not None:
            space = replace(space, expected_bytes=unpacked_bytes or self._job.volume.requested_bytes)

        def report(progress: images.Progress) -> None:
            self._received.set(progress.done_bytes)
            if not (resumable and resumable.away):
                progress_log(progress)

        return await images.import_image(
            source,
            self._target,
            spool=space,
            checksum=options.checksum,
            member=options.member,
            digest=not resumable,  # That keeps its own.
            on_progress=report,
            on_received=on_received,
        )


async def _joined(first: bytes, rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    yield first
    async for chunk in rest:
        yield chunk


def _require_writable(volume: Volume) -> None:
    """Fail at start if the volume is not writable: that shows on the DataVolume, unlike a failed upload."""
    if os.access(volume.path, os.W_OK):
        return
    if volume.block and os.path.exists(volume.path):
        raise images.DevicePermissionError(volume.path)
    raise images.TargetError(f"Cannot write to {volume.path}. Check that the storage driver honours the pod's fsGroup.")


@asynccontextmanager
async def upload_server(job: UploadJob) -> AsyncIterator[UploadServer]:
    """Serve while the block runs. Leaving it early abandons an upload that is under way."""
    _require_writable(job.volume)
    directory = Path(job.tls_directory)
    secured = tls.server_context(directory, partial(tls.read_authorities, directory / "ca.crt"))
    async with background() as tasks:
        uploads = UploadServer(job, tasks)
        async with uploads.server.listening(job.host, job.port, secured, drain=False) as uploads.port:
            yield uploads
            tasks.cancel_scope.cancel()  # Before aiohttp breaks off the request that an attempt is reading.


async def receive(job: UploadJob) -> Outcome:
    async with upload_server(job) as uploads:
        return await uploads.outcome()
