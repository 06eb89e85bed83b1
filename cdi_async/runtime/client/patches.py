"""JSON merge patches that hold only a difference."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import msgspec

from cdi_async.runtime.objects import Json, Resource


def merge_patch(current: object, wanted: object) -> Json:
    """The patch from one value to another, empty if they are equal. Both are structs or dictionaries.

    Fields that a struct does not declare are in neither, so they survive; but a list that differs is replaced whole.
    """
    return {} if current == wanted else _difference(msgspec.to_builtins(current), msgspec.to_builtins(wanted))


def _difference(current: Json, wanted: Json) -> Json:
    patch: Json = {name: None for name in current if name not in wanted}
    for name, value in wanted.items():
        old = current.get(name)
        if isinstance(value, dict) and isinstance(old, dict):
            if inner := _difference(old, value):
                patch[name] = inner
        elif old != value:
            patch[name] = value
    return patch


def status_patch(current: object, wanted: object) -> Json:
    """Like `merge_patch`, but it repeats the defaults that `wanted` writes out, which the server may not have yet."""
    if current == wanted:
        return {}
    return _difference(_without_defaults(current) or {}, msgspec.to_builtins(wanted))


def _without_defaults(value: object) -> Any:
    if not isinstance(value, msgspec.Struct):
        return msgspec.to_builtins(value)
    values = zip(value.__struct_encode_fields__, msgspec.structs.astuple(value), _defaults(type(value)), strict=True)
    return {name: _without_defaults(item) for name, item, default in values if item != default}


@cache
def _defaults(model: type[msgspec.Struct]) -> list[object]:
    fields = msgspec.structs.fields(model)
    return [each.default if each.default_factory is msgspec.NODEFAULT else each.default_factory() for each in fields]


def patched(document: Json, patch: Json) -> Json:
    """`document` after a merge patch, as RFC 7386 defines it. Neither is changed."""
    result = dict(document)
    for name, value in patch.items():
        if value is None:
            result.pop(name, None)
        elif isinstance(value, dict):
            result[name] = patched(old if isinstance(old := result.get(name), dict) else {}, value)
        else:
            result[name] = value
    return result


def without_nulls(value: object) -> object:
    """`value` as the API server takes it: a field that is null is not set."""
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list | tuple) else value


def metadata_patch(
    current: Resource,
    *,
    labels: Mapping[str, str | None] | None = None,
    annotations: Mapping[str, str | None] | None = None,
) -> Json:
    """The patch that sets these keys, or removes those given as None. Empty if they are so already."""
    changes = {
        field: {name: value for name, value in (wanted or {}).items() if present.get(name) != value}
        for field, present, wanted in (
            ("labels", current.labels, labels),
            ("annotations", current.annotations, annotations),
        )
    }
    metadata = {field: changed for field, changed in changes.items() if changed}
    return {"metadata": metadata} if metadata else {}
