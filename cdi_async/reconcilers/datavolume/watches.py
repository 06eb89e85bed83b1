"""The watches that wake a DataVolume when its clone's source or temporary objects change."""

from collections.abc import Iterable
from typing import Any

from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.datasource import DataSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim, VolumeSnapshot, VolumeSnapshotContent
from cdi_async.clone.request import data_source_of, request_of
from cdi_async.clone.temporary_objects import TemporaryObjects
from cdi_async.runtime import Cache, Index, Key, Source, Watch, via
from cdi_async.transfer.claim_users import OURS, WORKER_PODS, claims_of

TEMPORARY_OBJECTS = TemporaryObjects(DataVolume, Pod, Claim, VolumeSnapshot, VolumeSnapshotContent)


def _awaited(volume: DataVolume) -> list[Key]:
    """The keys of the source and DataSource. Kinds are ignored: a name clash costs one needless reconcile."""
    if volume.status.phase == "Succeeded":
        return []
    source = request_of(volume).source
    return [key for key in (source and source.key, data_source_of(volume)) if key]


_by_awaited = Index(DataVolume, _awaited)


def _cloning_from_mounted(cache: Cache, pod: Pod) -> Iterable[Key]:
    if names.CLONE_RECEIVER in pod.annotations:  # It neither measures nor writes.
        return ()
    return [key for claim in claims_of(pod) for key in cache.lookup(_by_awaited, claim)]


_SNAPSHOTS = Source(VolumeSnapshot, optional=True)

WATCHES: tuple[Watch[Any], ...] = (
    Watch(Claim, via(_by_awaited)),
    Watch(DataVolume, via(_by_awaited), on=lambda it: it.status.phase),
    Watch(DataSource, via(_by_awaited), on=lambda it: it.status),
    Watch(_SNAPSHOTS, via(_by_awaited)),
    Watch(WORKER_PODS, _cloning_from_mounted, on=lambda it: (it.status.phase, it.status.container_statuses)),
    Watch(WORKER_PODS, TEMPORARY_OBJECTS.wakes),
    Watch(Claim, TEMPORARY_OBJECTS.wakes),
    Watch(_SNAPSHOTS, TEMPORARY_OBJECTS.wakes),
    Watch(Source(VolumeSnapshotContent, labels=OURS, optional=True), TEMPORARY_OBJECTS.wakes),
)
