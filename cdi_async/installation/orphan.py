"""Removes the CDI resource's owner references from the objects that must outlive it.

Upstream's CDI resource owns its CRDs. Deleting it deletes them, their DataVolumes, and the claims that those own.
"""

from contextlib import suppress

import msgspec

from cdi_async import installation
from cdi_async.api import names
from cdi_async.api.storageprofile import StorageProfile
from cdi_async.errors import UserError
from cdi_async.installation.ownership import has_cdi_owner, is_cdi
from cdi_async.runtime import Client, ConflictError, NotFoundError, Resource, metadata_only


async def still_owned(client: Client, namespace: str, crd_labels: str = "") -> list[Resource]:
    """The CRDs, StorageProfiles and signing key that a CDI resource owns. `crd_labels` limits the CRDs read."""
    found = await client.list(metadata_only(installation.CRD), labels=crd_labels)
    with suppress(NotFoundError):
        found += await client.list(metadata_only(StorageProfile.kind))
    signing_key = f"metadata.name={names.SIGNING_KEY}"
    found += await client.list(metadata_only(installation.SECRET), namespace, fields=signing_key)
    return list(filter(has_cdi_owner, found))


async def orphan(client: Client, namespace: str, crd_labels: str = "") -> list[Resource]:
    """Remove the owner references until a fresh read finds none, and return the objects that had one."""
    first = owned = await still_owned(client, namespace, crd_labels)
    for _ in range(5):
        for each in owned:
            others = [owner for owner in each.metadata.owner_references if not is_cdi(owner.kind, owner.api_version)]
            with suppress(ConflictError, NotFoundError):
                await client.patch(each, {"metadata": {"ownerReferences": msgspec.to_builtins(others) or None}})
        if not owned or client.dry_run or not (owned := await still_owned(client, namespace, crd_labels)):
            return first
    raise UserError(
        f"Something keeps making the CDI resource the owner of {owned[0].kind.name} {owned[0].key}, "
        "which would be deleted with it. Stop whatever does that."
    )
