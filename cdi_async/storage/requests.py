"""What a claim's annotations ask to have written into it, and how far that has come."""

from enum import StrEnum

from cdi_async.api import names
from cdi_async.api.storage import Claim


class Request(StrEnum):
    IMPORT = "Import"
    UPLOAD = "Upload"
    CLONE = "Clone"


REQUEST_KEYS = {
    names.IMPORT_SOURCE: Request.IMPORT,
    names.IMPORT_ENDPOINT: Request.IMPORT,
    names.UPLOAD_TARGET: Request.UPLOAD,
    names.CLONE_REQUEST: Request.CLONE,
}
POPULATOR_KINDS = {
    Request.IMPORT: "VolumeImportSource",
    Request.UPLOAD: "VolumeUploadSource",
    Request.CLONE: "VolumeCloneSource",
}
_BY_KIND = {kind: request for request, kind in POPULATOR_KINDS.items()}


def populator_request(claim: Claim) -> Request | None:
    """What the claim's `dataSourceRef` asks of our populators, unless the claim was restored with its data."""
    source = claim.spec.data_source_ref
    if not source or source.api_group != names.GROUP or names.POPULATED_FOR in claim.annotations:
        return None
    return _BY_KIND.get(source.kind)


def requests(claim: Claim) -> set[Request]:
    """The transfers that a claim asks for. Empty if a restore, a static volume or a populator supplies its data."""
    annotations = claim.annotations
    if not annotations or names.POPULATED_FOR in annotations or names.STATIC_VOLUMES in annotations:
        return set()
    if claim.spec.data_source_ref and (annotations.get(names.USE_POPULATOR) == "true" or populator_request(claim)):
        return set()
    return {request for key, request in REQUEST_KEYS.items() if key in annotations}


def pod_phase(claim: Claim) -> str:
    return claim.annotations.get(names.POD_PHASE, claim.annotations.get(names.LEGACY_UPLOAD_POD_PHASE, ""))


def is_staged(claim: Claim) -> bool:
    """Whether a multi-stage import is under way. Between its stages the worker has succeeded, but the disk is old."""
    return bool(claim.annotations.get(names.CURRENT_CHECKPOINT)) and names.CHECKPOINTS_DONE not in claim.annotations


def is_filled(claim: Claim) -> bool:
    if is_staged(claim):
        return False
    if populator_request(claim):  # CDI marks a target before it is bound, and a clone's only with its own phase.
        return claim.bound and "Succeeded" in (pod_phase(claim), claim.annotations.get(names.CLONE_PHASE))
    return pod_phase(claim) == "Succeeded"


def has_failed(claim: Claim) -> bool:
    """Whether the transfer has failed for good, so that no worker will try again."""
    return names.FATAL_ERROR in claim.annotations


def is_unfinished(claim: Claim) -> bool:
    return bool(requests(claim) or populator_request(claim)) and not is_filled(claim)


def is_archive(claim: Claim) -> bool:
    return claim.annotations.get(names.CONTENT_TYPE) == "archive"


def is_true(text: str | None) -> bool:
    return (text or "").strip().lower() in ("true", "t", "1")


def count(text: str | None) -> int:
    """Parse a whole number from an annotation. Anything invalid is 0."""
    return int(text) if text and text.isascii() and text.isdecimal() and len(text) < 20 else 0
