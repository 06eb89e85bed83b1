"""Authorizes clones from another namespace: access reviews for the webhook, and token checks for controllers.

A token names either one source or a whole namespace. The second kind allows only the source that the DataVolume's
DataSource names, or named when the controller pinned it (see `request`). The controller signs the pin, since a tenant
can write the annotation but cannot forge the signature.
"""

import hmac
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import msgspec

from cdi_async.api import names
from cdi_async.api.access_review import may
from cdi_async.api.conditions import Reason
from cdi_async.api.core import Secret
from cdi_async.api.datasource import DataSource
from cdi_async.clone.request import CloneRequest, CloneSource, named_by
from cdi_async.errors import UserError
from cdi_async.runtime import Client, Key, UserInfo
from cdi_async.transfer.blockers import BlockedError

NOT_AUTHORIZED = "CloneNotAuthorized"
REQUESTER = "requester"  # The parameter of a clone token that holds its `UserInfo`, as JSON.
_CLONE_SOURCE = {"group": names.GROUP, "resource": "datavolumes", "subresource": "source"}
_PODS = {"resource": "pods"}
_PVCS = {"resource": "pvcs"}  # No such resource exists, but roles that were written for CDI name it.


async def may_clone(
    client: Client, user: UserInfo, source: Key, target_namespace: str, *, snapshot: bool = False
) -> bool:
    """Whether `user` may clone `source`, which need not exist. An empty name means any source in the namespace."""
    if source.namespace in ("", target_namespace):
        return True

    async def may_create(what: dict[str, str]) -> bool:
        return await may(client, user, verb="create", namespace=source.namespace, name=source.name, **what)

    return await may_create(_CLONE_SOURCE) or (await may_create(_PODS) and (not snapshot or await may_create(_PVCS)))


def service_account(namespace: str, name: str = "") -> UserInfo:
    """The user as which a pod of this ServiceAccount authenticates."""
    return UserInfo(
        username=f"system:serviceaccount:{namespace}:{name or 'default'}",
        groups=("system:serviceaccounts", f"system:serviceaccounts:{namespace}", "system:authenticated"),
    )


def denial(user: UserInfo, source_namespace: str) -> str:
    """The message for a denied clone. It is also used for a missing namespace or DataSource, to reveal nothing."""
    return (
        f"User {user.username} has insufficient permissions in clone source namespace {source_namespace}. "
        f"Bind the ClusterRole {names.GROUP}:clone-sourcer to that user there."
    )


async def named_by_data_source(client: Client, data_source: DataSource | None) -> CloneSource | None:
    """The source in a DataSource's spec, ready or not. It may follow one DataSource in the same namespace."""
    if data_source and (hop := data_source.spec.source.data_source):
        key = hop.key(data_source.namespace)
        data_source = await client.get(DataSource, key) if key.namespace == data_source.namespace else None
    return named_by(data_source.spec.source, data_source.namespace) if data_source else None


@dataclass(frozen=True)
class CloneToken:
    """The verified contents of a DataVolume's clone token."""

    source: CloneSource  # Without a name, the DataSource chooses one in that namespace.
    requester: UserInfo | None  # CDI's own tokens name nobody.
    signing_key: bytes = field(repr=False)

    def covers(self, source: CloneSource) -> bool:
        if self.source.key.name:
            return source == self.source
        return bool(self.requester) and source.key.namespace == self.source.key.namespace

    def signature(self, request: CloneRequest[Any], source: CloneSource) -> str | None:
        """The signature for pinning `source`. None if the token itself names the source."""
        if self.source.key.name or not self.signing_key:
            return None
        return hmac.digest(self.signing_key, f"{request.owner.metadata.uid} {source}".encode(), "sha256").hex()

    def proves(self, request: CloneRequest[Any], source: CloneSource) -> bool:
        """Whether the token or a signed pin proves `source`, whatever the DataSource names by now."""
        if signature := self.signature(request, source):
            found = request.owner.annotations.get(names.CLONE_SOURCE_SIGNATURE, "")
            return hmac.compare_digest(found.encode(), signature.encode())
        return source == self.source


async def require(
    client: Client, request: CloneRequest[Any], source: CloneSource, install_namespace: str
) -> CloneToken | None:
    """Raise `BlockedError` unless the request may read `source`. Call this before looking at the source.

    No token is needed within a namespace. The requester's rights are reviewed again, as they may have been revoked.
    """
    if source.key.namespace == request.target.namespace:
        return None
    request = request.on_behalf_of or request
    token = await read_token(client, request, install_namespace)
    if not token.covers(source):
        raise _refused(f"Its token does not cover {source}.")
    if not token.source.key.name:
        await _require_named_by_data_source(client, request, source, token)
    user = token.requester
    if user and not await may_clone(client, user, source.key, request.target.namespace, snapshot=source.snapshot):
        raise BlockedError(Reason(NOT_AUTHORIZED, denial(user, source.key.namespace)))
    return token


async def read_token(client: Client, request: CloneRequest[Any], install_namespace: str) -> CloneToken:
    """Verify the token as of the owner's creation, so that an outage cannot expire it. Raises `BlockedError`."""
    if not (token := request.token):
        raise _refused("The DataVolume has no clone token, which the admission webhook gives when it is created.")
    from cdi_async.pki import signing_key, tokens  # They cost 10 MiB.

    secret = await client.get(Secret, Key(install_namespace, names.SIGNING_KEY))
    if not (secret and signing_key.PUBLIC_KEY in secret.data):
        raise _refused(f"There is no key in Secret {install_namespace}/{names.SIGNING_KEY} to check its token with.")
    try:
        keys = tokens.read_public_keys(secret.data[signing_key.PUBLIC_KEY])
        created = datetime.fromisoformat(request.owner.metadata.creation_timestamp)
        grant, signer = tokens.verify_with_signer(token, keys, created)
    except UserError as error:
        raise _refused("Its token is damaged, is not this installation's, or is from another time.") from error
    target = Key(grant.params.get("targetNamespace", ""), grant.params.get("targetName", ""))
    kinds = {tokens.CLAIMS.resource: False, tokens.SNAPSHOTS.resource: True}
    if grant.operation != tokens.CLONE or target != request.target or grant.resource.resource not in kinds:
        raise _refused("Its token was made for something else.")
    requester = msgspec.json.decode(grant.params[REQUESTER], type=UserInfo) if REQUESTER in grant.params else None
    source = CloneSource(Key(grant.namespace, grant.name), kinds[grant.resource.resource])
    return CloneToken(source, requester, signing_key.SigningKeys.load(secret.data).pin_key(signer))


async def data_source_names(client: Client, request: CloneRequest[Any], source: CloneSource) -> bool:
    """Whether the DataVolume's DataSource, read live, leads to this source."""
    key = request.data_source
    return bool(key and await named_by_data_source(client, await client.get(DataSource, key)) == source)


async def _require_named_by_data_source(
    client: Client, request: CloneRequest[Any], source: CloneSource, token: CloneToken
) -> None:
    """Check that the DataSource chose `source`, for a token that names only a namespace."""
    key = request.data_source
    if not (key and (token.proves(request, source) or await data_source_names(client, request, source))):
        raise _refused(f"Its DataSource does not name {source}.")
    if key.namespace == source.key.namespace:
        return
    # Earlier releases gave such tokens for a DataSource that someone without rights to the source can edit. So allow
    # only what the tenant's default ServiceAccount may clone anyway.
    account = service_account(request.target.namespace)
    if not await may_clone(client, account, source.key, request.target.namespace, snapshot=source.snapshot):
        raise _refused(f"Its token names no source, and DataSource {key} may have been edited since.")


def _refused(cause: str) -> BlockedError:
    remedy = "Create the DataVolume anew, as a user who may clone the source."
    return BlockedError(Reason(NOT_AUTHORIZED, f"Cloning from another namespace is not authorized. {cause} {remedy}"))
