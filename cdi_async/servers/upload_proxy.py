"""The upload proxy: checks a token, waits for the claim's pod, and streams the request to it."""

import html
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from pathlib import Path

import aiohttp
import anyio
import tenacity
from aiohttp import hdrs, web
from aiohttp.abc import AbstractResolver
from cryptography.hazmat.primitives.asymmetric import rsa
from prometheus_client import Counter
from yarl import URL

from cdi_async.api import names
from cdi_async.api.storage import Claim
from cdi_async.errors import UserError
from cdi_async.https import Body, BrokenBodyError, Server
from cdi_async.pki import tls, tokens
from cdi_async.policy.names import upload_service
from cdi_async.policy.protocol import UPLOAD_PORT
from cdi_async.policy.upload_routes import ARCHIVE_ROUTE, IMAGE_ROUTES, VERSIONS
from cdi_async.runtime import Client, Key
from cdi_async.runtime.auth.locate import Kubeconfig
from cdi_async.servers.surroundings import surroundings

log = logging.getLogger(__name__)

READY_SECONDS = 10.0
CONNECT_SECONDS = 10.0  # A headless Service's name resolves a while after its pod is ready.

_POLL_SECONDS = 0.5
_TIMEOUT = aiohttp.ClientTimeout(total=24 * 3600, connect=5)
_ANSWER_BYTES = 16 * 1024
_READ_BYTES = 64 * 1024  # Larger pieces save no CPU here, and cost memory with each upload.
_NOT_PASSED_ON = frozenset(
    {"authorization", "x-cdi-content-type", "host", "expect"}
    | {"connection", "keep-alive", "proxy-authorization", "te", "trailer", "transfer-encoding", "upgrade"}
)
_CORS_METHODS = frozenset({"HEAD", "GET", "POST", "PUT", "PATCH", "DELETE"})


def refusal(name: str, claim: Claim | None) -> str:
    """Why nothing can be uploaded into this claim, however long one waits. Clients match on these words."""
    if claim is None:
        return f"rejecting Upload Request for PVC {name} that doesn't exist"
    marks = claim.annotations
    if names.UPLOAD_TARGET not in marks:
        return f"PVC {name} is not an upload target"
    if marks.get(names.POD_PHASE, marks.get(names.LEGACY_UPLOAD_POD_PHASE)) == "Succeeded":
        return f"rejecting Upload Request for PVC {name} that already finished uploading"
    if (content := marks.get(names.CONTENT_TYPE, "")) not in ("", "kubevirt", "archive"):
        return f"rejecting upload request for PVC {name} - upload content-type {content} is invalid"
    return ""


class _Proxy:
    def __init__(
        self, server: Server, client: Client, session: aiohttp.ClientSession, key: Callable[[], rsa.RSAPublicKey]
    ) -> None:
        self._client, self._session, self._key = client, session, key
        self._bytes = Counter(f"{server.name}_bytes", "Bytes passed on to upload pods.", registry=server.registry)

    async def handle(self, request: web.Request) -> web.Response:
        if request.method == hdrs.METH_OPTIONS and hdrs.ACCESS_CONTROL_REQUEST_METHOD in request.headers:
            return _preflight(request)
        body = Body(request)
        claim = await self._ready_claim(self._target(request))
        try:
            response = await self._forward(request, body, claim)
        except (aiohttp.ClientError, BrokenBodyError, TimeoutError) as error:
            cause = error.__cause__ if isinstance(error.__cause__, BrokenBodyError) else error
            response = web.Response(status=502, text=f"error in upload-proxy: {str(cause) or 'timed out'}")
        if request.method == hdrs.METH_POST:
            log.info(
                "Upload ended", extra={"claim": str(claim.key), "status": response.status, "answer": response.text}
            )
        return response

    def _target(self, request: web.Request) -> Key:
        match request.headers.get(hdrs.AUTHORIZATION, "").split():
            case [scheme, token] if scheme.lower() == "bearer":
                pass
            case _:
                raise web.HTTPBadRequest(text="")
        try:
            grant = tokens.verify(token, self._key(), datetime.now(UTC))
        except tokens.InvalidTokenError as error:
            expired = isinstance(error, tokens.ExpiredTokenError)
            log.info("Refused a token: %s", error)
            raise web.HTTPUnauthorized(text=str(error) if expired else "") from error
        is_upload = grant.operation == tokens.UPLOAD and grant.resource.resource == tokens.CLAIMS.resource
        if not (is_upload and grant.namespace and grant.name):
            raise web.HTTPBadRequest(text="")
        return Key(grant.namespace, grant.name)

    async def _ready_claim(self, key: Key) -> Claim:
        deadline = time.monotonic() + READY_SECONDS
        while True:
            try:
                claim = await self._client.get(Claim, key)
            except UserError as error:
                raise _unavailable(f"Cannot read PVC {key.name}. {error}") from error
            if (why := refusal(key.name, claim)) or not claim:
                raise _unavailable(why)
            if claim.annotations.get(names.POD_READY) == "true":
                return claim
            if time.monotonic() >= deadline:
                raise _unavailable(
                    f"timed out waiting for the upload pod of PVC {key.name} to be ready. "
                    f"See why with: cdi-async explain pvc/{key.name} -n {key.namespace}"
                )
            await anyio.sleep(_POLL_SECONDS)

    async def _forward(self, request: web.Request, body: Body, claim: Claim) -> web.Response:
        path = request.path
        if claim.annotations.get(names.CONTENT_TYPE) == "archive":
            path = f"{path.rpartition('/')[0]}/{ARCHIVE_ROUTE}"
        host = f"{upload_service(claim.name)}.{claim.namespace}.svc"
        headers = [(name, value) for name, value in request.headers.items() if name.lower() not in _NOT_PASSED_ON]

        async def send() -> aiohttp.ClientResponse:
            return await self._session.request(
                request.method,
                URL.build(scheme="https", host=host, port=UPLOAD_PORT, path=path),
                headers=headers,
                data=self._counted(body) if request.body_exists else None,
                expect100=request.body_exists,  # So a refusal comes before the bytes, not in a race with them.
                allow_redirects=False,
            )

        until_connected = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type((aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)),
            stop=tenacity.stop_after_delay(CONNECT_SECONDS),
            wait=tenacity.wait_exponential(multiplier=0.05, max=1),
            reraise=True,
        )
        answer: aiohttp.ClientResponse = await until_connected(send)
        async with answer:
            # A tenant can stand in for its own pod, so only a status and a little plain text go back.
            text = b""
            while len(text) < _ANSWER_BYTES and (more := await answer.content.read(_ANSWER_BYTES)):
                text += more
            return web.Response(status=answer.status, text=text.decode(errors="replace"))

    async def _counted(self, body: Body) -> AsyncIterator[bytes]:
        async for chunk in body:
            self._bytes.inc(len(chunk))
            yield chunk


def _unavailable(why: str) -> web.HTTPException:
    return web.HTTPServiceUnavailable(text=html.escape(why, quote=False))


def _preflight(request: web.Request) -> web.Response:
    response = web.Response(headers={hdrs.VARY: "Access-Control-Request-Method, Access-Control-Request-Headers"})
    if (method := request.headers[hdrs.ACCESS_CONTROL_REQUEST_METHOD].upper()) in _CORS_METHODS:
        response.headers[hdrs.ACCESS_CONTROL_ALLOW_METHODS] = method
        if wanted := request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_HEADERS):
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_HEADERS] = wanted
    return response


async def _open_to_browsers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = "*"
    response.headers["X-Content-Type-Options"] = "nosniff"


@asynccontextmanager
async def upload_proxy(
    address: tuple[str | None, int],
    *,
    tls_directory: Path,
    client_tls_directory: Path,
    server_authorities: Path,
    public_key: Path,
    kubeconfig: Kubeconfig = None,
    resolver: AbstractResolver | None = None,
) -> AsyncIterator[int]:
    """Serve while the block runs, and yield the port. `resolver` stands in for the cluster's DNS."""
    key = tls.reloading_file(public_key, tokens.read_public_key)
    # Nothing is remembered between uploads: the pod behind a name comes and goes.
    connector = aiohttp.TCPConnector(
        ssl=tls.client_context(client_tls_directory, server_authorities),
        resolver=resolver,
        use_dns_cache=False,
        force_close=True,
        limit=0,
    )
    session = aiohttp.ClientSession(
        connector=connector,
        timeout=_TIMEOUT,
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=(hdrs.CONTENT_TYPE, hdrs.ACCEPT_ENCODING),
    )
    async with session, surroundings(kubeconfig) as cluster:
        server = Server("cdi_uploadproxy", read_bytes=_READ_BYTES)
        server.app.on_response_prepare.append(_open_to_browsers)
        proxy = _Proxy(server, cluster.client, session, key)
        for version in VERSIONS:
            for route in IMAGE_ROUTES:
                server.add_streaming_route(f"/{version}/{route}", proxy.handle)
        async with server.listening(*address, tls.server_context(tls_directory, settings=cluster.tls_settings)) as port:
            yield port
