"""The requests that `cdi-async upload` makes of the proxy, each with a valid token."""

import html
import math
import time
from collections.abc import AsyncIterator, Mapping
from typing import NamedTuple

import aiohttp
import anyio
import msgspec

from cdi_async import installation
from cdi_async.admin.proxy_route import Route, failure
from cdi_async.api import names
from cdi_async.api.upload import TOKEN_REQUESTS
from cdi_async.errors import UserError
from cdi_async.images.chunks import Chunk
from cdi_async.runtime import ApiError, Client, Key, RequestError, UnreachableError

_TOKEN_SECONDS = 5.0  # The proxy allows ten beyond any lifetime.
_RETRYABLE = (408, 409, 423, 429, 502, 503, 504)


class InterruptionError(UserError):
    """A request failed in a way that the next may not."""


class Answer(NamedTuple):
    status: int
    text: str
    headers: Mapping[str, str]

    @property
    def is_retryable(self) -> bool:
        # An Ingress that buffers a request can hold it for longer than its token lasts.
        return self.status in _RETRYABLE or (self.status == 401 and "expired" in self.text)

    @property
    def interruption(self) -> InterruptionError:
        return InterruptionError(f"{self.text.rstrip('.') or self.status}.")


async def request_token(client: Client, key: Key) -> str:
    kind = TOKEN_REQUESTS
    body = {"apiVersion": kind.api_version, "kind": kind.name, "spec": {"pvcName": key.name}}
    try:
        return str(msgspec.json.decode(await client.request("POST", kind.path(key.namespace), body))["status"]["token"])
    except ApiError as error:
        if error.status not in (404, 503):
            raise
        raise UnreachableError(
            f"The cluster does not serve {names.UPLOAD_API_VERSION} ({error.status}). Install cdi-async, or check "
            f"that Deployment {installation.API_SERVER} is running."
        ) from error


class ProxyClient:
    def __init__(self, client: Client, key: Key, session: aiohttp.ClientSession, route: Route) -> None:
        self._client, self._key, self._session, self._route = client, key, session, route
        self._token, self._renew_at = "", -math.inf

    async def request(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: AsyncIterator[Chunk] | None = None,
        *,
        stall_seconds: float = math.inf,
    ) -> Answer:
        """Raises `InterruptionError` if the connection breaks, or if nothing moves on it for `stall_seconds`."""
        headers = {**headers, "Authorization": f"Bearer {await self._valid_token()}"}
        try:
            with anyio.fail_after(stall_seconds) as stall:
                async with self._session.request(
                    method,
                    self._route.url / path.lstrip("/"),
                    data=body and _watched(body, stall, stall_seconds),
                    headers=headers,
                    allow_redirects=False,
                    **self._route.connection,
                ) as answer:
                    text = html.unescape((await answer.content.read(4000)).decode(errors="replace"))
        except (aiohttp.ClientError, OSError) as error:
            if isinstance(error.__cause__, UserError):  # It is the image that cannot be read.
                raise error.__cause__ from None
            raise InterruptionError(f"the connection to the upload proxy broke ({failure(error)}).") from error
        text = "" if answer.content_type == "text/html" else " ".join(text.split())  # An Ingress's page says no more.
        return Answer(answer.status, text or answer.reason or "", answer.headers)

    def refusal(self, answer: Answer) -> UserError:
        """The error for an answer that was not the one hoped for."""
        if answer.is_retryable:
            return answer.interruption
        text = answer.text
        if answer.status == 413:
            text = "Something in front of the proxy limits the size of a request. Lift that limit on the Ingress."
        return UserError(f"The upload into {self._key} was refused ({answer.status}): {text}")

    async def _valid_token(self) -> str:
        if (now := time.time()) >= self._renew_at:  # The monotonic clock stands still while a laptop sleeps.
            try:
                self._token, self._renew_at = await request_token(self._client, self._key), now + _TOKEN_SECONDS
            except RequestError as error:
                if isinstance(error, ApiError) and error.status < 429:
                    raise
                raise InterruptionError(str(error)) from error
        return self._token


async def _watched(body: AsyncIterator[Chunk], stall: anyio.CancelScope, seconds: float) -> AsyncIterator[Chunk]:
    """Run the deadline only while the link is waited for, not the image."""
    stall.deadline = math.inf
    async for chunk in body:
        stall.deadline = anyio.current_time() + seconds
        yield chunk
        stall.deadline = math.inf
    stall.deadline = anyio.current_time() + seconds
