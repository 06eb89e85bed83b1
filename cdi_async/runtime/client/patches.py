"""JSON merge patches that hold only a difference."""

from collections.abc import Mapping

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
