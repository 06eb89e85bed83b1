"""The DataVolume controller: it creates each DataVolume's claim, and reports the claim's state in the status."""

from collections.abc import Iterable

from cdi_async.api.cdi import CDI
from cdi_async.api.cdiconfig import CDIConfig
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim, CSIDriver, PersistentVolume, StorageClass
from cdi_async.api.storageprofile import StorageProfile
from cdi_async.reconcilers.datavolume import watches
from cdi_async.reconcilers.datavolume.reconciler import reconcile
from cdi_async.reconcilers.datavolume.resize import RESIZED
from cdi_async.runtime import Cache, Controller, Index, Key, Resource, Watch, via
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


def controller(settings: Settings) -> Controller:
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
            *watches.WATCHES,
        ),
    )
