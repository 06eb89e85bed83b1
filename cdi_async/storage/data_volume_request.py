"""Detects that a claim asks for other data than its DataVolume: it was edited, or the source was corrected."""

import hashlib

import msgspec

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.storage import import_source, stages
from cdi_async.storage.claim_state import Annotations, starting_over
from cdi_async.storage.requests import REQUEST_KEYS, is_unfinished, populator_request

EDITED = "ErrRequestEdited"

# Where the spec leaves one of these open, the DataVolume's annotation of that name is passed on.
_IMPORT_DETAILS = (
    names.IMPORT_SECRET,
    names.IMPORT_CERT_CONFIG_MAP,
    names.IMPORT_CHECKSUM,
    names.IMPORT_INSECURE,
    names.IMPORT_HEADERS,
    names.IMPORT_SECRET_HEADERS,
    names.IMPORT_VALIDATOR,
    names.REGISTRY_PULL_METHOD,
    names.REGISTRY_IMAGE_STREAM,
    names.REGISTRY_ARCHITECTURE,
    names.IMAGEIO_DISK,
    names.VDDK_MACHINE,
    names.VDDK_BACKING_FILE,
    names.VDDK_THUMBPRINT,
    names.VDDK_IMAGE,
    names.VDDK_EXTRA_ARGUMENTS,
)


def was_made_for(volume: DataVolume, claim: Claim) -> bool:
    return claim.annotations.get(names.CREATED_FOR_DATA_VOLUME) == volume.metadata.uid


def _import_details(annotations: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in annotations.items() if key.startswith(_IMPORT_DETAILS)}


def source_annotations(volume: DataVolume) -> dict[str, str]:
    """The annotations that request this DataVolume's import or upload."""
    source = volume.spec.source
    if source and source.upload is not None:
        return {names.UPLOAD_TARGET: ""}
    return import_source.import_annotations(source) if source else {}


def full_request(volume: DataVolume) -> dict[str, str]:
    return _import_details(volume.annotations) | source_annotations(volume)


def current_request(claim: Claim) -> dict[str, str]:
    """The annotations that say what is written to a claim."""
    return {key: value for key, value in claim.annotations.items() if key in REQUEST_KEYS} | _import_details(
        claim.annotations
    )


def _left_open(request: dict[str, str]) -> set[str]:
    """An upload's checksum may be put on the DataVolume or its claim, at any time."""
    return {names.IMPORT_CHECKSUM} if names.UPLOAD_TARGET in request else set()


def asks_for(claim: Claim, request: dict[str, str]) -> bool:
    """Whether the claim's request is this one. CDI writes empty annotations where we write none."""
    keys = {*request, *(key for key, value in current_request(claim).items() if value)} - _left_open(request)
    return all(claim.annotations.get(key) == request.get(key) for key in keys)


def request_hash(volume: DataVolume) -> str:
    """A hash of what the DataVolume imports. Empty if it is no import."""
    if names.IMPORT_SOURCE not in source_annotations(volume):
        return ""
    staged = bool(stages.first_stage(volume.spec))
    inputs = (full_request(volume), import_source.archive_member(volume.annotations), staged)
    return hashlib.sha256(msgspec.json.encode(inputs, order="deterministic")).hexdigest()[:16]


def initial_state(volume: DataVolume) -> dict[str, str]:
    """What a new claim, or prime, needs besides its request to follow the DataVolume's later changes."""
    hashed = request_hash(volume)
    return {names.REQUEST_HASH: hashed, **stages.first_stage(volume.spec)} if hashed else {}


def source_changed(volume: DataVolume, claim: Claim) -> bool:
    """Whether the source was corrected since this claim, made for the DataVolume or as its prime, was told of it."""
    if volume.status.phase == "Succeeded" or not (hashed := request_hash(volume)):
        return False
    if recorded := claim.annotations.get(names.REQUEST_HASH):
        return recorded != hashed
    # CDI or an earlier release made the claim.
    edited = volume.metadata.generation > 1 and names.IMPORT_SOURCE in claim.annotations
    return edited and not asks_for(claim, full_request(volume))


def new_request(volume: DataVolume, claim: Claim) -> Annotations:
    """The annotations that start an unfinished import over from the corrected source. Copied stages are kept."""
    return {
        **dict.fromkeys(current_request(claim)),
        **full_request(volume),
        names.IMPORT_MEMBER: volume.annotations.get(names.IMPORT_MEMBER),
        names.REQUEST_HASH: request_hash(volume),
        **({} if stages.is_paused(claim) else starting_over()),
    }


def corrections(volume: DataVolume, claim: Claim, clone_request: dict[str, str] | None = None) -> dict[str, str | None]:
    """The annotations to restore on a claim; None removes one. Adopted and detached claims are left alone.

    `clone_request` is the expected clone annotation. Without it, that annotation is not compared.
    """
    if not (volume.controls(claim) and was_made_for(volume, claim) and is_unfinished(claim)) or populator_request(
        claim
    ):
        return {}
    wanted = full_request(volume) | (clone_request or {})
    if import_source.unsupported(wanted):  # Nothing here fills it.
        return {}
    wanted[names.CONTENT_TYPE] = volume.spec.content_type or "kubevirt"
    found = {names.CONTENT_TYPE: "kubevirt"} | claim.annotations
    keys = {*wanted, *REQUEST_KEYS, *_import_details(found)}
    keys -= _left_open(wanted)
    if clone_request is None:
        keys.remove(names.CLONE_REQUEST)
    return {key: wanted.get(key) for key in sorted(keys) if found.get(key) != wanted.get(key)}


def edited_request(volume: DataVolume, claim: Claim, clone_request: dict[str, str] | None = None) -> Reason | None:
    """The reason to start no worker on an edited claim. It quotes no value, since one may hold a password."""
    if not (edited := corrections(volume, claim, clone_request)):
        return None
    return Reason(
        EDITED,
        f"PVC {claim.name} differs from its DataVolume in {', '.join(edited):.500}, which is put back. The DataVolume "
        "alone says what is written: change the source there.",
    )
