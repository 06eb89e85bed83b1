"""Passes the login of `importProxy.secretRef` to a worker, without putting it in the pod's spec.

A pod reads only Secrets of its own namespace. So each gets one of its own, from which its proxy variables come.
"""

import dataclasses
import secrets
from contextlib import suppress

from yarl import URL

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.core import Pod, Secret
from cdi_async.runtime import Json, Key, Resource
from cdi_async.transfer import pod_resources
from cdi_async.transfer.blockers import STARTING, BlockedError
from cdi_async.transfer.context import WorkerContext
from cdi_async.transfer.pod import PodPlan, owned_metadata
from cdi_async.transfer.pod_status import report
from cdi_async.transfer.source_access import proxy_addresses

_SECRET_NAME = f"{names.GROUP}/storage.pod.proxyLogin"  # An annotation of the pod.


async def add_to(context: WorkerContext, owner: Resource, plan: PodPlan) -> PodPlan:
    """The plan with the login, if there is one and the worker uses a proxy. Raises `BlockedError`."""
    worker, *others = plan.containers
    addresses = proxy_addresses(context.config)
    name = f"cdi-proxy-login-{secrets.token_hex(5)}"  # An earlier pod's Secret may not have been collected yet.
    if not (addresses.keys() & worker.environment and (secret := await _secret(context, name, owner, plan.role))):
        return plan
    worker = dataclasses.replace(
        worker,
        environment={key: value for key, value in worker.environment.items() if key not in addresses},
        extra=worker.extra | {"envFrom": [{"secretRef": {"name": name}}]},
    )
    return dataclasses.replace(
        plan,
        containers=(worker, *others),
        annotations={**plan.annotations, _SECRET_NAME: name},
        secrets=(*plan.secrets, secret),
    )


async def restore(context: WorkerContext, owner: Resource, pod: Pod) -> None:
    """Create the pod's Secret if it was deleted, or if the controller stopped before it was made."""
    name = pod.annotations.get(_SECRET_NAME)
    if not name or report(pod).ready or not await pod_resources.lacks_secret(context, pod, name):
        return
    if secret := await _secret(context, name, owner, pod.labels[names.ROLE_LABEL]):
        await pod_resources.create_secret(context.client, pod, secret)


async def _secret(context: WorkerContext, name: str, owner: Resource, role: str) -> Json | None:
    proxy = context.config.status.import_proxy
    if not (proxy and proxy.secret_ref):
        return None
    key = Key(context.settings.namespace, proxy.secret_ref)
    original = await context.client.get(Secret, key)
    user, password = (_text(original.data.get(each, b"")) if original else "" for each in ("username", "password"))
    if not (user and password):
        problem = "lacks the key username or password" if original else "does not exist"
        message = (
            f"Secret {key}, named by importProxy.secretRef, {problem}. "
            "An administrator has to provide both keys there, or remove that setting."
        )
        raise BlockedError(Reason(STARTING, message))
    addresses = proxy_addresses(context.config)
    data = {variable: _with_login(address, user, password).encode() for variable, address in addresses.items()}
    return {"metadata": owned_metadata(name, owner, role), "data": data}


def _text(value: bytes) -> str:
    """Without the byte order mark and line end that an editor or `echo` leaves."""
    return value.decode("utf-8-sig", errors="replace").strip("\r\n")


def _with_login(address: str, user: str, password: str) -> str:
    with suppress(ValueError):
        url = URL(address.strip() if "://" in address else f"http://{address.strip()}")
        return str(url.with_user(user).with_password(password))
    return address  # The worker says what is wrong with it.
