"""Prepares a cluster that runs upstream CDI for our chart. It deletes no volume, no CRD and no CDI resource."""

from collections.abc import Callable

import anyio

from cdi_async.admin.waiting import wait_for
from cdi_async.api import installation, names
from cdi_async.api.cdi import CDI
from cdi_async.api.core import Pod
from cdi_async.api.installation import OPERATOR, metadata_only
from cdi_async.api.storage import Claim
from cdi_async.errors import UserError
from cdi_async.policy.disowning import disown
from cdi_async.policy.installation import installed_resource, some_of
from cdi_async.policy.locating import install_namespace, read_marker
from cdi_async.policy.settings import DEFAULT_NAMESPACE
from cdi_async.runtime import Client, Json, Key, Resource

# The Deployment is first, so that a run that is cut short leaves no operator without its rights.
_UPSTREAM_OPERATOR = (
    (installation.DEPLOYMENT, OPERATOR),
    (installation.ROLE_BINDING, OPERATOR),
    (installation.ROLE, OPERATOR),
    (installation.CLUSTER_ROLE_BINDING, OPERATOR),
    (installation.CLUSTER_ROLE, f"{OPERATOR}-cluster"),
    (installation.SERVICE_ACCOUNT, OPERATOR),
)


async def take_over(client: Client, namespace: str | None, *, timeout: float, say: Callable[[str], None]) -> Json:
    """Return the chart's values for the existing CDI resource. With a dry-run client, only say what would be done."""
    namespace = namespace or await install_namespace(client) or DEFAULT_NAMESPACE
    marker = await read_marker(client, namespace)
    resources = await client.list(CDI) if await client.serves(CDI.kind) else []
    resource = installed_resource(resources, marker)
    if resource is None:
        raise UserError("This cluster has no CDI resource, so there is nothing to take over. Install the chart.")
    if not (marker and resource.controls(marker)):
        raise UserError(
            f"The CDI resource {resource.name} is not installed in {namespace}. Name its namespace with -n."
        )
    operator = await client.get(metadata_only(installation.DEPLOYMENT), Key(namespace, OPERATOR))
    already_ours = operator is not None and operator.labels.get("app.kubernetes.io/name") == installation.OURS
    await _check(client, resource, None if already_ours else operator, workers_matter=not already_ours)
    if stranded := await _awaiting_a_populator(client):
        say(
            f"These claims wait for CDI's populators, and under cdi-async will never be filled: {some_of(stranded)}. "
            "Let them finish before you install the chart, or create their DataVolumes anew afterwards."
        )

    async def cut_loose() -> None:
        for each in await disown(client, namespace):
            say(f"{'Would cut' if client.dry_run else 'Cut'} {each.kind.name} {each.key} loose from the CDI resource.")

    await cut_loose()
    if already_ours:
        say(f"cdi-async already runs in {namespace}.")
    else:
        await _remove_operator(client, namespace, timeout, say)
        if not client.dry_run:
            await cut_loose()  # The operator ran until a moment ago.
            say(f"Install the chart into {namespace} with these values within 12 hours: no certificate is renewed.")
    whole = await client.get_json(CDI.kind, resource.key) or {}
    return {"cdi": {"name": resource.name, "defaults": None, "spec": whole.get("spec", {})}}


async def _awaiting_a_populator(client: Client) -> list[str]:
    """Such as the disks of virtual machines that were never started. No pod shows that they are unfinished."""
    unbound = (claim for claim in await client.list(Claim) if not claim.bound)
    groups = ((claim, origin.api_group or "") for claim in unbound if (origin := claim.spec.data_source_ref))
    return [str(claim.key) for claim, group in groups if group.endswith(names.GROUP)]


async def _check(client: Client, resource: CDI, operator: Resource | None, *, workers_matter: bool) -> None:
    crds = [crd for crd in await client.list(metadata_only(installation.CRD)) if crd.name.endswith(f".{names.GROUP}")]
    for each in (resource, *crds):
        if each.terminating:
            raise UserError(
                f"{each.kind.name} {each.name} is being deleted, which a takeover cannot undo. Nothing was changed. "
                "To keep the disks, set their PersistentVolumes' reclaim policy to Retain now."
            )
    for each in filter(None, (resource, operator)):
        if manager := _manager_of(each):
            raise UserError(
                f"{each.kind.name} {each.name} is managed by {manager}, which would undo a takeover. "
                "Nothing was changed."
            )
    workers = await client.list(Pod, labels=installation.WORKER_SELECTOR) if workers_matter else []
    if running := [str(pod.key) for pod in workers if not pod.finished]:
        raise UserError(
            f"Transfers are under way in the pods {some_of(running)}. Nothing was changed. "
            "Let them end, or delete their volumes, and try again."
        )


def _manager_of(managed: Resource) -> str:
    if "olm.owner" in managed.labels:
        return "the Operator Lifecycle Manager"
    if managed.labels.get(names.MANAGED_BY_LABEL) == "hco-operator":
        return "the HyperConverged operator"
    return next((f"{owner.kind} {owner.name}" for owner in managed.metadata.owner_references), "")


async def _remove_operator(client: Client, namespace: str, timeout: float, say: Callable[[str], None]) -> None:
    async def still_running() -> str:
        pods = await client.list(Pod, namespace, labels=f"name={OPERATOR}")
        return next((f"Upstream's operator pod {pod.key} has not ended." for pod in pods if not pod.finished), "")

    for kind, name in _UPSTREAM_OPERATOR:
        if found := await client.get(metadata_only(kind), Key(namespace if kind.namespaced else "", name)):
            if not client.dry_run:
                await client.delete(found)
            say(f"{'Would delete' if client.dry_run else 'Deleted'} {kind.name} {found.key}.")
        if kind == installation.DEPLOYMENT and not client.dry_run:
            await wait_for(still_running, anyio.current_time() + timeout)
