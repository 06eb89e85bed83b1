"""The annotations in which a claim keeps the state of its worker, so that a restart of the controller loses nothing."""

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.storage import Claim
from cdi_async.storage import receipt
from cdi_async.storage.config import Config
from cdi_async.storage.prime import BEING_FILLED

Annotations = dict[str, str | None]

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
        names.REQUEST_HASH,
        names.VDDK_VERSION,
        names.VDDK_HOST,
        names.CLONE_OF,
        names.PRIME_NAME,
        names.POPULATED_VOLUME,
        names.POPULATOR_PROGRESS,
        names.CLONE_PHASE,
        names.CLONE_RECEIPT,
        *receipt.KEYS,
        *(f"{condition}{part}" for condition in _CONDITIONS for part in ("", ".reason", ".message")),
    )
)


def waits_for_binding(claim: Claim, config: Config) -> bool:
    """Whether no worker may start yet, since it could bind the claim to a node that the VM does not fit on."""
    eager = names.BIND_IMMEDIATELY in claim.annotations or not config.enabled(names.HONOR_WAIT_FOR_FIRST_CONSUMER)
    return not (claim.bound or eager)


def condition_of(claim: Claim, key: str) -> Reason:
    return Reason(claim.annotations.get(f"{key}.reason", ""), claim.annotations.get(f"{key}.message", ""))


def running_reason(claim: Claim) -> Reason:
    return condition_of(claim, names.RUNNING_CONDITION)


def condition_annotations(key: str, reason: Reason | None, *, holds: bool = False) -> Annotations:
    values = (str(holds).lower(), *reason) if reason else (None, None, None)
    return dict(zip((key, f"{key}.reason", f"{key}.message"), values, strict=True))


def unbound(reason: Reason | None) -> Annotations:
    return condition_annotations(names.BOUND_CONDITION, reason)


def not_running(reason: Reason) -> Annotations:
    return {names.POD_READY: "false", **condition_annotations(names.RUNNING_CONDITION, reason)}


def starting_over() -> Annotations:
    """The annotations that forget how the last worker fared, for a claim that now asks for other data."""
    forgotten = dict.fromkeys((names.FATAL_ERROR, names.POD_REPLACEMENTS, names.SCRATCH_SIZE))
    return {**forgotten, names.POD_PHASE: "Pending", **not_running(Reason())}


def is_routinely_pending(name: str, message: str) -> bool:
    """Whether a DataVolume's Bound condition says only that its claim is Pending, and names no obstacle."""
    return message == f"PVC {name} Pending" or message.endswith(BEING_FILLED)
