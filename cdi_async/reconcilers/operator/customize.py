"""Applies `spec.customizeComponents` to the objects that the operator wants."""

import copy
import hashlib
import json
from contextlib import suppress
from itertools import pairwise
from typing import Any

import jsonpatch
import jsonpointer
import msgspec

from cdi_async import installation
from cdi_async.api import names
from cdi_async.api.cdi import ComponentPatch, CustomizeComponents
from cdi_async.errors import UserError
from cdi_async.runtime.objects import Json

IDENTIFIER = f"{names.GROUP}/customizer-identifier"

_PATCHABLE = {
    kind.name
    for kind in (installation.DEPLOYMENT, installation.SERVICE, installation.API_SERVICE, *installation.WEBHOOKS)
}
# The lists that a strategic patch merges, and the fields by which it pairs their items.
_MERGE_KEYS = {
    "containers": ("name",),
    "env": ("name",),
    "hostAliases": ("ip",),
    "imagePullSecrets": ("name",),
    "initContainers": ("name",),
    "matchConditions": ("name",),
    "ports": ("containerPort", "port"),
    "resourceClaims": ("name",),
    "schedulingGates": ("name",),
    "topologySpreadConstraints": ("topologyKey",),
    "volumeDevices": ("devicePath",),
    "volumeMounts": ("mountPath",),
    "volumes": ("name",),
    "webhooks": ("name",),
}
_PATCH_ERRORS = (ValueError, TypeError, LookupError, jsonpatch.JsonPatchException, jsonpointer.JsonPointerException)


class BadPatchError(UserError):
    """A patch in `customizeComponents` cannot be applied."""


def customized(desired: Json, settings: CustomizeComponents) -> Json:
    """`desired` after the patches that name it, and then its flags."""
    result = copy.deepcopy(desired)
    kind, name = _identity(desired)
    patches = [(index, patch) for index, patch in enumerate(settings.patches) if _applies(patch, desired)]
    for index, patch in sorted(patches, key=lambda entry: len(entry[1].patch)):
        try:
            result = _patched(result, patch)
            _check_identity(result, desired)
        except _PATCH_ERRORS as error:
            cause = f"it lacks or removes {error}" if isinstance(error, KeyError) else error
            raise BadPatchError(
                f"spec.customizeComponents.patches[{index}] cannot be applied to {kind} {name}: {cause}. "
                "Correct or remove it."
            ) from error
    if patches:
        digest = hashlib.sha256(msgspec.json.encode([patch for _, patch in patches])).hexdigest()
        result["metadata"].setdefault("annotations", {})[IDENTIFIER] = digest[:40]
    flags = {
        installation.CONTROLLER: settings.flags.controller,
        installation.API_SERVER: settings.flags.api,
        installation.UPLOAD_PROXY: settings.flags.upload_proxy,
    }
    if kind == installation.DEPLOYMENT.name and flags.get(name):
        for container in result["spec"]["template"]["spec"]["containers"]:
            if container.get("name") == name:
                pairs = ((f"-{flag.lower().lstrip('-')}", value) for flag, value in sorted(flags[name].items()))
                container["args"] = [word for pair in pairs for word in pair if word]
    return result


def unused_patches(objects: list[Json], settings: CustomizeComponents) -> list[int]:
    """The indexes of the patches that match none of `objects`."""
    return [index for index, patch in enumerate(settings.patches) if not any(_applies(patch, o) for o in objects)]


def _identity(manifest: Json) -> tuple[str, str]:
    return manifest["kind"], manifest["metadata"]["name"]


def _applies(patch: ComponentPatch, desired: Json) -> bool:
    kind, name = _identity(desired)
    return (
        kind in _PATCHABLE
        and patch.resource_type.lower() in ("*", kind.lower())
        and patch.resource_name.lower() in ("*", name)
    )


def _check_identity(result: Json, desired: Json) -> None:
    """Refuse a patch that turns our object into another one, or leaves it malformed."""
    ours = ("name", "namespace", "ownerReferences")
    before, after = desired["metadata"], result["metadata"]
    if not isinstance(after, dict) or not all(isinstance(after.get(f, {}), dict) for f in ("labels", "annotations")):
        raise ValueError("it leaves no valid metadata")
    if any(result[f] != desired[f] for f in ("apiVersion", "kind")) or any(after.get(f) != before.get(f) for f in ours):
        raise ValueError("it may not change the kind, name, namespace or owner")
    if not all(isinstance(webhook["name"], str) for webhook in result.get("webhooks", ())):
        raise ValueError("it leaves a webhook without a name")
    if result["kind"] == installation.DEPLOYMENT.name:
        if result["spec"]["selector"] != desired["spec"]["selector"]:
            raise ValueError("it may not change the selector")
        containers = result["spec"]["template"]["spec"]["containers"]
        if not all(isinstance(container, dict) for container in containers):
            raise ValueError("it leaves no valid containers")


def _patched(target: Json, patch: ComponentPatch) -> Any:
    body = json.loads(patch.patch)
    match patch.type, body:
        case "json", list():
            return _json_patch(target, body)
        case "merge" | "strategic", dict():
            return _merge_patch(target, body, strategic=patch.type == "strategic")
        case "json" | "merge" | "strategic", _:
            raise ValueError(f"a {patch.type} patch is a JSON {'array' if patch.type == 'json' else 'object'}")
    raise ValueError(f"its type is {patch.type!r}, not json, merge or strategic")


def _json_patch(target: Json, operations: list[Json]) -> Json:
    for operation in operations:
        if operation["op"] == "add":
            _make_parents(target, jsonpointer.JsonPointer(operation["path"]).parts)
        missing = (jsonpatch.JsonPatchConflict, jsonpointer.JsonPointerException) if operation["op"] == "remove" else ()
        with suppress(*missing):
            target = jsonpatch.apply_patch(target, [operation])
    return target


def _make_parents(node: Any, path: list[str]) -> None:
    for step, following in pairwise(path):
        empty: Any = [] if following == "-" or following.isdigit() else {}
        node = node.setdefault(step, empty) if isinstance(node, dict) else node[int(step)]


def _merge_patch(target: Any, patch: Any, *, strategic: bool) -> Any:
    if not isinstance(patch, dict):
        return patch
    fresh = not isinstance(target, dict) or (strategic and patch.get("$patch") == "replace")
    result = {} if fresh else dict(target)
    for field, value in patch.items():
        if strategic and field == "$retainKeys":
            result = {name: kept for name, kept in result.items() if name in value}
        elif strategic and field.startswith("$"):
            continue
        elif value is None or (strategic and value == {"$patch": "delete"}):
            result.pop(field, None)
        elif strategic and isinstance(value, list) and field in _MERGE_KEYS:
            result[field] = _merge_list(result.get(field, []), value, _MERGE_KEYS[field])
        else:
            result[field] = _merge_patch(result.get(field), value, strategic=strategic)
    return result


def _merge_list(items: list[Json], patches: list[Json], keys: tuple[str, ...]) -> list[Json]:
    def identify(item: Json) -> object:
        for key in keys:
            if isinstance(item, dict) and key in item:
                return item[key]
        raise KeyError(" or ".join(keys))

    replace = {"$patch": "replace"}
    result = {} if replace in patches else {identify(item): item for item in items}
    for patch in (patch for patch in patches if patch != replace):
        identity = identify(patch)
        if patch.get("$patch") == "delete":
            result.pop(identity, None)
        else:
            result[identity] = _merge_patch(result.get(identity), patch, strategic=True)
    return list(result.values())
