"""Typed reads and guarded writes, straight to the API server."""

import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any, Literal, Protocol

import msgspec

from cdi_async.runtime.auth.locate import HostConfiguration, Kubeconfig, find_cluster
from cdi_async.runtime.client.decoding import accept_for, decode, page_of, pages, selectors
from cdi_async.runtime.client.patches import status_patch, without_nulls
from cdi_async.runtime.client.transport import REQUEST_SECONDS, Fence, Query, Transport, no_fence, open_transport
from cdi_async.runtime.errors import ConflictError, NotFoundError, NotOwnedError
from cdi_async.runtime.objects import Json, Key, Kind, Model, R, Resource, kind_of, metadata_only
from cdi_async.runtime.redaction import redacted_json

log = logging.getLogger(__name__)

_JSON = "application/json"
_MERGE = "application/merge-patch+json"
_APPLY = "application/apply-patch+yaml"
# No object has this version, since an empty etcd begins with it. An apply that it guards can therefore only create.
_NO_OBJECTS_VERSION = "1"


class WriteObserver(Protocol):
    """Is told of writes, so that a cache can show them before its watch does."""

    def expect(self, kind: type[R], replaces: str | None) -> Callable[[R], None]:
        """Called before a create, or a write over the version `replaces`. The result is then given the outcome."""

    def expect_unguarded(self, kind: type[R], key: Key) -> Callable[[R], None]:
        """The same, for a write that replaces whatever version there is."""


class Client:
    """Reads from and writes to the API server. Failures raise `RequestError`.

    In a dry run, writes are logged and return what they were given.
    """

    def __init__(
        self,
        transport: Transport,
        *,
        fence: Fence = no_fence,
        dry_run: bool = False,
        observer: WriteObserver | None = None,
    ) -> None:
        self.transport, self._fence, self._observer = transport, fence, observer
        self.dry_run = dry_run

    @property
    def namespace(self) -> str:
        """The namespace of the kubeconfig's context, or of the pod."""
        return self.transport.cluster.namespace

    async def get(self, kind: type[R], key: Key) -> R | None:
        """The object as it is now; None if it, or its API, is not there."""
        content = await self._get(kind.kind, key, accept_for([kind]))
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
        accept = accept_for([kind], listing=True)
        if not cached:
            return [decode(kind, item) async for item in self._items(kind.kind, namespace, labels, fields, accept)]
        query = {**selectors(labels, fields), "resourceVersion": "0"}
        page = page_of(await self.transport.request("GET", kind.kind.path(namespace), query=query, accept=accept))
        return [decode(kind, item) for item in page.items or ()]

    async def serves(self, kind: Kind | type[Resource]) -> bool:
        """Whether this API is installed. Anyone may ask."""
        kind = kind_of(kind)
        try:
            found = msgspec.json.decode(await self.request("GET", kind.path().rpartition("/")[0]))
        except NotFoundError:
            return False
        return any(resource["name"] == kind.plural for resource in found.get("resources") or ())

    async def verify_current(self, item: Resource, *, unchanged: bool = False) -> None:
        """Raise `ConflictError` unless this very object still exists; with `unchanged`, in this very version.

        A write is guarded only by the object that it changes. Call this for the other cached objects that it rests on.
        """
        live = await self.get(metadata_only(item.kind), item.key)
        same = live and live.metadata.uid == item.metadata.uid
        if not (live and same) or (unchanged and live.metadata.resource_version != item.metadata.resource_version):
            raise ConflictError(409, "Conflict", f"The cached {item.kind.name} {item.key} is out of date.")

    async def create(self, kind: type[R], body: Json) -> R:
        """Create an object, or raise `AlreadyExistsError`. `apiVersion` and `kind` are filled in."""
        body = _typed(kind.kind, body)
        if self._skip_in_dry_run("create", kind.kind, _key(body), body):
            return _as_stored(kind, body)
        return await self._write(kind, None, "POST", kind.kind.path(_key(body).namespace), body, _JSON)

    async def patch(self, current: R, patch: Json, *, subresource: str = "") -> R:
        """Merge-patch `current`, or raise `ConflictError` if it has changed since. An empty patch sends nothing."""
        if not patch or self._skip_in_dry_run("patch", current.kind, current.key, patch):
            return current
        version = _guard(current.metadata.resource_version, current.kind, current.key)
        body = {**patch, "metadata": {**patch.get("metadata", {}), "resourceVersion": version}}
        path = current.kind.path(current.namespace, current.name, subresource)
        return await self._write(type(current), version, "PATCH", path, body, _MERGE)

    async def patch_status(self, current: R, status: Model | Json) -> R:
        """Make `status` the status of `current`, through that subresource. It sends nothing if the two are equal."""
        if "status" not in current.__struct_fields__:
            raise TypeError(f"{type(current).__name__} needs a field `status`, to tell what has changed")
        patch = status_patch(getattr(current, "status"), status)  # noqa: B009
        return await self.patch(current, patch and {"status": patch}, subresource="status")

    async def add_finalizer(self, current: R, name: str) -> R:
        """Add a finalizer unless it is there. It is guarded like `patch`, so it loses nobody else's."""
        held = current.metadata.finalizers
        return current if name in held else await self.patch(current, {"metadata": {"finalizers": [*held, name]}})

    async def remove_finalizer(self, current: R, *names: str) -> R:
        """Remove those of these finalizers that are there. It is guarded like `patch`."""
        held = current.metadata.finalizers
        kept = [name for name in held if name not in names]
        return current if len(kept) == len(held) else await self.patch(current, {"metadata": {"finalizers": kept}})

    async def replace(self, kind: type[R], body: Json) -> R:
        """Write back a whole object from `get_json`, or raise `ConflictError` if it has changed since."""
        body = _typed(kind.kind, body)
        if self._skip_in_dry_run("replace", kind.kind, _key(body), body):
            return _as_stored(kind, body)
        version = _guard(body["metadata"].get("resourceVersion"), kind.kind, _key(body))
        return await self._write(kind, version, "PUT", kind.kind.path(*_key(body)), body, _JSON)

    async def apply(self, kind: type[R], body: Json, *, manager: str, force: bool = False, subresource: str = "") -> R:
        """Server-side apply. It creates what is missing, so it can undo a deletion unless `body` holds a UID."""
        body = _typed(kind.kind, body)
        if self._skip_in_dry_run("apply", kind.kind, _key(body), body):
            return _as_stored(kind, body)
        query = {"fieldManager": manager, "force": str(force).lower()}
        path = kind.kind.path(*_key(body), subresource)
        record = self._observer and self._observer.expect_unguarded(kind, _key(body))
        written = decode(kind, await self.request("PATCH", path, body, query=query, content_type=_APPLY))
        if record:
            record(written)
        return written

    async def ensure_child(self, owner: Resource, kind: type[R], body: Json) -> R:
        """Create or update an object that `owner` controls, by server-side apply.

        Its namespace defaults to the owner's. Raises `NotOwnedError` if another's object has its name, and
        `ConflictError` if the child comes or changes between the check and the write.
        """
        metadata = {**({"namespace": owner.namespace} if kind.kind.namespaced else {}), **body.get("metadata", {})}
        key = _key({"metadata": metadata})
        if not key.name or owner.namespace not in ("", key.namespace):
            raise ValueError(f"A child of {owner.kind.name} {owner.key} needs a name, and its owner's namespace")
        found = await self.get(metadata_only(kind), key)
        if found and not owner.controls(found):
            raise NotOwnedError(
                f"{kind.kind.name} {key} already exists and belongs to something else. Remove it, or use another name."
            )
        metadata["ownerReferences"] = [*metadata.get("ownerReferences", ()), owner.as_owner()]
        metadata["resourceVersion"] = found.metadata.resource_version if found else _NO_OBJECTS_VERSION
        return await self.apply(kind, body | {"metadata": metadata}, manager=str(owner.kind), force=True)

    async def delete(
        self,
        current: Resource,
        *,
        propagation: Literal["Background", "Foreground", "Orphan"] = "Background",
        if_unchanged: bool = False,
    ) -> None:
        """Delete this very object, never a later one of its name. One that is gone already is no error."""
        if self._skip_in_dry_run("delete", current.kind, current.key, None):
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
            return await self.transport.request(method, path, query=query, timeout=timeout)
        if self.dry_run:
            log.info("Would send a request", extra={"method": method, "path": path})
            return msgspec.json.encode(body)
        content = msgspec.json.encode({} if body is None else body)
        return await self.transport.request(
            method, path, query=query, body=content, content_type=content_type, timeout=timeout, fence=self._fence
        )

    async def _get(self, kind: Kind, key: Key, accept: str = "") -> bytes | None:
        if not key.name:  # The path would be the collection's.
            return None
        try:
            return await self.transport.request("GET", kind.path(*key), accept=accept)
        except NotFoundError:
            return None

    async def _items(
        self, kind: Kind, namespace: str, labels: str, fields: str, accept: str = ""
    ) -> AsyncIterator[msgspec.Raw]:
        async with aclosing(pages(self.transport, kind.path(namespace), labels, fields, accept=accept)) as listing:
            async for page in listing:
                for item in page.items or ():
                    yield item

    async def _write(self, kind: type[R], replaces: str | None, method: str, path: str, body: Json, media: str) -> R:
        record = self._observer and self._observer.expect(kind, replaces)
        written = decode(kind, await self.request(method, path, body, content_type=media))
        if record:
            record(written)
        return written

    def _skip_in_dry_run(self, verb: str, kind: Kind, key: Key, change: Json | None) -> bool:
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
async def connect(
    kubeconfig: Kubeconfig = None,
    *,
    context: str | None = None,
    configuration: HostConfiguration = None,
    dry_run: bool = False,
) -> AsyncIterator[Client]:
    """A client without a manager, on a kubeconfig or a kubernetes-asyncio `configuration`.

    With neither, it looks in `KUBECONFIG`, the pod's account, then `~/.kube/config`.
    """
    async with open_transport(await find_cluster(kubeconfig, context, configuration), Counter()) as transport:
        yield Client(transport, dry_run=dry_run)
