"""The pod that fills a claim with what is sent to it: an upload, or the copy of a clone's source."""

import hashlib
import secrets
from datetime import datetime
from typing import TYPE_CHECKING

import anyio

from cdi_async.api import names
from cdi_async.api.core import ConfigMap, Pod, Secret
from cdi_async.api.storage import Claim
from cdi_async.protocol import jobs
from cdi_async.runtime import Json, Key, Source
from cdi_async.storage import object_names
from cdi_async.storage.requests import Request
from cdi_async.transfer import lifecycle, pod_resources
from cdi_async.transfer.context import WorkerContext
from cdi_async.transfer.pod import Container, Mount, PodPlan, claim_mount, owned_metadata
from cdi_async.transfer.settings import Settings

if TYPE_CHECKING:
    from cdi_async.pki.certificates import Identity

_ROLE = names.UPLOAD_SERVER_ROLE
_TLS_VOLUME = "tls-config"
_MARK = {names.CREATED_BY_UPLOAD_CONTROLLER: "yes"}
_CLIENT_BUNDLE = f"{names.UPLOAD_CLIENT_SIGNER}-bundle"


def metadata(name: str, claim: Claim) -> Json:
    return {**owned_metadata(name, claim, _ROLE), "annotations": _MARK}


def tls_mount(secret: str) -> Mount:
    return Mount(_TLS_VOLUME, jobs.TLS_DIRECTORY, {"secret": {"secretName": secret}}, read_only=True)


def _newest_authority(bundle: str) -> str:
    """A digest of the first certificate in a PEM bundle."""
    return hashlib.sha256("".join(bundle.partition("-----END")[0].split()).encode()).hexdigest()[:16]


def pod_plan(claim: Claim, job: jobs.UploadJob, secret: Json, *more: Mount) -> PodPlan:
    # A worker that is busy converting is held to its CPU limit, and may be slow to answer.
    probe = {"httpGet": {"path": "/healthz", "port": jobs.UPLOAD_PORT, "scheme": "HTTPS"}, "timeoutSeconds": 5}
    server = Container(
        name=_ROLE,
        command=("cdi-async", "worker", "upload"),
        job=job,
        mounts=(claim_mount(claim), *more, tls_mount(secret["metadata"]["name"])),
        extra={
            "ports": [{"name": "upload", "containerPort": jobs.UPLOAD_PORT}],
            # Without this, a server that is up in half a second would wait for the next readiness period.
            "startupProbe": {**probe, "initialDelaySeconds": 1, "periodSeconds": 1, "failureThreshold": 300},
            "readinessProbe": {**probe, "periodSeconds": 5},
        },
    )
    labels = {"service": object_names.upload_service(claim.name), names.UPLOAD_TARGET_LABEL: claim.metadata.uid}
    annotations = {**_MARK, names.POD_CLIENT_CA: _newest_authority(secret["data"]["ca.crt"].decode())}
    return PodPlan(role=_ROLE, containers=(server,), labels=labels, annotations=annotations, secrets=(secret,))


def client_bundle(settings: Settings) -> Source[ConfigMap]:
    """What a controller caches in order to call `lacks_newest_authority`."""
    return Source(ConfigMap, namespace=settings.namespace, fields=f"metadata.name={_CLIENT_BUNDLE}")


async def lacks_newest_authority(context: WorkerContext, _: Claim, pod: Pod) -> bool:
    """Whether senders are moving to a certificate authority that the pod does not trust."""

    def is_newer(bundle: ConfigMap | None) -> bool:
        pem = bundle.data.get("ca-bundle.crt", "") if bundle else ""
        return "-----END" in pem and _newest_authority(pem) != pod.annotations.get(names.POD_CLIENT_CA)

    key = Key(context.settings.namespace, _CLIENT_BUNDLE)
    ours = names.POD_CLIENT_CA in pod.annotations  # A pod without it is left alone: it may be busy.
    return ours and is_newer(context.cache.get(ConfigMap, key)) and is_newer(await context.client.get(ConfigMap, key))


async def new_secret(context: WorkerContext, claim: Claim, identity: "Identity") -> tuple[Json, datetime]:
    """The TLS Secret for a new pod, and when that pod must stop waiting for a sender."""
    name = lifecycle.pod_name(Request.UPLOAD, claim)
    if await pod_resources.exists(context.client, Secret, Key(claim.namespace, name)):
        name = f"{name}-{secrets.token_hex(3)}"  # The name is taken, maybe by an earlier pod's Secret.
    return await _issue(context, claim, identity, name)


async def restore_secret(context: WorkerContext, claim: Claim, pod: Pod, identity: "Identity") -> None:
    """Create the pod's TLS Secret if it was deleted, or if the controller stopped before it was made."""
    name = next((it.secret.secret_name for it in pod.spec.volumes if it.name == _TLS_VOLUME and it.secret), "")
    if name and await pod_resources.lacks_secret(context, pod, name):
        secret, _ = await _issue(context, claim, identity, name)
        await pod_resources.create_secret(context.client, pod, secret)


async def _issue(context: WorkerContext, claim: Claim, identity: "Identity", name: str) -> tuple[Json, datetime]:
    from cdi_async.pki.rotation import server_credentials
    from cdi_async.transfer import authorities

    signers = await authorities.obtain(context)
    issued = await anyio.to_thread.run_sync(server_credentials, identity, *signers, context.now())
    return {"metadata": metadata(name, claim), "data": issued.files}, issued.deadline
