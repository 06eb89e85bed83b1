"""The upload proxy: checks a token, waits for the claim's pod, and streams the request to it."""

import html
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote

import aiohttp
import anyio
from aiohttp import hdrs, web
from aiohttp.abc import AbstractResolver
from prometheus_client import Counter

from cdi_async.api import names
from cdi_async.api.storage import Claim
from cdi_async.errors import UserError
from cdi_async.monitoring.access import MetricsAccess
from cdi_async.net.https import Body, BrokenBodyError, Server
from cdi_async.pki import tls, tokens
from cdi_async.protocol import routes, tus
from cdi_async.runtime import Client, Key
from cdi_async.runtime.auth.locate import Kubeconfig
from cdi_async.servers import upload_tus
from cdi_async.servers.cluster import open_cluster
from cdi_async.servers.upload_pods import PodAnswer, PodLostError, UploadPods, upload_pods
from cdi_async.storage.import_source import archive_member
from cdi_async.storage.prime import filled_name
from cdi_async.storage.requests import Request, count, pod_phase, populator_request

log = logging.getLogger(__name__)

READY_SECONDS = 10.0
RECORD_SECONDS = 60.0  # From the pod's 200 until the controller has marked the claim.
REQUESTS_PER_CLAIM = 4
REQUESTS_PER_NAMESPACE = 128
REQUESTS = 256

_FAILED = "error in upload-proxy: "
_POLL_SECONDS = 0.5
_OPTION_CHARACTERS = 1024  # So that any annotation fits in a header.
_READ_BYTES = 64 * 1024  # Larger pieces save no CPU here, and cost memory with each upload.
_NOT_PASSED_ON = frozenset(
    {"authorization", "x-cdi-content-type", "host", "expect"}
    | {routes.CHECKSUM_HEADER.lower(), routes.MEMBER_HEADER.lower()}
    | {"connection", "keep-alive", "proxy-authorization", "te", "trailer", "transfer-encoding", "upgrade"}
)
_CORS_METHODS = frozenset({"HEAD", "GET", "POST", "PUT", "PATCH", "DELETE"})


def refusal(name: str, claim: Claim | None) -> str:
    """Why nothing can be uploaded into this claim, however long one waits. Clients match on these words."""
    if claim is None:
        return f"rejecting Upload Request for PVC {name} that doesn't exist"
    annotations = claim.annotations
    if names.UPLOAD_TARGET not in annotations and populator_request(claim) is not Request.UPLOAD:
        return f"PVC {name} is not an upload target"
    if pod_phase(claim) == "Succeeded":
        return f"rejecting Upload Request for PVC {name} that already finished uploading"
    if (content := annotations.get(names.CONTENT_TYPE, "")) not in ("", "kubevirt", "archive"):
        return f"rejecting upload request for PVC {name} - upload content-type {content} is invalid"
    return ""


def _why_lost(before: Claim, claim: Claim | None) -> str:
    """An error message if the claim or its pod has been lost since `before`; otherwise empty."""
    if not claim or claim.terminating or claim.metadata.uid != before.metadata.uid:
        return f"PVC {before.name} was deleted during the upload. Create it again, and send the image again."
    restarts, earlier = (count(each.annotations.get(names.POD_RESTARTS)) for each in (claim, before))
    if pod_phase(claim) != "Succeeded" and (pod_phase(claim) != pod_phase(before) or restarts != earlier):
        return (
            f"the upload pod of PVC {before.name} was lost before the upload was on record. "
            "Send the image again when its successor is ready."
        )
    return ""


class _Proxy:
    def __init__(
        self, server: Server, client: Client, pods: UploadPods, key: Callable[[], tuple[tokens.PublicKey, ...]]
    ) -> None:
        self._client, self._pods, self._key = client, pods, key
        self._running: list[Key] = []
        self._bytes = Counter(f"{server.name}_bytes", "Bytes passed on to upload pods.", registry=server.registry)

    async def handle(self, request: web.Request) -> web.Response:
        if request.method == hdrs.METH_OPTIONS and hdrs.ACCESS_CONTROL_REQUEST_METHOD in request.headers:
            return _preflight(request)
        body = Body(request)
        key = self._target(request)
        with self._limited(key):
            claim = await self._ready_claim(key)
            response = await self._forward(request, body, claim)
            if response.status == 200 and request.method == hdrs.METH_POST and not request.path.endswith("-async"):
                response = await self._await_succeeded(request, claim)
        if request.method == hdrs.METH_POST:
            log.info(
                "Upload ended", extra={"claim": str(claim.key), "status": response.status, "answer": response.text}
            )
        return response

    async def handle_tus(self, request: web.Request) -> web.Response:
        if request.method == hdrs.METH_OPTIONS:
            is_preflight = hdrs.ACCESS_CONTROL_REQUEST_METHOD in request.headers
            return _preflight(request) if is_preflight else web.Response(status=204)
        body, method = Body(request), upload_tus.method_of(request)
        key = self._target(request)
        # With no length, a body that is cut can be ended in good order, and the pod keeps all that we got of it.
        headers = [(name, value) for name, value in _passed_on(request) if name.lower() != "content-length"]
        data = upload_tus.until_cut(self._counted(body)) if method == hdrs.METH_PATCH else None
        with self._limited(key):
            claim = await self._ready_claim(key)
            response = upload_tus.response_to(await self._send(claim, method, request.path, headers, data), key.name)
        if response.status >= 400 or upload_tus.is_last(method, response):
            log.info("Upload ended", extra={"claim": str(key), "status": response.status, "answer": response.text})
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

    @contextmanager
    def _limited(self, key: Key) -> Iterator[None]:
        """Count a request against the limits that bound the proxy's memory."""
        in_namespace = sum(each.namespace == key.namespace for each in self._running)
        for running, limit, scope in (
            (self._running.count(key), REQUESTS_PER_CLAIM, f"for PVC {key.name}"),
            (in_namespace, REQUESTS_PER_NAMESPACE, f"in namespace {key.namespace}"),
            (len(self._running), REQUESTS, "through this proxy"),
        ):
            if running >= limit:
                raise _unavailable(f"{limit} uploads are under way {scope}. Try again when one has ended.")
        self._running.append(key)
        try:
            yield
        finally:
            self._running.remove(key)

    async def _ready_claim(self, key: Key) -> Claim:
        deadline = time.monotonic() + READY_SECONDS
        while True:
            try:
                claim = await self._client.get(Claim, key)
            except UserError as error:
                raise _unavailable(f"Cannot read PVC {key.name}. {error}") from error
            if (reason := refusal(key.name, claim)) or not claim:
                raise _unavailable(reason)
            if claim.annotations.get(names.POD_READY) == "true":
                return claim
            if time.monotonic() >= deadline:
                raise _unavailable(
                    f"timed out waiting for the upload pod of PVC {key.name} to be ready. See why with: {_explain(key)}"
                )
            await anyio.sleep(_POLL_SECONDS)

    async def _forward(self, request: web.Request, body: Body, claim: Claim) -> web.Response:
        path = request.path
        if claim.annotations.get(names.CONTENT_TYPE) == "archive":
            path = f"{path.rpartition('/')[0]}/{routes.ARCHIVE_ROUTE}"
        data = self._counted(body) if request.body_exists else None
        answer = await self._send(claim, request.method, path, _passed_on(request), data)
        return web.Response(status=answer.status, text=answer.text)

    async def _send(
        self, claim: Claim, method: str, path: str, headers: list[tuple[str, str]], data: AsyncIterator[bytes] | None
    ) -> PodAnswer:
        pod, options = Key(claim.namespace, filled_name(claim)), _options(claim)
        try:
            if any(options.values()) and method == hdrs.METH_POST and not await self._takes_options(pod):
                text = (
                    f"The upload pod of PVC {claim.name} is from an earlier release, and would ignore the PVC's "
                    "checksum or member. Send the image again when it has been replaced."
                )
                return PodAnswer(503, text, {})
            return await self._pods.send(pod, method, path, [*headers, *options.items()], data)
        except (aiohttp.ClientError, OSError, BrokenBodyError, PodLostError) as error:
            cause = error.__cause__ if isinstance(error.__cause__, BrokenBodyError) else error
            return PodAnswer(502, f"{_FAILED}{str(cause) or 'timed out'}", {})

    async def _takes_options(self, pod: Key) -> bool:
        """Checksums and members came with tus."""
        return tus.RESUMABLE in (await self._pods.send(pod, hdrs.METH_OPTIONS, routes.RESUMABLE_PATH, (), None)).headers

    async def _await_succeeded(self, request: web.Request, before: Claim) -> web.Response:
        """200 once the claim is Succeeded. Until then, a pod that is lost takes the upload with it."""
        key, pause = before.key, _POLL_SECONDS / 10
        with anyio.move_on_after(RECORD_SECONDS):
            while True:
                await anyio.sleep(pause)
                if not request.transport:  # Waiting on would only delay a shutdown.
                    return web.Response(status=202, text="The client left before the upload was on record.")
                pause = min(1.5 * pause, _POLL_SECONDS)
                with suppress(UserError):  # The API server may be back in time.
                    claim = await self._client.get(Claim, key)
                    if lost := _why_lost(before, claim):
                        return _failure(502, lost)
                    if claim and pod_phase(claim) == "Succeeded":
                        return web.Response(text="")
        return _failure(
            504,
            f"the image arrived, but PVC {key.name} was not marked Succeeded within {RECORD_SECONDS:g} s. "
            f"Send the image again unless it is by now. See with: {_explain(key)}",
        )

    async def _counted(self, body: Body) -> AsyncIterator[bytes]:
        async for chunk in body:
            self._bytes.inc(len(chunk))
            yield chunk


def _passed_on(request: web.Request) -> list[tuple[str, str]]:
    return [(name, value) for name, value in request.headers.items() if name.lower() not in _NOT_PASSED_ON]


def _options(claim: Claim) -> dict[str, str]:
    """The headers that bring a claim's annotations to a pod which may have started before they were set."""
    checksum, member = claim.annotations.get(names.IMPORT_CHECKSUM, "").strip(), archive_member(claim.annotations)
    options = {routes.CHECKSUM_HEADER: checksum, routes.MEMBER_HEADER: member}
    return {header: quote(value[:_OPTION_CHARACTERS]) for header, value in options.items()}


def _explain(key: Key) -> str:
    return f"cdi-async explain pvc/{key.name} -n {key.namespace}"


def _failure(status: int, reason: str) -> web.Response:
    return web.Response(status=status, text=f"{_FAILED}{reason}")


def _unavailable(reason: str) -> web.HTTPException:
    return web.HTTPServiceUnavailable(text=html.escape(reason, quote=False))


def _preflight(request: web.Request) -> web.Response:
    response = web.Response(headers={hdrs.VARY: "Access-Control-Request-Method, Access-Control-Request-Headers"})
    if (method := request.headers[hdrs.ACCESS_CONTROL_REQUEST_METHOD].upper()) in _CORS_METHODS:
        response.headers[hdrs.ACCESS_CONTROL_ALLOW_METHODS] = method
        if wanted := request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_HEADERS):
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_HEADERS] = wanted
    return response


async def _add_browser_headers(_: web.Request, response: web.StreamResponse) -> None:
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
    metrics_authenticated: bool = False,
    kubeconfig: Kubeconfig = None,
    resolver: AbstractResolver | None = None,
) -> AsyncIterator[int]:
    """Serve while the block runs, and yield the port. `resolver` stands in for the cluster's DNS."""
    key = tls.reloading_file(public_key, tokens.read_public_keys)
    secured = tls.client_context(client_tls_directory, server_authorities)
    async with upload_pods(secured, resolver) as pods, open_cluster(kubeconfig) as cluster:
        server = Server("cdi_uploadproxy", read_bytes=_READ_BYTES)
        if metrics_authenticated:
            server.app.middlewares.append(MetricsAccess(cluster.client).middleware)
        server.app.on_response_prepare.extend((_add_browser_headers, upload_tus.add_headers))
        proxy = _Proxy(server, cluster.client, pods, key)
        for version in routes.VERSIONS:
            for route in routes.IMAGE_ROUTES:
                server.add_streaming_route(f"/{version}/{route}", proxy.handle)
        for path in routes.RESUMABLE_ROUTES:
            server.add_streaming_route(path, proxy.handle_tus)
        async with server.listening(*address, tls.server_context(tls_directory, settings=cluster.tls_settings)) as port:
            yield port
