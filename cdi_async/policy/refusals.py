"""Words for what stands in the way of a volume."""

import re
from typing import NamedTuple

from cdi_async.api import quantity
from cdi_async.protocol import sizes
from cdi_async.runtime import ApiError, ConflictError

_STORAGE_QUOTA = re.compile(
    r"requested: .*?(?P<name>[\w./-]*requests\.storage)=(\w+).*used: .*?(?P=name)=(\w+).*limited: .*?(?P=name)=(\w+)"
)
QUOTA = "ErrExceededQuota"


class Why(NamedTuple):
    """A condition's reason and message."""

    reason: str = ""
    message: str = ""


def is_refusal(error: ApiError) -> bool:
    """Whether a quota, an admission rule or validation said no, rather than the moment being bad."""
    if isinstance(error, ConflictError):
        return False
    return error.status in (400, 403, 404, 422) or "webhook" in error.message


def refusal(what: str, error: ApiError, reason: str) -> Why:
    """Why the API server would not create `what`. `reason` is for every cause but a quota."""
    said = error.message.rstrip(". ")[:700]
    if "exceeded quota" not in said and "failed quota" not in said:
        return Why(reason, f"{what} was refused: {said}. It is tried again once that is put right.")
    remedy = "Raise the ResourceQuota, or free some of it"
    if found := _STORAGE_QUOTA.search(said):
        requested, used, limit = (quantity.to_bytes(found[group]) for group in (2, 3, 4))
        if requested + used > limit:
            remedy = f"{sizes.readable(requested + used - limit)} more is needed. {remedy}"
    return Why(QUOTA, f"{what} was refused: {said}. {remedy}.")
