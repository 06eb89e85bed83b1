"""Whether a DataVolume is filled through a populator, and the source object and claim that ask for that."""

from contextlib import suppress

from msgspec.structs import replace

from cdi_async.api import names
from cdi_async.api.datavolume import DataVolume, ImportSource
from cdi_async.api.populators import SOURCE_KINDS, VolumeCloneSource, VolumeImportSource, VolumeUploadSource
from cdi_async.api.storage import Claim, ClaimSourceRef, ClaimSpec, VolumeSnapshot
from cdi_async.clone import temporary_objects
from cdi_async.clone.context import Clone
from cdi_async.clone.strategy import existing_volume
from cdi_async.clone.target import TargetPlan
from cdi_async.runtime import Json, Key, Resource
from cdi_async.storage.claim_state import Annotations
from cdi_async.storage.data_volume_request import request_hash, was_made_for
from cdi_async.storage.prime import can_populate, has_driver
from cdi_async.storage.rendering import default_class
from cdi_async.storage.requests import is_true, populator_request
from cdi_async.transfer.blockers import BlockedError
from cdi_async.transfer.context import WorkerContext


def mode_annotations(context: WorkerContext, volume: DataVolume, claim: Claim | None) -> Annotations:
    """`storage.usePopulator` as it should be. KubeVirt's restore needs it there, even before the class is known."""
    given = volume.annotations.get(names.USE_POPULATOR)
    if given is not None and volume.status.phase == "Succeeded":
        return {}
    chosen = is_own_target(volume, claim) if claim else _choose(context, volume)
    return {
        names.USE_POPULATOR: str(bool(chosen)).lower(),
        names.USE_POPULATOR_PROVISIONAL: "true" if chosen is None else None,
    }


def is_own_target(volume: DataVolume, claim: Claim) -> bool:
    """Whether a populator fills the claim from the DataVolume's `source` or `sourceRef`."""
    return bool(populator_request(claim)) and was_made_for(volume, claim) and not volume.spec.claim.data_source_ref


def _choose(context: WorkerContext, volume: DataVolume) -> bool | None:
    """None until the class is known."""
    annotations, spec, storage = volume.annotations, volume.spec.claim, context.storage
    given = annotations.get(names.USE_POPULATOR)
    if names.USE_POPULATOR_PROVISIONAL in annotations and not is_true(given):
        given = None
    begun_directly = given is None and names.CLONE_TYPE in annotations
    declined = given is not None and not is_true(given)
    has_own_volume = spec.data_source or spec.data_source_ref or spec.volume_name or spec.selector
    if declined or begun_directly or has_own_volume or spec.storage_class_name == "":
        return False
    if not all(context.cache.serves(kind) for kind in SOURCE_KINDS):
        return False
    plain_default = volume.spec.pvc is not None or volume.spec.content_type == "archive"
    named = spec.storage_class_name
    storage_class = storage.storage_class(named) if named else default_class(storage.classes, archive=plain_default)
    if not storage_class:
        return None if given is None else True
    return can_populate(storage_class) and (has_driver(context.cache, storage_class) or given is not None)


def is_wanted(volume: DataVolume) -> bool:
    return volume.annotations.get(names.USE_POPULATOR) == "true"


def suits(clone: Clone[DataVolume], spec: ClaimSpec) -> bool:
    """Whether a new volume will be provisioned. One that exists would bind the target before it is filled."""
    storage, name = clone.storage, spec.storage_class_name
    has_class = storage.storage_class(name) if name else default_class(storage.classes, archive=True)
    return bool(has_class) and not existing_volume(clone.owner.key, spec, storage)


async def target_plan(clone: Clone[DataVolume], spec: ClaimSpec) -> TargetPlan:
    """Create the DataVolume's source object, and plan a claim that names it."""
    volume = clone.owner
    kind, key, source_spec = _source_object(clone)
    await clone.ensure(kind, {"metadata": temporary_objects.metadata(key, volume), "spec": source_spec})
    measured = (names.CLONE_SOURCE, names.CLONE_DISK_SIZE)
    annotations = {key: volume.annotations[key] for key in measured if key in volume.annotations}
    if key.namespace != volume.namespace:
        annotations[names.DATA_SOURCE_NAMESPACE] = key.namespace
    if not clone.storage.config.enabled(names.HONOR_WAIT_FOR_FIRST_CONSUMER):
        annotations[names.BIND_IMMEDIATELY] = ""
    reference = ClaimSourceRef(api_group=names.GROUP, kind=kind.kind.name, name=key.name)
    return TargetPlan(replace(spec, data_source_ref=reference), annotations)


async def refresh_source_object(clone: Clone[DataVolume]) -> None:
    """Replace a VolumeImportSource that still shows the source as it was before a correction."""
    volume, context = clone.owner, clone.context
    if not request_hash(volume):
        return
    kind, key, spec = _source_object(clone)
    found = context.cache.get(VolumeImportSource, key)
    if found and temporary_objects.is_temporary(found) and found.spec.source != spec["source"]:
        await context.client.delete(found)
    elif not found and volume.metadata.generation > 1:
        with suppress(BlockedError):  # The import does not depend on it.
            await clone.ensure(kind, {"metadata": temporary_objects.metadata(key, volume), "spec": spec})


def _source_object(clone: Clone[DataVolume]) -> tuple[type[Resource], Key, Json]:
    volume, uid = clone.owner, clone.owner.metadata.uid
    spec = volume.spec
    if source := clone.request.source:
        named = VolumeSnapshot.kind if source.snapshot else Claim.kind
        reference = {"apiGroup": named.group or None, "kind": named.name, "name": source.key.name}
        fields: Json = {"source": reference, "preallocation": spec.preallocation}
        return VolumeCloneSource, Key(source.key.namespace, f"volume-clone-source-{uid}"), fields
    assert spec.source
    fields = {"contentType": spec.content_type or None, "preallocation": spec.preallocation}
    if spec.source.upload is not None:
        return VolumeUploadSource, Key(volume.namespace, f"volume-upload-source-{uid}"), fields
    imported = ImportSource(**{spec.source.member: getattr(spec.source, spec.source.member)})
    return VolumeImportSource, Key(volume.namespace, f"volume-import-source-{uid}"), fields | {"source": imported}
