"""The aggregated API that hands out upload tokens. It also serves the admission webhooks."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import msgspec
from aiohttp import web

from cdi_async.api.access_review import may
from cdi_async.api.core import ConfigMap
from cdi_async.api.upload import TOKEN_REQUESTS
from cdi_async.monitoring.access import MetricsAccess
from cdi_async.net.https import Server
from cdi_async.pki import tls, tokens
from cdi_async.runtime import Json, Model, RequestError, Source
from cdi_async.runtime.auth.locate import Kubeconfig
from cdi_async.servers import discovery, front_proxy
from cdi_async.servers.cluster import open_cluster
from cdi_async.servers.webhooks import webhooks
from cdi_async.servers.webhooks.context import Context

log = logging.getLogger(__name__)


class _Spec(Model, frozen=True, kw_only=True):
    pvc_name: str = ""


class _TokenRequest(Model, frozen=True, kw_only=True):
    metadata: Json | None = None
    spec: _Spec = _Spec()


@dataclass(frozen=True)
class _TokenApi:
    context: Context
    settings: Callable[[], ConfigMap | None]
    lifetime: timedelta

    async def create(self, request: web.Request) -> web.Response:
        kind, namespace = TOKEN_REQUESTS, request.match_info["namespace"]
        username = await self._authorize(request, namespace)
        try:
            asked = msgspec.json.decode(await request.read(), type=_TokenRequest)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise web.HTTPBadRequest(text=f"The body is not an {kind.name} in JSON: {error}") from error
        if not (claim := asked.spec.pvc_name):
            raise web.HTTPBadRequest(text="spec.pvcName is empty. Name the PVC to upload into.")
        grant = tokens.Grant.upload(namespace, claim)
        token = tokens.sign(grant, self.context.signing_key(), datetime.now(UTC), self.lifetime)
        log.info("Issued an upload token", extra={"user": username, "claim": f"{namespace}/{claim:.253}"})
        echo = msgspec.to_builtins(asked)
        return web.json_response(
            {"apiVersion": kind.api_version, "kind": kind.name, **echo, "status": {"token": token}}
        )

    async def _authorize(self, request: web.Request, namespace: str) -> str:
        kind = TOKEN_REQUESTS
        try:
            user = front_proxy.caller(
                self.settings(), tls.peer_name(request.get_extra_info("peercert")), request.headers
            )
            allowed = await may(
                self.context.client,
                user,
                verb="create",
                group=kind.group,
                version=discovery.VERSION,
                resource=kind.plural,
                namespace=namespace,
            )
        except front_proxy.UnknownCallerError as error:
            raise web.HTTPUnauthorized(text=str(error)) from error
        except RequestError as error:
            log.warning("Cannot check a user's rights: %s", error)
            raise web.HTTPInternalServerError(text=f"Cannot check your rights. {error}") from error
        if not allowed:
            raise web.HTTPUnauthorized(
                text=f"User {user.username} may not create {kind} in the namespace {namespace}. "
                "Bind the role cdi.kubevirt.io:edit there."
            )
        return user.username


async def _document(content: Json, _: web.Request) -> web.Response:
    return web.Response(body=msgspec.json.encode(content), content_type="application/json")


@asynccontextmanager
async def api_server(
    address: tuple[str | None, int],
    *,
    tls_directory: Path,
    signing_key: Path,
    token_lifetime: timedelta = tokens.LIFETIME,
    metrics_authenticated: bool = False,
    kubeconfig: Kubeconfig = None,
) -> AsyncIterator[int]:
    """Serve while the block runs, and yield the port."""
    key = tls.reloading_file(signing_key, tokens.read_signing_key)
    where = front_proxy.SETTINGS
    watched = Source(ConfigMap, namespace=where.namespace, fields=f"metadata.name={where.name}")
    async with open_cluster(kubeconfig, watched) as cluster:
        settings = partial(cluster.cache.get, ConfigMap, where)
        context = Context(cluster.client, key)
        server = Server("cdi_apiserver")
        if metrics_authenticated:
            server.app.middlewares.append(MetricsAccess(cluster.client).middleware)
        router = server.app.router
        router.add_post(discovery.CREATE_PATH, _TokenApi(context, settings, token_lifetime).create)
        for path, content in discovery.documents().items():
            for spelling in {path, f"{path.rstrip('/')}/"}:
                router.add_get(spelling, partial(_document, content))
        router.add_routes(webhook.route() for webhook in webhooks(context))
        secured = tls.server_context(tls_directory, lambda: front_proxy.authorities(settings()), cluster.tls_settings)
        async with server.listening(*address, secured) as port:
            yield port
