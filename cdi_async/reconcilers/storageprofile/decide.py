"""Computes a StorageProfile's status and annotations."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime

from cdi_async.api import names
from cdi_async.api.conditions import set_condition
from cdi_async.api.storage import PersistentVolume, StorageClass, VolumeSnapshotClass
from cdi_async.api.storageprofile import ClaimPropertySet, StorageProfile, StorageProfileSpec, StorageProfileStatus
from cdi_async.reconcilers.storageprofile.provisioners import Advice, advice_for, has_modes_for
from cdi_async.storage.rendering import complete_sets

NO_PROVISIONER = "kubernetes.io/no-provisioner"
LABELS = {**names.CONTROLLER_LABELS, names.ROLE_LABEL: ""}

_CLONE_STRATEGIES = ("copy", "snapshot", "csi-clone")
_CRON_FORMATS = ("pvc", "snapshot")
# A disk has to be written, so the read-only modes come after all others.
_STATIC_ORDER = (
    *(
        (access, volume)
        for volume in ("Filesystem", "Block")
        for access in ("ReadWriteOnce", "ReadWriteMany", "ReadWriteOncePod")
    ),
    ("ReadOnlyMany", "Filesystem"),
    ("ReadOnlyMany", "Block"),
)


def status_for(
    profile: StorageProfile,
    storage_class: StorageClass,
    volumes: Iterable[PersistentVolume],
    snapshot_classes: Iterable[VolumeSnapshotClass],
    now: datetime,
) -> StorageProfileStatus:
    """The profile's status. `volumes` are those of the class, and matter only if it has no provisioner."""
    spec, advice = profile.spec, advice_for(storage_class)
    usable = [each.name for each in _ranked(snapshot_classes, storage_class)]
    snapshot_class = _first_of(usable, spec.snapshot_class, *usable)
    chosen = complete_sets(spec.claim_property_sets)
    static = _static_modes(volumes) if storage_class.provisioner == NO_PROVISIONER else ()
    reason, message = _recognition(storage_class, advice, chosen=bool(chosen), static=bool(static))
    message = " ".join((message, *_ignored(spec, storage_class, usable)))
    return StorageProfileStatus(
        observed_generation=profile.metadata.generation,
        storage_class=storage_class.name,
        provisioner=storage_class.provisioner,
        # Never an assumption: KubeVirt takes these for facts when it chooses the modes of a machine's state.
        claim_property_sets=chosen or advice.claim_property_sets or static,
        snapshot_class=snapshot_class,
        clone_strategy=_first_of(
            _CLONE_STRATEGIES,
            spec.clone_strategy,
            storage_class.annotations.get(names.CLONE_STRATEGY, ""),
            advice.clone_strategy if snapshot_class or advice.clone_strategy != "snapshot" else "copy",
        ),
        data_import_cron_source_format=_first_of(
            _CRON_FORMATS, spec.data_import_cron_source_format, advice.cron_format if snapshot_class else "pvc"
        ),
        conditions=set_condition(profile.status.conditions, "Recognized", bool(advice.modes), reason, message, now=now),
    )


def annotations_for(
    profile: StorageProfile, storage_class: StorageClass, snapshot_classes: Iterable[VolumeSnapshotClass]
) -> dict[str, str | None]:
    """The annotations to set, or with None to remove. A minimum size or access rule that is there already stays."""
    advice = advice_for(storage_class)
    advised = {
        names.MINIMUM_CLAIM_SIZE: advice.minimum_size,
        names.CRON_READ_WRITE_ONCE: "true" if advice.cron_read_write_once else "",
    }
    wanted: dict[str, str | None] = {
        name: value for name, value in advised.items() if value and name not in profile.annotations
    }
    if needed := advice.cron_snapshot_parameters.items():
        fitting = (each for each in _ranked(snapshot_classes, storage_class) if needed <= each.parameters.items())
        wanted[names.CRON_SNAPSHOT_CLASS] = next((each.name for each in fitting), None)
    return wanted


def is_generated(profile: StorageProfile) -> bool:
    """Whether we or CDI made it. A profile with a spec and no status was written by hand, whatever its labels."""
    labelled = profile.labels.get(names.APP_LABEL) == names.APP
    return labelled and (bool(profile.status.storage_class) or profile.spec == StorageProfileSpec())


def _first_of(allowed: Sequence[str], *candidates: str) -> str:
    return next((each for each in candidates if each in allowed), "")


def _ranked(snapshot_classes: Iterable[VolumeSnapshotClass], storage_class: StorageClass) -> list[VolumeSnapshotClass]:
    """The snapshot classes of this provisioner: the default first, then by name."""
    own = (each for each in snapshot_classes if each.driver == storage_class.provisioner)
    return sorted(own, key=lambda each: (each.annotations.get(names.DEFAULT_SNAPSHOT_CLASS) != "true", each.name))


def _static_modes(volumes: Iterable[PersistentVolume]) -> tuple[ClaimPropertySet, ...]:
    offered = {(access, each.spec.volume_mode or "Filesystem") for each in volumes for access in each.spec.access_modes}
    return tuple(
        ClaimPropertySet(access_modes=(access,), volume_mode=volume)
        for access, volume in _STATIC_ORDER
        if (access, volume) in offered
    )


def _recognition(storage_class: StorageClass, advice: Advice, *, chosen: bool, static: bool) -> tuple[str, str]:
    if advice.modes:
        return "RecognizedProvisioner", "Provisioner is recognized"
    if chosen:
        origin = "The modes are those in spec.claimPropertySets."
    elif static:
        origin = "The modes are those of the class's PersistentVolumes."
    else:
        origin = "ReadWriteOnce and Filesystem are assumed. Set spec.claimPropertySets if the storage offers others."
    if has_modes_for(storage_class.provisioner):
        return "UnrecognizedStorageClassParameters", f"Storage class parameters are not recognized. {origin}"
    return "UnrecognizedProvisioner", f"Provisioner is not recognized. {origin}"


def _ignored(spec: StorageProfileSpec, storage_class: StorageClass, snapshot_classes: Sequence[str]) -> Iterator[str]:
    """A remark for each setting that has no effect."""
    annotated = storage_class.annotations.get(names.CLONE_STRATEGY, "")
    for where, value, allowed in (
        ("spec.cloneStrategy", spec.clone_strategy, _CLONE_STRATEGIES),
        (f"the class's annotation {names.CLONE_STRATEGY}", annotated, _CLONE_STRATEGIES),
        ("spec.dataImportCronSourceFormat", spec.data_import_cron_source_format, _CRON_FORMATS),
    ):
        if value and value not in allowed:
            yield f"(Ignoring {where}: use one of {', '.join(allowed)}.)"
    if spec.snapshot_class and spec.snapshot_class not in snapshot_classes:
        yield f"(Ignoring spec.snapshotClass: name a VolumeSnapshotClass whose driver is {storage_class.provisioner}.)"
    if complete_sets(spec.claim_property_sets) != spec.claim_property_sets:
        yield "(Ignoring entries of spec.claimPropertySets: give each both accessModes and volumeMode.)"
