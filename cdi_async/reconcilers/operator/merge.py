"""A three-way merge as in `kubectl apply`: restores our fields, removes those we dropped, keeps those of others."""

import copy
import json
from typing import Any

from cdi_async.api import quantity
from cdi_async.installation import LAST_APPLIED
from cdi_async.runtime.objects import Json

# Fields that the API server fills in within lists. Any other extra field in a list of ours is drift.
_DEFAULTED = {
    *("apiGroup", "apiVersion", "defaultMode", "divisor", "failureThreshold", "imagePullPolicy", "matchPolicy"),
    *("namespaceSelector", "nodePort", "periodSeconds", "port", "protocol", "reinvocationPolicy", "scheme", "scope"),
    *("successThreshold", "targetPort", "terminationMessagePath", "terminationMessagePolicy", "timeoutSeconds"),
}
# The API server leaves these out of what it stores.
_EMPTY: tuple[Any, ...] = (None, "", False, [], {})
# Except in these, where an empty string is a value.
_STRING_MAPS = ("labels", "annotations", "nodeSelector", "selector", "matchLabels")


def _with_last_applied(desired: Json) -> Json:
    """A copy of `desired` with the last-applied annotation, for the next merge."""
    result = copy.deepcopy(desired)
    record = json.dumps(desired, sort_keys=True, separators=(",", ":"))
    result["metadata"].setdefault("annotations", {})[LAST_APPLIED] = record
    return result


def merged(desired: Json, live: Json) -> Json:
    """What `live` should become. It equals `live` when nothing of ours differs."""
    last = _last_applied(live)
    result = _merge(last, _with_last_applied(desired), copy.deepcopy(live))
    # Cloud providers narrow the namespaces of every webhook, and would do so again. Only a change of ours undoes that.
    before, wanted, present = map(_namespace_selectors, (last, desired, live))
    for webhook in result.get("webhooks", ()):
        if (name := webhook["name"]) in present and before.get(name) == wanted.get(name):
            webhook["namespaceSelector"] = present[name]
    if desired.get("kind") == "Service":
        _keep_node_ports(live.get("spec", {}), result["spec"])
    return result


def _keep_node_ports(before: Json, after: Json) -> None:
    """Keep each nodePort. The API server matches ports by name, and would give a renamed one a new number."""
    given = {port["port"]: port["nodePort"] for port in before.get("ports", ()) if "nodePort" in port}
    if after.get("type") in ("NodePort", "LoadBalancer"):
        for port in after.get("ports", ()):
            if port.get("port") in given:
                port.setdefault("nodePort", given[port["port"]])


def _namespace_selectors(body: Json) -> dict[str, Json]:
    webhooks = body.get("webhooks") or ()
    return {each["name"]: each["namespaceSelector"] for each in webhooks if each.get("namespaceSelector")}


def _last_applied(live: Json) -> Json:
    try:
        last = json.loads(live["metadata"]["annotations"][LAST_APPLIED])
        ours = {field: last["metadata"][field] for field in ("labels", "annotations") if field in last["metadata"]}
    except (KeyError, TypeError, ValueError):
        return {}
    # This merge never removes keys or certificates, even if upstream's annotation lists them.
    excluded = ("status", "data", "type")
    return {field: value for field, value in last.items() if field not in excluded} | {"metadata": ours}


def _merge(last: Json, desired: Json, live: Json, parent: str = "") -> Json:
    for field in last.keys() - desired.keys():
        dropped, value = last[field], live.get(field)
        if not (isinstance(dropped, dict) and isinstance(value, dict) and _merge(dropped, {}, value)):
            live.pop(field, None)
    for field, wanted in desired.items():
        before, value = last.get(field), live.get(field)
        if isinstance(wanted, dict) and isinstance(value, dict):
            _merge(before if isinstance(before, dict) else {}, wanted, value, field)
            continue
        if before != wanted or parent in _STRING_MAPS or not _same(wanted, value):
            live[field] = wanted
    return live


def _same(wanted: Any, value: Any, parent: str = "") -> bool:
    """Whether `value` is what the API server makes of `wanted`."""
    if isinstance(wanted, dict) and isinstance(value, dict):
        if parent in ("requests", "limits"):
            return _amounts(wanted) == _amounts(value)
        extra = {field for field in value.keys() - wanted.keys() if value[field] not in _EMPTY}
        return extra <= _DEFAULTED and all(_same(wanted[field], value.get(field), field) for field in wanted)
    if isinstance(wanted, list) and isinstance(value, list):
        return len(wanted) == len(value) and all(map(_same, wanted, value))
    return bool(wanted == value or (value is None and wanted in _EMPTY))


def _amounts(resources: Json) -> object:
    try:
        return {name: quantity.parse(str(amount)) for name, amount in resources.items()}
    except quantity.QuantityError:
        return resources  # The API server will say what is wrong with it.
