"""What is to happen next to a claim and the pod that fills it. Nothing here reads or writes the cluster."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.core import Pod
from cdi_async.api.storage import Claim
from cdi_async.runtime import Resource
from cdi_async.storage import claim_state, object_names, stages
from cdi_async.storage.claim_state import Annotations
from cdi_async.storage.config import Config
from cdi_async.storage.requests import REQUEST_KEYS, Request, has_failed, is_filled, is_true, requests
from cdi_async.transfer.pod_status import report


class Step(Enum):
    WAIT_FOR_CONSUMER = auto()
    START_POD = auto()
    FOLLOW_POD = auto()
    RECORD_OUTCOME = auto()
    CLEAN_UP = auto()


def next_step(request: Request, claim: Claim, pod: Pod | None, config: Config) -> Step:
    """The next step of the controller that serves `request`. `pod` is its worker for this claim."""
    if request not in requests(claim) or needs_no_worker(claim):
        return Step.CLEAN_UP
    if claim_state.waits_for_binding(claim, config):
        return Step.WAIT_FOR_CONSUMER
    if not pod:
        return Step.START_POD
    ended = report(pod, trust_exit_status=trusts_exit_status(request)).outcome
    return Step.RECORD_OUTCOME if ended else Step.FOLLOW_POD


def needs_no_worker(claim: Claim) -> bool:
    return claim.terminating or not requests(claim) or _has_ended(claim)


def _has_ended(claim: Claim) -> bool:
    return is_filled(claim) or has_failed(claim) or stages.is_paused(claim)


def trusts_exit_status(request: Request) -> bool:
    """Whether exit status 0 means success. The upload pods that we take over from CDI write no outcome."""
    return request is Request.UPLOAD


def role(request: Request) -> str:
    return names.IMPORTER_ROLE if request is Request.IMPORT else names.UPLOAD_SERVER_ROLE


def pod_name_key(request: Request) -> str:
    return names.IMPORT_POD_NAME if request is Request.IMPORT else names.UPLOAD_POD_NAME


def pod_name(request: Request, claim: Claim) -> str:
    if request is Request.IMPORT and (checkpoint := stages.checkpoint_of(claim)):
        return object_names.import_pod(claim.name, checkpoint.current)
    default = object_names.import_pod if request is Request.IMPORT else object_names.upload_pod
    return claim.annotations.get(pod_name_key(request)) or default(claim.name)


class CleanUp(NamedTuple):
    """The steps of a clean-up, in their order. The last one shows in the cache, so an interrupted one is resumed."""

    annotations: Annotations
    remove_uncached: bool
    delete: list[Resource]
    forget_pod_name: bool


def plan_clean_up(
    request: Request, claim: Claim, pod: Pod | None, scratch: Claim | None, resources: Sequence[Resource]
) -> CleanUp:
    """Plan the clean-up of a claim that needs no worker. `resources` are the cached objects of its pod."""
    ended = not claim.terminating and _has_ended(claim)
    # A pod that has not stopped would go on writing, so it is never retained.
    recorded = ended and bool(pod and (pod.finished or report(pod).outcome))
    retained = recorded and is_true(claim.annotations.get(names.RETAIN_POD))
    our_scratch = scratch if scratch and scratch.labels.get(names.ROLE_LABEL) == role(request) else None
    ours = (our_scratch, None if retained else pod, *filter(claim.controls, resources))
    delete = [each for each in ours if each and not each.terminating]
    cancelled = _was_cancelled(request, claim, ended=ended)
    return CleanUp(_final_annotations(request, claim), cancelled or (bool(delete) and not recorded), delete, cancelled)


def _was_cancelled(request: Request, claim: Claim, *, ended: bool) -> bool:
    """Whether the request annotations were removed from a claim after work on it began."""
    still_there = any(key in claim.annotations for key, each in REQUEST_KEYS.items() if each is request)
    ended_by_us = ended and not requests(claim)  # With another request, it is that one's worker that has ended.
    return pod_name_key(request) in claim.annotations and not (still_there or ended_by_us or claim.terminating)


def _final_annotations(request: Request, claim: Claim) -> Annotations:
    requested = requests(claim)
    if not (request in requested or (pod_name_key(request) in claim.annotations and not requested)):
        return {}  # They are another controller's to write.
    annotations: Annotations = {names.UPLOAD_SERVER_RUN: None}
    if any(is_true(claim.annotations.get(key)) for key in (names.POD_READY, names.RUNNING_CONDITION)):
        annotations |= claim_state.not_running(Reason())
    if is_filled(claim) and requested == {request}:
        annotations[names.POD_PHASE] = "Succeeded"  # Fills in whichever spelling is missing.
    if claim.bound:
        annotations |= claim_state.unbound(None)
    return annotations
