"""The DataVolume controller: it creates each DataVolume's claim, and reports the claim's state in the status."""

from collections.abc import Iterable

from cdi_async.api import names
from cdi_async.api.cdi import CDI
from cdi_async.api.cdiconfig import CDIConfig
from cdi_async.api.core import Pod
from cdi_async.api.datasource import DataSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.populators import SOURCE_KINDS
from cdi_async.api.storage import (
    Claim,
    CSIDriver,
    PersistentVolume,
    StorageClass,
    VolumeSnapshot,
    VolumeSnapshotContent,
)
from cdi_async.api.storageprofile import StorageProfile
from cdi_async.clone.request import data_source_of, request_of
from cdi_async.reconcilers.datavolume.reconciler import TEMPORARY_OBJECTS, reconcile
from cdi_async.reconcilers.datavolume.resize import RESIZED
from cdi_async.runtime import Cache, Controller, Index, Key, Resource, Source, Watch, via
from cdi_async.transfer.claim_users import OURS, WORKER_PODS, claims_of
from cdi_async.transfer.context import with_worker_context
from cdi_async.transfer.settings import Settings


def _needs(volume: DataVolume) -> Iterable[str]:
    """What a DataVolume may be waiting for."""
    if not volume.status.claim_name:
        yield "volumes"
    if volume.status.phase != "Succeeded" or any(each.type == RESIZED for each in volume.status.conditions):
        yield "settings"


_by_need = Index(DataVolume, _needs)
_by_key = Index(DataVolume, lambda volume: (volume.key,))  # Most claims have no DataVolume, and should wake nothing.


def _unsettled(cache: Cache, _: Resource) -> Iterable[Key]:
    return cache.lookup(_by_need, "settings")


def _without_claim(cache: Cache, volume: PersistentVolume) -> Iterable[Key]:
    return cache.lookup(_by_need, "volumes") if volume.status.phase == "Available" else ()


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


def controller(settings: Settings) -> Controller:
    snapshots = Source(VolumeSnapshot, optional=True)
    return Controller(
        DataVolume,
        with_worker_context(reconcile, settings),
        watches=(
            Watch(Claim, via(_by_key)),
            Watch(StorageClass, _unsettled),
            Watch(StorageProfile, _unsettled),
            Watch(CDIConfig, _unsettled),
            Watch(CDI, _unsettled, on=lambda it: (it.spec, it.annotations)),
            Watch(PersistentVolume, _without_claim),
            Watch(CSIDriver, _unsettled),
            # A clone's source, and its temporary objects.
            Watch(Claim, via(_by_awaited)),
            Watch(DataVolume, via(_by_awaited), on=lambda it: it.status.phase),
            Watch(DataSource, via(_by_awaited), on=lambda it: it.status),
            Watch(snapshots, via(_by_awaited)),
            Watch(WORKER_PODS, _cloning_from_mounted, on=lambda it: (it.status.phase, it.status.container_statuses)),
            Watch(WORKER_PODS, TEMPORARY_OBJECTS.wakes),
            Watch(Claim, TEMPORARY_OBJECTS.wakes),
            Watch(snapshots, TEMPORARY_OBJECTS.wakes),
            *(Watch(Source(kind, optional=True), TEMPORARY_OBJECTS.wakes) for kind in SOURCE_KINDS),
            Watch(Source(VolumeSnapshotContent, labels=OURS, optional=True), TEMPORARY_OBJECTS.wakes),
        ),
    )
