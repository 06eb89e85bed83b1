"""Derives a structural OpenAPI schema, with descriptions, from an API type."""

import ast
import copy
import inspect
import itertools
import sys
from datetime import datetime
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

from cdi_async.runtime.crd.schema import Rule, Schema, attach
from cdi_async.runtime.objects import Json, Model, Resource

_PLAIN: dict[object, Json] = {
    str: {"type": "string"},
    int: {"type": "integer"},
    float: {"type": "number"},
    bool: {"type": "boolean"},
    bytes: {"type": "string", "format": "byte"},
    datetime: {"type": "string", "format": "date-time"},
    Any: {"x-kubernetes-preserve-unknown-fields": True},
    Json: {"type": "object", "x-kubernetes-preserve-unknown-fields": True},
}
_LENGTH_KEYWORDS = {"string": "Length", "array": "Items", "object": "Properties"}

_Parents = tuple[type, ...]


def resource_schema(resource: type[Resource]) -> Json:
    schema = _object_schema(resource, ())
    schema["properties"] = {
        "apiVersion": {"type": "string", "description": "The group and version of this object's schema."},
        "kind": {"type": "string", "description": "The kind of this object."},
        "metadata": {"type": "object"},
        **schema.get("properties", {}),
    }
    return _described(resource.__doc__ and inspect.cleandoc(resource.__doc__), schema)


def _described(description: str | None, schema: Json) -> Json:
    return {"description": description, **schema} if description else schema


def _object_schema(model: type[Model], parents: _Parents) -> Json:
    if model in parents:
        raise TypeError(f"{model.__name__} contains itself, which no CRD can express. Use Json for the inner one")
    descriptions = _descriptions(model)
    properties, required = {}, []
    for field in msgspec.structs.fields(model):
        if field.name == "metadata" and issubclass(model, Resource) and not parents:
            continue
        properties[field.encode_name] = _described(descriptions.get(field.name), _schema(field.type, (*parents, model)))
        marks = getattr(field.type, "__metadata__", ())
        if field.required or any(isinstance(mark, Schema) and mark.required for mark in marks):
            required.append(field.encode_name)
    parts = {"type": "object", "properties": properties, "required": required}
    return {keyword: value for keyword, value in parts.items() if value}


def _schema(annotation: Any, parents: _Parents) -> Json:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _marked(_schema(arguments[0], parents), arguments[1:])
    if origin in (Union, UnionType):
        choices = [choice for choice in arguments if choice is not NoneType]
        if set(choices) == {int, str}:
            return {"anyOf": [{"type": "integer"}, {"type": "string"}], "x-kubernetes-int-or-string": True}
        if len(choices) == 1:
            return _schema(choices[0], parents)
    elif annotation in _PLAIN:
        return dict(_PLAIN[annotation])
    elif origin is dict:
        return {"type": "object", "additionalProperties": _schema(arguments[1], parents)}
    elif origin is list or (origin is tuple and arguments[1:] == (...,)):
        return {"type": "array", "items": _schema(arguments[0], parents)}
    elif origin is Literal:
        return _schema(type(arguments[0]), parents) | {"enum": list(arguments)}
    elif isinstance(annotation, type) and issubclass(annotation, Enum):
        values = [member.value for member in annotation]
        return _schema(type(values[0]), parents) | {"enum": values}
    elif isinstance(annotation, type) and issubclass(annotation, Model):
        return _object_schema(annotation, parents)
    raise TypeError(
        f"{parents[-1].__name__} has a field of type {annotation}, which no CRD can express. Use Json or Any"
    )


def _marked(schema: Json, marks: tuple[object, ...]) -> Json:
    for mark in marks:
        if isinstance(mark, Schema):
            schema |= copy.deepcopy(mark.keywords)
        elif isinstance(mark, Rule):
            attach(mark, schema)
        elif isinstance(mark, msgspec.Meta):
            schema |= _constraints(mark, schema.get("type", ""))
    return schema


def _constraints(meta: msgspec.Meta, type_: str) -> Json:
    """What decoding insists on. The API server has to as well, or it would store objects that cannot be read."""
    length = _LENGTH_KEYWORDS.get(type_, "Length")
    keywords = {
        "description": meta.description,
        "minimum": meta.ge if meta.gt is None else meta.gt,
        "maximum": meta.le if meta.lt is None else meta.lt,
        "exclusiveMinimum": meta.gt is not None or None,
        "exclusiveMaximum": meta.lt is not None or None,
        "multipleOf": meta.multiple_of,
        "pattern": meta.pattern,
        f"min{length}": meta.min_length,
        f"max{length}": meta.max_length,
    }
    return {keyword: value for keyword, value in keywords.items() if value is not None}


def _descriptions(model: type[Model]) -> dict[str, str]:
    found: dict[str, str] = {}
    for base in reversed(model.__mro__):
        if issubclass(base, Model):
            found |= _field_docstrings(base.__module__).get(base.__name__, {})
    return found


@cache
def _field_docstrings(module: str) -> dict[str, dict[str, str]]:
    """By class and field. Python drops the string that follows a field, so it is read from the source, if any."""
    try:
        source = inspect.getsource(sys.modules[module])
    except (KeyError, OSError, TypeError):
        return {}
    classes: dict[str, dict[str, str]] = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ClassDef):
            fields = classes.setdefault(node.name, {})
            for pair in itertools.pairwise(node.body):
                match pair:
                    case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                        fields.setdefault(name, " ".join(text.split()))
    return classes
