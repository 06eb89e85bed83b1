"""The upload proxy's share of tus. The uploads' state is in their pods, so any replica can take any request."""

import re
from collections.abc import AsyncIterator
from contextlib import suppress

from aiohttp import hdrs, web

from cdi_async.net.https import BrokenBodyError
from cdi_async.protocol import tus
from cdi_async.protocol.routes import RESUMABLE_PATH
from cdi_async.servers.upload_pods import PodAnswer

_METHODS = (hdrs.METH_POST, hdrs.METH_HEAD, hdrs.METH_GET, hdrs.METH_PATCH, hdrs.METH_DELETE)
# What a pod may tell a client. It must not be able to send that client, and its token, elsewhere.
_FROM_POD = {
    hdrs.LOCATION: re.compile(f"{RESUMABLE_PATH}/[0-9a-f]+"),
    **dict.fromkeys((tus.OFFSET, tus.LENGTH, tus.DEFER_LENGTH), re.compile("[0-9]{1,19}")),
    **dict.fromkeys((tus.METADATA, tus.EXPIRES, tus.DIGEST), re.compile("[ -~]+")),
}
_EXPOSED = ", ".join((*_FROM_POD, tus.RESUMABLE, *tus.CAPABILITIES))


def method_of(request: web.Request) -> str:
    method = request.headers.get(tus.METHOD_OVERRIDE, request.method).upper()
    if method not in _METHODS:
        raise web.HTTPMethodNotAllowed(request.method, _METHODS)
    return method


async def until_cut(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    with suppress(BrokenBodyError):
        async for chunk in chunks:
            yield chunk


def response_to(answer: PodAnswer, claim: str) -> web.Response:
    if answer.status == 404 and tus.RESUMABLE not in answer.headers:
        text = (
            f"The upload pod of PVC {claim} is from an earlier release, which cannot resume. Delete that pod and a "
            "new one is made, or send the image to /v1beta1/upload-async."
        )
        return web.Response(status=501, text=text)
    headers = {
        name: answer.headers[name] for name, form in _FROM_POD.items() if form.fullmatch(answer.headers.get(name, ""))
    }
    return web.Response(status=answer.status, text=answer.text or None, headers=headers)


def is_last(method: str, response: web.Response) -> bool:
    return method == hdrs.METH_PATCH and response.headers.get(tus.OFFSET) == response.headers.get(tus.LENGTH)


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    """The headers of every answer on the tus routes, refusals included."""
    if request.match_info.route.resource and request.path.startswith(RESUMABLE_PATH):
        response.headers.update({tus.RESUMABLE: tus.VERSION, **tus.CAPABILITIES})
        response.headers.update({hdrs.CACHE_CONTROL: "no-store", hdrs.ACCESS_CONTROL_EXPOSE_HEADERS: _EXPOSED})
