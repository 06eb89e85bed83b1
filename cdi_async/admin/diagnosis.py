"""Finds an object's problem in what the controllers have reported, and the part of the transfer that has it."""

from datetime import UTC, datetime
from enum import Enum, auto
from typing import NamedTuple

from cdi_async.api import names
from cdi_async.api.conditions import Condition, Reason
from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.protocol import sizes
from cdi_async.runtime import UnreadableError, find_condition
from cdi_async.storage import stages
from cdi_async.storage.claim_state import condition_of, is_routinely_pending, running_reason
from cdi_async.storage.requests import is_filled, populator_request
from cdi_async.transfer.pod_status import RUNNING, is_trouble
from cdi_async.transfer.worker_log import Attempt

NOT_INSTALLED = "Install cdi-async, or choose another cluster with --context."
NOT_REPORTED = "No controller has reported on it yet. If that lasts, check that cdi-deployment is running."

_TOO_SMALL = "DataVolume too small"
# A worker's errors share one reason, so only their words tell those about its volume from those about its source.
_ABOUT_THE_VOLUME = (_TOO_SMALL, "Cannot write", "block device", "spool")
_UNDERWAY = ("InProgress", "Queued")
# The remedies for these reasons are worded for plain claims too, and may name a field of the spec.
_ABOUT_THE_SPEC = ("ErrClaimNotValid", "StorageProfilePending", "UnsupportedSource")
_FROZEN = "Only a DataVolume's size and import source can be edited; to change anything else, create it anew."
_CORRECTABLE = "The source can be corrected in the DataVolume, and the import then starts over."


class Part(Enum):
    REQUEST = auto()
    CLAIM = auto()
    SCRATCH = auto()
    WORKER = auto()
    IMPORT_SOURCE = auto()
    CLONE_SOURCE = auto()
    SOURCE_POD = auto()
    POPULATOR_SOURCE = auto()


class Problem(NamedTuple):
    part: Part
    message: str


def _reason(conditions: tuple[Condition, ...], type_: str) -> Reason:
    found = find_condition(conditions, type_)
    return Reason(found.reason, found.message) if found and not found.holds else Reason()


def _part(reason: Reason, otherwise: Part) -> Part:
    name, message = reason
    if message.startswith("Source pod "):
        return Part.SOURCE_POD
    if name.startswith(("CloneSource", "CloneWithoutSource", "DataSource")):
        return Part.CLONE_SOURCE
    if name.endswith("TargetInUse") or name in ("ErrCreatingPVCPrime", "ErrVolumeNotPopulated"):
        return Part.CLAIM
    if name.startswith(("Clone", "Unsupported", "ErrIncompatiblePVC")):
        return Part.REQUEST
    if name == "PopulatorSourceNotFound":
        return Part.POPULATOR_SOURCE
    if name == "CreatingScratchSpace":
        return Part.SCRATCH
    if name == "Error" and any(each in message for each in _ABOUT_THE_VOLUME):
        return Part.CLAIM
    if name in ("Error", "ChecksumError") and not message.startswith("The worker"):
        return Part.IMPORT_SOURCE
    if name == "ImagePullFailed" and "imagePullSecrets" not in message:  # The importer's own pull, not the node's.
        return Part.IMPORT_SOURCE
    return otherwise


def _first(bound: Reason, running: Reason) -> Problem | None:
    # A claim that waits for its consumer is bound once the pod can be placed, and then the pod is the cause.
    pod_first = is_trouble(running) and "unbound immediate" not in running.message and "consumer" in bound.message
    for reason, part in ((Reason() if pod_first else bound, Part.CLAIM), (running, Part.WORKER)):
        if is_trouble(reason) and not reason.name.endswith(_UNDERWAY):
            return Problem(_part(reason, part), reason.message)
    return None


def expansion_refusal(volume: DataVolume) -> str:
    message = _reason(volume.status.conditions, "Resized").message
    if message and volume.status.phase != "Succeeded":
        return f"{message} This one is not filled yet, so it can also be created anew with the larger size."
    return message


def _pending_expansion(claim: Claim | None) -> str:
    if not (claim and 0 < claim.capacity_bytes < claim.spec.requested_bytes):
        return ""
    return (
        f"The size was raised to {sizes.readable(claim.spec.requested_bytes)}, but the volume has yet to grow. "
        f"`kubectl describe pvc {claim.name}` shows what the expansion waits for."
    )


def _is_pending_by_design(claim: Claim | None) -> bool:
    """Whether a populator has reported on its target, and not that the prime is unbound. A target binds last."""
    if not (claim and populator_request(claim)) or condition_of(claim, names.BOUND_CONDITION).name:
        return False
    snapshotting = claim.annotations.get(names.CLONE_PHASE, "Pending") != "Pending"
    return names.PRIME_NAME in claim.annotations or snapshotting or is_trouble(running_reason(claim))


def _reported(volume: DataVolume, claim: Claim | None) -> Problem | None:
    status = volume.status
    bound, running = _reason(status.conditions, "Bound"), _reason(status.conditions, "Running")
    # While a driver clones or a populator works, the claim is unbound and nothing is wrong.
    filling = status.phase.endswith("InProgress") or _is_pending_by_design(claim)
    routine = is_routinely_pending(volume.name, bound.message)
    found = _first(Reason() if filling and routine else bound, running)
    if not found or "anew" in found.message:
        return found
    if found.part is Part.IMPORT_SOURCE and status.phase.startswith(("Import", "Failed")):
        # A cron's import is pinned to one version, and is replaced when the template changes.
        advice = "" if names.CRON_LABEL in volume.labels else _CORRECTABLE
    else:
        advice = _FROZEN if any(reason.name in _ABOUT_THE_SPEC for reason in (bound, running)) else ""
    return found._replace(message=f"{found.message.rstrip('.')}. {advice}") if advice else found


def of_volume(volume: DataVolume, claim: Claim | None) -> Problem | None:
    """The problem of a DataVolume, if any. `claim` is the one that it controls."""
    if not (volume.status.conditions or volume.status.phase):
        return Problem(Part.REQUEST, NOT_REPORTED)
    found = None if volume.status.phase == "Succeeded" else _reported(volume, claim)
    if found and _TOO_SMALL not in found.message:
        return found
    # Whoever has raised the size needs to hear what came of that, not the same advice again.
    expansion = expansion_refusal(volume) or (_pending_expansion(claim) if found else "")
    return Problem(Part.CLAIM, expansion) if expansion else found


def _why_unbound(claim: Claim) -> str:
    prime = claim.annotations.get(names.PRIME_NAME)
    if populator_request(claim) and not prime:
        return (
            "It has no prime PVC yet. If its class waits for a first consumer, start the pod or virtual machine that "
            f"uses it, or annotate it with {names.BIND_IMMEDIATELY}=true."
        )
    return f"It is not bound. `kubectl describe pvc {prime or claim.name}` shows what it waits for."


def of_claim(claim: Claim) -> Problem | None:
    """The problem of a claim that has no DataVolume, if any."""
    if is_filled(claim):
        return None
    bound, running = condition_of(claim, names.BOUND_CONDITION), running_reason(claim)
    if not (claim.bound or bound.message or _is_pending_by_design(claim)):
        bound = Reason("Pending", _why_unbound(claim))
    found = _first(bound, condition_of(claim, names.SOURCE_RUNNING_CONDITION) if running == RUNNING else running)
    if found and _TOO_SMALL in found.message and (expansion := _pending_expansion(claim)):
        return Problem(Part.CLAIM, expansion)
    return found


def of_upload(claim: Claim, attempt: Attempt | None) -> str:
    """Why the latest upload failed, if it did. The annotation is about an earlier pod, so `attempt` outranks it."""
    if not attempt:
        return claim.annotations.get(names.UPLOAD_LAST_FAILURE, "")
    return attempt.failure and f"{attempt.failure.rstrip('.')}. The volume waits for another upload."


def pause(claim: Claim | None) -> str:
    """What a multi-stage import waits for between two stages. That is no problem: its client decides when to go on."""
    checkpoint = stages.checkpoint_of(claim) if claim and stages.is_paused(claim) else None
    return f"Paused after checkpoint {checkpoint.current}. {stages.PAUSED.message}" if checkpoint else ""


def of_wait(attempt: Attempt | None) -> str:
    """What the source makes a running worker wait for, such as a locked disk."""
    fresh = attempt and attempt.is_fresh(datetime.now(UTC))
    return attempt.progress.waiting_message if fresh and attempt and attempt.progress else ""


def of_unreadable(error: UnreadableError) -> str:
    return f"It cannot be read: {error.__cause__}. Correct that field or, if the edit is refused, create it anew."


def of_cron(cron: DataImportCron) -> str:
    """The problem of a cron; empty while it is up to date or importing."""
    if error := cron.annotations.get(names.POLL_ERROR):
        return error
    if not cron.status.conditions:
        return NOT_REPORTED
    reason, message = _reason(cron.status.conditions, "UpToDate")
    routine = reason in ("NoDigest", "Outdated", "ImportProgressing") and ": " not in message  # A cause is appended.
    return "" if routine else message
