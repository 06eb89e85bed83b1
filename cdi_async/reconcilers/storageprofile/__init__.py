"""Keeps a StorageProfile for each StorageClass."""

from collections.abc import Iterable

from cdi_async.api.storage import PersistentVolume, StorageClass, VolumeSnapshotClass
from cdi_async.api.storageprofile import StorageProfile
from cdi_async.reconcilers.storageprofile.decide import (
    LABELS,
    NO_PROVISIONER,
    annotations_for,
    is_generated,
    status_for,
)
from cdi_async.runtime import Cache, Context, Controller, Index, Key, Source, Watch, metadata_patch, same_name
from cdi_async.transfer.settings import Settings

by_class = Index(PersistentVolume, lambda it: (it.spec.storage_class_name,))
by_provisioner = Index(StorageClass, lambda it: (it.provisioner,))


async def reconcile(context: Context, key: Key) -> None:
    cache, client = context.cache, context.client
    profile, storage_class = cache.get(StorageProfile, key), cache.get(StorageClass, key)
    if not storage_class:
        if profile and is_generated(profile) and not await client.get(StorageClass, key):
            await client.delete(profile, if_unchanged=True)
        return

    # Annotations go first: whoever finds a status may take the profile for complete.
    snapshot_classes = cache.list(VolumeSnapshotClass, skip_unreadable=True)
    annotations = annotations_for(profile or StorageProfile(), storage_class, snapshot_classes)
    if profile:
        profile = await client.patch(profile, metadata_patch(profile, annotations=annotations))
    else:
        present = {name: value for name, value in annotations.items() if value}
        metadata = {"name": key.name, "labels": LABELS, "annotations": present}
        profile = await client.create(StorageProfile, {"metadata": metadata, "spec": {}})

    status = status_for(profile, storage_class, _volumes(cache, key.name), snapshot_classes, context.now())
    await client.patch_status(profile, status)


def _volumes(cache: Cache, storage_class: str) -> Iterable[PersistentVolume]:
    for key in cache.lookup(by_class, storage_class):
        if volume := cache.get(PersistentVolume, key):
            yield volume


def _static_class(cache: Cache, volume: PersistentVolume) -> Iterable[Key]:
    found = cache.get(StorageClass, Key("", volume.spec.storage_class_name))
    return (found.key,) if found and found.provisioner == NO_PROVISIONER else ()


def controller(_: Settings) -> Controller:
    return Controller(
        StorageClass,
        reconcile,
        name="storageprofile",
        workers=4,
        watches=(
            Watch(StorageProfile, same_name),
            Watch(
                PersistentVolume,
                _static_class,
                on=lambda it: (it.spec.storage_class_name, it.spec.access_modes, it.spec.volume_mode),
            ),
            Watch(
                Source(VolumeSnapshotClass, optional=True), lambda cache, it: cache.lookup(by_provisioner, it.driver)
            ),
        ),
    )
