"""Detects edits that make a claim ask for other data than its DataVolume, whose spec is immutable."""

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.storage import import_source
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


def corrections(volume: DataVolume, claim: Claim, clone_request: dict[str, str] | None = None) -> dict[str, str | None]:
    """The annotations to restore on a claim; None removes one. Adopted and detached claims are left alone.

    `clone_request` is the expected clone annotation. Without it, that annotation is not compared.
    """
    if not (volume.controls(claim) and was_made_for(volume, claim) and is_unfinished(claim)) or populator_request(
        claim
    ):
        return {}
    wanted = full_request(volume) | (clone_request or {})
    if import_source.unsupported(wanted):  # CDI made it, and nothing here fills it.
        return {}
    wanted[names.CONTENT_TYPE] = volume.spec.content_type or "kubevirt"
    found = {names.CONTENT_TYPE: "kubevirt"} | claim.annotations
    keys = {*wanted, *REQUEST_KEYS, *_import_details(found)}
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
        "alone says what is written: for another source, create it anew.",
    )
