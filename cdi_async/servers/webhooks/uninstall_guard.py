"""Refuses to let the CDI resource be deleted while there are DataVolumes, if its `uninstallStrategy` asks for that."""

from cdi_async.api.cdi import CDI
from cdi_async.api.datavolume import DataVolume
from cdi_async.policy.installation import WORKLOAD_SELECTOR, guards_workloads, uninstall_refusal
from cdi_async.runtime import metadata_only
from cdi_async.servers.webhooks.admission import Context, Request, Verdict, allow, deny


async def guard_uninstall(request: Request, context: Context) -> Verdict:
    if request.operation != "DELETE" or not guards_workloads(request.read(CDI)):
        return allow()
    refusal = uninstall_refusal(await context.client.list(metadata_only(DataVolume.kind), labels=WORKLOAD_SELECTOR))
    return deny(refusal) if refusal else allow()
