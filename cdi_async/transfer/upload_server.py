"""The pod that fills a claim with what is sent to it: an upload, or the copy of a clone's source."""

import hashlib
import secrets
from abc import abstractmethod
from collections.abc import Iterable
from datetime import datetime
from typing import TYPE_CHECKING, Any

import anyio

from cdi_async.api import names
from cdi_async.api.core import ConfigMap, Pod, Secret
from cdi_async.api.storage import Claim
from cdi_async.installation.settings import Settings
from cdi_async.protocol import jobs
from cdi_async.runtime import Cache, Context, Controller, Json, Key, Resource, Source, Watch
from cdi_async.storage import claim_state, object_names
from cdi_async.storage.config import Config
from cdi_async.transfer import pod_resources
from cdi_async.transfer.pod import Container, Mount, PodPlan, claim_mount, owned_metadata
from cdi_async.transfer.pod_status import RUNNING, PodReport
from cdi_async.transfer.reconciler import Filler, unfinished
from cdi_async.transfer.scheduling_gate import is_gated

if TYPE_CHECKING:
    from cdi_async.pki.certificates import Identity
    from cdi_async.pki.rotation import ServerCredentials
    from cdi_async.transfer.authorities import Authorities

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


class Receiver(Filler):
    role = _ROLE
    pod_name_key = names.UPLOAD_POD_NAME

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._signing = anyio.Lock()  # So that a burst of claims makes each authority once.

    def default_pod_name(self, claim: str) -> str:
        return object_names.upload_pod(claim)

    def controller(self, name: str, *more: Watch[Any]) -> Controller:
        def waiting(cache: Cache, _: Resource) -> Iterable[Key]:
            return [key for request in self.serves for key in cache.lookup(unfinished, request)]

        bundle = Source(ConfigMap, namespace=self.settings.namespace, fields=f"metadata.name={_CLIENT_BUNDLE}")
        return super().controller(name, Watch(bundle, waiting, on=lambda it: it.data), *more)

    async def is_outdated(self, context: Context, claim: Claim, pod: Pod, observed: PodReport, config: Config) -> bool:
        """Also if senders are moving to an authority that the pod has never heard of."""

        def is_newer(bundle: ConfigMap | None) -> bool:
            pem = bundle.data.get("ca-bundle.crt", "") if bundle else ""
            return "-----END" in pem and _newest_authority(pem) != pod.annotations.get(names.POD_CLIENT_CA)

        key = Key(self.settings.namespace, _CLIENT_BUNDLE)
        ours = names.POD_CLIENT_CA in pod.annotations  # Whether an older pod is busy cannot be told.
        if ours and is_newer(context.cache.get(ConfigMap, key)) and is_newer(await context.client.get(ConfigMap, key)):
            return True
        return await super().is_outdated(context, claim, pod, observed, config)

    async def drain(self, context: Context, claim: Claim, pod: Pod) -> bool:
        return claim_state.condition_of(claim, names.SOURCE_RUNNING_CONDITION) != RUNNING

    @abstractmethod
    def identity(self, claim: Claim) -> "Identity":
        """Whom the pod's certificate names."""

    async def authorities(self, context: Context, config: Config) -> "Authorities":
        from cdi_async.transfer import authorities

        async with self._signing:
            return await authorities.obtain(context, self.settings.namespace, config)

    async def new_secret(self, context: Context, claim: Claim, config: Config) -> tuple[Json, datetime]:
        """The TLS Secret for a new pod, and when that pod must stop waiting for a sender."""
        name = self.pod_name(claim)
        if await pod_resources.exists(context.client, Secret, Key(claim.namespace, name)):
            name = f"{name}-{secrets.token_hex(3)}"  # That one is a stranger's, or an earlier pod's.
        issued = await self._issue(context, claim, config)
        return {"metadata": metadata(name, claim), "data": issued.files}, issued.deadline

    async def restore_secret(self, context: Context, claim: Claim, pod: Pod, config: Config) -> None:
        """Create the pod's TLS Secret if it was deleted, or if the controller stopped before it was made."""
        name = next((it.secret.secret_name for it in pod.spec.volumes if it.name == _TLS_VOLUME and it.secret), "")
        if name and (is_gated(pod) or not await pod_resources.exists(context.client, Secret, Key(pod.namespace, name))):
            issued = await self._issue(context, claim, config)
            body = {"metadata": metadata(name, claim), "data": issued.files}
            await pod_resources.create_secret(context.client, pod, body)

    async def _issue(self, context: Context, claim: Claim, config: Config) -> "ServerCredentials":
        from cdi_async.pki.rotation import server_credentials

        signers = await self.authorities(context, config)
        return await anyio.to_thread.run_sync(server_credentials, self.identity(claim), *signers, context.now())
