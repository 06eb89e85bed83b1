"""A DataVolume's status, from its claim alone."""

from dataclasses import dataclass
from datetime import datetime

from msgspec.structs import replace

from cdi_async.api import names
from cdi_async.api.conditions import Reason, set_condition
from cdi_async.api.datavolume import DataVolume, DataVolumeStatus
from cdi_async.api.storage import Claim, StorageClass
from cdi_async.clone.request import is_driver_clone
from cdi_async.reconcilers.datavolume.claim import NO_CLAIM, UNSUPPORTED
from cdi_async.reconcilers.datavolume.ownership import holds_data, is_restored
from cdi_async.reconcilers.datavolume.resize import RESIZED
from cdi_async.storage import stages
from cdi_async.storage.claim_state import condition_of, running_reason, waits_for_binding
from cdi_async.storage.config import Config
from cdi_async.storage.data_volume_request import source_changed, was_made_for
from cdi_async.storage.prime import BEING_FILLED, waits_for_node
from cdi_async.storage.requests import (
    Request,
    count,
    has_failed,
    is_filled,
    is_true,
    pod_phase,
    populator_request,
    requests,
)
from cdi_async.transfer.blockers import BlockedError
from cdi_async.transfer.pod_status import RUNNING
from cdi_async.transfer.vddk import AWAITING_IMAGE

_CLONE_PHASES = {
    "Snapshot": "SnapshotForSmartCloneInProgress",
    "SnapshotClone": "CloneFromSnapshotSourceInProgress",
    "CSIClone": "CSICloneInProgress",
    "HostClone": "CloneInProgress",
    "PrepClaim": "PrepClaimInProgress",
    "Rebind": "RebindInProgress",
}
_NO_OBSTACLE = ("", "Bound", "Completed", "TransferRunning", RUNNING.name)


@dataclass(frozen=True, kw_only=True)
class Observed:
    """A DataVolume's own claim, and what bears on it."""

    claim: Claim
    config: Config
    storage_class: StorageClass | None = None
    has_driver: bool = False  # Whether that class has a CSIDriver.
    event_message: str = ""  # The latest Event about an unbound claim.
    not_grown: Reason | None = None
    obstacle: Reason | None = None  # What blocks the CSI driver's part of a clone.


def work_of(claim: Claim) -> Request | None:
    return Request.CLONE if is_driver_clone(claim) else populator_request(claim) or min(requests(claim), default=None)


def while_blocked(volume: DataVolume, blocked: BlockedError, now: datetime) -> DataVolumeStatus:
    """The status of a DataVolume that has no claim of its own."""
    phase, generation = "Pending" if blocked.phase is None else blocked.phase, volume.metadata.generation
    status = replace(volume.status, phase=phase, progress="N/A", claim_name="", observed_generation=generation)
    reason = _with_remedy(blocked.reason)
    ready = Reason() if reason.name == NO_CLAIM.name else reason
    return _with_conditions(status, reason, ready, reason if reason.name == UNSUPPORTED else Reason(), None, now)


def from_claim(volume: DataVolume, observed: Observed, now: datetime) -> DataVolumeStatus:
    claim, old = observed.claim, volume.status
    phase, running = _phase(volume, observed), _with_remedy(observed.obstacle or _running(claim))
    if phase == "Succeeded" and running.name != "Completed":
        running = Reason("Completed", "Clone Complete") if is_driver_clone(claim) and is_filled(claim) else Reason()
    if phase == "PVCBound" and not work_of(claim) and names.STATIC_VOLUMES not in claim.annotations:
        remedy = "Delete the PVC, and it is made anew."
        running = Reason(
            "ErrRequestRemoved", f"The annotations that get PVC {claim.name} filled were removed. {remedy}"
        )
    if _has_earlier_source(volume, claim):
        running = _changed_too_late(claim) if is_filled(claim) else Reason()
    if claim.terminating and phase != "Succeeded":
        remedy = "It is made anew once no pod uses it and its finalizers have gone."
        running = Reason("ErrResourceMarkedForDeletion", f'Resource "{claim.name}" marked for deletion. {remedy}')
    progress = "N/A" if phase in ("ImportScheduled", "Paused") else old.progress or "N/A"
    if phase == "Succeeded" and is_filled(claim) and work_of(claim) is not Request.UPLOAD:
        progress = "100.0%"
    restarts = max(old.restart_count, min(count(claim.annotations.get(names.POD_RESTARTS)), 2**31 - 1))
    status = replace(old, phase=phase, progress=progress, claim_name=claim.name, restart_count=restarts)
    status = replace(status, observed_generation=volume.metadata.generation)
    ready = stages.PAUSED if phase == "Paused" else Reason("TransferRunning") if running == RUNNING else Reason()
    bound = running if running.name == AWAITING_IMAGE else _bound(observed, phase)  # Forklift shows it from there.
    return _with_conditions(status, bound, ready, running, observed.not_grown, now)


def _has_earlier_source(volume: DataVolume, claim: Claim) -> bool:
    return was_made_for(volume, claim) and not is_restored(volume, claim) and source_changed(volume, claim)


def _changed_too_late(claim: Claim) -> Reason:
    return Reason(
        "SourceChangedTooLate",
        f"The source was changed just as PVC {claim.name} was filled from the earlier one, and a filled PVC is never "
        "overwritten. Delete the PVC to import from the new source, or change the source back to keep the disk.",
    )


def _phase(volume: DataVolume, observed: Observed) -> str:
    claim, work = observed.claim, work_of(observed.claim)
    if claim.status.phase == "Lost":
        return "Failed"
    if _has_earlier_source(volume, claim):
        return "Failed" if is_filled(claim) else "ImportScheduled"
    if holds_data(volume, claim):
        return "Succeeded"
    if has_failed(claim):
        return "Failed"
    # Forklift marks the first stage as copied before its own populator has filled, and so bound, the claim.
    if stages.is_paused(claim) and (claim.bound or populator_request(claim)):
        return "Paused"
    if populator_request(claim):
        return _populator_phase(volume, observed)
    if not claim.bound:
        # With no worker of ours to come, only a consumer binds the claim, whatever the gate says.
        left_alone = waits_for_binding(claim, observed.config) or not work
        waits = observed.storage_class and observed.storage_class.waits_for_consumer and left_alone
        if waits:
            # A CSI volume with a data source is bound only when it is filled, so a virtual machine may wait for it.
            populated = observed.has_driver and not work and (claim.spec.data_source or claim.spec.data_source_ref)
            return "PendingPopulation" if populated else "WaitForFirstConsumer"
        if not is_driver_clone(claim):
            return "Pending"
        by_claim = claim.spec.data_source and claim.spec.data_source.kind == Claim.kind.name
        return "CSICloneInProgress" if by_claim else "CloneFromSnapshotSourceInProgress"
    if is_driver_clone(claim):
        return "PrepClaimInProgress"
    return _worker_phase(claim)


def _populator_phase(volume: DataVolume, observed: Observed) -> str:
    claim, old = observed.claim, volume.status.phase
    if claim.spec.volume_name not in ("", claim.annotations.get(names.POPULATED_VOLUME)):
        return "Pending"  # It got a volume that was not filled.
    if waits_for_node(claim, observed.storage_class):
        return "PendingPopulation"
    if populator_request(claim) is Request.CLONE:
        return _CLONE_PHASES.get(claim.annotations.get(names.CLONE_PHASE, ""), "CloneScheduled")
    if names.PRIME_NAME not in claim.annotations or condition_of(claim, names.BOUND_CONDITION).name == "Pending":
        return "PendingPopulation" if old == "PendingPopulation" else "Pending"
    return old if names.POPULATED_VOLUME in claim.annotations and old == "UploadReady" else _worker_phase(claim)


def _worker_phase(claim: Claim) -> str:
    work = work_of(claim)
    running = pod_phase(claim) == "Running" and (work is not Request.CLONE or _running(claim) == RUNNING)
    if work is Request.UPLOAD:
        return "UploadReady" if running and is_true(claim.annotations.get(names.POD_READY)) else "UploadScheduled"
    if work:  # Its worker is a moment away, so PVCBound would be a write that nobody sees.
        return f"{work}InProgress" if running else f"{work}Scheduled"
    return "PVCBound"


def _running(claim: Claim) -> Reason:
    reason = running_reason(claim)
    if reason == RUNNING and names.CLONE_REQUEST in claim.annotations:  # A copy runs only when both of its pods do.
        return condition_of(claim, names.SOURCE_RUNNING_CONDITION)
    return reason


def _with_remedy(reason: Reason) -> Reason:
    if reason.name.endswith("InUse") and reason.message:
        return reason._replace(message=f"{reason.message}. The work starts by itself when that pod ends.")
    return reason


def _bound(observed: Observed, phase: str) -> Reason:
    claim = observed.claim
    if claim.status.phase == "Lost":
        return Reason("ClaimLost", "Claim Lost")
    if claim.bound:
        scratch = condition_of(claim, names.BOUND_CONDITION)
        scratch_blocks = phase != "Succeeded" and scratch.name not in ("", "Pending")
        return scratch if scratch_blocks else Reason("Bound", f"PVC {claim.name} Bound")
    cause = _unbound_cause(observed, phase)
    return Reason("Pending", f"target PVC {claim.name} Pending and {cause}" if cause else f"PVC {claim.name} Pending")


def _unbound_cause(observed: Observed, phase: str) -> str:
    class_name = observed.claim.spec.storage_class_name
    populated = populator_request(observed.claim)
    if populated and not waits_for_node(observed.claim, observed.storage_class):
        prime = observed.claim.annotations.get(names.PRIME_NAME)
        usual = f"[{prime}] {BEING_FILLED}" if prime else ""
        return condition_of(observed.claim, names.BOUND_CONDITION).message or usual
    waits = phase in ("WaitForFirstConsumer", "PendingPopulation")
    if populated or (waits and "first consumer" in (observed.event_message or "first consumer")):
        # The annotation binds a claim by starting our worker, so without one it does nothing.
        sooner = (
            f", or bind it now with the annotation {names.BIND_IMMEDIATELY}=true" if work_of(observed.claim) else ""
        )
        return f"waiting for a first consumer. Start the virtual machine that uses it{sooner}."
    if class_name is None:
        return "there is no default StorageClass. Mark one as the default, or provide a matching PersistentVolume."
    if class_name and not observed.storage_class:
        return f"StorageClass {class_name} does not exist. Create it, or provide a PersistentVolume of that class."
    if observed.event_message:
        return observed.event_message
    if not observed.storage_class or observed.storage_class.provisioner == "kubernetes.io/no-provisioner":
        return "no provisioner serves it. It binds when there is a matching PersistentVolume."
    return ""


def _with_conditions(
    status: DataVolumeStatus, bound: Reason, ready: Reason, running: Reason, not_grown: Reason | None, now: datetime
) -> DataVolumeStatus:
    is_running, done = running == RUNNING, status.phase == "Succeeded"
    causes = (not_grown or Reason(),) if done else (running, ready) if is_running else (running, ready, bound)
    status = replace(status, reason=next((each.name for each in causes if each.name not in _NO_OBSTACLE), ""))
    conditions = set_condition(status.conditions, "Bound", bound.name == "Bound", *bound, now=now)
    conditions = set_condition(conditions, "Ready", done, *ready, now=now)
    conditions = set_condition(conditions, "Running", is_running, *running, now=now)
    if not_grown:
        return replace(status, conditions=set_condition(conditions, RESIZED, False, *not_grown, now=now))
    return replace(status, conditions=tuple(each for each in conditions if each.type != RESIZED))
