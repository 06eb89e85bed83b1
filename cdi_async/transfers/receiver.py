"""The pod that fills a claim with what is sent to it: an upload, or the copy of a clone's source."""

import secrets
from abc import abstractmethod
from datetime import datetime
from typing import TYPE_CHECKING

import anyio

from cdi_async.api import names
from cdi_async.api.core import Pod, Secret
from cdi_async.api.storage import Claim
from cdi_async.policy import names as derived
from cdi_async.policy import protocol
from cdi_async.policy.config import Config
from cdi_async.policy.settings import Settings
from cdi_async.policy.worker_pod import Mount, PodPlan, Program, claim_mount, companion_metadata
from cdi_async.runtime import Context, Json, Key
from cdi_async.transfers import companions
from cdi_async.transfers.filler import Filler
from cdi_async.transfers.gate import is_gated

if TYPE_CHECKING:
    from cdi_async.pki.certificates import Identity
    from cdi_async.pki.rotation import ServerCredentials
    from cdi_async.transfers.authorities import Authorities

_ROLE = names.UPLOAD_SERVER_ROLE
_TLS_VOLUME = "tls-config"
_MARK = {names.CREATED_BY_UPLOAD_CONTROLLER: "yes"}


def metadata(name: str, claim: Claim) -> Json:
    return {**companion_metadata(name, claim, _ROLE), "annotations": _MARK}


def tls_mount(secret: str) -> Mount:
    return Mount(_TLS_VOLUME, protocol.TLS_DIRECTORY, {"secret": {"secretName": secret}}, read_only=True)


def pod_plan(claim: Claim, job: protocol.UploadJob, secret: Json, *more: Mount) -> PodPlan:
    # A worker that is busy converting is held to its CPU limit, and may be slow to answer.
    probe = {"httpGet": {"path": "/healthz", "port": protocol.UPLOAD_PORT, "scheme": "HTTPS"}, "timeoutSeconds": 5}
    server = Program(
        name=_ROLE,
        command=("cdi-async", "worker", "upload"),
        job=job,
        mounts=(claim_mount(claim), *more, tls_mount(secret["metadata"]["name"])),
        extra={
            "ports": [{"name": "upload", "containerPort": protocol.UPLOAD_PORT}],
            # Without this, a server that is up in half a second would wait for the next readiness period.
            "startupProbe": {**probe, "initialDelaySeconds": 1, "periodSeconds": 1, "failureThreshold": 300},
            "readinessProbe": {**probe, "periodSeconds": 5},
        },
    )
    labels = {"service": derived.upload_service(claim.name), names.UPLOAD_TARGET_LABEL: claim.metadata.uid}
    return PodPlan(role=_ROLE, programs=(server,), labels=labels, annotations=_MARK, secrets=(secret,))


class Receiver(Filler):
    role = _ROLE
    pod_name_key = names.UPLOAD_POD_NAME

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._signing = anyio.Lock()  # So that a burst of claims makes each authority once.

    def default_pod_name(self, claim: str) -> str:
        return derived.upload_pod(claim)

    @abstractmethod
    def identity(self, claim: Claim) -> "Identity":
        """Whom the pod's certificate names."""

    async def authorities(self, context: Context, config: Config) -> "Authorities":
        from cdi_async.transfers import authorities

        async with self._signing:
            return await authorities.obtain(context, self.settings.namespace, config)

    async def new_secret(self, context: Context, claim: Claim, config: Config) -> tuple[Json, datetime]:
        """The TLS Secret for a new pod, and when that pod must stop waiting for a sender."""
        name = self.pod_name(claim)
        if await companions.exists(context.client, Secret, Key(claim.namespace, name)):
            name = f"{name}-{secrets.token_hex(3)}"  # That one is a stranger's, or an earlier pod's.
        issued = await self._issue(context, claim, config)
        return {"metadata": metadata(name, claim), "data": issued.files}, issued.deadline

    async def restore_secret(self, context: Context, claim: Claim, pod: Pod, config: Config) -> None:
        """Create the pod's TLS Secret if it was deleted, or if the controller stopped before it was made."""
        name = next((it.secret.secret_name for it in pod.spec.volumes if it.name == _TLS_VOLUME and it.secret), "")
        if name and (is_gated(pod) or not await companions.exists(context.client, Secret, Key(pod.namespace, name))):
            issued = await self._issue(context, claim, config)
            body = {"metadata": metadata(name, claim), "data": issued.files}
            await companions.create_secret(context.client, pod, body)

    async def _issue(self, context: Context, claim: Claim, config: Config) -> "ServerCredentials":
        from cdi_async.pki.rotation import server_credentials

        signers = await self.authorities(context, config)
        return await anyio.to_thread.run_sync(server_credentials, self.identity(claim), *signers, context.now())
