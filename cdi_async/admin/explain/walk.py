"""Follows an object to those that it depends on, with the rights of the person who asks."""

import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from functools import wraps
from typing import Concatenate, ParamSpec

from msgspec.structs import replace

from cdi_async.admin import diagnosis
from cdi_async.admin.diagnosis import Part, Problem
from cdi_async.admin.explain.chain import UNAVAILABLE, UNREADABLE, Link, link_to
from cdi_async.admin.explain.rejected_writes import rejected_write
from cdi_async.admin.receipts import receipt_on
from cdi_async.admin.status import progress_text
from cdi_async.api import names
from cdi_async.api.core import ConfigMap, Pod, Secret
from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.api.datasource import DataSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.imagestream import ImageStream
from cdi_async.api.populators import SOURCE_KINDS, VolumeCloneSource
from cdi_async.api.storage import Claim, VolumeSnapshot
from cdi_async.clone.request import CloneSource, copied_from, data_source_of, is_clone, named_by, request_of
from cdi_async.protocol import sizes
from cdi_async.runtime import Client, ForbiddenError, Key, RequestError, Resource, UnreadableError, find_condition
from cdi_async.storage import import_source, object_names, stages
from cdi_async.storage.prime import prime_name
from cdi_async.storage.requests import Request, has_failed, is_filled, is_true, populator_request, requests
from cdi_async.transfer.pod_status import RUNNING, report
from cdi_async.transfer.worker_log import Attempt, read_attempt, worker_of

P = ParamSpec("P")
Step = Callable[Concatenate["Walk", Key, P], Awaitable[Link]]

_ABSENT = "does not exist"
_MISSING_MOUNT = re.compile(r"(Secret|ConfigMap) (\S+) does not exist in namespace ")


def _step(kind: type[Resource]) -> Callable[[Step[P]], Step[P]]:
    """Decorates a step so that a forbidden or unreadable object, or a cycle, ends the branch without an error."""

    def guard(step: Step[P]) -> Step[P]:
        @wraps(step)
        async def guarded(walk: "Walk", key: Key, /, *args: P.args, **kwargs: P.kwargs) -> Link:
            if (kind, key) in walk.path:
                remedy = "Point a DataSource elsewhere, or create one of these objects anew with another source."
                return link_to(kind, key, problem=f"It depends on itself. {remedy}")
            walk.path.append((kind, key))
            try:
                return await step(walk, key, *args, **kwargs)
            except ForbiddenError:
                return link_to(kind, key, UNREADABLE)
            except UnreadableError as error:
                return link_to(kind, key, problem=diagnosis.of_unreadable(error))
            finally:
                walk.path.pop()

        return guarded

    return guard


def _about(part: Part, problem: Problem | None) -> str:
    return problem.message if problem and problem.part is part else ""


def _not_read(kind: str, key: Key, error: RequestError) -> Link:
    return Link(kind, str(key), UNREADABLE if isinstance(error, ForbiddenError) else UNAVAILABLE)


def _claim_states(claim: Claim | None) -> tuple[str, ...]:
    if not claim:
        return (_ABSENT,)
    spec = claim.spec
    storage_class = f"class {spec.storage_class_name}" if spec.storage_class_name else ""
    phase = "being deleted" if claim.terminating else claim.status.phase
    return phase, sizes.readable(claim.capacity_bytes or spec.requested_bytes), spec.volume_mode, storage_class


class Walk:
    def __init__(self, client: Client) -> None:
        self._client = client
        self.path: list[tuple[type[Resource], Key]] = []

    @_step(Claim)
    async def volume(self, key: Key, /, *, problem: str = "") -> Link:
        """The link for a claim, or for its DataVolume if it has one. `problem` is what a clone of it reports."""
        claim = await self._client.get(Claim, key)
        volume = None
        try:
            with suppress(ForbiddenError):
                volume = await self._client.get(DataVolume, key)
        except UnreadableError as error:
            return link_to(DataVolume, key, problem=diagnosis.of_unreadable(error))
        if volume:
            return await self._data_volume(volume, claim, problem)
        if not claim:
            return link_to(Claim, key, _ABSENT, problem=problem or "Create it.")
        found = await self._up_to_date(diagnosis.of_claim(claim), key.namespace)
        needs: list[Link] = []
        if not is_filled(claim):
            needs += await self._fillers(claim, None, found)
            if source := copied_from(claim):
                needs.append(await self.volume(source, problem=_about(Part.CLONE_SOURCE, found)))
        states, problem = (
            (*_claim_states(claim), "filled" if is_filled(claim) else ""),
            found.message if found else problem,
        )
        return link_to(
            Claim, key, *states, problem=problem, needs=needs, receipt=receipt_on(claim), note=diagnosis.pause(claim)
        )

    async def _data_volume(self, volume: DataVolume, claim: Claim | None, problem: str) -> Link:
        status = volume.status
        done, own = status.phase == "Succeeded", claim if claim and volume.controls(claim) else None
        found = await self._up_to_date(diagnosis.of_volume(volume, own), volume.namespace)
        of_the_claim = _about(Part.CLAIM, found) or diagnosis.expansion_refusal(volume)
        if done and len(self.path) > 1:
            found, of_the_claim = None, ""  # That it cannot grow does not keep others from using it.
        workers = await self._fillers(own, volume, found) if own and not done else []
        states = (*_claim_states(claim), "not this DataVolume's" if claim and not own else "")
        needs = [link_to(Claim, volume.key, *states, problem=of_the_claim, needs=workers, receipt=receipt_on(claim))]
        if not done:
            message = _about(Part.CLONE_SOURCE, found)
            if source := request_of(volume).source:
                needs.insert(0, await self._clone_source(source, message))
            elif reference := data_source_of(volume):
                needs.insert(0, await self.data_source(reference))
        strategy = volume.annotations.get(names.CLONE_TYPE)
        return link_to(
            DataVolume,
            volume.key,
            status.phase,
            "" if done or status.progress == "N/A" else status.progress,
            f"clone by {strategy}" if strategy else "",
            problem=found.message if found else problem,
            needs=needs,
            note=diagnosis.pause(own),
        )

    async def _up_to_date(self, found: Problem | None, namespace: str) -> Problem | None:
        """Reword the problem if a missing Secret or ConfigMap exists now. The pod lags until the kubelet retries."""
        if found and (missing := _MISSING_MOUNT.match(found.message)):
            with suppress(ForbiddenError):
                if await self._client.get(Secret if missing[1] == "Secret" else ConfigMap, Key(namespace, missing[2])):
                    remedy = "Wait for the kubelet's next try, or delete the worker pod to start a new one at once."
                    return found._replace(message=f"{missing[1]} {missing[2]} was missing, and exists now. {remedy}")
        return found

    async def _fillers(self, claim: Claim, volume: DataVolume | None, found: Problem | None) -> list[Link]:
        """What an unfilled claim waits for: its workers, or its populator's source object and prime."""
        needs = await self._rejected_writes(claim, volume)
        if not populator_request(claim):
            return needs + await self._workers(claim, found)
        namespace = claim.annotations.get(names.DATA_SOURCE_NAMESPACE, claim.namespace)
        needs.append(await self._source_object(claim, namespace, found, is_own=bool(volume and is_clone(volume))))
        if names.PRIME_NAME in claim.annotations:
            # Only a CSI clone's prime lies beside its source.
            beside_source = claim.annotations.get(names.CLONE_TYPE) == "csi-clone"
            needs.append(
                await self._prime(Key(namespace if beside_source else claim.namespace, prime_name(claim)), found)
            )
        return needs

    async def _source_object(self, target: Claim, namespace: str, found: Problem | None, *, is_own: bool) -> Link:
        """`is_own`: a DataVolume made it, and links to the clone's source itself."""
        reference = target.spec.data_source_ref
        assert reference
        kind = next(each for each in SOURCE_KINDS if each.kind.name == reference.kind)
        key = Key(namespace, reference.name)
        try:
            source = await self._client.get(kind, key)
        except ForbiddenError:
            return link_to(kind, key, UNREADABLE, problem=_about(Part.POPULATOR_SOURCE, found))
        except UnreadableError as error:
            return link_to(kind, key, problem=diagnosis.of_unreadable(error))
        needs = []
        if isinstance(source, VolumeCloneSource) and not is_own:
            named = source.spec.source
            cloned = CloneSource(Key(namespace, named.name), named.kind == VolumeSnapshot.kind.name)
            needs.append(await self._clone_source(cloned, _about(Part.CLONE_SOURCE, found)))
        return link_to(
            kind, key, "exists" if source else _ABSENT, problem=_about(Part.POPULATOR_SOURCE, found), needs=needs
        )

    @_step(Claim)
    async def _prime(self, key: Key, found: Problem | None, /) -> Link:
        prime = await self._client.get(Claim, key)
        if not prime or is_filled(prime):
            return link_to(Claim, key, *_claim_states(prime), "prime", "filled" if prime else "")
        needs = await self._rejected_writes(prime, None) + await self._workers(prime, found)
        problem = "" if prime.bound else _about(Part.CLAIM, found)
        return link_to(Claim, key, *_claim_states(prime), "prime", problem=problem, needs=needs)

    async def _rejected_writes(self, claim: Claim, volume: DataVolume | None) -> list[Link]:
        """A link for rejected writes. It goes before the workers, whose state on the claim is then stale."""
        try:
            message = await rejected_write(self._client, claim, volume)
        except RequestError as error:
            return [_not_read("Events", claim.key, error)]
        return [Link("Updates of", str(claim.key), "rejected", message)] if message else []

    async def _workers(self, claim: Claim, found: Problem | None) -> list[Link]:
        """The pods that fill a claim, and what they need."""
        asked, annotations = requests(claim), claim.annotations
        needs: list[Link] = []
        if Request.IMPORT in asked:
            needs.append(await self._import_source(claim.namespace, annotations, _about(Part.IMPORT_SOURCE, found)))
        if is_true(annotations.get(names.REQUIRES_SCRATCH)) and not has_failed(claim):
            scratch = Key(claim.namespace, object_names.scratch_claim(claim.name))
            needs.append(await self._scratch(scratch, problem=_about(Part.SCRATCH, found)))
        if stages.is_paused(claim) or not (worker := worker_of(claim)):
            return needs
        if source := copied_from(claim):
            sender = Key(source.namespace, object_names.clone_source_pod(claim.metadata.uid))
            needs.append(await self._pod(sender, problem=_about(Part.SOURCE_POD, found)))
        pod, attempt, upload = Key(claim.namespace, worker[0]), None, Request.UPLOAD in asked and not source
        try:
            attempt = await read_attempt(self._client, claim)
        except RequestError as error:
            if upload:  # Only the log knows of an upload that was refused.
                needs.append(_not_read("Log", pod, error))
        if Request.IMPORT in asked and (waiting := diagnosis.of_wait(attempt)):
            needs[0] = replace(needs[0], problem=waiting)
        if upload:
            ready = is_true(annotations.get(names.POD_READY))
            state = "ready for `virtctl image-upload` or `cdi-async upload`" if ready else "not ready yet"
            problem = _about(Part.IMPORT_SOURCE, found) or diagnosis.of_upload(claim, attempt)
            if found and found.part is not Part.IMPORT_SOURCE:  # No upload can be sent until that is put right.
                state, problem = ", ".join(filter(None, (state, problem))), ""
            needs.insert(0, Link("Source", "upload", state, problem))
        return [await self._pod(pod, problem=_about(Part.WORKER, found), needs=needs, attempt=attempt)]

    async def _import_source(self, namespace: str, annotations: Mapping[str, str], problem: str = "") -> Link:
        kind = import_source.origin_kind(annotations)
        mounted = [await self._secret(Key(namespace, name)) for name in import_source.secrets(annotations)]
        mounted += [await self._config_map(Key(namespace, name)) for name in import_source.config_maps(annotations)]
        state = {"none": "", "node": "pulled by the node"}.get(kind, kind)
        return Link("Source", annotations.get(names.IMPORT_ENDPOINT, "blank"), state, problem, tuple(mounted))

    async def _mounted(self, kind: type[Resource], key: Key) -> Link:
        if await self._client.get(kind, key):
            return link_to(kind, key, "exists")
        problem = f"{kind.kind.name} {key.name} does not exist in namespace {key.namespace}. Create it"
        return link_to(kind, key, _ABSENT, problem=f"{problem}, and the work goes on by itself.")

    @_step(Secret)
    async def _secret(self, key: Key, /) -> Link:
        return await self._mounted(Secret, key)

    @_step(ConfigMap)
    async def _config_map(self, key: Key, /) -> Link:
        return await self._mounted(ConfigMap, key)

    @_step(Claim)
    async def _scratch(self, key: Key, /, *, problem: str) -> Link:
        return link_to(Claim, key, *_claim_states(await self._client.get(Claim, key)), "scratch", problem=problem)

    async def _pod(
        self, key: Key, *, problem: str = "", needs: Iterable[Link] = (), attempt: Attempt | None = None
    ) -> Link:
        try:
            pod = await self._client.get(Pod, key)
        except ForbiddenError:
            return link_to(Pod, key, UNREADABLE, problem=problem, needs=needs)
        if not pod:
            return link_to(Pod, key, _ABSENT, problem=problem, needs=needs)
        seen = report(pod)
        states = (
            "Running" if seen.reason == RUNNING else seen.reason.name or pod.status.phase,
            f"on {pod.spec.node_name}" if pod.spec.node_name else "",
            f"restarts: {seen.restarts}" if seen.restarts else "",
        )
        return link_to(Pod, key, *states, progress_text(attempt), problem=problem, needs=needs)

    async def _clone_source(self, source: CloneSource, problem: str = "") -> Link:
        return await (self._snapshot if source.snapshot else self.volume)(source.key, problem=problem)

    @_step(VolumeSnapshot)
    async def _snapshot(self, key: Key, /, *, problem: str = "") -> Link:
        if not (snapshot := await self._client.get(VolumeSnapshot, key)):
            return link_to(VolumeSnapshot, key, _ABSENT, problem=problem or "Create it.")
        if snapshot.status.ready_to_use:
            return link_to(VolumeSnapshot, key, "ready", problem=problem, receipt=receipt_on(snapshot))
        error = snapshot.status.error.message if snapshot.status.error else ""
        return link_to(VolumeSnapshot, key, "not ready", problem=problem or error or "The driver has not finished it.")

    @_step(DataSource)
    async def data_source(self, key: Key, /) -> Link:
        if not (data_source := await self._client.get(DataSource, key)):
            return link_to(DataSource, key, _ABSENT, problem=f"DataSource {key} does not exist. Create it.")
        source, ready = data_source.spec.source, find_condition(data_source.status.conditions, "Ready")
        needs: list[Link] = []
        if source.data_source:
            needs.append(await self.data_source(source.data_source.key(key.namespace)))
        elif named := named_by(source, key.namespace):
            needs.append(await self._clone_source(named))
        if cron := data_source.labels.get(names.CRON_LABEL):
            needs.append(await self.cron(Key(key.namespace, cron), optional=bool(needs)))
        if ready and ready.holds:
            return link_to(DataSource, key, "Ready", needs=needs)
        return link_to(
            DataSource, key, "not ready", problem=ready.message if ready else diagnosis.NOT_REPORTED, needs=needs
        )

    @_step(DataImportCron)
    async def cron(self, key: Key, /, *, optional: bool = False) -> Link:
        if not (cron := await self._client.get(DataImportCron, key)):
            return link_to(DataImportCron, key, _ABSENT, problem="" if optional else "Create it again.")
        source, error = cron.spec.template.spec.source, cron.annotations.get(names.POLL_ERROR, "")
        needs: list[Link] = []
        if source and source.registry and (stream := source.registry.image_stream):
            needs.append(link_to(ImageStream, Key(key.namespace, stream), problem=error))
        elif source and (annotations := import_source.import_annotations(source)):
            origin = await self._import_source(key.namespace, annotations)
            poller = Key(key.namespace, object_names.poller_pod(cron.name, cron.metadata.uid))
            pod = await self._pod(poller, problem=error, needs=[origin])
            # Between polls there is no pod, and an error is the source's last answer.
            needs.append(replace(origin, problem=error) if pod.state == _ABSENT else pod)
        elif named := named_by(source, key.namespace):
            needs.append(await self._clone_source(named))
        fresh, last = find_condition(cron.status.conditions, "UpToDate"), cron.status.last_imported_pvc
        current = cron.status.current_imports[0].data_volume_name if cron.status.current_imports else ""
        if current and not (last and last.name == current):
            needs.append(await self.volume(Key(key.namespace, current)))
        polls = (("last poll", names.LAST_POLL), ("next poll", names.NEXT_POLL))
        times = (
            f"{what} {cron.annotations[annotation]}" for what, annotation in polls if annotation in cron.annotations
        )
        states = (fresh.reason if fresh else "", f"last import {last.name}" if last else "", *times)
        return link_to(DataImportCron, key, *states, problem=diagnosis.of_cron(cron), needs=needs)
