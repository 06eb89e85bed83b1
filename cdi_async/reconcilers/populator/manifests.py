"""A prime claim's manifest, and the annotations that pass between it and its target. All of it is pure."""

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.storage import Claim, ClaimSpec
from cdi_async.clone.request import copied_from, is_driver_clone
from cdi_async.reconcilers.populator.sources import Content
from cdi_async.runtime import Json
from cdi_async.storage import claim_state, receipt, stages
from cdi_async.storage.claim_state import Annotations
from cdi_async.storage.data_volume_request import initial_state
from cdi_async.storage.prime import prime_name
from cdi_async.storage.requests import POPULATOR_KINDS, Request, count, is_filled, is_true, pod_phase, populator_request
from cdi_async.transfer.pod import NETWORK_ANNOTATIONS
from cdi_async.transfer.pod_status import RUNNING

_TO_PRIME = (
    names.RETAIN_POD,
    names.POD_PRIORITY_CLASS,
    names.POD_SERVICE_ACCOUNT,
    names.IMPORT_FORMAT,
    names.IMPORT_MEMBER,
    names.IMPORT_CONNECTIONS,
    names.SPOOL_LIMIT,
    *NETWORK_ANNOTATIONS,
)
_TO_TARGET = (
    names.POD_READY,
    names.POD_RESTARTS,
    names.POD_SCHEDULABLE,
    names.PREALLOCATION_APPLIED,
    names.FATAL_ERROR,
    names.REQUEST_HASH,
    names.VDDK_VERSION,
    names.VDDK_HOST,
    *receipt.KEYS,
)


def prime_manifest(target: Claim, content: Content, spec: ClaimSpec, request: dict[str, str], namespace: str) -> Json:
    beside_target, kind = namespace == target.namespace, populator_request(target)
    assert kind
    preallocation = target.annotations.get(names.PREALLOCATION_REQUESTED)
    annotations = {
        **(worker_settings(target, Claim(), content) if beside_target else {}),
        **request,
        **(stages.first_stage(content.import_spec) if content.import_spec else {}),
        **(initial_state(content.volume) if content.volume else {}),
        names.POPULATOR_KIND: POPULATOR_KINDS[kind],
        names.PRIME_TARGET: str(target.key),
        names.BIND_IMMEDIATELY: "",
        names.SELECTED_NODE: target.annotations.get(names.SELECTED_NODE),
        names.CONTENT_TYPE: content.content_type or "kubevirt",
        names.PREALLOCATION_REQUESTED: preallocation
        if content.preallocation is None
        else str(content.preallocation).lower(),
    }
    metadata = {
        "name": prime_name(target),
        "namespace": namespace,
        "labels": {
            **names.CONTROLLER_LABELS,
            names.OWNER_UID_LABEL: target.metadata.uid,
            "velero.io/exclude-from-backup": "true",
        },
        "annotations": {key: value for key, value in annotations.items() if value is not None},
        "ownerReferences": [target.as_owner()] if beside_target else [],
        "finalizers": [names.PRIME_FINALIZER],
    }
    return {"metadata": metadata, "spec": spec}


def worker_settings(target: Claim, prime: Claim, content: Content) -> Annotations:
    """The annotations with which a user steers the worker. They are put on the target, and read from the prime."""
    settings: Annotations = {key: target.annotations.get(key) for key in _TO_PRIME}
    if content.volume and names.IMPORT_MEMBER in content.volume.annotations:
        settings[names.IMPORT_MEMBER] = content.volume.annotations[names.IMPORT_MEMBER]
    if content.clone and content.clone.priority_class:
        settings[names.POD_PRIORITY_CLASS] = content.clone.priority_class
    if populator_request(target) is Request.UPLOAD:
        settings[names.IMPORT_CHECKSUM] = target.annotations.get(names.IMPORT_CHECKSUM)
    # A worker asks for scratch space on the prime, so the target can only add to that.
    if names.REQUIRES_SCRATCH in target.annotations and names.REQUIRES_SCRATCH not in prime.annotations:
        settings[names.REQUIRES_SCRATCH] = target.annotations[names.REQUIRES_SCRATCH]
    if count(target.annotations.get(names.SCRATCH_SIZE)) > count(prime.annotations.get(names.SCRATCH_SIZE)):
        settings[names.SCRATCH_SIZE] = target.annotations[names.SCRATCH_SIZE]
    return settings


def without_prime(target: Claim, reason: Reason, clone_phase: str = "Pending") -> Annotations:
    annotations: Annotations = {
        **dict.fromkeys(
            (names.POD_PHASE, names.PRIME_NAME, names.POPULATED_VOLUME, *_TO_TARGET, *stages.state_of(target))
        ),
        **claim_state.unbound(None),
        **claim_state.condition_annotations(names.RUNNING_CONDITION, reason if reason.name else None),
    }
    if populator_request(target) is Request.UPLOAD and is_true(target.annotations.get(names.POD_READY)):
        annotations[names.UPLOAD_LAST_FAILURE] = "The PVC that takes the upload was deleted. Send the image again."
    return annotations | ({names.CLONE_PHASE: clone_phase} if populator_request(target) is Request.CLONE else {})


def not_populated(target: Claim, reason: Reason) -> Annotations:
    """CDI may have marked the target before it had a volume, and the mark would count once it is bound."""
    marks = (key for key in (names.POD_PHASE, names.CLONE_PHASE) if target.annotations.get(key) == "Succeeded")
    return dict.fromkeys(marks) | claim_state.not_running(reason)


def mirrored(target: Claim, prime: Claim, prime_event: str, obstacle: Reason | None) -> Annotations:
    """The prime's state, as the target shows it. Only `succeeded` makes the target count as filled."""
    running = obstacle or claim_state.running_reason(prime)
    if running == RUNNING and copied_from(prime):  # A copy runs only when both of its pods do.
        running = claim_state.condition_of(prime, names.SOURCE_RUNNING_CONDITION)
    waiting = claim_state.condition_of(prime, names.BOUND_CONDITION) if prime.bound else Reason("Pending", prime_event)
    bound = waiting._replace(message=waiting.message and f"[{prime.name}] : {waiting.message}")
    annotations: Annotations = {
        **{key: prime.annotations.get(key) for key in _TO_TARGET},
        **{
            key: value
            for key in (names.CONTENT_TYPE, names.PREALLOCATION_REQUESTED, names.UPLOAD_LAST_FAILURE)
            if (value := prime.annotations.get(key))
        },
        **dict.fromkeys(stages.state_of(target)),
        **stages.state_of(prime),
        names.PRIME_NAME: prime.name,
        names.POD_PHASE: "Running" if pod_phase(prime) == "Succeeded" or is_filled(prime) else pod_phase(prime) or None,
        **claim_state.condition_annotations(names.RUNNING_CONDITION, running, holds=running == RUNNING),
        **claim_state.unbound(bound if bound.name and not is_filled(prime) else None),
    }
    not_begun = names.POPULATOR_PROGRESS not in target.annotations or pod_phase(prime) == "Pending"
    if populator_request(target) is not Request.UPLOAD and not_begun:
        annotations[names.POPULATOR_PROGRESS] = "N/A"
    if populator_request(target) is Request.CLONE:
        annotations[names.CLONE_PHASE] = _clone_phase(prime)
    return annotations


def _clone_phase(prime: Claim) -> str:
    if is_filled(prime):
        return "Rebind"
    if not is_driver_clone(prime):
        return "HostClone"
    if prime.bound:
        return "PrepClaim"
    return "CSIClone" if prime.spec.data_source and prime.spec.data_source.kind == Claim.kind.name else "SnapshotClone"


def succeeded(target: Claim) -> Annotations:
    request = populator_request(target)
    annotations: Annotations = {
        names.POD_PHASE: "Succeeded",
        names.UPLOAD_LAST_FAILURE: None,
        **claim_state.not_running(Reason("Completed", f"{request} Complete")),
        **claim_state.unbound(None),
    }
    if request is Request.UPLOAD:
        return annotations | {names.PRIME_NAME: None}
    cloned = {names.CLONE_PHASE: "Succeeded", names.CLONE_OF: "true"} if request is Request.CLONE else {}
    return {**annotations, **cloned, names.POPULATOR_PROGRESS: "100.0%"}
