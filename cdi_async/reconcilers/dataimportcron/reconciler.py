"""One pass over a DataImportCron: poll, import, move the DataSource, report, and only then collect."""

from dataclasses import replace as replace_fields
from datetime import datetime

from msgspec.structs import replace

from cdi_async.api import names
from cdi_async.api.common import with_observed_generation
from cdi_async.api.conditions import Reason
from cdi_async.api.dataimportcron import DataImportCron, DataImportCronStatus
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim, StorageClass, VolumeSnapshot
from cdi_async.api.storageprofile import StorageProfile
from cdi_async.reconcilers.dataimportcron import edits, garbage_collection, imports, manifests, publishing, status
from cdi_async.reconcilers.dataimportcron.garbage_collection import Collector
from cdi_async.reconcilers.dataimportcron.image_streams import NEEDS_OPENSHIFT
from cdi_async.reconcilers.dataimportcron.imports import Import, Placement, Step
from cdi_async.reconcilers.dataimportcron.poller import Poll, advance, authorize, stop
from cdi_async.reconcilers.dataimportcron.polls import parse_time
from cdi_async.reconcilers.dataimportcron.queue import PollQueue
from cdi_async.reconcilers.dataimportcron.schedule import ScheduleError, next_time
from cdi_async.reconcilers.dataimportcron.usage import surplus
from cdi_async.runtime import Cache, Context, Key, Requeue, UnreadableError, merge_patch
from cdi_async.storage import import_source
from cdi_async.storage.claim_state import Annotations
from cdi_async.storage.rendering import default_class
from cdi_async.transfer import blockers
from cdi_async.transfer.context import WorkerContext
from cdi_async.transfer.event_lookup import look_again

_LONGEST_WAIT = 3600.0  # The wall clock may be set while we sleep.
# A clone that read the DataSource just before it moved has recorded its choice by then.
_RESOLVE_SECONDS = 60


def _placement(cache: Cache, cron: DataImportCron) -> Placement:
    name = cron.spec.template.spec.claim.storage_class_name
    if name is None and (default := default_class(cache.list(StorageClass))):
        name = default.name
    placement = Placement.of(cron, name, cache.get(StorageProfile, Key("", name or "")))
    return placement if cache.serves(VolumeSnapshot) else replace_fields(placement, as_snapshot=False)


def _unsupported(cron: DataImportCron) -> Reason | None:
    if manifests.image_stream(cron):
        return None
    pollable = manifests.source_of(cron).member in ("registry", "http", "s3", "pvc")
    other = "Only registry, http, s3 and pvc sources can be polled."
    message = import_source.unsupported(manifests.claim_annotations(cron)) if pollable else other
    return Reason("UnsupportedSource", message) if message else None


def _bad_schedule(cron: DataImportCron, now: datetime) -> Reason | None:
    try:
        if cron.spec.schedule:
            next_time(cron.spec.schedule, now)
    except ScheduleError as error:
        return Reason("InvalidSchedule", str(error))
    return None


class _Draft:
    """The cron as this pass sees it. Annotations and status are written together, so they never disagree."""

    def __init__(self, context: Context, cron: DataImportCron) -> None:
        self._context, self._stored = context, cron
        self.cron = cron

    def annotate(self, annotations: Annotations) -> None:
        merged = {key: value for key, value in {**self.cron.annotations, **annotations}.items() if value is not None}
        self.cron = replace(self.cron, metadata=replace(self.cron.metadata, annotations=merged))

    def has_unsaved(self, step: Step) -> bool:
        return self.cron.annotations != self._stored.annotations or step.current not in self.cron.status.current_imports

    async def save(self, new: DataImportCronStatus, *warnings: Reason | None) -> None:
        """Patch the cron. Each warning that its conditions did not already show becomes an Event."""
        old = self._stored
        annotations, changes = merge_patch(old.annotations, self.cron.annotations), merge_patch(old.status, new)
        changes = with_observed_generation(old, old.status.observed_generation, changes)
        patch = {"metadata": {"annotations": annotations}} if annotations else {}
        patch |= {"status": changes} if changes else {}
        self._stored = self.cron = await self._context.client.patch(old, patch)
        if annotations.get(names.POLL_ERROR) or annotations.get(names.POLL_FAILURES):
            self._context.events.warning(old, status.POLL_FAILED, self.cron.annotations[names.POLL_ERROR])
        for reason in filter(None, warnings):
            if not any(reason.message in each.message for each in old.status.conditions):
                self._context.events.warning(old, *reason)


async def reconcile(queue: PollQueue, retention: edits.Retention, context: WorkerContext, key: Key) -> Requeue | None:
    cache, collector = context.cache, Collector(context, context.settings.namespace)
    if not (cron := cache.get(DataImportCron, key)) or cron.terminating:
        queue.leave(key)
        if cron:
            return None
        await retention.honour(context, key)
        return await collector.sweep(key)
    draft = _Draft(context, cron)
    draft.annotate(await edits.follow(context, cron))
    cron = draft.cron
    await publishing.relabel(context, cron)
    if invalid := publishing.conflict(cache, cron) or _unsupported(cron):
        queue.leave(key)
        await stop(context, cron)
        await draft.save(status.updated(cron, Step(), context.now(), invalid=invalid), invalid)
        return None
    poll, invalid = Poll({}, _LONGEST_WAIT), _bad_schedule(cron, context.now())
    if cron.spec.schedule and not invalid:
        current = cron.status.current_imports
        volume = cache.get(DataVolume, Key(cron.namespace, current[0].data_volume_name)) if current else None
        poll = await advance(context, queue, cron, volume)
    else:
        await stop(context, cron)
    if not poll.queued:
        queue.leave(key)
    draft.annotate(poll.annotations)
    if draft.cron.annotations.get(names.POLL_ERROR) == NEEDS_OPENSHIFT.message:
        invalid = NEEDS_OPENSHIFT
    soon = await _import_and_publish(context, draft, collector, poll, invalid)
    return Requeue(min(poll.wait, soon.after if soon else _LONGEST_WAIT))


async def _import_and_publish(
    context: Context, draft: _Draft, collector: Collector, poll: Poll, invalid: Reason | None
) -> Requeue | None:
    """Every step after the poll. Returns a Requeue if no watch will trigger the next one."""
    cron, placement = draft.cron, _placement(context.cache, draft.cron)

    def find(name: str) -> Import:
        return Import.cached(context.cache, Key(cron.namespace, name))

    if wanted := imports.desired(cron):
        await publishing.adopt(context, cron, find(wanted.data_volume_name))
    step = imports.plan(cron, find, placement, polled=poll.succeeded)
    draft.annotate({names.CRON_STORAGE_CLASS: imports.class_to_record(cron, step, placement)})

    async def report(blocked: Reason | None = None) -> None:
        pinned = publishing.is_pinned(context.cache, cron)
        new = status.updated(
            draft.cron, step, context.now(), invalid=invalid, blocked=blocked, pinned=pinned, queued=poll.queued
        )
        kept_as = "snapshot" if placement.as_snapshot else "pvc"
        failure = (
            Reason("ImportFailed", status.import_problem(step.import_))
            if step.import_ and step.import_.failing
            else None
        )
        await draft.save(replace(new, source_format=kept_as), invalid, blocked, failure)

    try:
        await publishing.publish(context, cron, step, placement)
        for deletion in step.abandon:
            await garbage_collection.delete(context, deletion, cron)
        if step.create and step.current and step.import_:
            await authorize(context.client, cron)
            if draft.has_unsaved(step):
                await report()  # First, so that a crash leaves no import that the cron does not know of.
            if not await context.client.get(Claim, step.import_.key):
                body = manifests.data_volume(cron, step.current, placement, context.now())
                await blockers.create(context.client, DataVolume, body, "ErrCreatingDataVolume")
        if step.snapshot and step.import_ and step.import_.claim:
            body = manifests.snapshot(cron, step.import_.claim, placement, context.now())
            await blockers.create(context.client, VolumeSnapshot, body, "ErrCreatingSnapshot")
    except blockers.BlockedError as blocked:
        await report(blocked.reason)
        return look_again(cron, context.now())
    await report()
    try:
        return await _collect(collector, draft.cron, step, placement)
    except UnreadableError as error:  # It may be what uses an import. Polls must go on all the same.
        context.log.warning("No import is collected. %s", error, extra={"object": str(cron.key)})
        return None


async def _collect(collector: Collector, cron: DataImportCron, step: Step, placement: Placement) -> Requeue | None:
    if not (step.import_ and step.finished):
        return None
    context = collector.context
    just_moved = (context.now() - parse_time(cron.status.last_import_timestamp)).total_seconds() < _RESOLVE_SECONDS
    deletions = surplus(cron, step.import_, garbage_collection.imports_of(context.cache, cron.key), placement)
    return await collector.collect(deletions, cron, just_moved=publishing.data_source_key(cron) if just_moved else None)
