"""A server that answers as a test tells it to, for wire faults that a real API server will not produce."""

import asyncio
import json
from collections import deque, namedtuple
from contextlib import asynccontextmanager

from aiohttp import web

from cdi_async.runtime import Kind, Model, Resource

Observed = namedtuple("Seen", "method path query headers body certificate time")


class WidgetSpec(Model, frozen=True, kw_only=True):
    size: int = 0
    note: str = ""


class Widget(Resource, frozen=True, kw_only=True):
    kind = Kind("test.example/v1", "Widget", "widgets")

    spec: WidgetSpec = WidgetSpec()


def widget(name, version="1", **spec):
    return {"metadata": {"namespace": "ns", "name": name, "uid": name, "resourceVersion": version}, "spec": spec}


def line(change, item):
    return json.dumps({"type": change, "object": item}).encode() + b"\n"


def listing(*items, version="1", more=""):
    return web.json_response({"metadata": {"resourceVersion": version, "continue": more}, "items": items})


def refusal(status, message="refused", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return web.json_response({"kind": "Status", "code": status, "message": message}, status=status, headers=headers)


class Script:
    """Requests get the `answers` in order. After those, a list is empty and a watch sends what is put in `chunks`.

    A chunk of None ends the watch.
    """

    def __init__(self):
        self.answers, self.chunks, self.requests = deque(), asyncio.Queue(), []
        self.port = 0

    def queries(self, *, watch):
        return [request.query for request in self.requests if ("watch" in request.query) == watch]

    async def handle(self, request):
        body, now = await request.read(), asyncio.get_running_loop().time()
        certificate = request.transport.get_extra_info("peercert")
        self.requests.append(
            Observed(request.method, request.raw_path, request.query, request.headers, body, certificate, now)
        )
        if self.answers and (answer := self.answers.popleft()) is not None:
            return answer
        if "watch" not in request.query:
            return listing()
        response = web.StreamResponse()
        await response.prepare(request)
        while (chunk := await self.chunks.get()) is not None:
            await response.write(chunk)
        return response


@asynccontextmanager
async def serving(handler, tls=None):
    """The port on loopback at which `handler` answers every request."""
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handler)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


@asynccontextmanager
async def scripted(tls=None):
    script = Script()
    async with serving(script.handle, tls) as script.port:
        yield script


def write_kubeconfig(path, cluster, user=None):
    document = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "here",
        "clusters": [{"name": "here", "cluster": cluster}],
        "users": [{"name": "me", "user": user or {}}],
        "contexts": [{"name": "here", "context": {"cluster": "here", "user": "me"}}],
    }
    path.write_text(json.dumps(document))
    return path
