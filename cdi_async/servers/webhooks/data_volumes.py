"""Checks that whoever creates a DataVolume may read its source in another namespace, and gives it a token.

Anyone who can reach this server can make up a review, and so obtain a token in any user's name. That is harmless only
because no supplied token is ever stored: it is discarded on create, and put back to what it was on update.
"""

import copy
import dataclasses
import secrets
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from cdi_async.api import names
from cdi_async.api.core import Namespace
from cdi_async.api.datasource import DataSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.clone.authorization import REQUESTER, denial, may_clone, named_by_data_source, service_account
from cdi_async.clone.request import CloneSource, data_source_of, named_by
from cdi_async.pki import tokens
from cdi_async.runtime import AdmissionRequest, Client, Key, Verdict, find_condition
from cdi_async.servers.webhooks.context import Context

# As Kubernetes completes a generateName.
_LONGEST_PREFIX = 58
_SUFFIX_LETTERS = "bcdfghjklmnpqrstvwxz2456789"


class _RequestedSource(NamedTuple):
    source: CloneSource  # Without a name if a DataSource leads nowhere yet.
    final: bool = True  # False while a DataSource beside the source is not ready, and may yet name another.


async def authorize_clone(request: AdmissionRequest[DataVolume], context: Context) -> Verdict:
    body = copy.deepcopy(request.raw or {})
    metadata = body.setdefault("metadata", {})
    annotations = metadata["annotations"] = metadata.get("annotations") or {}
    annotations.pop(names.CLONE_TOKEN, None)
    if request.operation != "CREATE":
        old = ((request.raw_old or {}).get("metadata", {}).get("annotations") or {}).get(names.CLONE_TOKEN)
        annotations |= {names.CLONE_TOKEN: old} if old else {}
        return request.replace(body)

    annotations.pop(names.CLONE_SOURCE, None)  # It came with a copied manifest.
    volume = request.object
    requested = await _requested_source(context.client, volume, request.namespace)
    # KubeVirt creates restored DataVolumes without any check, and the annotation can be taken off afterwards.
    if not requested or requested.source.key.namespace == request.namespace or names.PRE_POPULATED in annotations:
        return request.replace(body)
    granted = await _granted(context.client, request, requested)
    if granted and _unchecked_by_kubevirt(volume):
        request = dataclasses.replace(request, user=service_account(request.namespace))
        granted = await _granted(context.client, request, _RequestedSource(granted))
    if not granted:
        if names.CHECK_STATIC_VOLUME in annotations:
            return request.replace(body)  # Its data may be there already, and it can read nothing.
        return request.deny(denial(request.user, requested.source.key.namespace))
    if not volume.name and (prefix := metadata.get("generateName")):
        metadata["name"] = prefix[:_LONGEST_PREFIX] + "".join(secrets.choice(_SUFFIX_LETTERS) for _ in range(5))
    grant = tokens.Grant.clone(
        tokens.SNAPSHOTS if granted.snapshot else tokens.CLAIMS,
        *granted.key,
        target_namespace=request.namespace,
        target_name=metadata.get("name", ""),
    )
    params = {**grant.params, REQUESTER: msgspec.json.encode(request.user).decode()}
    signed = tokens.sign(msgspec.structs.replace(grant, params=params), context.signing_key(), datetime.now(UTC))
    annotations[names.CLONE_TOKEN] = signed
    if volume.spec.source_ref and granted.key.name:
        annotations[names.CLONE_SOURCE] = str(granted)
    return request.replace(body)


def _unchecked_by_kubevirt(volume: DataVolume) -> bool:
    """Whether KubeVirt, which may clone anything, created it without checking the virtual machine's account."""
    owner = volume.controller
    return bool(owner and owner.kind == "VirtualMachine") and names.CHECK_STATIC_VOLUME in volume.annotations


async def _requested_source(client: Client, volume: DataVolume, namespace: str) -> _RequestedSource | None:
    if not (key := data_source_of(volume)):
        source = named_by(volume.spec.source, namespace)
        return _RequestedSource(source) if source else None
    home = key.namespace or namespace
    data_source = await client.get(DataSource, Key(home, key.name))
    if not (data_source and (source := await named_by_data_source(client, data_source))):
        return _RequestedSource(CloneSource(Key(home, "")), final=False)
    ready = find_condition(data_source.status.conditions, "Ready")
    # Whoever can edit a DataSource in another namespace than the source's must not get to choose again.
    return _RequestedSource(source, final=source.key.namespace != home or bool(ready and ready.holds))


async def _granted(
    client: Client, request: AdmissionRequest[DataVolume], requested: _RequestedSource
) -> CloneSource | None:
    """The source that the user may clone, if any. For one that is not final, the whole namespace is tried first."""
    source = requested.source
    if not await client.get(Namespace, Key("", source.key.namespace)):
        return None
    whole = source._replace(key=Key(source.key.namespace, ""))
    for candidate in dict.fromkeys((source,) if requested.final else (whole, source)):
        if await may_clone(client, request.user, candidate.key, request.namespace, snapshot=candidate.snapshot):
            return candidate
    return None
