"""Prepares a cluster that runs upstream CDI for our chart. It deletes no disk, no CRD and no CDI resource."""

from collections.abc import Callable

import anyio

from cdi_async import installation
from cdi_async.admin.upstream_populators import is_being_cloned, take_over_populators
from cdi_async.admin.waiting import wait_for
from cdi_async.api import names
from cdi_async.api.cdi import CDI
from cdi_async.api.core import Pod
from cdi_async.api.storage import Claim
from cdi_async.errors import UserError
from cdi_async.installation import CONTROLLER, OPERATOR
from cdi_async.installation.discovery import install_namespace, read_marker
from cdi_async.installation.orphan import orphan
from cdi_async.installation.ownership import installed_resource, some_of
from cdi_async.runtime import Client, Json, Key, Resource, metadata_only
from cdi_async.transfer.settings import DEFAULT_NAMESPACE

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
    await _check(client, resource, None if already_ours else operator)
    # Once the controller is stopped, as by an earlier run, no transfer would ever end.
    if not already_ours and await _running_controller(client, namespace):
        await _check_nothing_is_under_way(client)

    async def remove_owners() -> None:
        for each in await orphan(client, namespace):
            say(f"{'Would cut' if client.dry_run else 'Cut'} {each.kind.name} {each.key} loose from the CDI resource.")

    await remove_owners()
    if already_ours:
        say(f"cdi-async already runs in {namespace}.")
    else:
        await _remove_operator(client, namespace, timeout, say)
        await _stop_controller(client, namespace, timeout, say)
        if not client.dry_run:
            await remove_owners()  # Both ran until a moment ago.
    await take_over_populators(client, say)
    if not (already_ours or client.dry_run):
        say(f"Install the chart into {namespace} with these values now. Until then, no DataVolume is filled.")
    whole = await client.get_json(CDI.kind, resource.key) or {}
    return {"cdi": {"name": resource.name, "defaults": None, "spec": whole.get("spec", {})}}


async def _check(client: Client, resource: CDI, operator: Resource | None) -> None:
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


async def _check_nothing_is_under_way(client: Client) -> None:
    pods = [pod for pod in await client.list(Pod, labels=installation.WORKER_SELECTOR) if not pod.finished]
    clones = list(filter(is_being_cloned, await client.list(Claim)))  # A storage driver needs no pod to make one.
    for where, busy in (("in the pods", pods), ("into the PVCs", clones)):
        if busy:
            raise UserError(
                f"Transfers are under way {where} {some_of([str(each.key) for each in busy])}. Nothing was changed. "
                "Let them end, or delete their volumes, and try again."
            )


def _manager_of(managed: Resource) -> str:
    if "olm.owner" in managed.labels:
        return "the Operator Lifecycle Manager"
    if managed.labels.get(names.MANAGED_BY_LABEL) == "hco-operator":
        return "the HyperConverged operator"
    return next((f"{owner.kind} {owner.name}" for owner in managed.metadata.owner_references), "")


async def _remove_operator(client: Client, namespace: str, timeout: float, say: Callable[[str], None]) -> None:
    for kind, name in _UPSTREAM_OPERATOR:
        if found := await client.get(metadata_only(kind), Key(namespace if kind.namespaced else "", name)):
            if not client.dry_run:
                await client.delete(found)
            say(f"{'Would delete' if client.dry_run else 'Deleted'} {kind.name} {found.key}.")
        if kind == installation.DEPLOYMENT and not client.dry_run:
            await _until_ended(client, namespace, f"name={OPERATOR}", timeout)


async def _running_controller(client: Client, namespace: str) -> bool:
    deployment = await client.get_json(installation.DEPLOYMENT, Key(namespace, CONTROLLER))
    return bool(deployment and deployment["spec"]["replicas"])


async def _stop_controller(client: Client, namespace: str, timeout: float, say: Callable[[str], None]) -> None:
    """Scale upstream's controller to zero, or it would start transfers that ours has to start over."""
    if await _running_controller(client, namespace):
        if not client.dry_run:
            path, no_pods = installation.DEPLOYMENT.path(namespace, CONTROLLER), {"spec": {"replicas": 0}}
            await client.request("PATCH", path, no_pods, content_type="application/merge-patch+json")
        say(f"{'Would stop' if client.dry_run else 'Stopped'} CDI's controller, Deployment {namespace}/{CONTROLLER}.")
    if not client.dry_run:
        await _until_ended(client, namespace, f"{names.ROLE_LABEL}={CONTROLLER}", timeout)


async def _until_ended(client: Client, namespace: str, labels: str, timeout: float) -> None:
    async def still_running() -> str:
        pods = await client.list(Pod, namespace, labels=labels)
        return next((f"CDI's pod {pod.key} has not ended." for pod in pods if not pod.finished), "")

    await wait_for(still_running, anyio.current_time() + timeout)
