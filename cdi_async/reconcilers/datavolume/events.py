"""The Events to record when a DataVolume's status changes."""

from collections.abc import Iterator
from typing import NamedTuple

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.datavolume import DataVolumeStatus
from cdi_async.api.storage import Claim
from cdi_async.clone.request import parse
from cdi_async.reconcilers.datavolume.resize import RESIZED
from cdi_async.reconcilers.datavolume.status import work_of
from cdi_async.runtime import find_condition
from cdi_async.storage.requests import Request, is_filled, pod_phase
from cdi_async.storage.stages import PAUSED
from cdi_async.transfer.blockers import BlockedError
from cdi_async.transfer.pod_status import is_trouble

_ON_ENTRY = {
    "ImportScheduled": "Import into {claim} scheduled",
    "ImportInProgress": "Import into {claim} in progress",
    "Paused": "Multistage import into PVC {claim} is paused",
    "UploadScheduled": "Upload into {claim} scheduled",
    "UploadReady": "Upload into {claim} ready",
    "CloneScheduled": "Cloning from {source} into {key} scheduled",
    "CloneInProgress": "Cloning from {source} into {key} in progress",
    "CSICloneInProgress": "CSI Volume clone in progress (for pvc {source})",
    "CloneFromSnapshotSourceInProgress": "Creating PVC from snapshot source is in progress (for {kind} {source})",
    "RebindInProgress": "Rebinding PersistentVolumeClaim for DataVolume {key}",
    "SnapshotForSmartCloneInProgress": "Creating snapshot for smart-clone is in progress (for pvc {source})",
    "PrepClaimInProgress": "Prepping PersistentVolumeClaim for DataVolume {key}",
}
_ON_SUCCESS = {
    Request.IMPORT: "Successfully imported into PVC {claim}",
    Request.UPLOAD: "Successfully uploaded into {claim}",
    Request.CLONE: "Successfully cloned from {source} into {key}",
}


class PendingEvent(NamedTuple):
    reason: Reason
    warning: bool = False


def _changed(old: DataVolumeStatus, new: DataVolumeStatus, condition: str) -> Reason | None:
    before, after = (find_condition(status.conditions, condition) for status in (old, new))
    if not after or (before and (before.reason, before.message) == (after.reason, after.message)):
        return None
    return Reason(after.reason, after.message)


def on_blocked(old: DataVolumeStatus, new: DataVolumeStatus, blocked: BlockedError) -> Iterator[PendingEvent]:
    if _changed(old, new, "Bound"):
        yield PendingEvent(blocked.reason, warning=not blocked.routine)


def on_progress(old: DataVolumeStatus, new: DataVolumeStatus, claim: Claim) -> Iterator[PendingEvent]:
    work = work_of(claim)
    source = parse(claim.annotations.get(names.CLONE_SOURCE, ""))
    named = source.key if source else claim.annotations.get(names.CLONE_REQUEST)
    words = {"claim": claim.name, "key": claim.key, "source": named, "kind": source and source.kind}
    if bound := _changed(old, new, "Bound"):
        yield PendingEvent(bound)
    if new.phase != "Succeeded" and (running := _changed(old, new, "Running")) and is_trouble(running):
        yield PendingEvent(running, warning=True)
        if work is Request.UPLOAD and pod_phase(claim) == "Failed":
            yield PendingEvent(Reason("UploadFailed", f"Upload into {claim.name} failed"), warning=True)
    if not_grown := _changed(old, new, RESIZED):
        yield PendingEvent(not_grown, warning=True)
    if new.phase == old.phase:
        return
    if new.phase in _ON_ENTRY:
        name = PAUSED.name if new.phase == "Paused" else new.phase
        yield PendingEvent(Reason(name, _ON_ENTRY[new.phase].format(**words)))
    elif new.phase == "Succeeded" and work and is_filled(claim) and names.EXTERNAL_POPULATION not in claim.annotations:
        yield PendingEvent(Reason(f"{work}Succeeded", _ON_SUCCESS[work].format(**words)))
    elif new.phase == "Succeeded" and names.EXTERNAL_POPULATION in claim.annotations:
        yield PendingEvent(Reason("ExternalPopulationSucceeded", f"PVC {claim.name} was populated from its dataSource"))
    elif new.phase == "Failed" and claim.status.phase == "Lost":
        yield PendingEvent(Reason("ErrClaimLost", f"PVC {claim.name} lost"), warning=True)
    elif new.phase == "Failed" and work is Request.IMPORT:
        yield PendingEvent(Reason("ImportFailed", f"Failed to import into PVC {claim.name}"), warning=True)
