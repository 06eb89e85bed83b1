"""The error that says why a volume cannot progress, and messages for creates that the API server refuses."""

import re
from dataclasses import KW_ONLY, dataclass

from cdi_async.api import quantity
from cdi_async.api.conditions import Reason
from cdi_async.protocol import sizes
from cdi_async.runtime import ApiError, Client, ConflictError, Json, Key, Resource
from cdi_async.runtime.objects import R

STARTING = "ErrStartingPod"
_STORAGE_QUOTA = re.compile(
    r"requested: .*?(?P<name>[\w./-]*requests\.storage)=(\w+).*used: .*?(?P=name)=(\w+).*limited: .*?(?P=name)=(\w+)"
)
_LIMIT_RANGE = re.compile(r"(usage|ratio) per (Container|Pod|PersistentVolumeClaim) is")
QUOTA = "ErrExceededQuota"


@dataclass(eq=False)
class BlockedError(Exception):
    """The work cannot go on for now. The reason becomes a condition and an Event, and the work is tried again."""

    reason: Reason
    _: KW_ONLY
    phase: str | None = None  # For a DataVolume that has no claim yet. None: Pending, or CloneScheduled.
    routine: bool = False  # The Event is Normal, not a Warning.
    watched: bool = False  # A watch reports when it clears, so there is no need to poll.
    refused: bool = False  # The API server turned a create down.
    in_progress: bool = False  # A clone goes on meanwhile, and keeps its temporary objects.

    def __str__(self) -> str:
        return self.reason.message


def taken(kind: type[Resource], key: Key) -> BlockedError:
    message = f"{kind.kind.name} {key} already exists and belongs to something else. Remove it, or use another name."
    return BlockedError(Reason("ErrResourceExists", message))


async def own_or_absent(client: Client, kind: type[R], name: str, owner: Resource) -> R | None:
    """Read an object live. Raises `BlockedError` if it exists and `owner` does not control it."""
    found = await client.get(kind, Key(owner.namespace, name))
    if found and not owner.controls(found):
        raise taken(kind, found.key)
    return found


async def create(client: Client, kind: type[R], body: Json, reason: str = STARTING) -> R:
    """Create an object; a refusal blocks the work."""
    try:
        return await client.create(kind, body)
    except ApiError as error:
        if not is_refusal(error):
            raise
        what, namespace = f"{kind.kind.name} {body['metadata']['name']}", body["metadata"].get("namespace", "")
        raise BlockedError(refusal(what, error, reason, namespace), refused=True) from error


def is_refusal(error: ApiError) -> bool:
    """Whether a quota, an admission rule or validation rejected the request, so that a prompt retry is no use."""
    if isinstance(error, ConflictError):
        return False
    return error.status in (400, 403, 404, 422) or "webhook" in error.message


def refusal(what: str, error: ApiError, reason: str, namespace: str = "") -> Reason:
    """Why the API server would not create `what`. `reason` is for every cause but a quota."""
    said, where = error.message.rstrip(". ")[:700], f" in namespace {namespace}" if namespace else ""
    if _LIMIT_RANGE.search(said):
        remedy = f"Ask whoever administers the LimitRange{where} to allow it, and the work goes on by itself."
        return Reason(reason, f"{what} was refused: {said}. {remedy}")
    if "exceeded quota" not in said and "failed quota" not in said:
        return Reason(reason, f"{what} was refused: {said}. It is tried again once that is put right.")
    remedy = f"Raise the ResourceQuota{where}, or free some of it"
    if found := _STORAGE_QUOTA.search(said):
        requested, used, limit = (quantity.to_bytes(found[group]) for group in (2, 3, 4))
        if requested + used > limit:
            remedy = f"{sizes.readable(requested + used - limit)} more is needed. {remedy}"
    return Reason(QUOTA, f"{what} was refused: {said}. {remedy}.")
