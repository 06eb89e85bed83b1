"""Host-assisted clones: an upload server pod writes the target claim, and a source pod sends it the data."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.core import Pod
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.clone import concurrency, receipts, source_pod
from cdi_async.clone.request import expected_annotation, request_of
from cdi_async.clone.source_pod import SOURCE_PODS
from cdi_async.protocol import jobs
from cdi_async.runtime import Cache, Controller, Key, Requeue, Watch, via
from cdi_async.storage import claim_state
from cdi_async.storage.claim_state import Annotations
from cdi_async.storage.requests import Request, has_failed, is_filled, is_unfinished, populator_request, requests
from cdi_async.transfer import lifecycle, upload_server
from cdi_async.transfer.blockers import BlockedError
from cdi_async.transfer.claim_updates import update_claim
from cdi_async.transfer.claim_users import WORKER_PODS
from cdi_async.transfer.context import WorkerContext
from cdi_async.transfer.event_lookup import look_again
from cdi_async.transfer.pod import PodPlan, volume_of
from cdi_async.transfer.pod_status import RUNNING, is_trouble, report
from cdi_async.transfer.reconciler import Transfer, TransferReconciler
from cdi_async.transfer.settings import Settings

if TYPE_CHECKING:
    from cdi_async.pki.certificates import Identity


class HostClones:
    def __init__(self) -> None:
        self._contention = concurrency.Contention()
        self.transfers = TransferReconciler(
            Transfer(
                request=Request.CLONE,
                check=source_pod.readable_source,
                pod=_pod,
                resources=self._resources,
                receipt=lambda cache, claim, _pod, _reported: receipts.of_copy(cache, claim),
                is_outdated=upload_server.lacks_newest_authority,
                drain=_is_idle,
                clone_request=lambda volume, claim: expected_annotation(request_of(volume), claim),
            )
        )

    async def reconcile(self, context: WorkerContext, key: Key) -> Requeue | None:
        claim = context.cache.get(Claim, key)
        if claim and populator_request(claim):  # Its temporary objects are the populator's.
            return None
        ours = not claim or requests(claim) == {Request.CLONE}
        copying = claim and ours and is_unfinished(claim) and not (claim.terminating or has_failed(claim))
        name = lifecycle.pod_name(Request.CLONE, claim) if claim and copying else None
        server = context.cache.get(Pod, Key(key.namespace, name)) if name else None
        claim = await SOURCE_PODS.clean_up(context, key, in_progress=bool(server))
        if not (claim and copying):
            self._contention.forget(key)
        elif waiting := await self._wait_in_line(context, claim, server):
            return waiting
        result = await self.transfers.reconcile(context, key) if ours else None
        # No watch reports a stranger's pod on the source, or room in a quota.
        return look_again(server, context.now()) if server and (not result or result.after > 30) else result

    async def _wait_in_line(self, context: WorkerContext, claim: Claim, server: Pod | None) -> Requeue | None:
        """Queue the copy if it must wait for others. Returns None if it may run."""
        if not server or server.terminating or not claim.controls(server):
            self._contention.observe(claim, Reason())
        elif self._contention.gives_way(context.cache, claim):
            await context.client.delete(server)
        left = self._contention.seconds_to_wait(claim)
        queued = None if server else concurrency.queued(context.cache, claim, context.config)
        if not (reason := concurrency.GIVING_WAY if left else queued):
            return None
        annotations = {names.POD_PHASE: "Pending", **claim_state.not_running(reason), **_source_condition(None)}
        await update_claim(context.client, claim, annotations)
        return Requeue(left) if left else look_again(claim, context.now())

    async def _resources(self, context: WorkerContext, claim: Claim, server: Pod) -> Annotations:
        if report(server).reason != RUNNING or not server.status.pod_ip:
            self._contention.observe(claim, Reason())
            if server.status.phase == "Pending":
                await upload_server.restore_secret(context, claim, server, _identity(claim))
            return _source_condition(None)
        try:
            reason, more = await source_pod.keep_running(context, claim, server)
        except BlockedError as blocked:
            reason, more = blocked.reason, {}
        self._contention.observe(claim, reason)
        if is_trouble(reason) and reason != claim_state.condition_of(claim, names.SOURCE_RUNNING_CONDITION):
            context.events.warning(claim, *reason)
        return _source_condition(reason) | more


async def _pod(context: WorkerContext, claim: Claim) -> PodPlan:
    secret, deadline = await upload_server.new_secret(context, claim, _identity(claim))
    volume, sender = volume_of(claim, context.config), source_pod.client_name(claim)
    job = jobs.UploadJob(volume=volume, client_name=sender, deadline=deadline, clone=True)
    return upload_server.pod_plan(claim, job, secret)


async def _is_idle(_: WorkerContext, claim: Claim) -> bool:
    return claim_state.condition_of(claim, names.SOURCE_RUNNING_CONDITION) != RUNNING


def _identity(claim: Claim) -> "Identity":
    from cdi_async.pki.certificates import Identity

    name = source_pod.server_name(claim)
    return Identity(name, (name,))


def _source_condition(reason: Reason | None) -> Annotations:
    return claim_state.condition_annotations(names.SOURCE_RUNNING_CONDITION, reason, holds=reason == RUNNING)


def _same_source(cache: Cache, claim: Claim) -> Iterable[Key]:
    return [key for source in concurrency.by_source.keys(claim) for key in cache.lookup(concurrency.by_source, source)]


def _is_clone_target(claim: Claim) -> bool:
    return names.CLONE_REQUEST in claim.annotations or names.CLAIM_FINALIZER in claim.metadata.finalizers


def controller(settings: Settings) -> Controller:
    clones = HostClones()
    made = clones.transfers.controller(
        settings,
        clones.reconcile,
        Watch(WORKER_PODS, SOURCE_PODS.wakes),
        Watch(Claim, via(concurrency.by_source), on=lambda it: (it.status.phase, is_filled(it), has_failed(it))),
        Watch(Claim, _same_source, on=is_filled),
        Watch(DataVolume, via(concurrency.by_source), on=lambda it: it.status.phase),
        settings_in=[upload_server.client_bundle(settings)],
    )
    return replace(made, when=_is_clone_target)
