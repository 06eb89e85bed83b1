"""One pass over a claim that asks for a copy."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.core import Pod, Secret
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.clone import authorization, concurrency
from cdi_async.clone.request import CloneSource, copied_from, restored_claim, source_of
from cdi_async.clone.source import NOT_READY, missing, require_readable, require_undisturbed
from cdi_async.clone.source_pod import SENDERS, client_name, key_of, manifest, run_of, secret_manifest, server_name
from cdi_async.installation.settings import Settings
from cdi_async.protocol import jobs
from cdi_async.protocol.outcomes import Result
from cdi_async.runtime import Cache, Context, Controller, Key, Requeue, Watch, via
from cdi_async.storage import claim_state
from cdi_async.storage.config import Config
from cdi_async.storage.data_volume_request import edited_request
from cdi_async.storage.requests import Request, count, has_failed, is_archive, is_filled, is_unfinished, requests
from cdi_async.transfer import pod_resources, upload_server
from cdi_async.transfer.blockers import BlockedError
from cdi_async.transfer.claim_users import WORKER_PODS, claims_of
from cdi_async.transfer.event_lookup import age, look_again
from cdi_async.transfer.pod import PodPlan, volume_of
from cdi_async.transfer.pod_status import QUEUED, RUNNING, PodReport, is_trouble, report
from cdi_async.transfer.upload_server import Receiver

if TYPE_CHECKING:
    from cdi_async.pki.certificates import Identity

GIVING_WAY_SECONDS = 20.0

_LONGEST_PAUSE = 300
_GIVING_WAY = Reason(QUEUED, "There is no room for the source's pod, so an older clone goes first. This one follows.")


def concerns(claim: Claim) -> bool:
    return names.CLONE_REQUEST in claim.annotations or names.CLAIM_FINALIZER in claim.metadata.finalizers


def _source_annotations(reason: Reason | None) -> claim_state.Annotations:
    return claim_state.condition_annotations(names.SOURCE_RUNNING_CONDITION, reason, holds=reason == RUNNING)


class CloneFiller(Receiver):
    serves = (Request.CLONE,)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._giving_way: dict[Key, float] = {}  # Until when.
        self._starved: set[Key] = set()  # Not read from annotations: any tenant could make the others give way.

    async def reconcile(self, context: Context, key: Key) -> Requeue | None:
        claim = context.cache.get(Claim, key)
        ours = bool(claim and requests(claim) == {Request.CLONE})
        if not (claim and ours and is_unfinished(claim)) or claim.terminating or has_failed(claim):
            self._giving_way.pop(key, None)
            self._starved.discard(key)
            await SENDERS.tidy(context, key, in_progress=False)
            return await super().reconcile(context, key) if ours or not claim else None
        config, source = Config.cached(context.cache), copied_from(claim)
        server = context.cache.get(Pod, Key(key.namespace, self.pod_name(claim)))
        claim = await SENDERS.tidy(context, key, in_progress=bool(server)) or claim
        if not server or server.terminating or not claim.controls(server):
            self._starved.discard(key)
        elif concurrency.must_give_way(context.cache, claim, self._starved):
            self._starved.discard(key)
            self._giving_way[key] = time.monotonic() + GIVING_WAY_SECONDS
            await context.client.delete(server)
        if (left := self._giving_way.get(key, 0) - time.monotonic()) > 0:
            await self._stand_by(context, claim, _GIVING_WAY)
            return Requeue(left)
        if not server and source and (reason := concurrency.queued(context.cache, claim, source, config)):
            await self._stand_by(context, claim, reason)
            return look_again(claim, context.now())
        result = await super().reconcile(context, key)
        # No watch reports a stranger's pod on the source, or room in a quota.
        return look_again(server, context.now()) if server and (not result or result.after > 30) else result

    async def _stand_by(self, context: Context, claim: Claim, reason: Reason) -> None:
        annotations = {names.POD_PHASE: "Pending", **claim_state.not_running(reason), **_source_annotations(None)}
        await self._annotate(context, claim, annotations)

    async def check(self, context: Context, claim: Claim) -> None:
        await require_readable(context, await self._source(context, claim))

    async def prepare(self, context: Context, claim: Claim, config: Config, scratch_claim: str | None) -> PodPlan:
        secret, deadline = await self.new_secret(context, claim, config)
        job = jobs.UploadJob(
            volume=volume_of(claim, config), client_name=client_name(claim), deadline=deadline, clone=True
        )
        return upload_server.pod_plan(claim, job, secret)

    def identity(self, claim: Claim) -> "Identity":
        from cdi_async.pki.certificates import Identity

        name = server_name(claim)
        return Identity(name, (name,))

    def announce(self, context: Context, claim: Claim, observed: PodReport) -> None:
        if observed.outcome and observed.outcome.result is Result.COMPLETE:
            context.events.normal(claim, "CloneSucceeded", "Clone Successful")
        elif observed.trouble:
            context.events.warning(claim, "ErrCloneFailed", observed.reason.message)

    async def maintain(self, context: Context, claim: Claim, pod: Pod, config: Config) -> Mapping[str, str | None]:
        if report(pod).reason != RUNNING or not pod.status.pod_ip:
            self._starved.discard(claim.key)
            if pod.status.phase == "Pending":
                await self.restore_secret(context, claim, pod, config)
            return _source_annotations(None)
        try:
            reason, more = await self._send(context, claim, pod, config)
        except BlockedError as blocked:
            reason, more = blocked.reason, {}
        if concurrency.lacks_room(reason):
            self._starved.add(claim.key)
        else:
            self._starved.discard(claim.key)
        if is_trouble(reason) and reason != claim_state.condition_of(claim, names.SOURCE_RUNNING_CONDITION):
            context.events.warning(claim, *reason)
        return _source_annotations(reason) | more

    async def _source(self, context: Context, claim: Claim) -> Claim:
        """The claim to read, if this one may."""
        if not (key := copied_from(claim)):
            message = f"The annotation {names.CLONE_REQUEST} must name a claim, as <namespace>/<name>."
            raise BlockedError(Reason("CloneValidationFailed", message))
        if key.namespace != claim.namespace:
            await self._authorize(context, claim, key)
        volume = context.cache.get(DataVolume, claim.key)
        if volume and (edited := edited_request(volume, claim)):
            raise BlockedError(edited)
        if not (source := context.cache.get(Claim, key)):
            if volume and key == restored_claim(volume, key):
                message = f"The source snapshot is yet to be restored to PVC {key}. The copy starts by itself then."
                raise BlockedError(Reason(NOT_READY, message))
            raise BlockedError(missing(CloneSource(key)))
        if is_archive(source) != is_archive(claim) or (is_archive(claim) and source.spec.block != claim.spec.block):
            message = "An archive can only be cloned to an archive of the same volume mode, and a disk to a disk."
            raise BlockedError(Reason("CloneValidationFailed", message))
        return source

    async def _authorize(self, context: Context, claim: Claim, key: Key) -> None:
        """A tenant can write anything on a claim, its owner too, so only the DataVolume's token and name count."""
        volume = context.cache.get(DataVolume, claim.key)
        source = None
        if volume and volume.controls(claim) and not volume.terminating:
            # A clone that CDI began has no pin, but its token names the source just as well.
            source = source_of(volume) or (CloneSource(key) if volume.spec.source_ref else None)
        if not (volume and source) or key != (restored_claim(volume, source.key) if source.snapshot else source.key):
            message = (
                f"Only a DataVolume can clone from another namespace, and none of the name {claim.name} asks for "
                f"{key}. Create one in place of this claim."
            )
            raise BlockedError(Reason(authorization.NOT_AUTHORIZED, message))
        await authorization.require(context.client, volume, source, self.settings.namespace)

    async def _send(self, context: Context, claim: Claim, server: Pod, config: Config) -> tuple[Reason, dict[str, str]]:
        """Keep a source pod going. Returns how it is, and other annotations for the claim."""
        named = copied_from(claim)
        pod = context.cache.get(Pod, key_of(claim, named)) if named else None
        if not pod:
            source = await self._source(context, claim)
            await require_readable(context, source)
            # The Secret belongs to the pod and so comes second, but should be there when the kubelet looks.
            files = await self._credentials(context, claim, config)
            volume = context.cache.get(DataVolume, claim.key)
            priority_class = volume.spec.priority_class_name if volume else ""
            body = manifest(claim, source, server, config, self.settings, priority_class)
            _, pod = await SENDERS.ensure(context, Pod, body, claim)
            await pod_resources.create_secret(context.client, pod, secret_manifest(pod, claim, files))
            return Reason(), {}
        reads_another = any(key != named for key in claims_of(pod))
        if pod.terminating or reads_another or pod.annotations.get(names.CLONE_RECEIVER) != run_of(server):
            await SENDERS.remove(context, pod)
            return Reason(), {}
        pending = pod.status.phase == "Pending"
        warning = await self._event_lookup.about(pod, context.client, context.now())
        secret_was_late = warning and f'secret "{pod.name}" not found' in warning.message
        observed = report(pod, warning=None if secret_was_late else warning, now=context.now())
        if observed.outcome and observed.outcome.result is Result.COMPLETE:
            return RUNNING, {}  # The target has the last word.
        reason = (
            Reason(observed.reason.name, f"Source pod {pod.key}: {observed.reason.message}")
            if observed.trouble
            else observed.reason
        )
        if pod.finished:
            # The kubelet does not run it again, so that rights and writers are checked before every attempt.
            failures = count(claim.annotations.get(names.POD_RESTARTS))
            if age(pod, context.now()) < min(5 * 2 ** min(failures, 10), _LONGEST_PAUSE):
                return reason, {}
            await SENDERS.remove(context, pod)
            return reason, {names.POD_RESTARTS: str(failures + 1)}
        await self._stop_if_disturbed(context, pod)
        if pending and (secret_was_late or not await pod_resources.exists(context.client, Secret, pod.key)):
            files = await self._credentials(context, claim, config)
            await pod_resources.create_secret(context.client, pod, secret_manifest(pod, claim, files))
        return reason, {}

    async def _stop_if_disturbed(self, context: Context, pod: Pod) -> None:
        try:
            for source in filter(None, (context.cache.get(Claim, key) for key in claims_of(pod))):
                await require_undisturbed(context, source)
        except BlockedError:
            await SENDERS.remove(context, pod)  # What it reads from now on would not match what it has read.
            raise

    async def _credentials(self, context: Context, claim: Claim, config: Config) -> dict[str, bytes]:
        from cdi_async.pki.certificates import Identity

        servers, clients, lifetimes = await self.authorities(context, config)
        leaf = clients.issue_for_pod(Identity(client_name(claim)), lifetimes.client, context.now())
        return leaf.files() | {"ca.crt": servers.bundle_pem.encode()}


def _same_source(cache: Cache, claim: Claim) -> Iterable[Key]:
    return [key for source in concurrency.by_source.keys(claim) for key in cache.lookup(concurrency.by_source, source)]


def controller(settings: Settings) -> Controller:
    watches: tuple[Watch[Any], ...] = (
        Watch(WORKER_PODS, SENDERS.wakes),
        Watch(Claim, via(concurrency.by_source), on=lambda it: (it.status.phase, is_filled(it), has_failed(it))),
        Watch(Claim, _same_source, on=is_filled),
        Watch(DataVolume, via(concurrency.by_source), on=lambda it: it.status.phase),
    )
    return replace(CloneFiller(settings).controller("clone", *watches), when=concerns)
