"""Building blocks of the CEL rules of CDI's kinds, which Kubernetes 1.30 accepts within its cost budget.

The limits on length in our types are generous, and there only for that budget.
"""

from collections.abc import Iterator

from cdi_async.runtime import Json, Rule
from cdi_async.runtime.crd.schema import attach

_EMPTY = {"string": "''", "boolean": "false", "integer": "-1", "array": "[]", "object": "{}"}
# Go clients add or drop these when they are empty, so only what is in them counts.
_TRANSPARENT = frozenset({"resources", "requests", "limits", "platform", "selector", "metadata"})


def add_rule(schema: Json, field: str, rule: str, message: str) -> None:
    """Have the object that `schema` describes refused, with `field` named, unless `rule` holds."""
    attach(Rule(rule, message, field), schema)


def part(schema: Json, path: str) -> Json:
    for name in path.split("."):
        schema = schema["properties"][name]
    return schema


def select(path: str, root: str = "self") -> str:
    return ".".join([root, *("__namespace__" if name == "namespace" else name for name in path.split("."))])


def has(path: str, root: str = "self") -> str:
    """Whether a nested field exists. Optional chaining is shorter, but older servers cannot estimate its cost."""
    names = path.split(".")
    steps = [f"has({select('.'.join(names[: index + 1]), root)})" for index in range(len(names))]
    return steps[0] if len(steps) == 1 else f"({' && '.join(steps)})"


def value(path: str, empty: str = "''", root: str = "self") -> str:
    return f"({has(path, root)} ? {select(path, root)} : {empty})"


def filled(*paths: str) -> str:
    return " && ".join(f"{has(path)} && {select(path)} != ''" for path in paths)


def quantity(path: str, root: str = "self") -> str:
    """The quantity in a map of resources."""
    # `.name`, string() and `== int` would be simpler, but the cost estimate takes them for unbounded.
    resources, _, name = path.rpartition(".")
    field = f"{select(resources, root)}['{name}']"
    return f"(type({field}) in [int] ? quantity('0').add({field}) : quantity({field}))"


def freeze(schema: Json, message: str, *, but: frozenset[str] = frozenset(), at: str = "") -> None:
    """Refuse every change of meaning below `schema`, except at the paths in `but`.

    `self == oldSelf` would not do: Go clients respell quantities, drop empty values and add empty objects.
    """
    for path, field in _fields(schema):
        if at + path in but:
            continue
        add_rule(schema, path, _unchanged(path, field), message)
        if "properties" in field:
            freeze(field, message, but=but, at=f"{at}{path}.")


def _fields(schema: Json, prefix: str = "") -> Iterator[tuple[str, Json]]:
    for name, field in schema.get("properties", {}).items():
        if name not in _TRANSPARENT:
            yield prefix + name, field
        elif "properties" in field:
            yield from _fields(field, f"{prefix}{name}.")
        else:  # Resources by name, of which a claim knows only this one.
            yield f"{prefix}{name}.storage", field["additionalProperties"]


def _unchanged(path: str, field: Json) -> str:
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
