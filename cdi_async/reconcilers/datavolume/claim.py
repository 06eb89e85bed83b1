"""The claim that a DataVolume asks for."""

import msgspec

from cdi_async.api import names, quantity
from cdi_async.api.conditions import Reason
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import ClaimSpec, PersistentVolume
from cdi_async.runtime import Json
from cdi_async.storage import import_source
from cdi_async.storage.claim_state import STATE_KEYS
from cdi_async.storage.data_volume_request import initial_state, source_annotations
from cdi_async.storage.rendering import ProfilePendingError, RenderingError, Storage, render, with_size
from cdi_async.storage.requests import REQUEST_KEYS
from cdi_async.transfer.blockers import BlockedError

UNSUPPORTED = "UnsupportedSource"
NOT_VALID = "ErrClaimNotValid"
NO_CLAIM = Reason("NotFound", "No PVC found")
_FROZEN = "A DataVolume's storage cannot be edited: to change it, create the DataVolume anew."

# The spec alone says what is written to a claim, and only we say how that went.
_NOT_PASSED_ON = STATE_KEYS | {
    *REQUEST_KEYS,
    names.ADOPTED_BY_DATA_VOLUME,
    names.POPULATED_FOR,
    names.POPULATOR_KIND,
    names.USE_POPULATOR_PROVISIONAL,
    names.DATA_SOURCE_NAMESPACE,
    names.STATIC_VOLUMES,
    names.EXTERNAL_POPULATION,
    names.CLONE_TOKEN,
    names.CLONE_SOURCE,
    names.CLONE_SOURCE_SIGNATURE,
    names.CLONE_TYPE,
    names.CLONE_FALLBACK_REASON,
    names.CLONE_DISK_SIZE,
    names.CLONE_SIZE,
    names.TEMPORARY_FOR,
    "kubectl.kubernetes.io/last-applied-configuration",
}


def claim_spec(volume: DataVolume, storage: Storage) -> ClaimSpec:
    """The claim's spec: `spec.pvc` as it is, or `spec.storage` completed from the StorageProfile."""
    if volume.spec.pvc:
        return volume.spec.pvc
    return render(volume.spec.claim, storage, archive=volume.spec.content_type == "archive")


def not_rendered(volume: DataVolume, error: RenderingError) -> BlockedError:
    pending = isinstance(error, ProfilePendingError)  # virtctl gives up for good on an ErrClaimNotValid, however old.
    reason = Reason("StorageProfilePending" if pending else NOT_VALID, f"{error} {_FROZEN}")
    if not pending and volume.labels.get(names.APPLY_STORAGE_PROFILE_LABEL) == "true":
        reason = NO_CLAIM._replace(message=f"{NO_CLAIM.message}. {reason.message}")  # As when CDI's webhook refuses it.
    return BlockedError(reason, phase="", routine=pending, watched=True)


def request_annotations(volume: DataVolume) -> dict[str, str]:
    """The annotations that get the claim filled, unless it is a clone's."""
    if volume.spec.claim.data_source or volume.spec.claim.data_source_ref:
        return {names.EXTERNAL_POPULATION: "true"}
    annotations = source_annotations(volume)
    if message := import_source.unsupported(annotations):
        raise BlockedError(Reason(UNSUPPORTED, message), phase="Failed", watched=True)
    return annotations


def _reserved(volume: DataVolume, storage: Storage) -> list[PersistentVolume]:
    if names.CHECK_STATIC_VOLUME not in volume.annotations:
        return []
    return [
        each
        for each in storage.volumes
        if each.status.phase == "Available"
        and (holder := each.spec.claim_ref)
        and (holder.namespace, holder.name) == volume.key
    ]


def static_volumes(volume: DataVolume, storage: Storage) -> dict[str, str]:
    """The annotation that lists the volumes which are reserved for this claim and already hold its data, if any."""
    reserved = sorted(each.name for each in _reserved(volume, storage))
    return {names.STATIC_VOLUMES: msgspec.json.encode(reserved).decode()} if reserved else {}


def reserved_claim_spec(volume: DataVolume, storage: Storage) -> ClaimSpec:
    """The spec for a clone whose data is on a reserved volume already. The size defaults to that volume's."""
    spec = claim_spec(volume, storage)
    capacities = (quantity.to_bytes(each.spec.capacity.get("storage", 0)) for each in _reserved(volume, storage))
    return spec if volume.spec.claim.requested_bytes else with_size(spec, min(capacities))


def is_passed_on(key: str, volume: DataVolume, *, populated: bool) -> bool:
    """Whether the claim gets this annotation of its DataVolume."""
    if key == names.IMPORT_MEMBER:  # The prime gets it in one write with the rest of the source.
        return not (populated and names.IMPORT_SOURCE in source_annotations(volume))
    return key not in _NOT_PASSED_ON and not key.startswith(names.CHECKPOINT_PREFIX)


def claim_manifest(volume: DataVolume, spec: ClaimSpec, request: dict[str, str], storage: Storage) -> Json:
    """The claim to create. It has its owner from the start: KubeVirt would boot from a claim that has none."""
    volume_spec = volume.spec
    preallocate = storage.config.spec.preallocation if volume_spec.preallocation is None else volume_spec.preallocation
    pod = {
        names.POD_PRIORITY_CLASS: volume_spec.priority_class_name,
        names.POD_SERVICE_ACCOUNT: volume_spec.service_account_name,
    }
    populated = spec.data_source_ref != volume_spec.claim.data_source_ref
    imports_directly = names.IMPORT_SOURCE in request and names.STATIC_VOLUMES not in request
    annotations = {
        **{key: value for key, value in volume.annotations.items() if is_passed_on(key, volume, populated=populated)},
        **{key: value for key, value in pod.items() if value},
        **request,
        **(initial_state(volume) if imports_directly else {}),
        names.CONTENT_TYPE: volume_spec.content_type or "kubevirt",
        names.PREALLOCATION_REQUESTED: str(bool(preallocate)).lower(),
        names.CREATED_FOR_DATA_VOLUME: volume.metadata.uid,
        names.DATA_VOLUME_SIZE: str(volume_spec.claim.requested_bytes),
        names.USE_POPULATOR: str(populated).lower(),
    }
    labels = {**names.CONTROLLER_LABELS, **volume.labels, names.APP_LABEL: names.APP}
    if not spec.block:
        labels[names.FILLING_UP_ALERT_LABEL] = "disabled"  # A disk is meant to fill its volume.
    metadata = {**volume.key._asdict(), "labels": labels, "annotations": annotations}
    return {"metadata": {**metadata, "ownerReferences": [volume.as_owner()]}, "spec": spec}
