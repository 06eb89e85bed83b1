"""Gives each claim that asks for an upload a server: a pod, its Service and its certificate."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from cdi_async.api import names
from cdi_async.api.core import Pod, Service
from cdi_async.api.storage import Claim
from cdi_async.policy import names as derived
from cdi_async.policy import protocol
from cdi_async.policy.config import Config
from cdi_async.policy.pod_report import Report
from cdi_async.policy.requests import Request, count, requests
from cdi_async.policy.settings import Settings
from cdi_async.policy.worker_pod import PodPlan, spool_of, volume_of
from cdi_async.runtime import Cache, Context, Controller, Json, Key, Requeue, Resource, Source, Watch, owner
from cdi_async.transfers import blocks, receiver
from cdi_async.transfers.filler import controlling_claim
from cdi_async.transfers.pods import OURS

if TYPE_CHECKING:
    from cdi_async.pki.certificates import Identity

_SERVICES = Source(Service, labels=f"{OURS},{names.ROLE_LABEL}={names.UPLOAD_SERVER_ROLE}")


def service_manifest(claim: Claim) -> Json:
    name = derived.upload_service(claim.name)
    port = {"protocol": "TCP", "port": protocol.UPLOAD_PORT, "targetPort": protocol.UPLOAD_PORT}
    return {
        "metadata": receiver.metadata(name, claim),
        "spec": {"clusterIP": "None", "selector": {"service": name}, "ports": [port]},
    }


def _sizes(claim: Claim) -> str:
    return f"{claim.spec.requested_bytes} {count(claim.annotations.get(names.SCRATCH_SIZE))}"


class UploadFiller(receiver.Receiver):
    serves = (Request.UPLOAD,)
    phase_keys = (names.POD_PHASE, names.LEGACY_UPLOAD_POD_PHASE)
    trust_exit_status = True

    async def reconcile(self, context: Context, key: Key) -> Requeue | None:
        claim = context.cache.get(Claim, key)
        if claim and requests(claim) == {Request.CLONE}:  # Its server looks like ours, but is the clone controller's.
            return None
        return await super().reconcile(context, key)

    async def check(self, context: Context, claim: Claim) -> None:
        await blocks.own_or_absent(context.client, Service, derived.upload_service(claim.name), claim)

    async def prepare(self, context: Context, claim: Claim, config: Config, scratch_claim: str | None) -> PodPlan:
        await self._ensure_service(context, claim)
        secret, deadline = await self.new_secret(context, claim, config)
        scratch, spool = spool_of(claim, scratch_claim)
        job = protocol.UploadJob(volume=volume_of(claim, config), scratch=scratch, deadline=deadline)
        plan = receiver.pod_plan(claim, job, secret, spool)
        return replace(plan, annotations={**plan.annotations, names.POD_SIZES: _sizes(claim)})

    def is_outdated(self, claim: Claim, pod: Pod, seen: Report, config: Config) -> bool:
        # A server that has refused an image as too large looks well, and would refuse it again.
        grown = pod.annotations.get(names.POD_SIZES) not in (None, _sizes(claim))
        return grown or super().is_outdated(claim, pod, seen, config)

    async def maintain(self, context: Context, claim: Claim, pod: Pod, config: Config) -> Mapping[str, str | None]:
        await self._ensure_service(context, claim)
        await self.restore_secret(context, claim, pod, config)
        return {}

    def leftovers(self, cache: Cache, claim: Key) -> list[Resource]:
        service = cache.get(Service, Key(claim.namespace, derived.upload_service(claim.name)))
        return [service] if service and claim in controlling_claim(service) else []

    def announce(self, context: Context, claim: Claim, seen: Report) -> None:
        if seen.outcome and seen.outcome.result is protocol.Result.COMPLETE:
            context.events.normal(claim, "UploadSucceeded", "Upload Successful")
        elif seen.trouble:
            context.events.warning(claim, "ErrUploadFailed", seen.why.message)

    async def _ensure_service(self, context: Context, claim: Claim) -> None:
        if any(map(claim.controls, self.leftovers(context.cache, claim.key))):
            return
        if not await blocks.own_or_absent(context.client, Service, derived.upload_service(claim.name), claim):
            await blocks.create(context.client, Service, service_manifest(claim))

    def identity(self, claim: Claim) -> "Identity":
        from cdi_async.pki.certificates import Identity

        return Identity.of_service(derived.upload_service(claim.name), claim.namespace)


def controller(settings: Settings) -> Controller:
    services: Watch[Any] = Watch(_SERVICES, owner(Claim))
    return UploadFiller(settings).controller("upload", services)
