"""Gives an upload pod's volume to one attempt at a time, and turns an attempt's end into an answer and an outcome."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import NamedTuple, Protocol

import anyio
import msgspec
from aiohttp import web
from anyio.abc import TaskGroup

from cdi_async import images
from cdi_async.api import names
from cdi_async.errors import UserError
from cdi_async.protocol.jobs import UploadJob
from cdi_async.protocol.outcomes import Outcome, Progress, Result
from cdi_async.workers import form
from cdi_async.workers.job import TOO_SMALL, spool_full, too_small

log = logging.getLogger(__name__)

SILENCE_SECONDS = 3.0  # A sender that has been silent for so long gives way to the next.
WAIT_SECONDS = 5.0  # How long the next waits for that, and for the earlier attempt to clean up.

_POLL_SECONDS = 0.02
_NEEDS_SCRATCH = (
    "This image needs scratch space, which is being added. Send it again. To have the space from the start, create "
    f'the DataVolume or PVC with the annotation {names.REQUIRES_SCRATCH}: "true".'
)

Fill = Callable[[Callable[[], None]], Awaitable[Outcome]]
"""Fills the volume from one upload. It may call its argument to have 200 sent before it is done."""


class Sender(Protocol):
    def displace(self, silent_seconds: float) -> None:
        """End this sender's attempt if it has been silent for that long."""


class Answer(NamedTuple):
    status: int = 200
    text: str = ""
    error: UserError | None = None


async def wait_while(is_busy: Callable[[], bool], displace: Callable[[float], None]) -> None:
    """Wait a few seconds for a sender to finish, and displace it if it falls silent."""
    with anyio.move_on_after(WAIT_SECONDS):
        while is_busy():
            displace(SILENCE_SECONDS)
            await anyio.sleep(_POLL_SECONDS)


class Attempts:
    def __init__(self, job: UploadJob, tasks: TaskGroup) -> None:
        self._job, self._tasks = job, tasks
        self._volume_lock = asyncio.Lock()
        self._sender: Sender | None = None
        self._outcome: Outcome | None = None
        self._ended = asyncio.Event()

    async def outcome(self) -> Outcome:
        """Wait for the outcome. An upload that is running at the deadline may still finish."""
        deadline = self._job.deadline
        with anyio.move_on_after((deadline - datetime.now(UTC)).total_seconds() if deadline else None):
            await self._ended.wait()
        async with self._volume_lock:
            if not self._outcome:
                self._outcome = Outcome(result=Result.DEADLINE, message="Deadline Passed", deadline_passed=True)
            return self._outcome

    async def start(self, sender: Sender, fill: Fill) -> asyncio.Future[Answer]:
        """Run `fill` if the volume is free, or raise the refusal. It runs on even if the sender leaves."""
        await wait_while(self._volume_lock.locked, self._displace)
        if self._volume_lock.locked():
            raise web.HTTPServiceUnavailable(text="Another upload into this volume is under way.")
        await self._volume_lock.acquire()
        if self._outcome:
            self._volume_lock.release()
            if self._outcome.result is Result.COMPLETE:
                raise web.HTTPConflict(text="This volume has already been uploaded.")
            raise web.HTTPServiceUnavailable(text="The upload pod is being replaced. Send the image again.")
        self._sender = sender
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._tasks.start_soon(self._run, fill, answer)
        return answer

    def _displace(self, silent_seconds: float) -> None:
        if self._sender:
            self._sender.displace(silent_seconds)

    async def _run(self, fill: Fill, answer: asyncio.Future[Answer]) -> None:
        def send(status: int = 200, text: str = "", error: UserError | None = None) -> None:
            if not answer.done():
                answer.set_result(Answer(status, text.encode(errors="replace").decode(), error))

        # The controller replaces no pod whose log ends with progress.
        print(msgspec.json.encode(Progress(progress=None)).decode(), flush=True)
        try:
            self._outcome = await fill(send)
            if self._outcome.result is not Result.COMPLETE:
                send(500, self._outcome.message)
            send()
        except UserError as error:
            status, cause = _failure(error)
            log.warning("The upload failed: %s", cause)
            text = cause if isinstance(error, form.FormError) else f"Saving stream failed: {cause}"
            # The sender cannot fix a lack of space. Ending the pod reports it on the DataVolume.
            if isinstance(error, images.OutOfSpaceError):
                self._outcome = too_small(error, self._job.volume)
            elif isinstance(error, images.SpoolFullError):
                self._outcome = spool_full(error, self._job.scratch)
                text = f"Saving stream failed: {self._outcome.message}"
                if self._outcome.result is Result.NEEDS_SCRATCH:
                    status, text = 503, _NEEDS_SCRATCH
            elif answer.done():  # The sender already got 200, so only a restart can report the failure.
                self._outcome = Outcome(result=Result.RETRY, message=text)
            send(status, text, error)
        finally:
            send(500, "Saving stream failed: the upload pod is stopping. Send the image again.")
            self._sender = None
            self._volume_lock.release()
            if self._outcome:
                self._ended.set()


def _failure(error: UserError) -> tuple[int, str]:
    match error:
        case form.FormError():
            return 400, str(error)
        case images.TooLargeError() | images.OutOfSpaceError():
            return 400, f"effective image size is larger than the reported available storage: {error} ({TOO_SMALL})"
    return 500, str(error)
