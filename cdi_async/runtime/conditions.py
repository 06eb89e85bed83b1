"""Status conditions, and the rule by which their transition times move."""

from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, TypeVar

from msgspec.structs import replace

from cdi_async.runtime.crd.schema import Schema, Time
from cdi_async.runtime.objects import Model, timestamp


class BaseCondition(Model, frozen=True, kw_only=True):
    """The fields that the conditions of every kind have."""

    type: str
    """What the condition is about."""
    status: str
    """True, False or Unknown."""
    reason: str = ""
    """Why it has this status, for programs."""
    message: str = ""
    """Why it has this status, for people."""
    last_transition_time: Time | None = None
    """When the status last changed."""

    @property
    def holds(self) -> bool:
        return self.status == "True"


class Condition(BaseCondition, frozen=True, kw_only=True, omit_defaults=False):
    """Kubernetes' standard condition. An empty message is written out, because its schema requires one."""

    observed_generation: Annotated[int, Schema(format="int64", minimum=0)] = 0
    """The object's metadata.generation that this is about."""


C = TypeVar("C", bound=BaseCondition)


def find_condition(conditions: Iterable[C], type_: str) -> C | None:
    """The condition of this type, if there is one."""
    return next((condition for condition in conditions if condition.type == type_), None)


def set_condition(
    conditions: tuple[Condition, ...],
    type_: str,
    holds: bool | None,
    reason: str,
    message: str = "",
    *,
    now: datetime,
    generation: int = 0,
) -> tuple[Condition, ...]:
    """`conditions` with one of them set: to True, False or, for None, Unknown.

    Its transition time moves only with its status, so setting it again to the same gives an equal result.
    """
    new = Condition(
        type=type_,
        status="Unknown" if holds is None else str(bool(holds)),
        reason=reason,
        message=message,
        last_transition_time=timestamp(now),
        observed_generation=generation,
    )
    return with_condition(conditions, new)


def with_condition(conditions: tuple[C, ...], new: C, *, transition: bool = False) -> tuple[C, ...]:
    """`conditions` with `new` in place of its type's. The same status keeps its time, unless `transition`."""
    if not (old := find_condition(conditions, new.type)):
        return (*conditions, new)
    if old.status == new.status and old.last_transition_time and not transition:
        new = replace(new, last_transition_time=old.last_transition_time)
    return tuple(new if each is old else each for each in conditions)
