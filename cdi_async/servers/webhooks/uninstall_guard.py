"""Refuses to let the CDI resource be deleted while there are DataVolumes, if its `uninstallStrategy` asks for that."""

from cdi_async.api.cdi import CDI
from cdi_async.api.datavolume import DataVolume
from cdi_async.installation.ownership import WORKLOAD_SELECTOR, guards_workloads, uninstall_refusal
from cdi_async.runtime import AdmissionRequest, Verdict, metadata_only
from cdi_async.servers.webhooks.context import Context


async def guard_uninstall(request: AdmissionRequest[CDI], context: Context) -> Verdict:
    if request.operation != "DELETE" or not guards_workloads(request.object):
        return request.allow()
    refusal = uninstall_refusal(await context.client.list(metadata_only(DataVolume.kind), labels=WORKLOAD_SELECTOR))
    return request.deny(refusal) if refusal else request.allow()
