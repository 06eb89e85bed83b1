"""The snapshot from which a driver fills a clone's claim, and the claim from which a snapshot is copied."""

from typing import Any

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.storage import (
    Claim,
    ClaimSource,
    ClaimSpec,
    StorageClass,
    VolumeSnapshot,
    VolumeSnapshotClass,
    VolumeSnapshotContent,
)
from cdi_async.clone import receipts, temporary_objects
from cdi_async.clone.context import SOURCE_UID, Clone, invalid
from cdi_async.clone.source import content_of
from cdi_async.clone.strategy import Original, existing_volume
from cdi_async.runtime import Key
from cdi_async.storage.rendering import Storage, with_size
from cdi_async.transfer.blockers import BlockedError

SNAPSHOT_PHASE = "SnapshotForSmartCloneInProgress"
RESTORE_PHASE = "CloneFromSnapshotSourceInProgress"

# Without it a bound content keeps its finalizer. The snapshot controller forgets it if a mirror is deleted half bound.
_BEING_DELETED = {"snapshot.storage.kubernetes.io/volumesnapshot-being-deleted": "yes"}


def as_data_source(snapshot: VolumeSnapshot) -> ClaimSource:
    return ClaimSource(api_group=snapshot.kind.group, kind=snapshot.kind.name, name=snapshot.name)


async def _ready(clone: Clone[Any], snapshot: VolumeSnapshot, phase: str, message: str) -> VolumeSnapshotContent:
    if content := await content_of(clone, snapshot):
        return content
    if error := snapshot.status.error:  # The snapshot controller keeps trying.
        reason = Reason("ErrSnapshotFailed", f"VolumeSnapshot {snapshot.key} has an error: {error.message:.500}")
        raise BlockedError(reason, phase=phase, in_progress=True)
    raise BlockedError(Reason(phase, message), phase=phase, routine=True, in_progress=True)


async def take(clone: Clone[Any], source: Claim, snapshot_class: str) -> tuple[VolumeSnapshot, VolumeSnapshotContent]:
    metadata = temporary_objects.metadata(Key(source.namespace, clone.request.snapshot_name), clone.owner)
    metadata["annotations"][SOURCE_UID] = source.metadata.uid
    spec = {"source": {"persistentVolumeClaimName": source.name}, "volumeSnapshotClassName": snapshot_class}
    snapshot = await clone.ensure(VolumeSnapshot, {"metadata": metadata, "spec": spec}, SNAPSHOT_PHASE)
    if snapshot.annotations.get(SOURCE_UID) != source.metadata.uid:
        raise invalid(f"The source pvc {source.key} was replaced, so its snapshot is taken anew.", watched=False)
    message = f"Creating snapshot for smart-clone is in progress (for pvc {source.key})"
    content = await _ready(clone, snapshot, SNAPSHOT_PHASE, message)
    await clone.context.client.verify_current(source)
    return snapshot, content


async def _surviving_class(clone: Clone[Any], content: VolumeSnapshotContent) -> str:
    """The content's class, if it still exists. A mirror may need its credentials, but hangs on a missing one."""
    name = content.spec.volume_snapshot_class_name
    found = await clone.context.client.get(VolumeSnapshotClass, Key("", name)) if name else None
    return name if found and found.driver == content.spec.driver else ""


async def in_target_namespace(
    clone: Clone[Any], snapshot: VolumeSnapshot, content: VolumeSnapshotContent, phase: str
) -> VolumeSnapshot:
    """The snapshot, or a mirror of it in the target's namespace: a claim can restore only from its own.

    A mirror is a second VolumeSnapshot and content with the same snapshot handle.
    """
    owner, name, namespace = clone.owner, clone.request.snapshot_name, clone.request.target.namespace
    if snapshot.namespace == namespace:
        return snapshot
    class_name = await _surviving_class(clone, content)
    spec = {
        "driver": content.spec.driver,
        "deletionPolicy": "Retain",  # With Delete, removing the mirror would destroy the original.
        "source": {"snapshotHandle": content.status.snapshot_handle},
        "sourceVolumeMode": content.spec.source_volume_mode,
        "volumeSnapshotClassName": class_name,
        "volumeSnapshotRef": {"namespace": namespace, "name": name},
    }
    metadata = temporary_objects.metadata(Key("", name), owner)
    metadata["annotations"] |= _BEING_DELETED
    body = {"metadata": metadata, "spec": {key: value for key, value in spec.items() if value}}
    mirrored = await clone.ensure(VolumeSnapshotContent, body, phase)
    metadata = temporary_objects.metadata(Key(namespace, name), owner)
    body = {"metadata": metadata, "spec": {"source": {"volumeSnapshotContentName": name}}}
    mirror = await clone.ensure(VolumeSnapshot, body, phase)
    moved = mirrored.spec.source.snapshot_handle != content.status.snapshot_handle
    lost_class = mirrored.spec.volume_snapshot_class_name not in ("", class_name)
    if moved or lost_class or mirrored.spec.volume_snapshot_ref.uid not in ("", mirror.metadata.uid):
        raise invalid(
            f"The mirror of VolumeSnapshot {snapshot.key} no longer matches it, and is made anew.", watched=False
        )
    await _ready(clone, mirror, phase, f"Making VolumeSnapshot {snapshot.key} available in {namespace}")
    return mirror


def restoring_class(original: Original, spec: ClaimSpec, storage: Storage) -> StorageClass:
    """The class to restore a snapshot with: the target's if it has the right driver, else the first that does."""
    able = [each for each in storage.classes if each.provisioner == original.driver]
    if not able:
        raise invalid(f"No StorageClass has the source snapshot's driver, {original.driver}. Create one.")
    return min(able, key=lambda each: (each.name != spec.storage_class_name, each.name))


async def restore_for_copy(clone: Clone[Any], snapshot: VolumeSnapshot, original: Original, target: ClaimSpec) -> None:
    key = clone.request.restored_claim(snapshot.key)
    block = target.block if original.block is None else original.block
    spec = ClaimSpec(
        access_modes=("ReadWriteOnce",),
        volume_mode="Block" if block else "Filesystem",
        storage_class_name=restoring_class(original, target, clone.storage).name,
        data_source=as_data_source(snapshot),
    )
    spec = with_size(spec, original.capacity or target.requested_bytes)
    if existing := existing_volume(key, spec, clone.storage):
        raise invalid(
            f"A PVC that restores the source snapshot would be bound to PersistentVolume {existing}, and stay "
            "without the data. Remove that volume, or reserve it with a claimRef."
        )
    metadata = temporary_objects.metadata(key, clone.owner)
    metadata["annotations"][names.CONTENT_TYPE] = clone.request.content_type
    metadata["annotations"] |= receipts.held_back(receipts.inherited(clone.context.cache, snapshot))
    metadata["labels"]["velero.io/exclude-from-backup"] = "true"
    await clone.ensure(Claim, {"metadata": metadata, "spec": spec})
