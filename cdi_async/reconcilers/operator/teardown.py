"""What happens when the CDI resource is deleted. Garbage collection takes whatever this leaves."""

from contextlib import suppress
from datetime import datetime, timedelta

from cdi_async import installation
from cdi_async.api import names
from cdi_async.api.cdi import CDI
from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.reconcilers.operator.applier import Applier
from cdi_async.reconcilers.operator.lifecycle import NotYetError, State
from cdi_async.reconcilers.operator.manifests import KINDS, key_of
from cdi_async.reconcilers.operator.status import is_ours
from cdi_async.runtime import Client, Context, Json, Key, Kind, NotFoundError, Resource, metadata_only, metadata_patch
from cdi_async.storage.prime import filled_name, rebind
from cdi_async.storage.requests import is_filled

_WORKLOAD_TIMEOUT = timedelta(seconds=60)
# With the controller gone, nothing else would ever remove these.
_CONTROLLER_FINALIZERS = frozenset(
    f"{names.GROUP}/{name}"
    for name in ("dataVolumeFinalizer", "cloneSource", "clonePopulator", "importImageStream", "dataImportCronFinalizer")
) | {names.PRIME_FINALIZER}


async def tear_down(context: Context, applier: Applier, resource: CDI, desired: list[Json]) -> None:
    """Remove what garbage collection would leave or be blocked by. Raises `NotYetError` until it is done."""
    client = context.client
    # An installation that never came up, and is being rolled back, must not take another's volumes with it.
    if resource.spec.uninstall_strategy == "RemoveWorkloads" and is_ours(resource):
        await _remove_workloads(client, resource.metadata.deletion_timestamp, context.now())
    for kind in (*installation.WEBHOOKS, installation.API_SERVICE):
        for endpoint in await client.list(metadata_only(kind), labels=installation.ENDPOINT_SELECTOR):
            await applier.prune(endpoint, foreground=False)
    for body in desired:
        kind = KINDS[body["kind"]]
        await applier.call(kind, State.CDI_DELETE, body, await applier.read(kind, key_of(body)))
    for kind in (DataImportCron.kind, DataVolume.kind, Claim.kind):
        for item in await _list_if_served(client, kind):
            with suppress(NotFoundError):
                if names.PRIME_FINALIZER in item.metadata.finalizers:
                    await _hand_over(client, item)
                await client.remove_finalizer(item, *_CONTROLLER_FINALIZERS)


async def _hand_over(client: Client, listed: Resource) -> None:
    """Give a filled prime's volume to its target, since no finalizer will guard that volume any more."""
    prime, owner = await client.get(Claim, listed.key), listed.controller
    target = await client.get(Claim, Key(listed.namespace, owner.name)) if owner else None
    if not (prime and target and target.controls(prime) and filled_name(target) == prime.name):
        return
    have, want = prime.spec, target.spec
    fits = (have.storage_class_name, have.block) == (want.storage_class_name, want.block)
    fits = fits and have.requested_bytes <= want.requested_bytes
    if fits and is_filled(prime) and have.volume_name and not (want.volume_name or target.terminating):
        await client.patch(target, metadata_patch(target, annotations={names.POPULATED_VOLUME: have.volume_name}))
        await rebind(client, prime, target)


async def _remove_workloads(client: Client, deleted_at: str, now: datetime) -> None:
    crons, volumes = await _list_if_served(client, DataImportCron.kind), await _list_if_served(client, DataVolume.kind)
    # KubeVirt makes a virtual machine's DataVolume again, for as long as we go on deleting it.
    workloads = crons + [volume for volume in volumes if volume.metadata.creation_timestamp <= deleted_at]
    for workload in workloads:
        if not workload.terminating:
            await client.delete(workload)
    if workloads and now < datetime.fromisoformat(deleted_at) + _WORKLOAD_TIMEOUT:
        raise NotYetError(f"{workloads[0].kind.name} {workloads[0].key} is still being deleted.")


async def _list_if_served(client: Client, kind: Kind) -> list[Resource]:
    try:
        return await client.list(metadata_only(kind))
    except NotFoundError:
        return []
