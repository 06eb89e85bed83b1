"""The stages of a multi-stage import, as annotations on the claim that is written. Forklift reads and sets them too.

The claim names one checkpoint at a time. The importer's controller marks it as copied, and whoever has the list of
checkpoints, a DataVolume's controller or the populator, then moves on to the next or ends the import.
"""

import re
from collections.abc import Sequence

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.datavolume import Checkpoint, DataVolumeSpec
from cdi_async.api.populators import VolumeImportSourceSpec
from cdi_async.api.storage import Claim
from cdi_async.storage.claim_state import Annotations, starting_over
from cdi_async.storage.import_source import HYPERVISORS, origin_kind
from cdi_async.storage.requests import is_staged, is_true

Spec = DataVolumeSpec | VolumeImportSourceSpec

PAUSED = Reason(
    "ImportPaused", "Every checkpoint so far is copied. Add one to spec.checkpoints, or set spec.finalCheckpoint."
)
_NOT_VALID = "ErrCheckpointNotValid"
_FITS_A_KEY = re.compile(r"[\w.-]{0,36}[A-Za-z0-9]", re.ASCII)  # An annotation's name has 63 characters at most.


def state_of(claim: Claim) -> dict[str, str]:
    return {key: value for key, value in claim.annotations.items() if key.startswith(names.CHECKPOINT_PREFIX)}


def checkpoint_of(claim: Claim) -> Checkpoint | None:
    """The checkpoint that is being copied, or was copied last."""
    if not is_staged(claim):
        return None
    previous = claim.annotations.get(names.PREVIOUS_CHECKPOINT, "")
    return Checkpoint(previous=previous, current=claim.annotations[names.CURRENT_CHECKPOINT])


def is_copied(claim: Claim, checkpoint: str) -> bool:
    return names.CHECKPOINT_COPIED + checkpoint in claim.annotations


def has_copied_any(claim: Claim) -> bool:
    return any(key.startswith(names.CHECKPOINT_COPIED) for key in claim.annotations)


def is_paused(claim: Claim) -> bool:
    """Whether the claim is between two stages."""
    return is_staged(claim) and is_copied(claim, claim.annotations[names.CURRENT_CHECKPOINT])


def problem(claim: Claim) -> Reason | None:
    """Why the claim's checkpoint cannot be copied, if it cannot."""
    if not (checkpoint := checkpoint_of(claim)):
        return None
    if origin_kind(claim.annotations) not in HYPERVISORS:
        message = f"Only imageio and vddk sources have stages. Remove the annotation {names.CURRENT_CHECKPOINT}."
    elif not _FITS_A_KEY.fullmatch(checkpoint.current):
        message = (
            f"The checkpoint {checkpoint.current[:100]!r} does not fit an annotation's name: at most 37 letters, "
            "digits, '-', '_' or '.', the last a letter or digit. Name the snapshot by its ID in spec.checkpoints."
        )
    elif checkpoint.previous and not has_copied_any(claim):
        message = (
            f"The checkpoint {checkpoint.current} is a delta, but nothing has been copied that it could apply to. "
            'Set previous to "" in the first entry of spec.checkpoints.'
        )
    else:
        return None
    return Reason(_NOT_VALID, message)


def first_stage(spec: Spec) -> dict[str, str]:
    """The annotations with which a new claim begins. Empty for an import in one go."""
    return _request(_waiting(Claim(), spec), final=spec.final_checkpoint)


def advance(claim: Claim, spec: Spec) -> Annotations:
    """The annotations that keep an unfinished claim in step with the list of checkpoints."""
    waiting, requested, final = _waiting(claim, spec), checkpoint_of(claim), spec.final_checkpoint
    if requested and not (is_paused(claim) or problem(claim) or (waiting and _covers(waiting[0], requested))):
        return {}  # Part of it may be on the disk, so it has to be finished although it is no longer listed.
    if not waiting:
        return _ended(claim) if final and is_paused(claim) else {}
    return {**_request(waiting, final=final), **(starting_over() if waiting[0] != requested else {})}


def on_copied(claim: Claim, pod_uid: str) -> Annotations:
    """The annotations that record a worker's success. A claim that nothing controls has no list to wait for."""
    if not (checkpoint := checkpoint_of(claim)):
        return {}
    if not claim.controller and is_true(claim.annotations.get(names.FINAL_CHECKPOINT)):
        return _ended(claim)
    return {names.CHECKPOINT_COPIED + checkpoint.current: pod_uid, names.CHECKPOINT_POD: pod_uid}


def _waiting(claim: Claim, spec: Spec) -> list[Checkpoint]:
    """The entries after the last one that is copied. An older one would undo newer data, and so would a repeat."""
    waiting: list[Checkpoint] = []
    seen = {""}
    for each in spec.checkpoints if spec.source and spec.source.member in HYPERVISORS else ():
        if each.current not in seen:
            seen.add(each.current)
            waiting.append(each)
            if is_copied(claim, each.current):
                waiting.clear()
    return waiting


def _covers(new: Checkpoint, begun: Checkpoint) -> bool:
    """Whether copying `new` rewrites whatever a copy of `begun` has written."""
    return new.current == begun.current or new.previous in ("", begun.previous)


def _request(waiting: Sequence[Checkpoint], *, final: bool) -> dict[str, str]:
    if not waiting:
        return {}
    return {
        names.CURRENT_CHECKPOINT: waiting[0].current,
        names.PREVIOUS_CHECKPOINT: waiting[0].previous,
        names.FINAL_CHECKPOINT: str(final and len(waiting) == 1).lower(),
    }


def _ended(claim: Claim) -> Annotations:
    return {**dict.fromkeys(state_of(claim)), names.CHECKPOINTS_DONE: "true", names.POD_PHASE: "Succeeded"}
