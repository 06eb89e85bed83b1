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
from cdi_async.runtime import Client, Context, Json, Kind, NotFoundError, Resource, metadata_only

_WORKLOAD_TIMEOUT = timedelta(seconds=60)
# With the controller gone, nothing else would ever remove these.
_CONTROLLER_FINALIZERS = frozenset(
    f"{names.GROUP}/{name}"
    for name in ("dataVolumeFinalizer", "cloneSource", "clonePopulator", "importImageStream", "dataImportCronFinalizer")
) | {names.PRIME_FINALIZER}


async def tear_down(context: Context, applier: Applier, resource: CDI, desired: list[Json], namespace: str) -> None:
    """Remove what garbage collection would leave or be blocked by. Raises `NotYetError` until it is done."""
    from cdi_async.reconcilers.operator import primes  # An idle operator need not load what clones need.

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
                is_prime = kind == Claim.kind and names.PRIME_FINALIZER in item.metadata.finalizers
                if held := await primes.release(client, item.key, namespace) if is_prime else item:
                    await client.remove_finalizer(held, *_CONTROLLER_FINALIZERS)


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
