"""The table of the operator's callbacks, and those that are not specific to OpenShift."""

from cdi_async import installation
from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.populators import SOURCE_KINDS
from cdi_async.installation import CONFIG_MAP, SECRET, VOLUME_POPULATOR
from cdi_async.installation.ownership import has_cdi_owner, other_owners
from cdi_async.reconcilers.operator import openshift
from cdi_async.reconcilers.operator.applier import reported, write
from cdi_async.reconcilers.operator.lifecycle import Call, Callbacks, NotYetError, State
from cdi_async.reconcilers.operator.manifests import manifest
from cdi_async.runtime import Key, Resource, metadata_only

_OBSOLETE = {
    "cdi-api-server-cert": SECRET,
    "cdi-upload-proxy-ca-key": SECRET,
    "cdi-upload-proxy-server-key": SECRET,
    "cdi-upload-server-ca-key": SECRET,
    "cdi-upload-server-client-ca-key": SECRET,
    "cdi-upload-server-client-key": SECRET,
    "cdi-insecure-registries": CONFIG_MAP,
}


async def delete_controller_and_workers(call: Call) -> None:
    """Stops the controller, then its workers. Claims stay, and the next controller restarts their transfers."""
    if call.state not in (State.POST_DELETE, State.CDI_DELETE) or call.name != installation.CONTROLLER:
        return
    client, namespace = call.client, call.settings.namespace
    deployment = await client.get(metadata_only(installation.DEPLOYMENT), Key(namespace, call.name))
    if deployment and not deployment.terminating:
        with reported(call.events, call.resource, "Delete", deployment.kind, deployment.name):
            await client.delete(deployment, propagation="Foreground")
    # While the controller runs, it replaces every worker that we delete.
    pods = await client.list(Pod, namespace, labels=f"{names.ROLE_LABEL}={call.name}")
    if running := [pod.name for pod in pods if not pod.finished]:
        raise NotYetError(f"The controller's pod {running[0]} has not ended yet.")
    for kind in (Pod.kind, installation.SERVICE):
        for worker in await client.list(metadata_only(kind), labels=installation.WORKER_SELECTOR):
            await _delete(call, worker)


async def delete_obsolete_secrets(call: Call) -> None:
    """Deletes the Secrets and the ConfigMap that early versions of upstream CDI left behind."""
    if call.state is not State.POST_READ or call.name != installation.CONTROLLER:
        return
    for name, kind in _OBSOLETE.items():
        found = await call.client.get(metadata_only(kind), Key(call.settings.namespace, name))
        if found and (names.ROLE_LABEL in found.labels or has_cdi_owner(found)):
            await _delete(call, found)


async def register_populators(call: Call) -> None:
    """Creates a VolumePopulator for each source kind, or the data source validator warns about every target."""
    if call.state is not State.POST_READ or call.name != installation.CONTROLLER:
        return
    if not call.resource or not await call.client.serves(VOLUME_POPULATOR):
        return
    registered = {each.name for each in await call.client.list(metadata_only(VOLUME_POPULATOR))}
    for kind in (each.kind for each in SOURCE_KINDS):
        if (name := kind.name.lower()) not in registered:
            body = manifest(VOLUME_POPULATOR, name, sourceKind={"group": kind.group, "kind": kind.name})
            body["metadata"]["ownerReferences"] = [call.resource.as_owner()]
            with reported(call.events, call.resource, "Create", VOLUME_POPULATOR, name):
                await write(call.client, "POST", VOLUME_POPULATOR, body)


async def initialize_crd(call: Call) -> None:
    if call.state is State.PRE_UPDATE and call.current:
        call.current["spec"]["preserveUnknownFields"] = False
        call.current["metadata"]["ownerReferences"] = other_owners(call.current)


async def _delete(call: Call, unwanted: Resource) -> None:
    if not unwanted.terminating:
        with reported(call.events, call.resource, "Delete", unwanted.kind, str(unwanted.key)):
            await call.client.delete(unwanted)


CALLBACKS: Callbacks = (
    (installation.DEPLOYMENT, delete_controller_and_workers),
    (installation.SERVICE_ACCOUNT, openshift.sync_scc_annotation),
    (installation.SERVICE_ACCOUNT, openshift.sync_scc_users),
    (installation.SERVICE_ACCOUNT, openshift.ensure_scc),
    (installation.DEPLOYMENT, openshift.ensure_route),
    (installation.DEPLOYMENT, delete_obsolete_secrets),
    (installation.DEPLOYMENT, register_populators),
    (installation.CRD, initialize_crd),
)
