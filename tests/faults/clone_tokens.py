"""Plays the admission webhook's part in a clone from another namespace."""

from datetime import UTC, datetime

from cdi_async.api import names
from cdi_async.pki import tokens
from cdi_async.pki.store import CertificateStore


async def signing_key(home):
    return await CertificateStore(home.client, home.namespace).ensure_signing_key()


def clone_token(key, source, kube, name):
    """The annotation that lets the DataVolume `name` in `kube` read `source`, which is its `spec.source`."""
    ((kind, named),) = source.items()
    resource = tokens.SNAPSHOTS if kind == "snapshot" else tokens.CLAIMS
    grant = tokens.Grant.clone(
        resource, named["namespace"], named["name"], target_namespace=kube.namespace, target_name=name
    )
    return {names.CLONE_TOKEN: tokens.sign(grant, key, datetime.now(UTC))}
