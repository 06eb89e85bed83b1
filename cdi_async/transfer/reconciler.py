"""The life of the pod that fills a claim, whatever it fills it from."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from cdi_async.api import names
from cdi_async.api.cdi import CDI
from cdi_async.api.cdiconfig import CDIConfig
from cdi_async.api.conditions import Reason
from cdi_async.api.core import Pod
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.installation.settings import Settings
from cdi_async.protocol.outcomes import Result
from cdi_async.runtime import Cache, Context, Controller, Index, Key, Requeue, Resource, Watch, owner
from cdi_async.storage import claim_state
from cdi_async.storage.config import Config
from cdi_async.storage.data_volume_request import edited_request
from cdi_async.storage.requests import REQUEST_KEYS, Request, count, has_failed, is_filled, is_true, pod_phase, requests
from cdi_async.transfer import blockers, pod_resources, scheduling_gate, scratch
from cdi_async.transfer.blockers import BlockedError
from cdi_async.transfer.claim_updates import (
    ClaimUpdateRefusedError,
    acceptable_labels,
    outcome_annotations,
    pod_annotations,
    update_claim,
    warn,
)
from cdi_async.transfer.claim_users import WORKER_PODS, in_use_message, is_about_to_end, users_of
from cdi_async.transfer.event_lookup import EventLookup, age, look_again
from cdi_async.transfer.pod import PodPlan, worker_pod
from cdi_async.transfer.pod_settings import settings_digest
from cdi_async.transfer.pod_status import RUNNING, PodReport, awaits_volume, is_trouble, report

_LONGEST_REPLACEMENT_PAUSE = 300
_CHECK_UP = Requeue(300)
_IN_A_MOMENT = Requeue(2)
_AFTER_A_REFUSAL = Requeue(30)


def controlling_claim(item: Resource) -> tuple[Key, ...]:
    found = item.controller
    return (Key(item.namespace, found.name),) if found and found.kind == Claim.kind.name else ()


def _conflict(claim: Claim) -> Reason:
    one, other, *_ = sorted(request.lower() for request in requests(claim))
    return Reason("ErrConflictingRequests", f"PVC {claim.name} asks for both {one} and {other}. Remove one annotation.")


_by_claim = Index(Pod, controlling_claim)
unfinished = Index(Claim, lambda claim: () if is_filled(claim) or has_failed(claim) else requests(claim))


class Filler(ABC):
    """Reconciles the claims that make one kind of request. A subclass says what its pod runs, and what goes with it."""

    serves: ClassVar[tuple[Request, ...]]
    role: ClassVar[str]
    pod_name_key: ClassVar[str]
    phase_keys: ClassVar[tuple[str, ...]] = (names.POD_PHASE,)
    trust_exit_status: ClassVar[bool] = False

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._event_lookup = EventLookup()

    @abstractmethod
    def default_pod_name(self, claim: str) -> str: ...

    @abstractmethod
    async def prepare(self, context: Context, claim: Claim, config: Config, scratch_claim: str | None) -> PodPlan:
        """Create what the pod needs, or raise `BlockedError`."""

    @abstractmethod
    def announce(self, context: Context, claim: Claim, observed: PodReport) -> None:
        """Record Events for a state that the claim has just entered."""

    async def check(self, context: Context, claim: Claim) -> None:  # noqa: B027
        """Before anything is created: raise `BlockedError` if it must not be."""

    async def remove_companions(self, context: Context, claim: Key, claim_uid: str) -> None:  # noqa: B027
        """Delete what was made for the pod and is in no cache."""

    async def maintain(self, context: Context, claim: Claim, pod: Pod, config: Config) -> Mapping[str, str | None]:
        """Repair what an unfinished pod needs, or raise `BlockedError`. Returns more annotations for the claim."""
        return {}

    async def drain(self, context: Context, claim: Claim, pod: Pod) -> bool:
        """Keep new work from an outdated worker that runs. False while it is busy, and so must stay."""
        return True

    async def is_outdated(self, context: Context, claim: Claim, pod: Pod, observed: PodReport, config: Config) -> bool:
        """Whether to replace an unfinished pod: it is stuck or has yet to start, and a setting has changed."""
        idle = observed.trouble or scheduling_gate.is_gated(pod)
        return idle and pod.annotations.get(names.POD_SETTINGS) != settings_digest(claim, config, self.settings)

    def leftovers(self, cache: Cache, claim: Key) -> list[Resource]:
        """Cached companions of a claim of this name. They go last, and so mark a clean-up as unfinished."""
        return []

    def pod_name(self, claim: Claim) -> str:
        return claim.annotations.get(self.pod_name_key) or self.default_pod_name(claim.name)

    def controller(self, name: str, *more: Watch[Any]) -> Controller:
        def waiting(cache: Cache, _: Resource) -> Iterable[Key]:
            return [key for request in self.serves for key in cache.lookup(unfinished, request)]

        def served_claim(cache: Cache, item: Resource) -> Iterable[Key]:
            return owner(Claim)(cache, item) if item.labels.get(names.ROLE_LABEL) == self.role else ()

        return Controller(
            Claim,
            self._reconcile_or_say_why,
            name=name,
            when=lambda claim: self.pod_name_key in claim.annotations or self._is_asked(claim),
            watches=(
                Watch(WORKER_PODS, served_claim),
                Watch(Claim, served_claim, on=lambda it: it.status.phase),  # A scratch claim.
                Watch(CDIConfig, waiting),
                Watch(CDI, waiting, on=lambda it: (it.spec, it.annotations)),
                *more,
            ),
        )

    def _is_asked(self, claim: Claim) -> bool:
        return not requests(claim).isdisjoint(self.serves)

    async def _reconcile_or_say_why(self, context: Context, key: Key) -> Requeue | None:
        """A claim that cannot be written cannot carry its own reason, so that goes into an Event."""
        try:
            return await self.reconcile(context, key)
        except ClaimUpdateRefusedError as refused:
            warn(context, refused.claim, refused.reason)
            return _AFTER_A_REFUSAL

    async def reconcile(self, context: Context, key: Key) -> Requeue | None:
        found = (context.cache.get(Pod, each) for each in context.cache.lookup(_by_claim, key))
        pods = [pod for pod in found if pod and pod.labels.get(names.ROLE_LABEL) == self.role]
        if not (claim := context.cache.get(Claim, key)):
            await self._sweep(context, key, pods)
            return None
        pod = next((pod for pod in pods if claim.controls(pod)), None)
        if claim.terminating or not self._is_asked(claim) or is_filled(claim) or has_failed(claim):
            await self._retire(context, claim, pod)
            return None
        config = Config.cached(context.cache)
        if claim_state.waits_for_binding(claim, config):
            await self._retire(context, claim, pod)
            return await self._wait_for_binding(context, claim)
        if pod:
            return await self._follow(context, claim, pod, config)
        if len(requests(claim)) > 1 and context.cache.lookup(_by_claim, key):
            # The other request's worker goes on. Were both to report on the claim, they would never stop.
            context.events.warning(claim, *_conflict(claim))
            return _CHECK_UP
        return await self._start(context, claim, config)

    async def _annotate(self, context: Context, claim: Claim, annotations: Mapping[str, str | None]) -> Claim:
        if names.POD_PHASE in annotations:
            annotations = {**annotations, **dict.fromkeys(self.phase_keys, annotations[names.POD_PHASE])}
        return await update_claim(context.client, claim, annotations)

    async def _binding(self, context: Context, claim: Claim) -> Mapping[str, str | None]:
        """The annotations that say why the claim, or its scratch claim, is not bound."""
        unbound = next((it for it in (claim, scratch.owned(context.cache, claim)) if it and not it.bound), None)
        if not unbound:
            return claim_state.unbound(None)
        event = await self._event_lookup.about(unbound, context.client, context.now())
        if unbound is claim:
            return claim_state.unbound(Reason("Pending", event.message if event else ""))
        reason, message = scratch.CREATING
        return claim_state.unbound(Reason(reason, f"{message}: {event.message}" if event else message))

    async def _wait_for_binding(self, context: Context, claim: Claim) -> Requeue | None:
        if claim.controller and claim.controller.kind == DataVolume.kind.name:
            return None  # The DataVolume says why.
        await self._annotate(context, claim, await self._binding(context, claim))
        return look_again(claim, context.now())

    async def _start(self, context: Context, claim: Claim, config: Config) -> Requeue | None:
        name, client = self.pod_name(claim), context.client
        annotations: dict[str, str | None] = {self.pod_name_key: name, **await self._binding(context, claim)}
        if pod_phase(claim) == "Running" or is_true(claim.annotations.get(names.POD_READY)):
            annotations |= pod_annotations(claim, "Pending", PodReport(Reason()))
        try:
            if unseen := await blockers.own_or_absent(client, Pod, name, claim):
                if (unseen.labels.get(names.APP_LABEL), unseen.labels.get(names.ROLE_LABEL)) == (names.APP, self.role):
                    return Requeue(1)  # The cache is behind.
                message = f"Pod {name} has lost the labels by which it is followed. Delete it, and another is made."
                raise BlockedError(Reason(blockers.STARTING, message))
            await self._check(context, claim)
            if self.pod_name_key not in claim.annotations:
                annotations |= pod_annotations(claim, "Pending", PodReport(Reason()))
            written = await self._annotate(context, claim, annotations)
            # Nothing is made for a stale claim, so it is either written under guard or read live.
            live = written if written is not claim else await client.get(Claim, claim.key)
            if not live or live.metadata.resource_version != written.metadata.resource_version:
                return Requeue(1)
            claim = written
            plan = await self.prepare(context, claim, config, await scratch.ensure(context, claim, self.role, config))
            body = worker_pod(name, plan, claim, config, self.settings)
            body["metadata"]["annotations"] |= {
                names.POD_SETTINGS: settings_digest(claim, config, self.settings),
                names.POD_REPLACEMENTS: claim.annotations.get(names.POD_REPLACEMENTS, "0"),
            }
            pod = await blockers.create(client, Pod, scheduling_gate.gated(body))
            for secret in plan.secrets:
                await pod_resources.create_secret(client, pod, secret)
            await scheduling_gate.lift(client, pod, claim)
        except BlockedError as blocked:
            return await self._block(context, claim, blocked, annotations)
        context.log.info("Started a worker", extra={"object": str(claim.key), "pod": name})
        return None

    async def _check(self, context: Context, claim: Claim, pod: Pod | None = None) -> None:
        """Raise `BlockedError` unless a worker, or `pod` if there is one, may start."""
        asked = sorted(requests(claim))
        if len(asked) > 1:
            raise BlockedError(_conflict(claim))
        if claim.controller and claim.controller.kind == DataVolume.kind.name:
            volume = await context.client.get(DataVolume, Key(claim.namespace, claim.controller.name))
            if volume and volume.controls(claim) and volume.status.phase == "Succeeded":
                message = f"DataVolume {volume.name} has succeeded, so its PVC is not written again. Use a new one."
                raise BlockedError(Reason("ErrAlreadyPopulated", message))
            if volume and (edited := edited_request(volume, claim)):
                raise BlockedError(edited)
        await self.check(context, claim)
        if users := [each for each in await users_of(context, claim) if not pod or each.name != pod.name]:
            lasting = next((each for each in users if not is_about_to_end(each, context.now())), None)
            raise BlockedError(Reason(f"{asked[0]}TargetInUse", in_use_message(lasting, claim) if lasting else ""))

    async def _block(
        self, context: Context, claim: Claim, blocked: BlockedError, annotations: Mapping[str, str | None]
    ) -> Requeue:
        news = claim_state.running_reason(claim) != blocked.reason
        phase = {names.POD_PHASE: "Failed"} if blocked.refused else {}
        await self._annotate(context, claim, {**annotations, **phase, **claim_state.not_running(blocked.reason)})
        if not is_trouble(blocked.reason):
            return _IN_A_MOMENT
        if news:
            context.events.warning(claim, *blocked.reason)
        return look_again(claim, context.now())

    async def _follow(self, context: Context, claim: Claim, pod: Pod, config: Config) -> Requeue | None:
        now, pending = context.now(), pod.status.phase == "Pending"
        observed = await self._event_lookup.report_on(
            pod, context.client, now, trust_exit_status=self.trust_exit_status
        )
        if observed.outcome:
            return await self._conclude(context, claim, pod, observed)
        if awaits_volume(observed.reason):  # That is routine, and if it lasts, the notes on binding have the cause.
            observed = observed._replace(reason=Reason())
        # Only an outcome may make a claim count as filled.
        phase = "Running" if pod.finished else pod.status.phase
        annotations = {**pod_annotations(claim, phase, observed), **await self._binding(context, claim)}
        outdated = not pod.terminating and await self.is_outdated(context, claim, pod, observed, config)
        if not pod.terminating:
            if outdated and (observed.reason != RUNNING or await self.drain(context, claim, pod)):
                await context.client.delete(pod, if_unchanged=True)
                return None
            try:
                if pending and not scratch.owned(context.cache, claim):
                    await scratch.ensure(context, claim, self.role, config)
                annotations |= await self.maintain(context, claim, pod, config)
                if scheduling_gate.is_gated(pod):
                    await self._check(context, claim, pod)
                    await scheduling_gate.lift(context.client, pod, claim)
            except BlockedError as blocked:
                return await self._block(context, claim, BlockedError(blocked.reason), annotations)
        news = claim_state.running_reason(claim) != observed.reason
        await self._annotate(context, claim, annotations)
        if news:
            self.announce(context, claim, observed)
        if outdated:
            return _IN_A_MOMENT
        return look_again(pod, now) if pending else _CHECK_UP

    async def _conclude(self, context: Context, claim: Claim, pod: Pod, observed: PodReport) -> Requeue | None:
        """The claim is written first and the pod deleted afterwards, so a crash in between loses nothing."""
        assert observed.outcome
        result, news = observed.outcome.result, claim_state.running_reason(claim) != observed.reason
        annotations = outcome_annotations(claim, observed)
        replaced = count(pod.annotations.get(names.POD_REPLACEMENTS))
        pause = min(5 * 2 ** min(replaced, 10), _LONGEST_REPLACEMENT_PAUSE) if replaced else 0
        final = result in (Result.COMPLETE, Result.FATAL)
        if final:
            await context.client.verify_current(pod)  # Had it gone unnoticed, its successor could be writing by now.
            # First: if somebody deleted the pod after the claim was written, nothing would tell of these.
            await self.remove_companions(context, claim.key, claim.metadata.uid)
        if not (final or pod.terminating):
            annotations[names.POD_REPLACEMENTS] = str(replaced + 1)
        labels = {key: value for key, value in observed.outcome.labels.items() if key not in claim.labels}
        annotations |= dict.fromkeys(self.phase_keys, annotations[names.POD_PHASE])
        claim = await update_claim(context.client, claim, annotations, acceptable_labels(labels))
        if news or final:
            self.announce(context, claim, observed)
        if final:
            return None  # Our own write wakes us for the clean-up.
        if (left := pause - age(pod, context.now())) > 0:
            return Requeue(left)
        if not pod.terminating:
            await context.client.delete(pod)
        return None

    async def _retire(self, context: Context, claim: Claim, pod: Pod | None) -> None:
        """Remove what is no longer needed. Whatever goes last is cached, so an interrupted clean-up is resumed."""
        ended = not claim.terminating and (is_filled(claim) or has_failed(claim))
        harmless = pod and (pod.finished or report(pod).outcome)  # Any other would go on writing.
        kept = pod if ended and harmless and is_true(claim.annotations.get(names.RETAIN_POD)) else None
        last = [each for each in self.leftovers(context.cache, claim.key) if claim.controls(each)]
        space = scratch.owned(context.cache, claim)
        mine = space if space and space.labels.get(names.ROLE_LABEL) == self.role else None
        doomed = [each for each in (mine, None if kept else pod, *last) if each and not each.terminating]
        # The pod's name is noted before anything is made, so it goes last: it tells of companions that no cache shows.
        asked_of_us = any(key in claim.annotations for key, request in REQUEST_KEYS.items() if request in self.serves)
        by_us = ended and not requests(claim)  # With another request, it is that one's worker that has ended.
        called_off = self.pod_name_key in claim.annotations and not (asked_of_us or by_us or claim.terminating)
        if self._is_asked(claim) or (self.pod_name_key in claim.annotations and not requests(claim)):
            annotations: dict[str, str | None] = {names.UPLOAD_SERVER_RUN: None}
            if any(is_true(claim.annotations.get(key)) for key in (names.POD_READY, names.RUNNING_CONDITION)):
                annotations |= claim_state.not_running(Reason())
            if is_filled(claim) and self._is_asked(claim) and len(requests(claim)) == 1:
                annotations[names.POD_PHASE] = "Succeeded"  # Fills in whichever spelling is missing.
            if claim.bound:
                annotations |= claim_state.unbound(None)
            claim = await self._annotate(context, claim, annotations)
        if (doomed and not (ended and harmless)) or called_off:
            await self.remove_companions(context, claim.key, claim.metadata.uid)
        for each in doomed:
            await context.client.delete(each)
        if called_off:
            await self._annotate(context, claim, {self.pod_name_key: None})

    async def _sweep(self, context: Context, key: Key, pods: list[Pod]) -> None:
        """The garbage collector would do this too, but in its own time."""
        orphans = [each for each in (*pods, *self.leftovers(context.cache, key)) if not each.terminating]
        if not orphans or await context.client.get(Claim, key):
            return
        for uid in {each.controller.uid for each in orphans if each.controller}:
            await self.remove_companions(context, key, uid)
        for each in orphans:
            await context.client.delete(each, if_unchanged=True)
