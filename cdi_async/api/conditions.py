"""The conditions of CDI's kinds, which have a heartbeat where the standard ones have an observed generation."""

from datetime import datetime
from typing import NamedTuple

from cdi_async.runtime.conditions import BaseCondition, find_condition, with_condition
from cdi_async.runtime.crd.schema import Time
from cdi_async.runtime.objects import timestamp


class Condition(BaseCondition, frozen=True, kw_only=True):
    last_heartbeat_time: Time | None = None
    """When the status, reason or message last changed."""


def set_condition(
    conditions: tuple[Condition, ...],
    type_: str,
    holds: bool,
    reason: str = "",
    message: str = "",
    *,
    now: datetime,
    transition: bool = False,
) -> tuple[Condition, ...]:
    """`conditions` with one of them set, in its old place; the very same tuple if that changes nothing.

    The transition time moves with the status, or if `transition` says so. The heartbeat moves with any change.
    """
    status, old = str(holds), find_condition(conditions, type_)
    if old and not transition and (old.status, old.reason, old.message) == (status, reason, message):
        return conditions
    moment = timestamp(now)
    new = Condition(
        type=type_,
        status=status,
        reason=reason,
        message=message,
        last_transition_time=moment,
        last_heartbeat_time=moment,
    )
    return with_condition(conditions, new, transition=transition)


class Reason(NamedTuple):
    """A condition's reason and message."""

    name: str = ""
    message: str = ""
