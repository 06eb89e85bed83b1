"""The takeover's step that passes the unfinished work of upstream's populators on to ours.

Ours finish the primes of imports and uploads as they find them. The other objects lack the marks by which ours know
what they may use and delete.
"""

from collections.abc import Callable

from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.populators import SOURCE_KINDS, VolumeCloneSource
from cdi_async.api.storage import Claim, VolumeSnapshot
from cdi_async.clone import temporary_objects
from cdi_async.clone.request import CloneSource
from cdi_async.runtime import Client, Key, Resource, metadata_only, metadata_patch
from cdi_async.storage.prime import prime_name
from cdi_async.storage.requests import is_filled, populator_request

# CDI's finalizer on a claim, from when its populator begins a clone until it has removed what it made for that.
_CLONING = f"{names.GROUP}/clonePopulator"
_OWNER_LABEL = f"{names.GROUP}/OwnedByUID"


def is_being_cloned(claim: Claim) -> bool:
    return _CLONING in claim.metadata.finalizers


async def take_over_populators(client: Client, say: Callable[[str], None]) -> None:
    """Call it once upstream's controller has stopped."""
    claims = await client.list(Claim)
    await _adopt_source_objects(client, {claim.key: claim for claim in claims})
    for target in filter(is_being_cloned, claims):  # It began after the check for running transfers.
        await _clear_clone(client, target, say)
    if stranded := sorted(str(claim.key) for claim in claims if _awaits_another_populator(claim)):
        say(
            "These PVCs wait for Forklift's populators, which cdi-async does not have. "
            f"{'Let them finish first, or migrate' if client.dry_run else 'Migrate'} their disks in another way:"
        )
        for key in stranded:
            say(f"  {key}")


def _awaits_another_populator(claim: Claim) -> bool:
    origin = claim.spec.data_source_ref
    return bool(origin and origin.api_group == f"forklift.{names.GROUP}") and not claim.bound


async def _served(client: Client, kind: type[Resource], labels: str = "") -> list[Resource]:
    return await client.list(kind, labels=labels) if await client.serves(kind.kind) else []


async def _adopt_source_objects(client: Client, claims: dict[Key, Claim]) -> None:
    """Mark each source object that upstream made for a DataVolume, so that it is deleted when that has succeeded."""
    volumes = {each.metadata.uid: each for each in await _served(client, metadata_only(DataVolume.kind))}
    for kind in SOURCE_KINDS:
        prefix = f"volume-{kind.kind.name.removeprefix('Volume').removesuffix('Source').lower()}-source-"
        for source in await _served(client, kind):
            volume = volumes.get(source.name.removeprefix(prefix))
            if not volume or temporary_objects.is_temporary(source):
                continue
            target = claims.get(volume.key)
            namespace = target and target.annotations.get(names.DATA_SOURCE_NAMESPACE, target.namespace)
            if isinstance(source, VolumeCloneSource) and source.namespace == namespace:
                await _pin(client, volume, source)
            marks = temporary_objects.metadata(source.key, volume)
            await client.patch(source, metadata_patch(source, labels=marks["labels"], annotations=marks["annotations"]))


async def _pin(client: Client, volume: Resource, source: VolumeCloneSource) -> None:
    """Record the source to which upstream resolved a `sourceRef`. The DataVolume's token must still allow it."""
    named = source.spec.source
    pin = CloneSource(Key(source.namespace, named.name), named.kind == VolumeSnapshot.kind.name)
    if names.CLONE_SOURCE not in volume.annotations:
        await client.patch(volume, metadata_patch(volume, annotations={names.CLONE_SOURCE: str(pin)}))


async def _clear_clone(client: Client, target: Claim, say: Callable[[str], None]) -> None:
    """Delete what upstream made for a clone, which then starts over. A prime that is whole is kept for the rebind."""
    uid = target.metadata.uid
    whole = target.annotations.get(names.CLONE_PHASE) in ("Rebind", "Succeeded")
    for kind in (Pod, Claim, VolumeSnapshot):
        for each in await _served(client, kind, f"{_OWNER_LABEL}={uid}"):
            if not each.name.endswith(uid):
                continue  # A copy of such an object inherits the label.
            is_prime = isinstance(each, Claim) and populator_request(target) and each.name == prime_name(target)
            if is_prime and whole and not (is_filled(target) or target.terminating):
                marked = await client.patch(each, metadata_patch(each, annotations={names.POD_PHASE: "Succeeded"}))
                await client.add_finalizer(marked, names.PRIME_FINALIZER)
                continue
            if not client.dry_run:
                await client.delete(each)
            say(
                f"{'Would delete' if client.dry_run else 'Deleted'} {kind.kind.name} {each.key}, made for {target.key}."
            )
    await client.remove_finalizer(target, _CLONING)
