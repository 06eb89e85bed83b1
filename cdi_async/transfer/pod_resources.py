"""The Secrets and ConfigMaps that a worker mounts.

Outside the install namespace we may only create Secrets: even a delete can return a Secret's content. So each is owned
by its pod, and the garbage collector removes it.
"""

from collections.abc import Iterable
from contextlib import suppress

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.core import ConfigMap, Pod, Secret
from cdi_async.runtime import AlreadyExistsError, ApiError, Client, Json, Key, Resource
from cdi_async.transfer import blockers, limit_range
from cdi_async.transfer.context import WorkerContext
from cdi_async.transfer.pod import owned_metadata

Mountable = type[Secret] | type[ConfigMap]


async def exists(client: Client, kind: Mountable, key: Key) -> bool:
    """Whether the object exists, found by a dry-run create. Any error counts as yes."""
    with suppress(ApiError):
        body = {"metadata": {"name": key.name}}
        await client.request("POST", kind.kind.path(key.namespace), body, query={"dryRun": "All"})
        return False
    return True


async def lacks_secret(context: WorkerContext, pod: Pod, name: str) -> bool:
    """Under a full quota `exists` cannot tell, so the kubelet's word counts too."""
    warning = await context.latest_event(pod)
    if warning and f'secret "{name}" not found' in warning.message:
        return True
    return not await exists(context.client, Secret, Key(pod.namespace, name))


async def create_pod(client: Client, body: Json, secrets: Iterable[Json]) -> Pod:
    """Create a pod, and then the Secrets that it owns. Raises `BlockedError`."""
    pod = await limit_range.create_pod(client, body)
    for secret in secrets:
        await create_secret(client, pod, secret)
    return pod


async def create_secret(client: Client, pod: Pod, body: Json) -> None:
    """Create a Secret that lives as long as the pod, unless it exists."""
    owners = [pod.as_owner() | {"blockOwnerDeletion": False}]
    with suppress(AlreadyExistsError):
        await blockers.create(client, Secret, body | {"metadata": body["metadata"] | {"ownerReferences": owners}})


async def remove_cluster_authorities(context: WorkerContext, key: Key, owner_uid: str) -> None:
    """Delete the copy of the cluster's CAs. If none are set now, an old copy is left to garbage collection."""
    if (proxy := context.config.status.import_proxy) and proxy.trusted_ca_proxy:
        await _remove_config_map(context.client, key, owner_uid)


async def _remove_config_map(client: Client, key: Key, owner_uid: str) -> None:
    """Delete the ConfigMap if it was made for this owner."""
    found = await client.get(ConfigMap, key)
    if found and found.labels.get(names.OWNER_UID_LABEL) == owner_uid:
        await client.delete(found)


async def copy_cluster_authorities(context: WorkerContext, owner: Resource, name: str, role: str) -> str | None:
    """Bring the CAs of `importProxy.trustedCAProxy`, if any, into the owner's namespace. Returns `name` if so."""
    client, proxy, install_namespace = context.client, context.config.status.import_proxy, context.settings.namespace
    if not (proxy and proxy.trusted_ca_proxy):
        return None
    if not (original := await client.get(ConfigMap, Key(install_namespace, proxy.trusted_ca_proxy))):
        message = (
            f"ConfigMap {proxy.trusted_ca_proxy}, named by importProxy.trustedCAProxy, does not exist in namespace "
            f"{install_namespace}. Create it, or remove that setting."
        )
        raise blockers.BlockedError(Reason(blockers.STARTING, message))
    content = {"data": original.data, "binaryData": original.binary_data}
    key = Key(owner.namespace, name)
    await _remove_config_map(client, key, owner.metadata.uid)
    try:
        await blockers.create(client, ConfigMap, {"metadata": owned_metadata(name, owner, role), **content})
    except AlreadyExistsError:
        raise blockers.taken(ConfigMap, key) from None
    return name
