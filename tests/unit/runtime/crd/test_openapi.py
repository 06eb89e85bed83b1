import enum
from datetime import datetime
from typing import Annotated, Any

import msgspec
import pytest

from cdi_async.runtime import Kind, Model, Resource, Rule, crd_for
from tests.support.gadgets import CRD

Size = enum.StrEnum("Size", ["small", "large"])


class Tree(Model, frozen=True):
    branches: "tuple[Tree, ...]" = ()


def schema_of(annotation, api_version="example.com/v1"):
    kind = {"kind": Kind(api_version, "Thing", "things")}
    thing = msgspec.defstruct("Thing", [("it", annotation)], bases=(Resource,), namespace=kind, kw_only=True)
    return crd_for(thing)["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["it"]


@pytest.mark.parametrize(
    ("annotation", "schema"),
    [
        (Size, {"type": "string", "enum": ["small", "large"]}),
        (datetime | None, {"type": "string", "format": "date-time"}),
        (Any, {"x-kubernetes-preserve-unknown-fields": True}),
        (
            Annotated[list[bool], msgspec.Meta(max_length=2)],
            {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
        ),
        (
            Annotated[int, msgspec.Meta(ge=0, lt=9)],
            {"type": "integer", "minimum": 0, "maximum": 9, "exclusiveMaximum": True},
        ),
        (
            Annotated[str, Rule("a", "b")] | None,
            {"type": "string", "x-kubernetes-validations": [{"rule": "a", "message": "b"}]},
        ),
    ],
)
def test_types_become_schemas(annotation, schema):
    assert schema_of(annotation) == schema


@pytest.mark.parametrize("annotation", [Tree, bool | str, tuple[int, str], complex])
def test_what_no_crd_can_express_is_refused(annotation):
    with pytest.raises(TypeError, match="no CRD can express"):
        schema_of(annotation)


def test_a_core_kind_is_refused():
    with pytest.raises(ValueError, match="a group with a dot"):
        schema_of(str, "v1")


def test_docstrings_become_descriptions():
    schema = CRD["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    size = schema["properties"]["spec"]["properties"]["size"]
    assert (schema["description"], size["description"]) == ("A thing to test with.", "How large it is.")
