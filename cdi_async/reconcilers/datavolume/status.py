"""A DataVolume's status, from its claim alone."""

from dataclasses import dataclass
from datetime import datetime

from msgspec.structs import replace

from cdi_async.api import names
from cdi_async.api.conditions import Reason, set_condition
from cdi_async.api.datavolume import DataVolume, DataVolumeStatus
from cdi_async.api.storage import Claim, StorageClass
from cdi_async.clone.request import is_driver_clone
from cdi_async.reconcilers.datavolume.claim import UNSUPPORTED
from cdi_async.reconcilers.datavolume.hold import HoldError
from cdi_async.reconcilers.datavolume.ownership import holds_data
from cdi_async.reconcilers.datavolume.resize import RESIZED
from cdi_async.storage.claim_state import condition_of, running_reason, waits_for_binding
from cdi_async.storage.config import Config
from cdi_async.storage.requests import Request, count, has_failed, is_filled, is_true, pod_phase, requests
from cdi_async.transfer.pod_status import RUNNING


@dataclass(frozen=True, kw_only=True)
class Observed:
    """A DataVolume's own claim, and what bears on it."""

    claim: Claim
    config: Config
    storage_class: StorageClass | None = None
    news: str = ""  # The latest Event about an unbound claim.
    not_grown: Reason | None = None
    obstacle: Reason | None = None  # To a step of a clone that no worker of the claim's takes.


def work_of(claim: Claim) -> Request | None:
    return Request.CLONE if is_driver_clone(claim) else min(requests(claim), default=None)


def held(volume: DataVolume, hold: HoldError, now: datetime) -> DataVolumeStatus:
    """The status of a DataVolume that has no claim of its own."""
    status = replace(volume.status, phase=hold.phase, progress="N/A", claim_name="")
    why = _with_remedy(hold.why)
    return _with_conditions(status, why, why if why.reason == UNSUPPORTED else Reason(), None, now)


def following(volume: DataVolume, seen: Observed, now: datetime) -> DataVolumeStatus:
    claim, old = seen.claim, volume.status
    phase, running = _phase(volume, seen), _with_remedy(seen.obstacle or _running(claim))
    if phase == "Succeeded" and running.reason != "Completed":
        running = Reason()
    if phase == "PVCBound" and not work_of(claim) and names.STATIC_VOLUMES not in claim.annotations:
        remedy = "Delete the PVC, and it is made anew."
        running = Reason(
            "ErrRequestRemoved", f"The annotations that get PVC {claim.name} filled were removed. {remedy}"
        )
    if claim.terminating and phase != "Succeeded":
        remedy = "It is made anew once no pod uses it and its finalizers have gone."
        running = Reason("ErrResourceMarkedForDeletion", f'Resource "{claim.name}" marked for deletion. {remedy}')
    progress = old.progress or "N/A"
    if phase == "Succeeded" and is_filled(claim) and work_of(claim) is not Request.UPLOAD:
        progress = "100.0%"
    restarts = max(old.restart_count, min(count(claim.annotations.get(names.POD_RESTARTS)), 2**31 - 1))
    status = replace(old, phase=phase, progress=progress, claim_name=claim.name, restart_count=restarts)
    return _with_conditions(status, _bound(seen, phase), running, seen.not_grown, now)


def _phase(volume: DataVolume, seen: Observed) -> str:
    claim, work = seen.claim, work_of(seen.claim)
    if claim.status.phase == "Lost":
        return "Failed"
    if holds_data(volume, claim):
        return "Succeeded"
    if has_failed(claim):
        return "Failed"
    if not claim.bound:
        # With no worker of ours to come, only a consumer binds the claim, whatever the gate says.
        left_alone = waits_for_binding(claim, seen.config) or not work
        waits = seen.storage_class and seen.storage_class.waits_for_consumer and left_alone
        if waits:
            return "WaitForFirstConsumer"
        if not is_driver_clone(claim):
            return "Pending"
        by_claim = claim.spec.data_source and claim.spec.data_source.kind == Claim.kind.name
        return "CSICloneInProgress" if by_claim else "CloneFromSnapshotSourceInProgress"
    if is_driver_clone(claim):
        return "PrepClaimInProgress"
    running = pod_phase(claim) == "Running" and (work is not Request.CLONE or _running(claim) == RUNNING)
    if work is Request.UPLOAD:
        return "UploadReady" if running and is_true(claim.annotations.get(names.POD_READY)) else "UploadScheduled"
    if work:  # Its worker is a moment away, so PVCBound would be a write that nobody sees.
        return f"{work}InProgress" if running else f"{work}Scheduled"
    return "PVCBound"


def _running(claim: Claim) -> Reason:
    why = running_reason(claim)
    if why == RUNNING and names.CLONE_REQUEST in claim.annotations:  # A copy runs only when both of its pods do.
        return condition_of(claim, names.SOURCE_RUNNING_CONDITION)
    return why


def _with_remedy(why: Reason) -> Reason:
    if why.reason.endswith("InUse") and why.message:
        return why._replace(message=f"{why.message}. The work starts by itself when that pod ends.")
    if why.reason == "ImagePullFailed":
        remedy = "Check the image's name, and that the node may pull it (config.imagePullSecrets in the CDI resource)."
        return why._replace(message=f"{why.message}. {remedy}")
    return why


def _bound(seen: Observed, phase: str) -> Reason:
    claim = seen.claim
    if claim.status.phase == "Lost":
        return Reason("ClaimLost", "Claim Lost")
    if claim.bound:
        scratch = condition_of(claim, names.BOUND_CONDITION)
        in_the_way = phase != "Succeeded" and scratch.reason not in ("", "Pending")
        return scratch if in_the_way else Reason("Bound", f"PVC {claim.name} Bound")
    cause = _why_unbound(seen, phase)
    return Reason("Pending", f"target PVC {claim.name} Pending and {cause}" if cause else f"PVC {claim.name} Pending")


def _why_unbound(seen: Observed, phase: str) -> str:
    class_name = seen.claim.spec.storage_class_name
    if phase == "WaitForFirstConsumer" and "first consumer" in (seen.news or "first consumer"):
        # The annotation binds a claim by starting our worker, so without one it does nothing.
        sooner = f", or bind it now with the annotation {names.BIND_IMMEDIATELY}=true" if work_of(seen.claim) else ""
        return f"waiting for a first consumer. Start the virtual machine that uses it{sooner}."
    if class_name is None:
        return "there is no default StorageClass. Mark one as the default, or provide a matching PersistentVolume."
    if class_name and not seen.storage_class:
        return f"StorageClass {class_name} does not exist. Create it, or provide a PersistentVolume of that class."
    if seen.news:
        return seen.news
    if not seen.storage_class or seen.storage_class.provisioner == "kubernetes.io/no-provisioner":
        return "no provisioner serves it. It binds when there is a matching PersistentVolume."
    return ""


def _with_conditions(
    status: DataVolumeStatus, bound: Reason, running: Reason, not_grown: Reason | None, now: datetime
) -> DataVolumeStatus:
    is_running, done = running == RUNNING, status.phase == "Succeeded"
    conditions = set_condition(status.conditions, "Bound", bound.reason == "Bound", *bound, now=now)
    conditions = set_condition(conditions, "Ready", done, "TransferRunning" if is_running else "", now=now)
    conditions = set_condition(conditions, "Running", is_running, *running, now=now)
    if not_grown:
        return replace(status, conditions=set_condition(conditions, RESIZED, False, *not_grown, now=now))
    return replace(status, conditions=tuple(each for each in conditions if each.type != RESIZED))
