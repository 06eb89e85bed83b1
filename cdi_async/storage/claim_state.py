"""The annotations in which a claim keeps the state of its worker, so that a restart of the controller loses nothing."""

import re
from collections.abc import Mapping

from cdi_async.api import names
from cdi_async.api.storage import Claim
from cdi_async.policy.pod_report import RUNNING, Report
from cdi_async.policy.refusals import Why
from cdi_async.protocol.outcomes import Result
from cdi_async.storage.config import Config
from cdi_async.storage.requests import count

Notes = dict[str, str | None]

_CONDITIONS = (names.RUNNING_CONDITION, names.BOUND_CONDITION, names.SOURCE_RUNNING_CONDITION)
STATE_KEYS = frozenset(
    (
        names.CREATED_FOR_DATA_VOLUME,
        names.POD_PHASE,
        names.LEGACY_UPLOAD_POD_PHASE,
        names.POD_READY,
        names.POD_RESTARTS,
        names.POD_REPLACEMENTS,
        names.POD_SCHEDULABLE,
        names.UPLOAD_POD_NAME,
        names.UPLOAD_SERVER_RUN,
        names.UPLOAD_LAST_FAILURE,
        names.IMPORT_POD_NAME,
        names.FATAL_ERROR,
        names.PREALLOCATION_APPLIED,
        names.CLONE_OF,
        *(f"{condition}{part}" for condition in _CONDITIONS for part in ("", ".reason", ".message")),
    )
)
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


def waits_for_binding(claim: Claim, config: Config) -> bool:
    """Whether a worker would bind the claim to a node that its virtual machine may not fit on."""
    eager = names.BIND_IMMEDIATELY in claim.annotations or not config.enabled(names.HONOR_WAIT_FOR_FIRST_CONSUMER)
    return not (claim.bound or eager)


def condition_of(claim: Claim, key: str) -> Why:
    return Why(claim.annotations.get(f"{key}.reason", ""), claim.annotations.get(f"{key}.message", ""))


def running_why(claim: Claim) -> Why:
    return condition_of(claim, names.RUNNING_CONDITION)


def condition_notes(key: str, why: Why | None, *, holds: bool = False) -> Notes:
    values = (str(holds).lower(), *why) if why else (None, None, None)
    return dict(zip((key, f"{key}.reason", f"{key}.message"), values, strict=True))


def unbound(why: Why | None) -> Notes:
    return condition_notes(names.BOUND_CONDITION, why)


def not_running(why: Why) -> Notes:
    return {names.POD_READY: "false", **condition_notes(names.RUNNING_CONDITION, why)}


def of_pod(claim: Claim, phase: str, seen: Report) -> Notes:
    return {
        names.POD_PHASE: phase,
        names.POD_READY: str(seen.ready).lower(),
        names.POD_RESTARTS: str(max(seen.restarts, count(claim.annotations.get(names.POD_RESTARTS)))),
        names.POD_SCHEDULABLE: "false" if seen.why.reason == "Unschedulable" else None,
        **condition_notes(names.RUNNING_CONDITION, seen.why, holds=seen.why == RUNNING),
    }


def of_outcome(claim: Claim, seen: Report) -> Notes:
    outcome = seen.outcome
    assert outcome
    notes = of_pod(claim, _PHASES[outcome.result], seen._replace(ready=False))
    notes[names.UPLOAD_SERVER_RUN] = None
    match outcome.result:
        case Result.COMPLETE:
            notes |= {**unbound(None), names.UPLOAD_LAST_FAILURE: None}
            if outcome.preallocation_applied:
                notes[names.PREALLOCATION_APPLIED] = "true"
            if names.CLONE_REQUEST in claim.annotations:
                notes |= {names.CLONE_OF: "true", **condition_notes(names.SOURCE_RUNNING_CONDITION, None)}
        case Result.FATAL:
            notes[names.FATAL_ERROR] = "true"
        case Result.NEEDS_SCRATCH:
            notes[names.REQUIRES_SCRATCH] = "true"
            if outcome.scratch_bytes:
                notes[names.SCRATCH_SIZE] = str(outcome.scratch_bytes)
    return notes


def acceptable(labels: Mapping[str, str]) -> dict[str, str]:
    """Of the labels that an image asks for, the valid ones under `kubevirt.io` that are not CDI's own."""
    return {
        key: value
        for key, value in labels.items()
        if _LABEL_KEY.fullmatch(key) and _LABEL_VALUE.fullmatch(value) and not key.startswith(f"{names.GROUP}/")
    }
