"""Who may clone a claim or a snapshot out of another namespace. KubeVirt asks the same questions for its own users."""

from cdi_async.api import names
from cdi_async.api.access_review import may
from cdi_async.api.datasource import DataSource
from cdi_async.policy.clone_source import CloneSource, named_by
from cdi_async.runtime import Client, Key, UserInfo

REQUESTER = "requester"  # The parameter of a clone token that holds its `UserInfo`, as JSON.

_CLONE_SOURCE = {"group": names.GROUP, "resource": "datavolumes", "subresource": "source"}
_PODS = {"resource": "pods"}
_PVCS = {"resource": "pvcs"}  # No such resource exists, but roles that were written for CDI name it.


def service_account(namespace: str, name: str = "") -> UserInfo:
    """The user that a pod of this account would be."""
    return UserInfo(
        username=f"system:serviceaccount:{namespace}:{name or 'default'}",
        groups=("system:serviceaccounts", f"system:serviceaccounts:{namespace}", "system:authenticated"),
    )


async def may_clone(
    client: Client, user: UserInfo, source: Key, target_namespace: str, *, snapshot: bool = False
) -> bool:
    """The source need not exist. With an empty name, this asks about every source in its namespace."""
    if source.namespace in ("", target_namespace):
        return True

    async def may_create(what: dict[str, str]) -> bool:
        return await may(client, user, verb="create", namespace=source.namespace, name=source.name, **what)

    return await may_create(_CLONE_SOURCE) or (await may_create(_PODS) and (not snapshot or await may_create(_PVCS)))


async def named_by_data_source(client: Client, data_source: DataSource | None) -> CloneSource | None:
    """What its spec leads to, ready or not. It may go through one other DataSource of its own namespace."""
    if data_source and (hop := data_source.spec.source.data_source):
        key = hop.key(data_source.namespace)
        data_source = await client.get(DataSource, key) if key.namespace == data_source.namespace else None
    return named_by(data_source.spec.source, data_source.namespace) if data_source else None


def denial(user: UserInfo, source_namespace: str) -> str:
    """Also the answer when the namespace or DataSource is missing, so that it tells a stranger nothing."""
    return (
        f"User {user.username} has insufficient permissions in clone source namespace {source_namespace}. "
        f"Bind the ClusterRole {names.GROUP}:clone-sourcer to that user there."
    )
