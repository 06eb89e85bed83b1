"""Decodes lists and watches one object at a time, so that a bad one spoils no other."""

import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from functools import cache
from typing import Any

import msgspec

from cdi_async.runtime.client.transport import Transport
from cdi_async.runtime.errors import ApiError, UnreadableError
from cdi_async.runtime.objects import Key, Model, R, Resource

PAGE_SIZE = 500
PAGE_SECONDS = 65.0  # The server gives up on a list after 60.
_DEEPEST = 400
_STRING_OR_BRACKET = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[\[\]{}]')
MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class Identity(Model, frozen=True):
    name: str = ""
    namespace: str = ""
    resource_version: str = ""
    next_page: str = msgspec.field(name="continue", default="")

    @property
    def key(self) -> Key:
        return Key(self.namespace, self.name)


class _Identified(Model, frozen=True):
    metadata: Identity


class Page(Model, frozen=True):
    metadata: Identity
    items: list[msgspec.Raw] | None = None


class WatchEvent(Model, frozen=True):
    type: str
    object: msgspec.Raw


@cache
def _decoder(kind: type) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind)


def _envelope(kind: type, content: bytes | msgspec.Raw) -> Any:
    try:
        try:
            return _decoder(kind).decode(content)
        except RecursionError:
            return _decoder(kind).decode(_shallow(bytes(content)))
    except MALFORMED as error:
        raise ApiError(502, "Malformed", f"not what Kubernetes sends ({error}); is this an API server?") from error


def _shallow(content: bytes) -> bytes:
    """Null in place of what is nested too deeply even to be skipped. The API server accepts 10,000 levels."""
    kept, start, depth = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(content):
        if token[0] in b"[{":
            depth += 1
            if depth == _DEEPEST:
                kept += [content[start : token.start()], b"null"]
        elif token[0] in b"]}":
            if depth == _DEEPEST:
                start = token.end()
            depth -= 1
    return b"".join([*kept, content[start:]])


def identify(content: bytes | msgspec.Raw) -> Identity:
    identified: _Identified = _envelope(_Identified, content)
    return identified.metadata


def decode(kind: type[R], content: bytes | msgspec.Raw) -> R:
    try:
        decoded: R = _decoder(kind).decode(content)
    except MALFORMED as error:
        raise UnreadableError(
            f"{kind.kind.name} {identify(content).key} cannot be read: {error}. Correct that field with kubectl edit."
        ) from error
    return decoded


def accept_for(kinds: Iterable[type[Resource]], *, listing: bool = False) -> str:
    """The Accept header that asks for metadata alone, if none of `kinds` reads more; otherwise nothing."""
    if any(kind.__struct_fields__ != ("metadata",) for kind in kinds):
        return ""
    return f"application/json;as=PartialObjectMetadata{'List' if listing else ''};g=meta.k8s.io;v=v1,application/json"


def selectors(labels: str, fields: str) -> dict[str, str | int]:
    return {name: value for name, value in (("labelSelector", labels), ("fieldSelector", fields)) if value}


def page_of(content: bytes) -> Page:
    page: Page = _envelope(Page, content)
    return page


async def pages(
    transport: Transport, path: str, labels: str, fields: str, size: int = PAGE_SIZE, accept: str = ""
) -> AsyncGenerator[Page, None]:
    """A consistent list. It names no version, so it never goes back in time, and the server does page it."""
    query = {**selectors(labels, fields), "limit": size}
    while True:
        page = page_of(await transport.request("GET", path, query=query, timeout=PAGE_SECONDS, accept=accept))
        yield page
        if not page.metadata.next_page:
            return
        query["continue"] = page.metadata.next_page


async def watch_events(chunks: AsyncIterator[bytes]) -> AsyncGenerator[list[WatchEvent], None]:
    """The events of a watch, as many as arrive together. A line may be of any length."""
    unfinished: list[bytes] = []
    async for chunk in chunks:
        *lines, rest = chunk.split(b"\n")
        if lines:
            lines[0] = b"".join([*unfinished, lines[0]])
            unfinished.clear()
            yield [_envelope(WatchEvent, line) for line in lines if line.strip()]
        if rest:
            unfinished.append(rest)
