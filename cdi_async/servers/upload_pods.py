"""The upload proxy's client: reaches a claim's pod, and notices when that has vanished."""

import socket
import ssl
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import aiohttp
import anyio
import tenacity
from aiohttp import hdrs
from aiohttp.abc import AbstractResolver
from yarl import URL

from cdi_async.errors import UserError
from cdi_async.protocol.jobs import UPLOAD_PORT
from cdi_async.runtime import Key
from cdi_async.storage.object_names import upload_service
from cdi_async.tasks import background

CONNECT_SECONDS = 10.0  # A headless Service's name resolves a while after its pod is ready.
PROBE_SECONDS = 10.0
SILENCE_SECONDS = 60.0

_TIMEOUT = aiohttp.ClientTimeout(total=24 * 3600, connect=5)
_LOOKUP_SECONDS = 5
_ANSWER_BYTES = 16 * 1024


class PodLostError(UserError):
    """The pod cannot be found, or has stopped answering."""


class _UnresolvedError(PodLostError):
    pass


class PodAnswer(NamedTuple):
    """A tenant can stand in for its own pod, so pass on no header unchecked, and the text only as plain text."""

    status: int
    text: str
    headers: Mapping[str, str]


class UploadPods:
    def __init__(self, session: aiohttp.ClientSession, resolver: AbstractResolver) -> None:
        self._session, self._resolver = session, resolver

    async def send(
        self, claim: Key, method: str, path: str, headers: Sequence[tuple[str, str]], data: AsyncIterator[bytes] | None
    ) -> PodAnswer:
        """Forward a request. It waits as long as the pod answers probes."""
        host = f"{upload_service(claim.name)}.{claim.namespace}.svc"

        async def attempt() -> PodAnswer:
            origin = await self._locate(host)
            async with background() as tasks:
                tasks.start_soon(self._probe, origin, host, claim)
                async with self._session.request(
                    method,
                    origin.with_path(path),
                    server_hostname=host,
                    headers=headers,
                    data=data,
                    expect100=data is not None,  # So a refusal comes before the bytes, not in a race with them.
                    allow_redirects=False,
                ) as answer:
                    text = b""
                    while len(text) < _ANSWER_BYTES and (more := await answer.content.read(_ANSWER_BYTES)):
                        text += more
            return PodAnswer(answer.status, text.decode(errors="replace"), answer.headers)

        unreached = (_UnresolvedError, aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
        until_connected = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(unreached),
            stop=tenacity.stop_after_delay(CONNECT_SECONDS),
            wait=tenacity.wait_exponential(multiplier=0.05, max=1),
            reraise=True,
        )
        return await until_connected(attempt)

    async def _locate(self, host: str) -> URL:
        """Resolve the pod once. Its name does not resolve while it is not ready, and later leads to its successor."""
        try:
            with anyio.fail_after(_LOOKUP_SECONDS):
                found, *_ = await self._resolver.resolve(host, UPLOAD_PORT, socket.AF_UNSPEC)
        except OSError as error:
            raise _UnresolvedError(f"cannot resolve {host}: {error.strerror or 'timed out'}") from error
        return URL.build(scheme="https", host=found["host"], port=found["port"])

    async def _probe(self, origin: URL, host: str, claim: Key) -> None:
        """Raise once the pod stops answering. A lost node closes no connection, so silence alone tells nothing."""
        with anyio.move_on_after(SILENCE_SECONDS) as silence:
            while True:
                await anyio.sleep(PROBE_SECONDS)
                with suppress(aiohttp.ClientError, OSError):
                    async with self._session.get(origin / "healthz", server_hostname=host, allow_redirects=False):
                        silence.deadline = anyio.current_time() + SILENCE_SECONDS
        raise PodLostError(
            f"the upload pod of PVC {claim.name} has not answered for {SILENCE_SECONDS:g} s. "
            "Check its node, and send the image again when a pod is ready."
        )


@asynccontextmanager
async def upload_pods(tls: ssl.SSLContext, resolver: AbstractResolver | None = None) -> AsyncIterator[UploadPods]:
    # Nothing is remembered between uploads: the pod behind a name comes and goes.
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=tls, force_close=True, limit=0),
        timeout=_TIMEOUT,
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=(hdrs.CONTENT_TYPE, hdrs.ACCEPT_ENCODING),
    ) as session:
        yield UploadPods(session, resolver or aiohttp.ThreadedResolver())
