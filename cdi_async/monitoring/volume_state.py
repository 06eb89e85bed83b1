"""Sorts an unfinished volume into a state and a reason, each from a fixed list."""

from datetime import datetime, timedelta
from enum import StrEnum
from typing import NamedTuple

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim, StorageClass
from cdi_async.runtime import find_condition
from cdi_async.storage.claim_state import condition_of, running_reason
from cdi_async.storage.prime import waits_for_node
from cdi_async.storage.requests import Request, has_failed, populator_request, requests
from cdi_async.transfer.pod_status import QUEUED, RUNNING, is_trouble

OTHER = "Other"
# Tenants can write any reason into a claim's annotations, so only these become label values.
BLOCKING_REASONS = frozenset(
    {
        # The claim.
        *("ClaimDetached", "ClaimLost", "CreatingScratchSpace", "ErrClaimNotValid", "ErrCreatingPVC"),
        *("ErrExceededQuota", "ErrResourceExists", "ErrResourceMarkedForDeletion", "NotFound"),
        *("StorageProfilePending", "UnsupportedSource"),
        # What it asks for.
        *("ErrAlreadyPopulated", "ErrConflictingRequests", "ErrRequestEdited", "ErrRequestRemoved"),
        *("ErrCreatingPVCPrime", "ErrVolumeNotPopulated", "PopulatorSourceNotFound", "SourceChangedTooLate"),
        # The worker.
        *("ChecksumError", "Error", "ErrStartingPod", "Evicted", "FailedMount", "ImagePullFailed", "OOMKilled"),
        *("CloneTargetInUse", "ImportTargetInUse", "UploadTargetInUse", "Unschedulable"),
        # A migration.
        *("AwaitingVDDK", "CertificateNotTrusted", "ChangeTrackingOff", "CheckpointMismatch", "CheckpointNotFound"),
        *("ErrCheckpointNotValid", "LoginRefused", "SourceDiskNotFound", "VDDKFailed"),
        # A clone.
        *("CloneNotAuthorized", "CloneSourceInUse", "CloneValidationFailed", "CloneWithoutSource"),
        *("DataSourceNotFound", "DataSourceNotReady", "ErrCloning", "ErrIncompatiblePVC", "ErrSnapshotFailed"),
        "ErrVolumeNotCloned",
    }
)
START_TIME = timedelta(minutes=5)

_AWAITING_ANOTHER_VOLUME = (QUEUED, "CloneSourceNotReady")
_DRIVER_PHASES = (
    *("SnapshotForSmartCloneInProgress", "CloneFromSnapshotSourceInProgress", "CSICloneInProgress"),  # A DataVolume's.
    *("Snapshot", "SnapshotClone", "CSIClone"),  # A claim's.
)


class State(StrEnum):
    RUNNING = "running"
    WAITING = "waiting"  # By design, however long it takes.
    BLOCKED = "blocked"
    FAILED = "failed"


class Standing(NamedTuple):
    state: State
    reason: str = ""


class _Observed(NamedTuple):
    """What DataVolumes and claims have in common."""

    phase: str
    bound: Reason
    running: Reason
    awaits_consumer: bool
    since: str


def of_data_volume(volume: DataVolume, now: datetime) -> Standing:
    bound, running = (find_condition(volume.status.conditions, each) for each in ("Bound", "Running"))
    observed = _Observed(
        phase=volume.status.phase,
        bound=Reason(bound.reason, bound.message) if bound and not bound.holds else Reason(),
        running=Reason(running.reason, running.message) if running else Reason(),
        # The phase stays WaitForFirstConsumer while a provisioner fails to serve that consumer.
        awaits_consumer=bool(bound and "first consumer" in bound.message),
        since=(running and running.last_heartbeat_time) or volume.metadata.creation_timestamp,
    )
    return _standing(observed, now)


def of_claim(claim: Claim, storage_class: StorageClass | None, now: datetime) -> Standing:
    """For a claim that asks for a transfer without a DataVolume."""
    running, source = running_reason(claim), condition_of(claim, names.SOURCE_RUNNING_CONDITION)
    phase = claim.annotations.get(names.CLONE_PHASE, "")
    if has_failed(claim):
        phase = "Failed"
    elif running == RUNNING and Request.UPLOAD in (populator_request(claim), *requests(claim)):
        phase = "UploadReady"
    observed = _Observed(
        phase=phase,
        bound=condition_of(claim, names.BOUND_CONDITION),
        running=source if running == RUNNING and source.message else running,
        awaits_consumer=not claim.bound and waits_for_node(claim, storage_class),
        since=claim.metadata.creation_timestamp,
    )
    return _standing(observed, now)


def _standing(observed: _Observed, now: datetime) -> Standing:
    phase, bound, running, awaits_consumer, since = observed
    # Every claim is Pending for a while, so that alone is no trouble.
    causes = (each for each in (running, bound) if each.name == QUEUED or (is_trouble(each) and each.name != "Pending"))
    cause = next((each.name for each in causes), None)
    known = cause if cause in BLOCKING_REASONS else OTHER
    if phase == "Failed":
        return Standing(State.FAILED, known)
    if phase in ("UploadReady", "Paused"):
        return Standing(State.WAITING, phase)
    if cause in _AWAITING_ANOTHER_VOLUME:
        return Standing(State.WAITING, cause)
    if cause is not None:
        return Standing(State.RUNNING) if cause.endswith("InProgress") else Standing(State.BLOCKED, known)
    if running == RUNNING or phase in _DRIVER_PHASES:
        return Standing(State.RUNNING)
    if awaits_consumer:
        return Standing(State.WAITING, "WaitForFirstConsumer")
    if now - datetime.fromisoformat(since) < START_TIME:
        return Standing(State.WAITING, "Starting")
    return Standing(State.BLOCKED, "Pending" if bound.name == "Pending" else "NotStarted")
