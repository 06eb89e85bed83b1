"""How a type says what its CRD needs to know beyond the shape.

A field's description is the string that follows it. A field without a default is required.
"""

from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

T = TypeVar("T")


class Schema:
    """OpenAPI keywords for a field, given in `Annotated`. Only the API server enforces them: decoding stays lenient."""

    def __init__(self, *, required: bool = False, **keywords: Any) -> None:
        self.required = required
        self.keywords = keywords


@dataclass(frozen=True)
class Rule:
    """A CEL rule, given in `Annotated`: the API server refuses an object with `message` unless `rule` holds.

    `self` is the annotated value, and `oldSelf` its stored one. `field` names the field below it that is to blame.
    """

    rule: str
    message: str
    field: str = ""


def attach(rule: Rule, schema: dict[str, Any]) -> None:
    entry = {"rule": rule.rule, "message": rule.message} | ({"fieldPath": f".{rule.field}"} if rule.field else {})
    schema.setdefault("x-kubernetes-validations", []).append(entry)


def one_of(*values: str) -> Schema:
    return Schema(enum=list(values))


Required = Annotated[T, Schema(required=True)]

# Go clients decode whole lists into typed structures, so one malformed value would blind them to every object.
Int32 = Annotated[int, Schema(format="int32")]
Time = Annotated[str, Schema(format="date-time")]
Quantity = Annotated[
    int | str,
    Schema(pattern=r"^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$", maxLength=64),
]
