"""Lets only those read `/metrics` whom the API server knows, and allows `get` on that path."""

import hashlib
import logging
import time

import anyio
import msgspec
from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from cdi_async.api.access_review import may_get
from cdi_async.runtime import Client, Model, RequestError, UserInfo

log = logging.getLogger(__name__)

PATH = "/metrics"
REMEMBERED_SECONDS = 60.0

_TOKEN_REVIEWS = "/apis/authentication.k8s.io/v1/tokenreviews"
# Anyone who can reach the upload proxy can cause a review, so they must not crowd out its other requests.
_REVIEWS_AT_ONCE = 2
_REVIEW_SECONDS = 10


class _Verdict(Model, frozen=True, kw_only=True):
    authenticated: bool = False
    user: UserInfo = msgspec.field(default_factory=UserInfo)


class _TokenReview(Model, frozen=True, kw_only=True):
    status: _Verdict = msgspec.field(default_factory=_Verdict)


class MetricsAccess:
    """Add `middleware` to an application that is served over TLS. Other paths pass unchecked."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._allowed_until: dict[bytes, float] = {}  # By the token's digest.
        self._reviews = anyio.Semaphore(_REVIEWS_AT_ONCE)

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        resource = request.match_info.route.resource
        if resource and resource.canonical == PATH:
            await self._check(_bearer_token(request))
        return await handler(request)

    async def _check(self, token: str) -> None:
        digest, now = hashlib.sha256(token.encode()).digest(), time.monotonic()
        if now < self._allowed_until.get(digest, 0):
            return
        try:
            with anyio.fail_after(_REVIEW_SECONDS):
                async with self._reviews:
                    await self._review(token)
        except (RequestError, TimeoutError) as error:
            log.warning("Cannot check who asks for metrics: %s", str(error) or "the review took too long")
            raise web.HTTPServiceUnavailable(text="Cannot check your rights. This pod's log says why.\n") from None
        self._allowed_until = {each: until for each, until in self._allowed_until.items() if now < until}
        self._allowed_until[digest] = now + REMEMBERED_SECONDS

    async def _review(self, token: str) -> None:
        answer = await self._client.request("POST", _TOKEN_REVIEWS, {"spec": {"token": token}})
        verdict = msgspec.json.decode(answer, type=_TokenReview).status
        if not verdict.authenticated:
            raise _unauthorized("The API server does not accept this token.")
        if not await may_get(self._client, verdict.user, PATH):
            raise web.HTTPForbidden(
                text=f"User {verdict.user.username} may not get {PATH}. "
                "Bind the ClusterRole cdi-async-metrics-reader with a ClusterRoleBinding.\n"
            )


def _bearer_token(request: web.Request) -> str:
    match request.headers.get(hdrs.AUTHORIZATION, "").split():
        case [scheme, token] if scheme.lower() == "bearer" and token.isascii():
            return token
    raise _unauthorized(f"Send the bearer token of an account that may get {PATH}.")


def _unauthorized(message: str) -> web.HTTPException:
    return web.HTTPUnauthorized(text=f"{message}\n", headers={hdrs.WWW_AUTHENTICATE: "Bearer"})
