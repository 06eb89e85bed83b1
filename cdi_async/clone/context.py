"""The state that the steps of a clone share during one reconcile."""

from dataclasses import dataclass, replace
from typing import Generic

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.clone import authorization
from cdi_async.clone.request import CloneRequest, CloneSource
from cdi_async.clone.temporary_objects import Owner, TemporaryObjects, is_temporary, marked
from cdi_async.runtime import Json, Key, metadata_patch
from cdi_async.runtime.objects import R
from cdi_async.storage.claim_state import Annotations
from cdi_async.storage.rendering import Storage
from cdi_async.transfer.blockers import BlockedError, create, taken
from cdi_async.transfer.context import WorkerContext
from cdi_async.transfer.one_shot import Run, run_once
from cdi_async.transfer.pod import PodPlan

SOURCE_UID = names.CLONE_SOURCE_LABEL  # As an annotation: the object that a driver is to make this one from.


def invalid(message: str, *, watched: bool = True) -> BlockedError:
    return BlockedError(Reason("CloneValidationFailed", message), watched=watched)


@dataclass
class Clone(Generic[Owner]):
    """One reconcile of a clone. Its methods keep `owner` at the version that was last written."""

    context: WorkerContext
    request: CloneRequest[Owner]
    storage: Storage
    temporary_objects: TemporaryObjects[Owner]

    @property
    def owner(self) -> Owner:
        return self.request.owner

    @owner.setter
    def owner(self, written: Owner) -> None:
        self.request = replace(self.request, owner=written)

    async def annotate(self, annotations: Annotations, labels: dict[str, str] | None = None) -> None:
        patch = metadata_patch(self.owner, annotations=annotations, labels=labels)
        self.owner = await self.context.client.patch(self.owner, patch)

    async def authorize(self, source: CloneSource) -> authorization.CloneToken | None:
        return await authorization.require(self.context.client, self.request, source, self.context.settings.namespace)

    async def ensure(self, kind: type[R], body: Json, phase: str | None = None) -> R:
        """Get a temporary object, creating it if it is missing. Raises `BlockedError`."""
        context, key = self.context, Key(body["metadata"]["namespace"], body["metadata"]["name"])
        try:
            if not (found := context.cache.get(kind, key) or await context.client.get(kind, key)):
                self.owner = await self.temporary_objects.add_finalizer(context, self.owner, key)
                return await create(context.client, kind, body, "ErrCloning")
            if not is_temporary(found):
                raise taken(kind, key)
            return found
        except BlockedError as blocked:
            raise replace(blocked, phase=phase, in_progress=True) from blocked

    async def run_pod(self, key: Key, plan: PodPlan, *, retry_after: float) -> Run:
        """A temporary pod, created if it is missing."""

        async def prepare() -> PodPlan:
            self.owner = await self.temporary_objects.add_finalizer(self.context, self.owner, key)
            return marked(replace(plan, priority_class=self.request.priority_class), self.owner)

        try:
            run = await run_once(self.context, self.owner, key, prepare, is_ours=is_temporary, retry_after=retry_after)
        except BlockedError as blocked:
            raise replace(blocked, in_progress=True) from blocked
        assert run
        return run

    async def delete_temporary_objects(self) -> None:
        updated = await self.temporary_objects.clean_up(self.context, self.owner.key, in_progress=False)
        self.owner = updated or self.owner
