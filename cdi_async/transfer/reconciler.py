"""Carries out the steps of `lifecycle`, the same way for imports, uploads and host-assisted clones."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any

from cdi_async.api import names
from cdi_async.api.cdi import CDI
from cdi_async.api.cdiconfig import CDIConfig
from cdi_async.api.conditions import Reason
from cdi_async.api.core import Pod
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.protocol.outcomes import Receipt, Result
from cdi_async.runtime import Cache, Controller, Index, Key, Requeue, Resource, Source, Watch, owner
from cdi_async.storage import claim_state, receipt, stages
from cdi_async.storage.claim_state import Annotations
from cdi_async.storage.data_volume_request import edited_request, source_changed, was_made_for
from cdi_async.storage.prime import target_of
from cdi_async.storage.requests import Request, count, has_failed, is_filled, is_true, pod_phase, requests
from cdi_async.transfer import (
    blockers,
    claim_updates,
    image_stream,
    lifecycle,
    pod_resources,
    scheduling_gate,
    scratch,
    spec_changes,
    superseded,
)
from cdi_async.transfer.blockers import BlockedError
from cdi_async.transfer.claim_users import WORKER_PODS, in_use_message, is_about_to_end, users_of
from cdi_async.transfer.context import Reconcile, WorkerContext, with_worker_context
from cdi_async.transfer.event_lookup import age, look_again
from cdi_async.transfer.lifecycle import Step
from cdi_async.transfer.pod import PodPlan, worker_pod
from cdi_async.transfer.pod_settings import settings_digest
from cdi_async.transfer.pod_status import RUNNING, PodReport, awaits_volume, is_trouble, retry_delay
from cdi_async.transfer.settings import Settings

_RESYNC = Requeue(300)
_SOON = Requeue(2)
_AFTER_A_REFUSAL = Requeue(30)


@dataclass(frozen=True, kw_only=True)
class Transfer:
    """The parts in which imports, uploads and clones differ. The first three functions may raise `BlockedError`."""

    request: Request
    check: Callable[[WorkerContext, Claim], Awaitable[object]]
    """Runs before anything is created."""
    pod: Callable[[WorkerContext, Claim], Awaitable[PodPlan]]
    """Plans the worker, and creates what must exist before it."""
    resources: Callable[[WorkerContext, Claim, Pod], Awaitable[Annotations]]
    """Creates or repairs what an unfinished worker needs. Returns more annotations for the claim."""
    clone_request: Callable[[DataVolume, Claim], dict[str, str] | None] = lambda _volume, _claim: None
    """The clone annotation that the claim of this DataVolume should have."""
    receipt: Callable[[Cache, Claim, Pod, Receipt | None], dict[str, str]] = receipt.of_worker
    """Where the content that this worker has written came from."""
    is_outdated: Callable[[WorkerContext, Claim, Pod], Awaitable[bool]] | None = None
    """Whether a worker must be replaced although it is healthy."""
    drain: Callable[[WorkerContext, Claim], Awaitable[bool]] | None = None
    """Keeps new work from an outdated worker. False while it is busy, and so must stay."""
    cached_resources: Callable[[Cache, Key], list[Resource]] = lambda _cache, _claim: []
    """The cached objects, such as a Service, that are deleted after this claim's worker."""
    remove_uncached: Callable[[WorkerContext, Key, str], Awaitable[None]] | None = None
    """Deletes the uncached objects that were made for the claim with this key and UID."""


def controlling_claim(item: Resource) -> tuple[Key, ...]:
    found = item.controller
    return (Key(item.namespace, found.name),) if found and found.kind == Claim.kind.name else ()


_by_claim = Index(Pod, controlling_claim)
_unfinished = Index(Claim, lambda claim: () if is_filled(claim) or has_failed(claim) else requests(claim))


class TransferReconciler:
    def __init__(self, transfer: Transfer) -> None:
        self._transfer, self._request = transfer, transfer.request
        self._role, self._pod_name_key = lifecycle.role(self._request), lifecycle.pod_name_key(self._request)

    def controller(
        self,
        settings: Settings,
        reconcile: Reconcile,
        *watches: Watch[Any],
        settings_in: Iterable[Source[Any]] = (),
    ) -> Controller:
        """Build the controller. `reconcile` is, or wraps, `self.reconcile`.

        A change to an object in `settings_in` wakes every unfinished claim.
        """

        def unfinished(cache: Cache, _: Resource) -> Iterable[Key]:
            return cache.lookup(_unfinished, self._request)

        def served_claim(cache: Cache, item: Resource) -> Iterable[Key]:
            return owner(Claim)(cache, item) if item.labels.get(names.ROLE_LABEL) == self._role else ()

        async def reconcile_or_warn(context: WorkerContext, key: Key) -> Requeue | None:
            try:
                return await reconcile(context, key)
            except claim_updates.ClaimUpdateRefusedError as refused:  # The claim cannot carry this reason itself.
                claim_updates.warn(context, refused.claim, refused.reason)
                return _AFTER_A_REFUSAL

        return Controller(
            Claim,
            with_worker_context(reconcile_or_warn, settings),
            name=self._request.lower(),
            when=lambda claim: self._pod_name_key in claim.annotations or self._request in requests(claim),
            watches=(
                Watch(WORKER_PODS, served_claim),
                Watch(Claim, served_claim, on=lambda it: it.status.phase),  # A scratch claim.
                Watch(CDIConfig, unfinished),
                Watch(CDI, unfinished, on=lambda it: (it.spec, it.annotations)),
                *(Watch(source, unfinished) for source in settings_in),
                *watches,
            ),
            reads=(DataVolume,),
        )

    async def reconcile(self, context: WorkerContext, key: Key) -> Requeue | None:
        found = (context.cache.get(Pod, each) for each in context.cache.lookup(_by_claim, key))
        pods = [pod for pod in found if pod and pod.labels.get(names.ROLE_LABEL) == self._role]
        if not (claim := context.cache.get(Claim, key)):
            await self._delete_orphans(context, key, pods)
            return None
        pods = list(filter(claim.controls, pods))
        await superseded.delete(context, claim, pods)
        pod = next((each for each in pods if not superseded.is_superseded(each, claim)), None)
        match lifecycle.next_step(self._request, claim, pod, context.config):
            case Step.WAIT_FOR_CONSUMER:
                return await self._wait_for_consumer(context, await self._clean_up(context, claim, pod))
            case Step.START_POD:
                return await self._start_pod(context, claim)
            case Step.FOLLOW_POD if pod:
                return await self._follow_pod(context, claim, pod)
            case Step.RECORD_OUTCOME if pod:
                return await self._record_outcome(context, claim, pod)
            case Step.CLEAN_UP:
                await self._clean_up(context, claim, pod)
        return None

    async def _wait_for_consumer(self, context: WorkerContext, claim: Claim) -> Requeue | None:
        if claim.controller and claim.controller.kind == DataVolume.kind.name:
            return None  # The DataVolume says why.
        await self._annotate(context, claim, await _binding(context, claim))
        return look_again(claim, context.now())

    async def _start_pod(self, context: WorkerContext, claim: Claim) -> Requeue | None:
        if len(requests(claim)) > 1 and context.cache.lookup(_by_claim, claim.key):
            # The other request's worker goes on. Two controllers would overwrite each other's state for ever.
            context.events.warning(claim, *_conflict(claim))
            return _RESYNC
        name, client = lifecycle.pod_name(self._request, claim), context.client
        pending = claim_updates.pod_annotations(claim, "Pending", PodReport(Reason()))
        annotations = {self._pod_name_key: name, **await _binding(context, claim)}
        if pod_phase(claim) == "Running" or is_true(claim.annotations.get(names.POD_READY)):
            annotations |= pending
        if self._request is Request.IMPORT and (earlier := await superseded.last_worker(context, claim, name)):
            return await self._record_blocker(context, claim, superseded.waiting_for(context, earlier, claim), {})
        try:
            if await self._exists_unseen(context, claim, name):
                return Requeue(1)
            await self._check(context, claim)
            if claim.annotations.get(self._pod_name_key) != name:
                annotations |= pending
            written = await self._annotate(context, claim, annotations)
            if written is claim:  # No guarded write has proved that the cached claim is current.
                await client.verify_current(claim, unchanged=True)
            claim = written
            await self._create_pod(context, claim, name)
        except BlockedError as blocked:
            phase = {names.POD_PHASE: "Failed"} if blocked.refused else {}
            return await self._record_blocker(context, claim, blocked.reason, annotations | phase)
        context.log.info("Started a worker", extra={"object": str(claim.key), "pod": name})
        return None

    async def _exists_unseen(self, context: WorkerContext, claim: Claim, name: str) -> bool:
        """Whether the worker exists, and the cache is behind. Raises `BlockedError` if another pod has its name."""
        if not (pod := await context.client.get(Pod, Key(claim.namespace, name))):
            return False
        if not claim.controls(pod := await image_stream.take_control(context.client, pod, claim)):
            raise blockers.taken(Pod, pod.key)
        if (pod.labels.get(names.APP_LABEL), pod.labels.get(names.ROLE_LABEL)) != (names.APP, self._role):
            message = f"Pod {name} has lost the labels by which it is followed. Delete it, and another is made."
            raise BlockedError(Reason(blockers.STARTING, message))
        if superseded.is_superseded(pod, claim):
            raise BlockedError(superseded.waiting_for(context, pod, claim))
        return True

    async def _create_pod(self, context: WorkerContext, claim: Claim, name: str) -> None:
        await scratch.ensure(context, claim, self._role)
        plan = await self._transfer.pod(context, claim)
        body = worker_pod(name, plan, claim, context.config, context.settings)
        body["metadata"]["labels"] = target_of(context.cache, claim).labels | body["metadata"]["labels"]
        body["metadata"]["annotations"] |= {
            names.POD_SETTINGS: settings_digest(claim, context.config, context.settings),
            names.POD_REPLACEMENTS: claim.annotations.get(names.POD_REPLACEMENTS, "0"),
            **superseded.request_identity(claim),
        }
        body = image_stream.resolvable(body, claim)
        pod = await pod_resources.create_pod(context.client, scheduling_gate.gated(body), plan.secrets)
        await scheduling_gate.lift(context.client, await image_stream.take_control(context.client, pod, claim), claim)

    async def _check(self, context: WorkerContext, claim: Claim, pod: Pod | None = None) -> None:
        """Raise `BlockedError` unless a worker may start. `pod` is that worker, if it exists already."""
        if len(requests(claim)) > 1:
            raise BlockedError(_conflict(claim))
        if claim.controller and claim.controller.kind == DataVolume.kind.name:
            volume = await context.client.get(DataVolume, Key(claim.namespace, claim.controller.name))
            if volume and volume.controls(claim) and volume.status.phase == "Succeeded":
                message = f"DataVolume {volume.name} has succeeded, so its PVC is not written again. Use a new one."
                raise BlockedError(Reason("ErrAlreadyPopulated", message))
            if volume and was_made_for(volume, claim) and source_changed(volume, claim):
                raise BlockedError(Reason())  # The claim is about to be told.
            if volume and (edited := edited_request(volume, claim, self._transfer.clone_request(volume, claim))):
                raise BlockedError(edited)
        await self._transfer.check(context, claim)
        others = (each for each in await users_of(context, claim) if not pod or each.name != pod.name)
        if users := [each for each in others if not superseded.has_stopped(each, claim)]:
            lasting = next((each for each in users if not is_about_to_end(each, context.now())), None)
            raise BlockedError(Reason(f"{self._request}TargetInUse", in_use_message(lasting, claim) if lasting else ""))

    async def _follow_pod(self, context: WorkerContext, claim: Claim, pod: Pod) -> Requeue | None:
        observed, pending = await self._report_on(context, pod), pod.status.phase == "Pending"
        if awaits_volume(observed.reason):  # That is routine, and if it lasts, the Bound condition has the cause.
            observed = observed._replace(reason=Reason())
        # Only an outcome may make a claim count as filled.
        phase = "Running" if pod.finished else pod.status.phase
        annotations = claim_updates.pod_annotations(claim, phase, observed) | await _binding(context, claim)
        outdated = not pod.terminating and await self._is_outdated(context, claim, pod, observed)
        drain = self._transfer.drain if observed.reason == RUNNING else None
        if outdated and (not drain or await drain(context, claim)):
            await context.client.delete(pod, if_unchanged=True)
            return None
        if not pod.terminating:
            try:
                if pending and not scratch.owned(context.cache, claim):
                    await scratch.ensure(context, claim, self._role)
                annotations |= await self._transfer.resources(context, claim, pod)
                if scheduling_gate.is_gated(pod):
                    await self._check(context, claim, pod)
                    await scheduling_gate.lift(context.client, pod, claim)
            except BlockedError as blocked:
                return await self._record_blocker(context, claim, blocked.reason, annotations)
        await self._annotate(context, claim, annotations)
        if claim_state.running_reason(claim) != observed.reason:
            self._record_event(context, claim, observed)
        if outdated:
            return _SOON
        return look_again(pod, context.now()) if pending else _RESYNC

    async def _is_outdated(self, context: WorkerContext, claim: Claim, pod: Pod, observed: PodReport) -> bool:
        """Whether to replace the pod. A changed setting replaces only one that is stuck or has yet to start."""
        if self._transfer.is_outdated and await self._transfer.is_outdated(context, claim, pod):
            return True
        if not (observed.trouble or scheduling_gate.is_gated(pod)):
            return False
        return pod.annotations.get(names.POD_SETTINGS) != settings_digest(claim, context.config, context.settings)

    async def _record_outcome(self, context: WorkerContext, claim: Claim, pod: Pod) -> Requeue | None:
        """Write the outcome to the claim before the pod is deleted, so that a crash in between loses nothing."""
        observed = await self._report_on(context, pod)
        assert observed.outcome
        if spec_changes.is_due(context.cache, claim):  # Once it counts as filled, it could not start over.
            return _SOON
        annotations = claim_updates.outcome_annotations(claim, observed)
        if observed.complete:
            origin = self._transfer.receipt(context.cache, claim, pod, observed.outcome.receipt)
            annotations |= receipt.replacing(origin, context.now()) | stages.on_copied(claim, pod.metadata.uid)
        replaced = count(pod.annotations.get(names.POD_REPLACEMENTS))
        final = observed.outcome.result in (Result.COMPLETE, Result.FATAL)
        if final:
            await context.client.verify_current(pod)  # Had it gone unnoticed, its successor could be writing by now.
            # Before the claim is written: if the pod were then deleted, nothing would trigger this clean-up.
            await self._remove_uncached(context, claim.key, claim.metadata.uid)
        elif not pod.terminating:
            annotations[names.POD_REPLACEMENTS] = str(replaced + 1)
        labels = {key: value for key, value in observed.outcome.labels.items() if key not in claim.labels}
        await self._annotate(context, claim, annotations, claim_updates.acceptable_labels(labels))
        if final or claim_state.running_reason(claim) != observed.reason:
            self._record_event(context, claim, observed)
        if final:
            context.settings.count_transfer(self._request, pod, observed.outcome)
            return None  # Our own write wakes us for the clean-up.
        if replaced and (left := retry_delay(replaced) - age(pod, context.now())) > 0:
            return Requeue(left)
        if not pod.terminating:
            await context.client.delete(pod)
        return None

    async def _clean_up(self, context: WorkerContext, claim: Claim, pod: Pod | None) -> Claim:
        resources = self._transfer.cached_resources(context.cache, claim.key)
        plan = lifecycle.plan_clean_up(self._request, claim, pod, scratch.owned(context.cache, claim), resources)
        claim = await self._annotate(context, claim, plan.annotations)
        if plan.remove_uncached:
            await self._remove_uncached(context, claim.key, claim.metadata.uid)
        for each in plan.delete:
            await context.client.delete(each)
        return await self._annotate(context, claim, {self._pod_name_key: None} if plan.forget_pod_name else {})

    async def _delete_orphans(self, context: WorkerContext, key: Key, pods: list[Pod]) -> None:
        """Delete what a deleted claim has left. The garbage collector would too, but can take a while."""
        left = (*pods, *self._transfer.cached_resources(context.cache, key))
        orphans = [each for each in left if not each.terminating]
        if not orphans or await context.client.get(Claim, key):
            return
        for uid in {each.controller.uid for each in orphans if each.controller}:
            await self._remove_uncached(context, key, uid)
        for each in orphans:
            await context.client.delete(each, if_unchanged=True)

    async def _remove_uncached(self, context: WorkerContext, claim: Key, uid: str) -> None:
        if self._transfer.remove_uncached:
            await self._transfer.remove_uncached(context, claim, uid)

    async def _report_on(self, context: WorkerContext, pod: Pod) -> PodReport:
        return await context.report_on(pod, trust_exit_status=lifecycle.trusts_exit_status(self._request))

    async def _annotate(
        self, context: WorkerContext, claim: Claim, annotations: Annotations, labels: dict[str, str] | None = None
    ) -> Claim:
        if self._request is Request.UPLOAD and names.POD_PHASE in annotations:
            annotations = annotations | {names.LEGACY_UPLOAD_POD_PHASE: annotations[names.POD_PHASE]}
        return await claim_updates.update_claim(context.client, claim, annotations, labels)

    async def _record_blocker(
        self, context: WorkerContext, claim: Claim, reason: Reason, annotations: Annotations
    ) -> Requeue:
        await self._annotate(context, claim, annotations | claim_state.not_running(reason))
        if not is_trouble(reason):
            return _SOON
        if claim_state.running_reason(claim) != reason:
            context.events.warning(claim, *reason)
        return look_again(claim, context.now())

    def _record_event(self, context: WorkerContext, claim: Claim, observed: PodReport) -> None:
        if observed.complete:
            context.events.normal(claim, f"{self._request}Succeeded", f"{self._request} Successful")
        elif observed.trouble:
            context.events.warning(claim, f"Err{self._request}Failed", observed.reason.message)


def _conflict(claim: Claim) -> Reason:
    one, other, *_ = sorted(request.lower() for request in requests(claim))
    return Reason("ErrConflictingRequests", f"PVC {claim.name} asks for both {one} and {other}. Remove one annotation.")


async def _binding(context: WorkerContext, claim: Claim) -> Annotations:
    """The annotations that say why the claim, or its scratch claim, is not bound."""
    unbound = next((it for it in (claim, scratch.owned(context.cache, claim)) if it and not it.bound), None)
    if not unbound:
        return claim_state.unbound(None)
    event = await context.latest_event(unbound)
    if unbound is claim:
        return claim_state.unbound(Reason("Pending", event.message if event else ""))
    name, message = scratch.CREATING
    return claim_state.unbound(Reason(name, f"{message}: {event.message}" if event else message))
