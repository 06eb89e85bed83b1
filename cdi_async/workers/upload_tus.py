"""An upload pod's side of tus: creates, continues, describes and terminates its one resumable upload."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from email.utils import format_datetime
from functools import partial

from aiohttp import hdrs, web

from cdi_async import images
from cdi_async.api import names
from cdi_async.net.https import Body
from cdi_async.protocol import tus
from cdi_async.protocol.jobs import Volume
from cdi_async.protocol.outcomes import Outcome
from cdi_async.protocol.routes import RESUMABLE_PATH
from cdi_async.workers.upload_attempts import Answer, Attempts, wait_while
from cdi_async.workers.upload_options import Options
from cdi_async.workers.upload_stream import AbandonedError, ResumableStream

_REMEMBERED = 8  # Uploads that have ended, so that their senders can hear why.

FillFrom = Callable[[ResumableStream, Options, Callable[[], None]], Awaitable[Outcome]]


@dataclass(frozen=True)
class _Upload:
    stream: ResumableStream
    metadata: str
    annotations: Options  # The claim's, when the upload was created.
    answer: asyncio.Future[Answer]  # Done when the image has passed its checks, or the upload has failed.

    @property
    def failure(self) -> Answer | None:
        return self.answer.result() if self.answer.done() and self.answer.result().status != 200 else None


class TusRoutes:
    def __init__(self, attempts: Attempts, volume: Volume, fill: FillFrom) -> None:
        self._attempts, self._volume, self._fill = attempts, volume, fill
        self._uploads: list[_Upload] = []  # The latest is last.

    async def handle(self, request: web.Request) -> web.Response:
        try:
            response = await self._dispatch(request)
        except web.HTTPException as refusal:
            response = web.Response(status=refusal.status, text=refusal.text)
        except (images.SettingError, tus.MetadataError) as error:
            response = web.Response(status=400, text=str(error))
        response.headers[tus.RESUMABLE] = tus.VERSION
        return response

    async def _dispatch(self, request: web.Request) -> web.Response:
        method, upload_id = request.method, request.match_info.get("id", "")
        if method == hdrs.METH_OPTIONS:
            return web.Response(status=204)
        if request.headers.get(tus.RESUMABLE) != tus.VERSION:
            raise web.HTTPPreconditionFailed(text=f"Send the header {tus.RESUMABLE}: {tus.VERSION}.")
        match method, bool(upload_id):
            case hdrs.METH_POST, False:
                return await self._create(request)
            case hdrs.METH_GET, False:
                return await self._describe_latest()
            case hdrs.METH_HEAD | hdrs.METH_GET, True:
                return await _describe(self._find(upload_id), method)
            case hdrs.METH_PATCH, True:
                return await self._append(request, self._find(upload_id))
            case hdrs.METH_DELETE, True:
                return await _terminate(self._find(upload_id))
        raise web.HTTPMethodNotAllowed(method, (), text=f"POST to {RESUMABLE_PATH}, then PATCH the Location it gives.")

    def _find(self, upload_id: str) -> _Upload:
        for upload in self._uploads:
            if upload.stream.id == upload_id:
                return upload
        raise web.HTTPNotFound(
            text="This PVC's upload pod knows no such upload; it may have been replaced. Start a new one."
        )

    async def _create(self, request: web.Request) -> web.Response:
        length, metadata = _number(request, tus.LENGTH), request.headers.get(tus.METADATA, "")
        if request.headers.get(tus.DEFER_LENGTH) != ("1" if length is None else None):
            raise web.HTTPBadRequest(text=f"Send either {tus.LENGTH} or {tus.DEFER_LENGTH}: 1.")
        if length == 0:
            raise web.HTTPBadRequest(text="The image is empty.")
        annotations = Options.of_claim(request.headers, self._volume)
        stream, options = ResumableStream(length), annotations.with_metadata(tus.decode_metadata(metadata))
        answer = await self._attempts.start(stream, partial(self._fill, stream, options))
        upload = _Upload(stream, metadata, annotations, answer)
        self._uploads = [*self._uploads[-_REMEMBERED:], upload]
        return _state(upload, 201)

    async def _describe_latest(self) -> web.Response:
        """Not in tus: lets a sender that has kept no notes find the upload to continue."""
        if self._uploads and not (latest := self._uploads[-1]).failure:
            await _settle(latest)
            if not latest.failure:
                return _state(latest, 200)
        return web.Response(status=204)

    async def _append(self, request: web.Request, upload: _Upload) -> web.Response:
        body, stream = Body(request), upload.stream
        offset, length = _number(request, tus.OFFSET), _number(request, tus.LENGTH)
        if request.content_type not in (tus.BYTES_TYPE, tus.SPARSE_TYPE):
            raise web.HTTPUnsupportedMediaType(text=f"Send the header Content-Type: {tus.BYTES_TYPE}.")
        if offset is None:
            raise web.HTTPBadRequest(text=f"Send the header {tus.OFFSET}.")
        if not stream.is_whole and Options.of_claim(request.headers, self._volume) != upload.annotations:
            stream.abandon(f"The PVC's annotation {names.IMPORT_CHECKSUM} or {names.IMPORT_MEMBER} was changed")
            await asyncio.wait([upload.answer])
        await _settle(upload)
        if upload.failure:
            return _refusal(upload.failure)
        if stream.is_receiving:
            return web.Response(status=423, text="Another request is sending to this upload.")
        if offset != stream.offset:
            raise web.HTTPConflict(text=f"The upload is at offset {stream.offset}, not {offset}. Ask with HEAD.")
        if length is not None and (length < offset or stream.length not in (None, length)):
            raise web.HTTPBadRequest(text=f"{tus.LENGTH} cannot be changed, or be less than the offset.")
        if not stream.is_whole:
            stream.length = stream.length if length is None else length
            taken = stream.append(body, sparse=request.content_type == tus.SPARSE_TYPE)
            await asyncio.wait([taken, upload.answer], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
            await _await_checks(upload)
        return _refusal(upload.failure) if upload.failure else _state(upload, 204)


async def _describe(upload: _Upload, method: str) -> web.Response:
    """GET is not in tus. It is HEAD with room to say why an upload has failed."""
    await _settle(upload)
    if not upload.failure:
        return _state(upload, 200)
    return web.Response(status=410) if method == hdrs.METH_HEAD else _refusal(upload.failure)


async def _terminate(upload: _Upload) -> web.Response:
    if upload.failure:
        raise web.HTTPGone(text=upload.failure.text)
    if upload.stream.is_whole:
        raise web.HTTPConflict(text="The whole image has arrived. To be rid of it, delete the DataVolume or PVC.")
    upload.stream.abandon("The sender cancelled the upload")
    await asyncio.wait([upload.answer])
    return web.Response(status=204)


async def _settle(upload: _Upload) -> None:
    """Let the offset come to rest: bytes of a request that was cut may still be on their way."""
    await wait_while(lambda: upload.stream.is_receiving and not upload.answer.done(), upload.stream.displace_request)
    await _await_checks(upload)


async def _await_checks(upload: _Upload) -> None:
    """A sender takes the last offset for success, so it must not see that before the image has passed its checks."""
    if upload.stream.is_whole:
        await asyncio.wait([upload.answer])


def _state(upload: _Upload, status: int) -> web.Response:
    stream = upload.stream
    headers = {
        hdrs.LOCATION: f"{RESUMABLE_PATH}/{stream.id}",
        tus.OFFSET: str(stream.offset),
        **({tus.DEFER_LENGTH: "1"} if stream.length is None else {tus.LENGTH: str(stream.length)}),
        tus.METADATA: upload.metadata,
        tus.EXPIRES: "" if stream.is_whole else format_datetime(stream.expires, usegmt=True),
        tus.DIGEST: stream.digest,
    }
    return web.Response(status=status, headers={name: value for name, value in headers.items() if value})


def _refusal(failure: Answer) -> web.Response:
    """tus clients start over after 410, try again after a 5xx, and stop at any other 4xx."""
    if isinstance(failure.error, AbandonedError):
        return web.Response(status=410, text=str(failure.error))
    return web.Response(status=400 if failure.status == 500 and failure.error else failure.status, text=failure.text)


def _number(request: web.Request, header: str) -> int | None:
    if (text := request.headers.get(header)) is None:
        return None
    if not (text.isascii() and text.isdecimal() and len(text) < 19):
        raise web.HTTPBadRequest(text=f"{header} must be a number of bytes.")
    return int(text)
