"""The volume populators, for claims whose `dataSourceRef` names an import, upload or clone source.

They move no data. They create a prime claim with the ordinary request annotations, mirror its state onto the target
while the ordinary controllers fill it, and then hand its volume to the target.
"""

from collections.abc import Iterable

from cdi_async.api import names
from cdi_async.api.cdi import CDI
from cdi_async.api.cdiconfig import CDIConfig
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
from cdi_async.reconcilers.populator.reconciler import TEMPORARY_OBJECTS, by_relation, reconcile, target_key
from cdi_async.runtime import Cache, Controller, Key, Resource, Source, Watch
from cdi_async.storage.requests import populator_request
from cdi_async.transfer.claim_users import OURS, WORKER_PODS
from cdi_async.transfer.context import with_worker_context
from cdi_async.transfer.settings import Settings


def _served_target(cache: Cache, claim: Claim) -> Iterable[Key]:
    if names.TEMPORARY_FOR in claim.annotations:
        return TEMPORARY_OBJECTS.wakes(cache, claim)
    return (key,) if (key := target_key(claim)) else ()


def _naming(cache: Cache, source: Resource) -> Iterable[Key]:
    return cache.lookup(by_relation, ("source", source.key))


def _unfinished(cache: Cache, _: Resource) -> Iterable[Key]:
    return cache.lookup(by_relation, "unfinished")


def controller(settings: Settings) -> Controller:
    return Controller(
        Claim,
        with_worker_context(reconcile, settings),
        name="populator",
        when=lambda claim: populator_request(claim) is not None,
        watches=(
            Watch(Claim, _served_target),
            *(Watch(Source(kind, optional=True), _naming) for kind in SOURCE_KINDS),
            Watch(StorageClass, _unfinished),
            Watch(WORKER_PODS, TEMPORARY_OBJECTS.wakes),
            Watch(Source(VolumeSnapshot, optional=True), TEMPORARY_OBJECTS.wakes),
            Watch(Source(VolumeSnapshotContent, labels=OURS, optional=True), TEMPORARY_OBJECTS.wakes),
        ),
        reads=(DataVolume, DataSource, StorageProfile, PersistentVolume, CSIDriver, CDIConfig, CDI),
    )
