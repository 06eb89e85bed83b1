"""What the controllers have said about an object, and which part of a transfer that is about."""

from enum import Enum, auto
from typing import NamedTuple

from cdi_async.api import names
from cdi_async.api.conditions import Condition, find_condition
from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.policy.claim_state import condition_of, running_why
from cdi_async.policy.pod_report import RUNNING, is_trouble
from cdi_async.policy.refusals import Why
from cdi_async.policy.requests import is_filled

NOT_INSTALLED = "Install cdi-async, or choose another cluster with --context."
UNSEEN = "No controller has reported on it yet. If that lasts, check that cdi-deployment is running."

# A worker's errors share one reason, so only their words tell those about its volume from those about its source.
_ABOUT_THE_VOLUME = ("DataVolume too small", "Cannot write", "block device", "spool")
_UNDERWAY = ("InProgress", "Queued")


class Part(Enum):
    REQUEST = auto()
    CLAIM = auto()
    SCRATCH = auto()
    WORKER = auto()
    ORIGIN = auto()
    CLONE_SOURCE = auto()
    SOURCE_POD = auto()


class Trouble(NamedTuple):
    part: Part
    message: str


def _why(conditions: tuple[Condition, ...], type_: str) -> Why:
    found = find_condition(conditions, type_)
    return Why(found.reason, found.message) if found and not found.holds else Why()


def _part(why: Why, otherwise: Part) -> Part:
    reason, message = why
    if message.startswith("Source pod "):
        return Part.SOURCE_POD
    if reason.startswith(("CloneSource", "CloneWithoutSource", "DataSource")):
        return Part.CLONE_SOURCE
    if reason.startswith(("Clone", "Unsupported")):
        return Part.REQUEST
    if reason == "CreatingScratchSpace":
        return Part.SCRATCH
    if reason.endswith("TargetInUse") or (reason == "Error" and any(each in message for each in _ABOUT_THE_VOLUME)):
        return Part.CLAIM
    if reason in ("Error", "ChecksumError") and not message.startswith("The worker"):
        return Part.ORIGIN
    return otherwise


def _first(bound: Why, running: Why) -> Trouble | None:
    # A claim that waits for its consumer is bound once the pod can be placed, and then the pod is the cause.
    pod_first = is_trouble(running) and "unbound immediate" not in running.message and "consumer" in bound.message
    for why, part in ((Why() if pod_first else bound, Part.CLAIM), (running, Part.WORKER)):
        if is_trouble(why) and not why.reason.endswith(_UNDERWAY):
            return Trouble(_part(why, part), why.message)
    return None


def of_volume(volume: DataVolume) -> Trouble | None:
    status = volume.status
    if not (status.conditions or status.phase):
        return Trouble(Part.REQUEST, UNSEEN)
    if status.phase == "Succeeded":
        return _first(_why(status.conditions, "Resized"), Why())
    # While a driver clones, the claim is unbound and nothing is wrong.
    bound, running = _why(status.conditions, "Bound"), _why(status.conditions, "Running")
    cloning = status.phase.endswith("InProgress") and bound.message == f"PVC {volume.name} Pending"
    return _first(Why() if cloning else bound, running)


def of_claim(claim: Claim) -> Trouble | None:
    """For one without a DataVolume."""
    if is_filled(claim):
        return None
    bound, running = condition_of(claim, names.BOUND_CONDITION), running_why(claim)
    if not claim.bound and not bound.message:
        bound = Why("Pending", f"It is not bound. `kubectl describe pvc {claim.name}` shows what it waits for.")
    return _first(bound, condition_of(claim, names.SOURCE_RUNNING_CONDITION) if running == RUNNING else running)


def of_cron(cron: DataImportCron) -> str:
    """Empty while it is up to date, or merely busy."""
    if error := cron.annotations.get(names.POLL_ERROR):
        return error
    if not cron.status.conditions:
        return UNSEEN
    reason, message = _why(cron.status.conditions, "UpToDate")
    routine = reason in ("NoDigest", "Outdated", "ImportProgressing") and ": " not in message  # A cause is appended.
    return "" if routine else message
