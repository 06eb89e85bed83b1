"""The volume populators, for claims whose `dataSourceRef` names an import, upload or clone source.

They move no data. They create a prime claim with the ordinary request annotations, mirror its state onto the target
while the ordinary controllers fill it, and then hand its volume to the target.
"""

from collections.abc import Hashable, Iterable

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
from cdi_async.reconcilers.populator.primes import target_key
from cdi_async.reconcilers.populator.reconciler import TEMPORARY_OBJECTS, reconcile
from cdi_async.runtime import Cache, Controller, Index, Key, Resource, Source, Watch
from cdi_async.storage.data_volume_request import request_hash
from cdi_async.storage.requests import is_unfinished, populator_request
from cdi_async.transfer.claim_users import OURS, WORKER_PODS
from cdi_async.transfer.context import with_worker_context
from cdi_async.transfer.settings import Settings


def _needs(claim: Claim) -> Iterable[Hashable]:
    """What an unfinished target may be waiting for."""
    source = claim.spec.data_source_ref
    waiting = source and populator_request(claim) and is_unfinished(claim)
    return ("class", Key(claim.namespace, source.name)) if source and waiting else ()


_by_need = Index(Claim, _needs)


def _served_target(cache: Cache, claim: Claim) -> Iterable[Key]:
    return (key,) if (key := target_key(claim)) else TEMPORARY_OBJECTS.wakes(cache, claim)


def _naming(cache: Cache, source: Resource) -> Iterable[Key]:
    return cache.lookup(_by_need, source.key)


def _target_of(cache: Cache, volume: DataVolume) -> Iterable[Key]:
    claim = cache.get(Claim, volume.key)
    return (claim.key,) if claim and populator_request(claim) and is_unfinished(claim) else ()


def _unfinished(cache: Cache, _: Resource) -> Iterable[Key]:
    return cache.lookup(_by_need, "class")


def controller(settings: Settings) -> Controller:
    return Controller(
        Claim,
        with_worker_context(reconcile, settings),
        name="populator",
        when=lambda claim: populator_request(claim) is not None,
        watches=(
            Watch(Claim, _served_target),
            *(Watch(Source(kind, optional=True), _naming) for kind in SOURCE_KINDS),
            Watch(DataVolume, _target_of, on=lambda it: (it.metadata.generation, request_hash(it))),
            Watch(StorageClass, _unfinished),
            Watch(WORKER_PODS, TEMPORARY_OBJECTS.wakes),
            Watch(Source(VolumeSnapshot, optional=True), TEMPORARY_OBJECTS.wakes),
            Watch(Source(VolumeSnapshotContent, labels=OURS, optional=True), TEMPORARY_OBJECTS.wakes),
        ),
        reads=(DataSource, StorageProfile, PersistentVolume, CSIDriver, CDIConfig, CDI),
    )
