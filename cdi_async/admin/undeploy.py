"""The chart's uninstall hook: delete the CDI resource while there is still an operator to finalize it."""

import logging

import anyio

from cdi_async import installation
from cdi_async.admin.waiting import wait_for
from cdi_async.api.cdi import CDI
from cdi_async.errors import UserError
from cdi_async.installation.discovery import installed_elsewhere, read_marker
from cdi_async.installation.orphan import still_owned
from cdi_async.installation.ownership import installed_resource, some_of, uninstall_refusal
from cdi_async.runtime import Client, find_condition, metadata_only

log = logging.getLogger(__name__)


async def undeploy(client: Client, namespace: str, *, timeout: float) -> None:
    deadline = anyio.current_time() + timeout
    resource = await _installed(client, namespace)
    if resource is None:
        log.info("There is no CDI resource to delete")
        return
    if not resource.terminating:
        await _check(client, namespace, resource)
        await client.delete(resource)

    async def remains() -> str:
        if (left := await client.get(CDI, resource.key)) and left.metadata.uid == resource.metadata.uid:
            progress = find_condition(left.status.conditions, "Progressing")
            reason = progress.message if progress and progress.reason == "Deleting" else ""
            finalizers = ", ".join(left.metadata.finalizers)
            return f"The CDI resource {left.name} is still there, with the finalizers {finalizers}. {reason}".strip()
        for kind in (installation.API_SERVICE, *installation.WEBHOOKS):
            for endpoint in await client.list(metadata_only(kind), labels=installation.ENDPOINT_SELECTOR):
                return f"{kind.name} {endpoint.name} is still there."
        return ""

    await wait_for(remains, deadline)
    log.info("Deleted", extra={"object": resource.name})


async def _installed(client: Client, namespace: str) -> CDI | None:
    if await installed_elsewhere(client, namespace) or not await client.serves(CDI.kind):
        return None
    marker = await read_marker(client, namespace)
    return installed_resource(await client.list(CDI), marker)


async def _check(client: Client, namespace: str, resource: CDI) -> None:
    if crds := [each.name for each in await still_owned(client, namespace) if each.kind == installation.CRD]:
        raise UserError(
            f"Deleting the CDI resource {resource.name} would delete CRDs that it owns, and the disks under them: "
            f"{some_of(crds)}. Run `cdi-async takeover` first."
        )
    # The webhook makes this check too, but lets a deletion through when it cannot be reached.
    if refusal := await uninstall_refusal(client, resource):
        raise UserError(
            f"{refusal} Use `kubectl edit cdi {resource.name}` for that: Helm does not upgrade a release that "
            "it has begun to uninstall."
        )
