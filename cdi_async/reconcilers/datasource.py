"""Keeps each DataSource's Ready condition true to the claim, snapshot or DataSource that it names."""

from collections.abc import Iterable
from datetime import datetime
from functools import partial
from typing import NamedTuple

from cdi_async.api.common import Reference, with_observed_generation
from cdi_async.api.conditions import set_condition
from cdi_async.api.datasource import DataSource, DataSourceSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim, VolumeSnapshot
from cdi_async.clone.request import is_driver_clone
from cdi_async.runtime import Cache, Context, Controller, Index, Json, Key, Resource, Source, Watch, metadata_patch, via
from cdi_async.storage.labels import inheritable
from cdi_async.storage.requests import has_failed, is_filled, populator_request, requests
from cdi_async.transfer.settings import Settings

_NO_SOURCE = DataSourceSource()


class Readiness(NamedTuple):
    reason: str
    message: str
    source: DataSourceSource = _NO_SOURCE  # Set only when ready.
    labels: dict[str, str] | None = None


def _ready(source: DataSourceSource, *holders: Resource | None) -> Readiness:
    labels = {key: value for holder in holders if holder for key, value in inheritable(holder.labels).items()}
    return Readiness("Ready", "DataSource is ready to be consumed", source, labels)


def readiness_of(data_source: DataSource, cache: Cache) -> Readiness:
    source, namespace = data_source.spec.source, data_source.namespace
    if source.data_source:
        key = source.data_source.key(namespace)
        if key.namespace != namespace:
            return Readiness("CrossNamespaceReference", "DataSource cannot reference a DataSource in another namespace")
        if key == data_source.key:
            return Readiness("SelfReference", "DataSource cannot self-reference")
        if not (target := cache.get(DataSource, key)):
            return Readiness("NotFound", f'DataSource.cdi.kubevirt.io "{key.name}" not found')
        source = target.spec.source
        if source.data_source:
            return Readiness("MaxReferenceDepthReached", "DataSource reference chain exceeds maximum depth of 1")
    if source.pvc:
        key = source.pvc.key(namespace)
        return _claim_readiness(source, cache.get(DataVolume, key), cache.get(Claim, key))
    if source.snapshot:
        return _snapshot_readiness(source, cache.get(VolumeSnapshot, source.snapshot.key(namespace)))
    return Readiness("NoSource", "No source PVC set")


def _claim_readiness(source: DataSourceSource, volume: DataVolume | None, claim: Claim | None) -> Readiness:
    """The DataVolume's phase decides, if there is one. A claim that requests no transfer only has to exist."""
    if volume and volume.status.phase != "Succeeded":
        return Readiness(volume.status.phase, f"Import DataVolume phase {volume.status.phase}")
    if not claim and (not volume or volume.status.claim_name):  # A DataVolume takes a moment to notice the loss.
        return Readiness("NotFound", "PVC not found")
    for each in (claim, volume):
        if each and each.terminating:
            return _being_deleted(each)
    if claim and not (volume and volume.controls(claim)) and (unfinished := _unfinished(claim)):
        return unfinished
    return _ready(source, volume, claim)


def _unfinished(claim: Claim) -> Readiness | None:
    """Why the data that a claim asks for is not there, with the phase that a DataVolume would have as the reason."""
    if not claim.bound and (claim.spec.data_source or claim.spec.data_source_ref):
        return Readiness("Pending", "PVC is not filled from its data source yet")
    if not (claim.annotations or claim.spec.data_source_ref) or is_filled(claim):
        return None
    if not (
        work := "Clone" if is_driver_clone(claim) else populator_request(claim) or min(requests(claim), default="")
    ):
        return None
    if has_failed(claim):
        return Readiness("Failed", f"The PVC's {work.lower()} has failed")
    return Readiness("Pending", f"The PVC's {work.lower()} is not finished")


def _being_deleted(item: Resource) -> Readiness:
    return Readiness("ErrResourceMarkedForDeletion", f"{item.kind.name} is being deleted")


def _snapshot_readiness(source: DataSourceSource, snapshot: VolumeSnapshot | None) -> Readiness:
    if not snapshot:
        return Readiness("NotFound", "Snapshot not found")
    if snapshot.terminating:
        return _being_deleted(snapshot)
    if not snapshot.status.ready_to_use:
        return Readiness("SnapshotNotReady", "Snapshot phase is not ready")
    return _ready(source, snapshot)


def changes(data_source: DataSource, readiness: Readiness, now: datetime) -> Json:
    """The one patch for labels and status; empty if they are right."""
    patch = metadata_patch(data_source, labels=readiness.labels) if readiness.labels else {}
    status, source = data_source.status, readiness.source
    ready, moved = source is not _NO_SOURCE, source != status.source
    conditions = set_condition(
        status.conditions, "Ready", ready, readiness.reason, readiness.message, now=now, transition=moved
    )
    changed: Json = {}
    if conditions is not status.conditions:
        # Every member is named, so that null removes a stale one and `{}` remains.
        members = {"pvc": source.pvc, "snapshot": source.snapshot, "dataSource": None}
        changed = {"source": members, "conditions": conditions}
    if changed := with_observed_generation(data_source, status.observed_generation, changed):
        patch["status"] = changed
    return patch


async def reconcile(context: Context, key: Key) -> None:
    if not (data_source := context.cache.get(DataSource, key)):
        return
    readiness = readiness_of(data_source, context.cache)
    if patch := changes(data_source, readiness, context.now()):
        await context.client.patch(data_source, patch)
        context.log.debug(readiness.message, extra={"object": str(key), "reason": readiness.reason})


def _named(reference: Reference | None, by: DataSource) -> tuple[Key, ...]:
    return (reference.key(by.namespace),) if reference else ()


by_claim = Index(DataSource, lambda it: _named(it.spec.source.pvc, it))
by_snapshot = Index(DataSource, lambda it: _named(it.spec.source.snapshot, it))
by_reference = Index(DataSource, lambda it: _named(it.spec.source.data_source, it))


def _users(index: Index[DataSource], cache: Cache, changed: Resource) -> Iterable[Key]:
    for key in cache.lookup(index, changed.key):
        yield key
        yield from cache.lookup(by_reference, key)


def _common(item: Resource) -> tuple[object, ...]:
    """The fields that affect readiness for every kind of source."""
    return item.terminating, item.metadata.owner_references, inheritable(item.labels)


def controller(_: Settings) -> Controller:
    claim_users, snapshot_users = partial(_users, by_claim), partial(_users, by_snapshot)
    return Controller(
        DataSource,
        reconcile,
        watches=(
            Watch(DataSource, via(by_reference), on=lambda it: it.spec.source),
            Watch(Claim, claim_users, on=lambda it: (_unfinished(it), *_common(it))),
            # A DataVolume has the same name as its claim.
            Watch(DataVolume, claim_users, on=lambda it: (it.status.phase, it.status.claim_name, *_common(it))),
            Watch(
                Source(VolumeSnapshot, optional=True),
                snapshot_users,
                on=lambda it: (it.status.ready_to_use, *_common(it)),
            ),
        ),
    )
