"""The two certificate authorities of worker pods. Importing this costs 10 MiB, so it is imported on first use."""

from typing import NamedTuple

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.errors import UserError
from cdi_async.pki.rotation import Authority, Lifetimes
from cdi_async.pki.store import CertificateStore
from cdi_async.runtime import ConflictError, LeaseLostError, UnreachableError
from cdi_async.transfer.blockers import STARTING, BlockedError
from cdi_async.transfer.context import WorkerContext


class Authorities(NamedTuple):
    servers: Authority
    clients: Authority
    lifetimes: Lifetimes


async def obtain(context: WorkerContext) -> Authorities:
    """Read the operator's authorities. Where no operator runs, create and renew them here."""
    try:
        lifetimes = Lifetimes.of(context.config.cdi.cert_config)
    except UserError:  # The operator reports that, and keeps to the defaults too.
        lifetimes = Lifetimes()
    store = CertificateStore(
        context.client, context.settings.namespace, lifetimes=lifetimes, labels=names.CONTROLLER_LABELS
    )
    try:
        async with context.signing:
            servers = await store.obtain_authority(names.UPLOAD_SERVER_SIGNER, context.now())
            clients = await store.obtain_authority(names.UPLOAD_CLIENT_SIGNER, context.now())
    except (ConflictError, UnreachableError, LeaseLostError):
        raise
    except UserError as error:
        raise BlockedError(Reason(STARTING, f"No certificate can be issued for the worker. {error}")) from error
    return Authorities(servers, clients, lifetimes)
