"""The chart's install and upgrade hook: apply the CDI resource, and wait until it is deployed."""

import json
import logging
from contextlib import suppress

import anyio
import msgspec

from cdi_async import installation
from cdi_async.admin.waiting import wait_for
from cdi_async.api import names
from cdi_async.api.cdi import CDI
from cdi_async.errors import UserError
from cdi_async.installation import CRD, CRD_VERSION, LAST_APPLIED
from cdi_async.installation.discovery import installed_elsewhere, read_marker
from cdi_async.installation.ownership import as_label, installed_resource, is_newer
from cdi_async.runtime import Client, ConflictError, Json, Key, NotFoundError, find_condition, metadata_only
from cdi_async.version import __version__

log = logging.getLogger(__name__)


async def deploy(
    client: Client, namespace: str, name: str, spec: Json, *, rollout: str, timeout: float, version: str = __version__
) -> None:
    deadline = anyio.current_time() + timeout
    if refusal := await installed_elsewhere(client, namespace):
        raise UserError(refusal)

    missing = f"The operator has not installed the CRDs of {version}. See the log of {installation.OPERATOR}."

    async def apply() -> str:
        # The operator applies this CRD last.
        crd = await client.get(metadata_only(CRD), Key("", f"datavolumes.{names.GROUP}"))
        written_by = crd.labels.get(CRD_VERSION) if crd else None
        if not written_by or is_newer(as_label(version), written_by):
            return missing
        try:
            return await _apply(client, namespace, name, spec)
        except NotFoundError:  # The CRD is not established yet.
            return missing
        except ConflictError:
            return f"Something else is writing the CDI resource {name}."

    async def deployed() -> str:
        resource = await client.get(CDI, Key("", name))
        if resource is None or resource.terminating:
            raise UserError(f"The CDI resource {name} was deleted while it was being deployed.")
        return _obstacle_to(resource, version, rollout)

    await wait_for(apply, deadline)
    await wait_for(deployed, deadline)
    log.info("Deployed", extra={"object": name, "version": version})


async def _apply(client: Client, namespace: str, name: str, spec: Json) -> str:
    """Create or update the CDI resource. Returns a message if something must be waited for first.

    Server-side apply would not do: it keeps a value that the chart drops if anyone else ever set it too, as they have
    after a takeover. That value may be `uninstallStrategy: RemoveWorkloads`.
    """
    resources = await client.list(CDI)
    installed = installed_resource(resources, await read_marker(client, namespace))
    for each in resources:
        if each.terminating and (each.name == name or each is installed):
            return f"An earlier CDI resource {each.name} is still being deleted."
    if installed and installed.name != name:
        raise UserError(
            f"The cluster's CDI resource is named {installed.name}, and there can be only one. "
            f"Set cdi.name to {installed.name}."
        )
    live = await client.get_json(CDI.kind, Key("", name))
    body = live or {"apiVersion": CDI.kind.api_version, "kind": CDI.kind.name, "metadata": {"name": name}}
    annotations = body["metadata"].setdefault("annotations", {})
    body["spec"] = _merged(body.get("spec", {}), _recorded_spec(annotations.get(LAST_APPLIED, "")), spec)
    annotations[LAST_APPLIED] = json.dumps({"spec": spec}, sort_keys=True, separators=(",", ":"))
    method, path = ("PUT", CDI.kind.path("", name)) if live else ("POST", CDI.kind.path())
    await client.request(method, path, body, query={"fieldManager": "cdi-async-deploy", "fieldValidation": "Strict"})
    return ""


def _recorded_spec(record: str) -> Json:
    with suppress(msgspec.DecodeError, KeyError):
        return msgspec.json.decode(record, type=dict[str, Json])["spec"]
    return {}


def _merged(live: Json, last: Json, wanted: Json) -> Json:
    """A three-way merge: `live` plus `wanted`, minus what only `last` had. Null removes; lists are replaced."""
    result = dict(live)
    for field in last.keys() | wanted.keys():
        present, before, value = live.get(field), last.get(field), wanted.get(field)
        if isinstance(value, dict) or (value is None and isinstance(before, dict)):
            inner = _merged(*(each if isinstance(each, dict) else {} for each in (present, before, value)))
            value = inner or (None if value is None else {})
        if value is not None:
            result[field] = value
        elif before is not None:
            result.pop(field, None)
    return result


def _obstacle_to(resource: CDI, version: str, rollout: str) -> str:
    """Why this version, generation and rollout are not deployed. Raises if they never will be."""
    status = resource.status
    degraded = find_condition(status.conditions, "Degraded")
    refused = degraded and degraded.reason == "DowngradeRefused" and status.operator_version == version
    if degraded and (status.phase == "Error" or refused):
        raise UserError(f"The CDI resource {resource.name} cannot be deployed. {degraded.message}")
    found = (status.observed_version, status.observed_generation, resource.annotations.get(installation.ROLLOUT, ""))
    current = found == (version, resource.metadata.generation, rollout or found[2])
    problems = [each for each in status.conditions if each.type in ("Progressing", "Degraded") and each.holds]
    if status.phase == "Deployed" and current and not problems:
        return ""
    unseen = f"The operator has not taken up the CDI resource {resource.name}. See the log of {installation.OPERATOR}."
    return " ".join(each.message for each in problems) or unseen
