"""What a populator's target asks for, from its DataVolume or else from the source object that it names."""

from dataclasses import replace
from typing import NamedTuple

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.populators import VolumeCloneSource, VolumeImportSource, VolumeImportSourceSpec, VolumeUploadSource
from cdi_async.api.storage import Claim, VolumeSnapshot
from cdi_async.clone.authorization import NOT_AUTHORIZED
from cdi_async.clone.context import invalid
from cdi_async.clone.request import CloneRequest, CloneSource, populator_request_of, request_of
from cdi_async.runtime import Cache, Key
from cdi_async.runtime.objects import R
from cdi_async.storage import import_source
from cdi_async.storage.data_volume_request import full_request, was_made_for
from cdi_async.storage.requests import Request, populator_request
from cdi_async.transfer.blockers import BlockedError


class Content(NamedTuple):
    """Either `request`, the annotations of an import or upload, or `clone`."""

    request: dict[str, str]
    clone: CloneRequest[Claim] | None = None
    content_type: str = ""
    preallocation: bool | None = None
    volume: DataVolume | None = None  # The DataVolume that asks for this import or upload.
    import_spec: VolumeImportSourceSpec | None = None  # Without a DataVolume, this has the checkpoints.


def requested_content(cache: Cache, target: Claim) -> Content:
    """Raises `BlockedError`. A DataVolume alone says what is written, whatever becomes of its source object."""
    volume = cache.get(DataVolume, target.key)
    if volume and volume.controls(target) and was_made_for(volume, target) and not volume.spec.claim.data_source_ref:
        return _of_data_volume(volume, target)
    reference = target.spec.data_source_ref
    if reference and reference.namespace not in ("", target.namespace):
        message = "cross-namespace with resource grants is not supported yet. Create the PVC anew without a namespace"
        raise BlockedError(Reason("ErrClaimNotValid", f"{message} in dataSourceRef, or use a DataVolume."))
    match populator_request(target):
        case Request.IMPORT:
            return _of_import_source(_named(cache, VolumeImportSource, target), target)
        case Request.UPLOAD:
            spec = _named(cache, VolumeUploadSource, target).spec
            return Content({names.UPLOAD_TARGET: ""}, None, spec.content_type, spec.preallocation)
    if (namespace := target.annotations.get(names.DATA_SOURCE_NAMESPACE, target.namespace)) != target.namespace:
        message = f"Only a DataVolume can clone from namespace {namespace:.63}. Create one in place of this PVC."
        raise BlockedError(Reason(NOT_AUTHORIZED, message))
    return _of_clone_source(_named(cache, VolumeCloneSource, target), target)


def _of_data_volume(volume: DataVolume, target: Claim) -> Content:
    spec, request = volume.spec, request_of(volume)
    if populator_request(target) is not Request.CLONE:
        return Content(full_request(volume), None, spec.content_type, spec.preallocation, volume)
    if not request.source:
        raise BlockedError(Reason())  # The DataVolume controller is about to pin one.
    clone = populator_request_of(target, request.source, request.priority_class, request)
    return Content({}, replace(clone, content_type=request.content_type), request.content_type, spec.preallocation)


def _of_import_source(source: VolumeImportSource, target: Claim) -> Content:
    spec = source.spec
    request = import_source.import_annotations(spec.source) if spec.source else {}
    if spec.target_claim not in ("", target.name):
        message = (
            f"VolumeImportSource {source.name} is for PVC {spec.target_claim:.253} only. Create another for this one."
        )
        raise BlockedError(Reason("ErrClaimNotValid", message), watched=True)
    if unsupported := import_source.unsupported(request) if request else "It names no source. Create it anew with one.":
        raise BlockedError(
            Reason("UnsupportedSource", f"VolumeImportSource {source.name}: {unsupported}"), watched=True
        )
    return Content(request, None, spec.content_type, spec.preallocation, import_spec=spec)


def _of_clone_source(source: VolumeCloneSource, target: Claim) -> Content:
    spec = source.spec
    if spec.source.kind not in (Claim.kind.name, VolumeSnapshot.kind.name):
        raise invalid(f"VolumeCloneSource {source.name} must name a {Claim.kind.name} or a {VolumeSnapshot.kind.name}.")
    named = CloneSource(Key(target.namespace, spec.source.name), spec.source.kind == VolumeSnapshot.kind.name)
    clone = populator_request_of(target, named, spec.priority_class_name)
    return Content({}, clone, clone.content_type, spec.preallocation)


def _named(cache: Cache, kind: type[R], target: Claim) -> R:
    assert target.spec.data_source_ref
    key = Key(target.namespace, target.spec.data_source_ref.name)
    if not (found := cache.get(kind, key)):
        message = f"{kind.kind.name} {key} does not exist. Create it, and the work starts by itself."
        raise BlockedError(Reason("PopulatorSourceNotFound", message), watched=True)
    return found
