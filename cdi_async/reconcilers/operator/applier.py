"""Creates, repairs and deletes one object at a time, with its callbacks and Events."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import msgspec

from cdi_async import installation
from cdi_async.api.cdi import CDI
from cdi_async.errors import UserError
from cdi_async.installation import CREATE_VERSION_LABEL, UPDATE_VERSION_LABEL
from cdi_async.installation.ownership import as_label, other_owners
from cdi_async.reconcilers.operator import merge
from cdi_async.reconcilers.operator.lifecycle import Call, Callbacks, State
from cdi_async.reconcilers.operator.manifests import KINDS, key_of
from cdi_async.reconcilers.operator.settings import Settings
from cdi_async.runtime import (
    ApiError,
    Client,
    ConflictError,
    Context,
    Json,
    Key,
    Kind,
    Recorder,
    Resource,
    metadata_only,
)

_INHERITED_LABELS = ("app.kubernetes.io/part-of", "app.kubernetes.io/version")

LiveObjects = dict[tuple[Kind, Key], Json]


class WriteError(UserError):
    """The API server refused to write one object. The rollout goes on with the others."""


@contextmanager
def reported(events: Recorder, resource: CDI | None, verb: str, kind: Kind, name: str) -> Iterator[None]:
    """Record the outcome of one write as an Event on the CDI resource. `verb` is Create, Update or Delete."""
    try:
        yield
    except ConflictError:
        raise
    except ApiError as error:
        message = f"Cannot {verb.lower()} {kind.name} {name}: {str(error).rstrip('.')}."
        if resource:
            events.warning(resource, f"{verb}ResourceFailed", message)
        raise WriteError(message) from error
    if resource:
        events.normal(resource, f"{verb}ResourceSuccess", f"{verb}d {kind.name} {name}")


async def write(client: Client, method: str, kind: Kind, body: Json, *, strict: bool = False) -> Json:
    """POST or PUT a whole object, and return the result. With `strict`, an unknown field is an error."""
    key = key_of(body)
    path = kind.path(key.namespace, "" if method == "POST" else key.name)
    query = {"fieldManager": installation.OPERATOR, "fieldValidation": "Strict" if strict else "Warn"}
    answer = await client.request(method, path, body, query=query)
    return msgspec.json.decode(answer, type=Json)


class Applier:
    """Applies the objects of one reconcile. `live_objects` outlives it, so unchanged objects are not read again."""

    def __init__(
        self,
        context: Context,
        settings: Settings,
        resource: CDI | None,
        callbacks: Callbacks,
        live_objects: LiveObjects,
    ) -> None:
        self._context, self._settings, self._resource = context, settings, resource
        self._callbacks, self._live_objects = callbacks, live_objects
        self._client = context.client

    async def read(self, kind: Kind, key: Key) -> Json | None:
        known, cached = self._live_objects.get((kind, key)), self._context.cache.get(metadata_only(kind), key)
        if known and cached and known["metadata"]["resourceVersion"] == cached.metadata.resource_version:
            return copy.deepcopy(known)
        return self._remember(kind, key, await self._client.get_json(kind, key))

    async def ensure(self, desired: Json, repaired: Callable[[Json, Json], Json] = merge.merged) -> Json:
        """Create or repair an object, and return its live state. One that is being deleted is left alone."""
        kind, desired = KINDS[desired["kind"]], self._with_inherited_labels(desired)
        live = await self.read(kind, key_of(desired))
        if live and live["metadata"].get("deletionTimestamp"):
            return live
        if live and _needs_recreating(live, desired):
            await self._delete(msgspec.convert(live, metadata_only(kind)), foreground=False)
            live = None
        if live is None:
            await self.call(kind, State.PRE_CREATE, desired, None)
            body = repaired(desired, {"metadata": {}})
            created = await self._write("Create", kind, self._with_owner_and_version(body))
            await self.call(kind, State.POST_CREATE, desired, created)
            return created

        current = copy.deepcopy(live)
        await self.call(kind, State.POST_READ, desired, current)
        current = self._with_owner_and_version(repaired(desired, current))
        if current == live:
            return live
        current["metadata"]["labels"][UPDATE_VERSION_LABEL] = as_label(self._settings.version)
        await self.call(kind, State.PRE_UPDATE, desired, current)
        updated = await self._write("Update", kind, current)
        await self.call(kind, State.POST_UPDATE, desired, updated)
        return updated

    async def prune(self, unwanted: Resource, *, foreground: bool = True) -> None:
        live = await self._client.get_json(unwanted.kind, unwanted.key)
        if live and live["metadata"]["uid"] == unwanted.metadata.uid:
            await self.call(unwanted.kind, State.PRE_DELETE, None, live)
            await self._delete(unwanted, foreground=foreground)
            await self.call(unwanted.kind, State.POST_DELETE, None, live)

    async def call(self, kind: Kind, state: State, desired: Json | None, current: Json | None) -> None:
        """Run the callbacks that are registered for this kind."""
        context = self._context
        call = Call(context.log, self._client, context.events, self._settings, self._resource, state, desired, current)
        for wanted, callback in self._callbacks:
            if wanted == kind:
                await callback(call)

    def _with_inherited_labels(self, desired: Json) -> Json:
        desired = copy.deepcopy(desired)
        inherited = self._resource.labels if self._resource else {}
        labels = desired["metadata"].setdefault("labels", {})
        labels.update({name: inherited[name] for name in _INHERITED_LABELS if name in inherited})
        return desired

    def _with_owner_and_version(self, body: Json) -> Json:
        body["metadata"].setdefault("labels", {}).setdefault(CREATE_VERSION_LABEL, as_label(self._settings.version))
        if self._resource:
            ours = self._resource.as_owner()
            if ours not in body["metadata"].get("ownerReferences", ()):
                body["metadata"]["ownerReferences"] = [*other_owners(body), ours]
        return body

    async def _write(self, verb: str, kind: Kind, body: Json) -> Json:
        key = key_of(body)
        with reported(self._context.events, self._resource, verb, kind, key.name):
            # A field that the admin misspelt would otherwise be dropped, and written again on every pass.
            result = await write(self._client, "POST" if verb == "Create" else "PUT", kind, body, strict=True)
        self._context.log.info("%sd", verb, extra={"kind": kind.name, "object": str(key)})
        self._remember(kind, key, result)
        return result

    async def _delete(self, unwanted: Resource, *, foreground: bool) -> None:
        with reported(self._context.events, self._resource, "Delete", unwanted.kind, unwanted.name):
            await self._client.delete(unwanted, propagation="Foreground" if foreground else "Background")
        self._context.log.info("Deleted", extra={"kind": unwanted.kind.name, "object": str(unwanted.key)})
        self._remember(unwanted.kind, unwanted.key, None)

    def _remember(self, kind: Kind, key: Key, live: Json | None) -> Json | None:
        if live:
            live["metadata"].pop("managedFields", None)  # A write without them leaves them as they are.
            self._live_objects[kind, key] = copy.deepcopy(live)
        else:
            self._live_objects.pop((kind, key), None)
        return live


def _needs_recreating(live: Json, desired: Json) -> bool:
    """Whether the two differ in an immutable field."""
    if desired["kind"] == installation.DEPLOYMENT.name:
        return bool(live["spec"]["selector"] != desired["spec"]["selector"])
    return live.get("roleRef") != desired.get("roleRef")
