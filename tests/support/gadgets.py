"""A custom kind, made by `crd_for`, for the tests of the runtime."""

from typing import Annotated, Literal

import msgspec

from cdi_async.runtime import Column, Condition, Kind, Model, Resource, Rule, Schema, crd_for


class Spec(Model, frozen=True, kw_only=True):
    size: Annotated[int, msgspec.Meta(gt=0), Rule("self >= oldSelf", "It cannot shrink")] = 1
    """How large it is."""
    colour: Literal["red", "blue"] = "red"
    ratios: list[float] = []


class Status(Model, frozen=True, kw_only=True, omit_defaults=False):
    ready: bool = False
    message: Annotated[str, Schema(required=True)] = ""
    note: str | None = None
    conditions: tuple[Condition, ...] = ()


class Gadget(Resource, frozen=True, kw_only=True):
    """A thing to test with."""

    kind = Kind("runtime.example.com/v1", "Gadget", "gadgets")

    spec: Spec = msgspec.field(default_factory=Spec)
    status: Status = Status()


CRD = crd_for(
    Gadget,
    columns=[Column("Size", ".spec.size", "integer")],
    rules=[Rule("self.metadata.name != 'taboo'", "Choose another name")],
)
