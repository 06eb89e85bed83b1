"""Building blocks of the CEL rules of CDI's kinds, which Kubernetes 1.30 accepts within its cost budget.

The limits on length in our types are generous, and there only for that budget.
"""

from collections.abc import Iterator

from cdi_async.runtime import Json, Rule
from cdi_async.runtime.crd.schema import attach

_EMPTY = {"string": "''", "boolean": "false", "integer": "-1", "array": "[]", "object": "{}"}
# Go clients add or drop these when they are empty, so only what is in them counts.
_COMPARED_BY_CONTENT = frozenset({"resources", "requests", "limits", "platform", "selector", "metadata"})


def add_rule(schema: Json, field: str, rule: str, message: str) -> None:
    """Add a validation rule to `schema`. Its error names `field`."""
    attach(Rule(rule, message, field), schema)


def subschema(schema: Json, path: str) -> Json:
    """The schema of the field at a dotted path."""
    for name in path.split("."):
        schema = schema["properties"][name]
    return schema


def select(path: str, root: str = "self") -> str:
    """CEL for the field at a dotted path. `namespace` is a reserved word, and must be escaped."""
    return ".".join([root, *("__namespace__" if name == "namespace" else name for name in path.split("."))])


def has(path: str, root: str = "self") -> str:
    """CEL for whether a nested field exists. Older servers cannot estimate the cost of optional chaining."""
    names = path.split(".")
    steps = [f"has({select('.'.join(names[: index + 1]), root)})" for index in range(len(names))]
    return steps[0] if len(steps) == 1 else f"({' && '.join(steps)})"


def value(path: str, empty: str = "''", root: str = "self") -> str:
    """CEL for a field's value, or `empty` if it is absent."""
    return f"({has(path, root)} ? {select(path, root)} : {empty})"


def not_empty(*paths: str) -> str:
    """CEL for whether all these strings are set."""
    return " && ".join(f"{has(path)} && {select(path)} != ''" for path in paths)


def quantity(path: str, root: str = "self") -> str:
    """CEL for an entry in a map of resources, as a quantity."""
    field = _entry(path, root)
    return f"(type({field}) in [int] ? quantity('0').add({field}) : quantity({field}))"


def has_quantity(path: str) -> str:
    """CEL for whether an entry in a map of resources is there, and is a quantity."""
    return f"({has(path)} && (type({_entry(path)}) in [int] || isQuantity({_entry(path)})))"


def _entry(path: str, root: str = "self") -> str:
    # `.name`, string() and `== int` would be simpler, but the cost estimate takes them for unbounded.
    resources, _, name = path.rpartition(".")
    return f"{select(resources, root)}['{name}']"


def freeze(schema: Json, message: str, *, except_for: frozenset[str] = frozenset(), at: str = "") -> None:
    """Make every field below `schema` immutable, apart from the paths in `except_for`.

    `self == oldSelf` would not do: Go clients respell quantities, drop empty values and add empty objects.
    """
    for path, field in _fields(schema):
        if at + path in except_for:
            continue
        add_rule(schema, path, unchanged(path, field), message)
        if "properties" in field:
            freeze(field, message, except_for=except_for, at=f"{at}{path}.")


def fields_below(schema: Json, path: str) -> Iterator[tuple[str, Json]]:
    """The path and schema of each field that `freeze` would compare inside the object at `path`."""
    for inner, field in _fields(subschema(schema, path), f"{path}."):
        yield inner, field
        if "properties" in field:
            yield from fields_below(schema, inner)


def _fields(schema: Json, prefix: str = "") -> Iterator[tuple[str, Json]]:
    for name, field in schema.get("properties", {}).items():
        if name not in _COMPARED_BY_CONTENT:
            yield prefix + name, field
        elif "properties" in field:
            yield from _fields(field, f"{prefix}{name}.")
        else:  # Resources by name, of which a claim knows only this one.
            yield f"{prefix}{name}.storage", field["additionalProperties"]


def unchanged(path: str, field: Json) -> str:
    """CEL for whether a field is as it was. Of an object, only its presence counts."""
    both_or_neither = f"{has(path)} == {has(path, 'oldSelf')}"
    if "type" not in field:
        return f"{both_or_neither} && (!{has(path)} || {quantity(path)}.compareTo({quantity(path, 'oldSelf')}) == 0)"
    if field["type"] == "object" and "additionalProperties" not in field:
        return both_or_neither
    new, old = (value(path, _EMPTY[field["type"]], root) for root in ("self", "oldSelf"))
    if path.endswith("matchExpressions"):  # An empty list of values may come and go inside each.
        same_values = f"{value('values', '[]', 'a')} == {value('values', '[]', 'b')}"
        same = f"a.key == b.key && a.operator == b.operator && {same_values}"
        new_list, old_list = select(path), select(path, "oldSelf")
        return f"size({new}) == size({old}) && (size({new}) == 0 || {old_list}.all(a, {new_list}.exists(b, {same})))"
    return f"{new} == {old}"
