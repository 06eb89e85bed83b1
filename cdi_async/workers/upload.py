"""The server in an upload pod. It takes one upload at a time, and ends when one has filled the volume."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import anyio
import msgspec
from aiohttp import hdrs, web
from anyio.abc import TaskGroup
from prometheus_client import Gauge

from cdi_async import images
from cdi_async.errors import UserError
from cdi_async.net.https import Body, Server
from cdi_async.pki import tls
from cdi_async.protocol.jobs import CLONE_PATH, UploadJob, Volume
from cdi_async.protocol.outcomes import Outcome, Progress, Result
from cdi_async.protocol.routes import ARCHIVE_ROUTE, IMAGE_ROUTES, VERSIONS
from cdi_async.tasks import background
from cdi_async.workers import form
from cdi_async.workers.job import TOO_SMALL, ProgressLog, spool, spool_full, target, too_small

log = logging.getLogger(__name__)

# virtctl tries again at once, while the attempt that it lost may still be cleaning up.
LOCK_WAIT_SECONDS = 2.0

Fill = Callable[[Callable[[], None]], Awaitable[Outcome]]
"""Fills the volume from one request. It may call its argument to have 200 sent before it is done."""


class UploadServer:
    def __init__(self, job: UploadJob, tasks: TaskGroup) -> None:
        self.port = job.port
        self.server = Server("cdi_uploadserver")
        self._job, self._tasks = job, tasks
        self._target = target(job.volume)
        self._volume_lock = asyncio.Lock()
        self._outcome: Outcome | None = None
        self._ended = asyncio.Event()
        self._received = Gauge(
            "cdi_uploadserver_received_bytes", "Bytes of the latest upload so far.", registry=self.server.registry
        )
        if job.clone:
            self.server.add_streaming_route(CLONE_PATH, self._handle_clone)
            return
        for version in VERSIONS:
            for route in (*IMAGE_ROUTES, ARCHIVE_ROUTE):
                self.server.add_streaming_route(f"/{version}/{route}", partial(self._handle, route))

    async def outcome(self) -> Outcome:
        """Wait for the outcome. An upload that is running at the deadline may still finish."""
        deadline = self._job.deadline
        with anyio.move_on_after((deadline - datetime.now(UTC)).total_seconds() if deadline else None):
            await self._ended.wait()
        async with self._volume_lock:
            if not self._outcome:
                self._outcome = Outcome(result=Result.DEADLINE, message="Deadline Passed", deadline_passed=True)
            return self._outcome

    async def accept(self, request: web.Request, fill: Fill) -> web.Response:
        """Check the sender, and run `fill` if the volume is free. It runs on even if the sender leaves."""
        if tls.peer_name(request.get_extra_info("peercert")) != self._job.client_name:
            raise web.HTTPUnauthorized(text="This needs the sender's client certificate. Go through the upload proxy.")
        try:
            await asyncio.wait_for(self._volume_lock.acquire(), LOCK_WAIT_SECONDS)
        except TimeoutError:
            raise web.HTTPServiceUnavailable(text="Another upload into this volume is under way.") from None
        if self._outcome:
            self._volume_lock.release()
            if self._outcome.result is Result.COMPLETE:
                raise web.HTTPConflict(text="This volume has already been uploaded.")
            raise web.HTTPServiceUnavailable(text="The upload pod is being replaced. Send the image again.")
        answer: asyncio.Future[web.Response] = asyncio.get_running_loop().create_future()
        self._tasks.start_soon(self._attempt, fill, answer)
        return await answer

    async def _handle(self, route: str, request: web.Request) -> web.Response:
        if request.method == hdrs.METH_HEAD and route.endswith("-async"):
            return web.Response()
        if request.method != hdrs.METH_POST:
            raise web.HTTPNotFound
        return await self.accept(request, partial(self._import, route, request, Body(request)))

    async def _handle_clone(self, request: web.Request) -> web.Response:
        from cdi_async.workers.clone.receiver import receive_copy

        body = Body(request)
        return await self.accept(request, lambda _: receive_copy(body, self._job.volume))

    async def _import(self, route: str, request: web.Request, body: Body, answer_now: Callable[[], None]) -> Outcome:
        if route == ARCHIVE_ROUTE and not self._job.volume.archive:
            raise images.SettingError("This volume takes a disk. For an archive, make one with contentType archive.")
        source = images.StreamSource(body, request.content_length)
        if "-form" in route:
            source = images.StreamSource(await form.file_part(request.headers.get(hdrs.CONTENT_TYPE, ""), body))
        progress_log = ProgressLog()

        def report(progress: images.Progress) -> None:
            self._received.set(progress.done_bytes)
            progress_log(progress)

        imported = await images.import_image(
            source,
            self._target,
            spool=spool(self._job.scratch),
            on_progress=report,
            on_received=answer_now if route.endswith("-async") else None,
        )
        return Outcome(result=Result.COMPLETE, message="Upload Complete", preallocation_applied=imported.preallocated)

    async def _attempt(self, fill: Fill, answer: asyncio.Future[web.Response]) -> None:
        def send(status: int = 200, text: str = "") -> None:
            if not answer.done():
                answer.set_result(web.Response(status=status, text=text.encode(errors="replace").decode()))

        # The controller replaces no pod whose log ends with progress.
        print(msgspec.json.encode(Progress(progress=None)).decode(), flush=True)
        try:
            self._outcome = await fill(send)
            if self._outcome.result is not Result.COMPLETE:
                send(500, self._outcome.message)
            send()
        except UserError as error:
            log.warning("The upload failed: %s", error)
            status, text = _failure(error)
            # The sender cannot fix a lack of space. Ending the pod reports it on the DataVolume.
            if isinstance(error, images.OutOfSpaceError):
                self._outcome = too_small(error, self._job.volume)
            elif isinstance(error, images.SpoolFullError):
                self._outcome = spool_full(error, self._job.scratch)
                text = f"Saving stream failed: {self._outcome.message}"
                if self._outcome.result is Result.NEEDS_SCRATCH:
                    status, text = 503, "This image needs scratch space, which is being added. Send it again."
            elif answer.done():  # The sender already got 200, so only a restart can report the failure.
                self._outcome = Outcome(result=Result.RETRY, message=text)
            send(status, text)
        finally:
            send(500, "Saving stream failed: the upload pod is stopping. Send the image again.")
            self._volume_lock.release()
            if self._outcome:
                self._ended.set()


def _failure(error: UserError) -> tuple[int, str]:
    match error:
        case form.FormError():
            return 400, str(error)
        case images.TooLargeError() | images.OutOfSpaceError():
            lead = "Saving stream failed: effective image size is larger than the reported available storage"
            return 400, f"{lead}: {error} ({TOO_SMALL})"
    return 500, f"Saving stream failed: {error}"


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


async def receive(job: UploadJob) -> Outcome:
    async with upload_server(job) as uploads:
        return await uploads.outcome()
