"""Typed reads and guarded writes, straight to the API server."""

import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any, Literal, Protocol

import anyio
import msgspec

from cdi_async.runtime.auth.cluster import Cluster
from cdi_async.runtime.auth.locate import Kubeconfig, find_cluster
from cdi_async.runtime.client.decoding import decode, page_of, pages, selectors
from cdi_async.runtime.client.patches import without_nulls
from cdi_async.runtime.client.transport import REQUEST_SECONDS, Fence, Query, Transport, no_fence
from cdi_async.runtime.errors import ConflictError, NotFoundError
from cdi_async.runtime.objects import Json, Key, Kind, R, Resource, kind_of
from cdi_async.runtime.redaction import redacted_json

log = logging.getLogger(__name__)

_JSON = "application/json"
_MERGE = "application/merge-patch+json"
_APPLY = "application/apply-patch+yaml"


class WriteObserver(Protocol):
    def expect(self, kind: type[R], replaces: str | None) -> Callable[[R], None]:
        """Called before a create, or a write over the version `replaces`. The result is then given the outcome."""


class Client:
    """Failures raise `RequestError`. In a dry run, writes are logged and return what they were given."""

    def __init__(
        self,
        transport: Transport,
        *,
        fence: Fence = no_fence,
        dry_run: bool = False,
        observer: WriteObserver | None = None,
    ) -> None:
        self._transport, self._fence, self._observer = transport, fence, observer
        self.dry_run = dry_run

    @property
    def namespace(self) -> str:
        """The namespace of the kubeconfig's context, or of the pod."""
        return self._transport.cluster.namespace

    async def get(self, kind: type[R], key: Key) -> R | None:
        """The object as it is now; None if it, or its API, is not there."""
        content = await self._get(kind.kind, key)
        return None if content is None else decode(kind, content)

    async def get_json(self, kind: Kind | type[Resource], key: Key) -> Json | None:
        """Like `get`, with every field."""
        content = await self._get(kind_of(kind), key)
        return None if content is None else msgspec.json.decode(content, type=Json)

    async def list_json(
        self, kind: Kind | type[Resource], namespace: str = "", *, labels: str = "", fields: str = ""
    ) -> list[Json]:
        """Like `list`, with every field."""
        items = self._items(kind_of(kind), namespace, labels, fields)
        return [msgspec.json.decode(item, type=Json) async for item in items]

    async def list(
        self, kind: type[R], namespace: str = "", *, labels: str = "", fields: str = "", cached: bool = False
    ) -> list[R]:
        """The objects that match these selectors now, in one namespace or in all.

        With `cached`, the server answers from its memory: far cheaper for it, and perhaps a moment old.
        """
        if not cached:
            return [decode(kind, item) async for item in self._items(kind.kind, namespace, labels, fields)]
        query = {**selectors(labels, fields), "resourceVersion": "0"}
        page = page_of(await self.request("GET", kind.kind.path(namespace), query=query))
        return [decode(kind, item) for item in page.items or ()]

    async def serves(self, kind: Kind | type[Resource]) -> bool:
        """Whether this API is installed. Anyone may ask."""
        kind = kind_of(kind)
        try:
            found = msgspec.json.decode(await self.request("GET", kind.path().rpartition("/")[0]))
        except NotFoundError:
            return False
        return any(resource["name"] == kind.plural for resource in found.get("resources") or ())

    async def create(self, kind: type[R], body: Json) -> R:
        """Create an object, or raise `AlreadyExistsError`. `apiVersion` and `kind` are filled in."""
        body = _typed(kind.kind, body)
        if self._pretend("create", kind.kind, _key(body), body):
            return _as_stored(kind, body)
        return await self._write(kind, None, "POST", kind.kind.path(_key(body).namespace), body, _JSON)

    async def patch(self, current: R, patch: Json, *, subresource: str = "") -> R:
        """Merge-patch `current`, or raise `ConflictError` if it has changed since. An empty patch sends nothing."""
        if not patch or self._pretend("patch", current.kind, current.key, patch):
            return current
        version = _guard(current.metadata.resource_version, current.kind, current.key)
        body = {**patch, "metadata": {**patch.get("metadata", {}), "resourceVersion": version}}
        path = current.kind.path(current.namespace, current.name, subresource)
        return await self._write(type(current), version, "PATCH", path, body, _MERGE)

    async def replace(self, kind: type[R], body: Json) -> R:
        """Write back a whole object from `get_json`, or raise `ConflictError` if it has changed since."""
        body = _typed(kind.kind, body)
        if self._pretend("replace", kind.kind, _key(body), body):
            return _as_stored(kind, body)
        version = _guard(body["metadata"].get("resourceVersion"), kind.kind, _key(body))
        return await self._write(kind, version, "PUT", kind.kind.path(*_key(body)), body, _JSON)

    async def apply(self, kind: type[R], body: Json, *, manager: str, force: bool = False) -> R:
        """Server-side apply. It creates what is missing, so it can undo a deletion unless `body` holds a UID."""
        body = _typed(kind.kind, body)
        if self._pretend("apply", kind.kind, _key(body), body):
            return _as_stored(kind, body)
        query = {"fieldManager": manager, "force": str(force).lower()}
        path = kind.kind.path(*_key(body))
        return decode(kind, await self.request("PATCH", path, body, query=query, content_type=_APPLY))

    async def delete(
        self,
        current: Resource,
        *,
        propagation: Literal["Background", "Foreground", "Orphan"] = "Background",
        if_unchanged: bool = False,
    ) -> None:
        """Delete this very object, never a later one of its name. One that is gone already is no error."""
        if self._pretend("delete", current.kind, current.key, None):
            return
        guards = {"uid": _guard(current.metadata.uid, current.kind, current.key)}
        if if_unchanged:
            guards["resourceVersion"] = current.metadata.resource_version
        options = {"propagationPolicy": propagation, "preconditions": guards}
        try:
            await self.request("DELETE", current.kind.path(*current.key), options)
        except NotFoundError:
            pass
        except ConflictError:
            if if_unchanged:
                raise

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        query: Query | None = None,
        content_type: str = _JSON,
        timeout: float = REQUEST_SECONDS,
    ) -> bytes:
        """Any other call, such as a pod's log. `body` is sent as JSON.

        All but GET count as writes: they need the lease, and no dry run.
        """
        if method == "GET":
            return await self._transport.request(method, path, query=query, timeout=timeout)
        if self.dry_run:
            log.info("Would send a request", extra={"method": method, "path": path})
            return msgspec.json.encode(body)
        content = msgspec.json.encode({} if body is None else body)
        return await self._transport.request(
            method, path, query=query, body=content, content_type=content_type, timeout=timeout, fence=self._fence
        )

    async def _get(self, kind: Kind, key: Key) -> bytes | None:
        if not key.name:  # The path would be the collection's.
            return None
        try:
            return await self.request("GET", kind.path(*key))
        except NotFoundError:
            return None

    async def _items(self, kind: Kind, namespace: str, labels: str, fields: str) -> AsyncIterator[msgspec.Raw]:
        async with aclosing(pages(self._transport, kind.path(namespace), labels, fields)) as listing:
            async for page in listing:
                for item in page.items or ():
                    yield item

    async def _write(self, kind: type[R], replaces: str | None, method: str, path: str, body: Json, media: str) -> R:
        record = self._observer and self._observer.expect(kind, replaces)
        written = decode(kind, await self.request(method, path, body, content_type=media))
        if record:
            record(written)
        return written

    def _pretend(self, verb: str, kind: Kind, key: Key, change: Json | None) -> bool:
        if self.dry_run:
            fields: dict[str, Any] = {"kind": kind.name, "object": str(key)}
            if change and kind.name != "Secret":
                fields["change"] = redacted_json(msgspec.to_builtins(change))
            log.info("Would %s", verb, extra=fields)
        return self.dry_run


def _typed(kind: Kind, body: Json) -> Json:
    typed = {"apiVersion": kind.api_version, "kind": kind.name, "metadata": {}, **body}
    if kind.namespaced and not _key(typed).namespace:
        raise ValueError(f"A {kind.name} needs metadata.namespace, unless its Kind has namespaced=False")
    return typed


def _guard(value: str | None, kind: Kind, key: Key) -> str:
    if not value:
        raise ValueError(f"{kind.name} {key} was not read from a server, so it cannot guard a write")
    return value


def _as_stored(kind: type[R], body: Json) -> R:
    return decode(kind, msgspec.json.encode(without_nulls(msgspec.to_builtins(body))))


def _key(body: Json) -> Key:
    return Key(body["metadata"].get("namespace", ""), body["metadata"].get("name", ""))


@asynccontextmanager
async def open_transport(
    cluster: Cluster, answers: Counter[tuple[str, str]], *, pooled: bool = True
) -> AsyncIterator[Transport]:
    transport = Transport(cluster, answers, pooled=pooled)
    try:
        yield transport
    finally:
        with anyio.CancelScope(shield=True):
            await transport.close()


@asynccontextmanager
async def connect(
    kubeconfig: Kubeconfig = None, *, context: str | None = None, dry_run: bool = False
) -> AsyncIterator[Client]:
    """A client without a manager. It looks in `kubeconfig`, `KUBECONFIG`, the pod's account, then `~/.kube/config`."""
    async with open_transport(await find_cluster(kubeconfig, context), Counter()) as transport:
        yield Client(transport, dry_run=dry_run)
