"""Writes a worker's state to its claim's annotations, and reports it when the API server refuses that."""

import re
from collections.abc import Mapping

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.protocol import sizes
from cdi_async.protocol.outcomes import Result
from cdi_async.runtime import ApiError, Client, Context, NotFoundError, ObjectMeta, metadata_patch
from cdi_async.storage.claim_state import Annotations, condition_annotations, unbound
from cdi_async.storage.requests import count
from cdi_async.transfer.blockers import is_refusal, refusal
from cdi_async.transfer.pod_status import RUNNING, PodReport

_PHASES = {
    Result.COMPLETE: "Succeeded",
    Result.RETRY: "Failed",
    Result.FATAL: "Failed",
    Result.NEEDS_SCRATCH: "Pending",
    Result.DEADLINE: "",
}
_LABEL_PART = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_LABEL_KEY = re.compile(rf"([a-z0-9]([a-z0-9-]{{0,61}}[a-z0-9])?\.){{0,3}}kubevirt\.io/{_LABEL_PART}", re.ASCII)
_LABEL_VALUE = re.compile(f"({_LABEL_PART})?", re.ASCII)


class ClaimUpdateRefusedError(Exception):
    def __init__(self, claim: Claim, error: ApiError) -> None:
        remedy = "Shorten its annotations" if "Too long" in error.message else "Let the controller update it"
        message = (
            f"The state of the work cannot be recorded on PVC {claim.name}: {error.message.rstrip('. '):.700}. "
            f"{remedy}, and the work goes on by itself."
        )
        super().__init__(message)
        self.claim, self.reason = claim, Reason("ErrUpdatingClaim", message)


async def update_claim(
    client: Client, claim: Claim, annotations: Mapping[str, str | None], labels: Mapping[str, str] | None = None
) -> Claim:
    try:
        return await client.patch(claim, metadata_patch(claim, annotations=annotations, labels=labels))
    except ApiError as error:
        if isinstance(error, NotFoundError) or not is_refusal(error):
            raise
        raise ClaimUpdateRefusedError(claim, error) from error


async def expand_claim(
    client: Client, claim: Claim, size: int, annotations: Annotations
) -> tuple[Claim, Reason | None]:
    """Request a larger size. Returns the updated claim, and the reason if the API server refused."""
    larger = {"spec": {"resources": {"requests": {"storage": str(size)}}}}
    try:
        return await client.patch(claim, metadata_patch(claim, annotations=annotations) | larger), None
    except ApiError as error:
        if not is_refusal(error):
            raise
        what = f"Growing PVC {claim.name} to {sizes.readable(size)}"
        return claim, refusal(what, error, "ExpansionRefused", claim.namespace)


def warn(context: Context, claim: Claim, reason: Reason) -> None:
    """Record a Warning on the claim and its DataVolume, for what the DataVolume's conditions will not show."""
    context.events.warning(claim, *reason)
    if (owner := claim.controller) and owner.kind == DataVolume.kind.name:
        volume = DataVolume(metadata=ObjectMeta(namespace=claim.namespace, name=owner.name, uid=owner.uid))
        context.events.warning(volume, *reason)


def pod_annotations(claim: Claim, phase: str, observed: PodReport) -> Annotations:
    return {
        names.POD_PHASE: phase,
        names.POD_READY: str(observed.ready).lower(),
        names.POD_RESTARTS: str(max(observed.restarts, count(claim.annotations.get(names.POD_RESTARTS)))),
        names.POD_SCHEDULABLE: "false" if observed.reason.name == "Unschedulable" else None,
        **condition_annotations(names.RUNNING_CONDITION, observed.reason, holds=observed.reason == RUNNING),
    }


def outcome_annotations(claim: Claim, observed: PodReport) -> Annotations:
    outcome = observed.outcome
    assert outcome
    annotations = pod_annotations(claim, _PHASES[outcome.result], observed._replace(ready=False))
    annotations[names.UPLOAD_SERVER_RUN] = None
    reported = {names.VDDK_VERSION: outcome.vddk_version, names.VDDK_HOST: outcome.vddk_host}
    annotations |= {key: value for key, value in reported.items() if value}
    match outcome.result:
        case Result.COMPLETE:
            annotations |= {**unbound(None), names.UPLOAD_LAST_FAILURE: None}
            if outcome.preallocation_applied:
                annotations[names.PREALLOCATION_APPLIED] = "true"
            if names.CLONE_REQUEST in claim.annotations:
                annotations |= {names.CLONE_OF: "true", **condition_annotations(names.SOURCE_RUNNING_CONDITION, None)}
        case Result.FATAL:
            annotations[names.FATAL_ERROR] = "true"
        case Result.NEEDS_SCRATCH:
            annotations[names.REQUIRES_SCRATCH] = "true"
            if outcome.scratch_bytes:
                annotations[names.SCRATCH_SIZE] = str(outcome.scratch_bytes)
    return annotations


def acceptable_labels(labels: Mapping[str, str]) -> dict[str, str]:
    """Of the labels that an image asks for, the valid ones under `kubevirt.io` that are not CDI's own."""
    return {
        key: value
        for key, value in labels.items()
        if _LABEL_KEY.fullmatch(key) and _LABEL_VALUE.fullmatch(value) and not key.startswith(f"{names.GROUP}/")
    }
