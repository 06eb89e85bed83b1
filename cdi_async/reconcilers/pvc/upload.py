"""Gives each claim that asks for an upload a server: a pod, its Service and its certificate."""

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import anyio

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.core import Pod, Service
from cdi_async.api.storage import Claim
from cdi_async.protocol import jobs
from cdi_async.protocol.outcomes import Result
from cdi_async.runtime import (
    Cache,
    Client,
    Controller,
    Json,
    Key,
    RequestError,
    Requeue,
    Resource,
    Source,
    Watch,
    owner,
)
from cdi_async.storage import object_names
from cdi_async.storage.claim_state import Annotations
from cdi_async.storage.requests import Request, count, is_true, is_unfinished, requests
from cdi_async.transfer import blockers, lifecycle, scratch, upload_server
from cdi_async.transfer.claim_updates import update_claim, warn
from cdi_async.transfer.claim_users import OURS
from cdi_async.transfer.context import WorkerContext
from cdi_async.transfer.pod import PodPlan, spool_of, volume_of
from cdi_async.transfer.pod_status import last_failure, report
from cdi_async.transfer.reconciler import Transfer, TransferReconciler, controlling_claim
from cdi_async.transfer.settings import Settings
from cdi_async.transfer.worker_log import read_attempt

if TYPE_CHECKING:
    from cdi_async.pki.certificates import Identity

_SERVICES = Source(Service, labels=f"{OURS},{names.ROLE_LABEL}={names.UPLOAD_SERVER_ROLE}")
_IN_FLIGHT_SECONDS = 1.0  # For a request that the proxy has just let through to reach the pod.
_SEND_AGAIN = "An upload that it had taken is lost, even one answered with 200. Send the image again."


def service_manifest(claim: Claim) -> Json:
    name = object_names.upload_service(claim.name)
    port = {"protocol": "TCP", "port": jobs.UPLOAD_PORT, "targetPort": jobs.UPLOAD_PORT}
    return {
        "metadata": upload_server.metadata(name, claim),
        "spec": {"clusterIP": "None", "selector": {"service": name}, "ports": [port]},
    }


def _sizes(claim: Claim) -> str:
    return f"{claim.spec.requested_bytes} {count(claim.annotations.get(names.SCRATCH_SIZE))}"


async def _is_busy(client: Client, claim: Claim) -> bool:
    """Whether an upload has begun and not failed. A conversion logs nothing, so the last line's age is ignored."""
    attempt = await read_attempt(client, claim)
    return bool(attempt and not attempt.failure)


def _run_of(pod: Pod) -> str:
    return f"{pod.metadata.uid} {report(pod).restarts}"


def _loss(claim: Claim, pod: Pod | None) -> str:
    """The message for an upload server that was ready and has ended unexpectedly. Empty if it has not."""
    if not (run := claim.annotations.get(names.UPLOAD_SERVER_RUN)):
        return ""
    deleted = f"The upload pod was deleted. {_SEND_AGAIN}"
    if not (pod and run.startswith(pod.metadata.uid)):
        return deleted
    observed = report(pod, trust_exit_status=True)
    if observed.outcome and observed.outcome.result is not Result.RETRY:
        return ""
    if run == _run_of(pod) and not observed.trouble:
        return ""
    if pod.terminating:
        return deleted
    cause = observed.reason if observed.trouble else last_failure(pod)
    return f"The upload pod stopped: {cause.message.rstrip('. ') or 'it was restarted'}. {_SEND_AGAIN}"


async def _report_lost_server(context: WorkerContext, claim: Claim) -> None:
    """Warn if a ready server has ended without a whole disk. It may already have answered an upload with 200."""
    key = Key(claim.namespace, lifecycle.pod_name(Request.UPLOAD, claim))
    if _loss(claim, context.cache.get(Pod, key)) and (message := _loss(claim, await context.client.get(Pod, key))):
        annotations = {names.UPLOAD_SERVER_RUN: None, names.UPLOAD_LAST_FAILURE: message}
        warn(context, await update_claim(context.client, claim, annotations), Reason("UploadInterrupted", message))


async def _own_service(context: WorkerContext, claim: Claim) -> Service | None:
    return await blockers.own_or_absent(context.client, Service, object_names.upload_service(claim.name), claim)


async def _pod(context: WorkerContext, claim: Claim) -> PodPlan:
    await _ensure_service(context, claim)
    secret, deadline = await upload_server.new_secret(context, claim, _identity(claim))
    space, spool = spool_of(claim, scratch.name_if_needed(claim))
    job = jobs.UploadJob(volume=volume_of(claim, context.config), scratch=space, deadline=deadline)
    plan = upload_server.pod_plan(claim, job, secret, spool)
    annotations = {**plan.annotations, names.POD_SIZES: _sizes(claim), names.POD_TAKES_OPTIONS: "true"}
    return replace(plan, annotations=annotations)


async def _resources(context: WorkerContext, claim: Claim, pod: Pod) -> Annotations:
    await _ensure_service(context, claim)
    await upload_server.restore_secret(context, claim, pod, _identity(claim))
    return {names.UPLOAD_SERVER_RUN: _run_of(pod)} if report(pod).ready else {}


async def _is_outdated(context: WorkerContext, claim: Claim, pod: Pod) -> bool:
    # A server that has refused an image as too large looks well, and would refuse it again.
    grown = pod.annotations.get(names.POD_SIZES) not in (None, _sizes(claim))
    # The proxy sends nothing to an earlier release's server that would ignore these.
    has_options = any(map(claim.annotations.get, (names.IMPORT_CHECKSUM, names.IMPORT_MEMBER)))
    too_old = has_options and names.POD_TAKES_OPTIONS not in pod.annotations
    return grown or too_old or await upload_server.lacks_newest_authority(context, claim, pod)


async def _drain(context: WorkerContext, claim: Claim) -> bool:
    """Stop new uploads to an outdated server. Returns False while one is running."""
    if names.UPLOAD_SERVER_RUN not in claim.annotations and not is_true(claim.annotations.get(names.POD_READY)):
        return True  # The proxy has never been sent to it.
    with suppress(RequestError):  # With no log, it is replaced all the same, and that is reported as a loss.
        if await _is_busy(context.client, claim):
            return False
        claim = await update_claim(context.client, claim, {names.POD_READY: "false"})
        await anyio.sleep(_IN_FLIGHT_SECONDS)
        if await _is_busy(context.client, claim):
            return False
        await update_claim(context.client, claim, {names.UPLOAD_SERVER_RUN: None})
    return True


def _cached_service(cache: Cache, claim: Key) -> list[Resource]:
    service = cache.get(Service, Key(claim.namespace, object_names.upload_service(claim.name)))
    return [service] if service and claim in controlling_claim(service) else []


async def _ensure_service(context: WorkerContext, claim: Claim) -> None:
    if any(map(claim.controls, _cached_service(context.cache, claim.key))):
        return
    if not await _own_service(context, claim):
        await blockers.create(context.client, Service, service_manifest(claim))


def _identity(claim: Claim) -> "Identity":
    from cdi_async.pki.certificates import Identity

    return Identity.of_service(object_names.upload_service(claim.name), claim.namespace)


UPLOAD = Transfer(
    request=Request.UPLOAD,
    check=_own_service,
    pod=_pod,
    resources=_resources,
    is_outdated=_is_outdated,
    drain=_drain,
    cached_resources=_cached_service,
)


def controller(settings: Settings) -> Controller:
    reconciler = TransferReconciler(UPLOAD)

    async def reconcile(context: WorkerContext, key: Key) -> Requeue | None:
        claim = context.cache.get(Claim, key)
        if claim and requests(claim) == {Request.CLONE}:  # Its server looks like ours, but is the clone controller's.
            return None
        if claim and is_unfinished(claim) and not claim.terminating:
            await _report_lost_server(context, claim)
        return await reconciler.reconcile(context, key)

    bundle = upload_server.client_bundle(settings)
    return reconciler.controller(settings, reconcile, Watch(_SERVICES, owner(Claim)), settings_in=[bundle])
