"""The admission webhooks that the API server mounts."""

from functools import partial
from typing import Any

from cdi_async.api.cdi import CDI
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.installation.ownership import uninstall_refusal
from cdi_async.runtime import AdmissionRequest, Verdict, Webhook
from cdi_async.servers.webhooks.claims import complete_claim
from cdi_async.servers.webhooks.context import Context
from cdi_async.servers.webhooks.data_volumes import authorize_clone


async def guard_uninstall(request: AdmissionRequest[CDI], context: Context) -> Verdict:
    """Refuse to delete the CDI resource while there are DataVolumes, if its `uninstallStrategy` asks for that."""
    refusal = request.operation == "DELETE" and await uninstall_refusal(context.client, request.object)
    return request.deny(refusal) if refusal else request.allow()


def webhooks(context: Context) -> list[Webhook[Any]]:
    return [
        Webhook("/cdi-validate", CDI, partial(guard_uninstall, context=context)),
        Webhook("/datavolume-mutate", DataVolume, partial(authorize_clone, context=context), mutating=True),
        Webhook("/pvc-mutate", Claim, partial(complete_claim, context=context), mutating=True),
    ]
