"""Completes a claim's spec from its storage class and that class's StorageProfile."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from cdi_async.api import names, quantity
from cdi_async.api.storage import ClaimSpec, PersistentVolume, StorageClass
from cdi_async.api.storageprofile import ClaimPropertySet, StorageProfile
from cdi_async.errors import UserError
from cdi_async.protocol import sizes
from cdi_async.storage.config import Config

# What nearly every provisioner can give, and so what is assumed of a class whose modes are not known.
SAFE_MODES = (ClaimPropertySet(access_modes=("ReadWriteOnce",), volume_mode="Filesystem"),)


class RenderingError(UserError):
    """The claim cannot be made until a person changes something."""


class ProfilePendingError(RenderingError):
    """The StorageProfile is about to be filled in."""


@dataclass(frozen=True)
class Storage:
    """The cluster's storage classes, profiles and PersistentVolumes. Only Available volumes are needed."""

    classes: Sequence[StorageClass]
    profiles: Sequence[StorageProfile]
    volumes: Iterable[PersistentVolume]
    config: Config
    can_wait: bool = False  # Wait for a missing StorageProfile, even if it could only add a minimum size.

    def storage_class(self, name: str | None) -> StorageClass | None:
        return next((each for each in self.classes if each.name == name), None)

    def profile(self, name: str | None) -> StorageProfile | None:
        return next((each for each in self.profiles if each.name == name), None)


def default_class(classes: Iterable[StorageClass], *, archive: bool = False) -> StorageClass | None:
    """The default for virtual machines' disks, else Kubernetes' own. Among several: the newest, then by name."""
    by_name = sorted(classes, key=lambda each: each.name)
    for mark in (names.DEFAULT_CLASS,) if archive else (names.DEFAULT_VIRT_CLASS, names.DEFAULT_CLASS):
        if marked := [each for each in by_name if each.annotations.get(mark) == "true"]:
            return max(marked, key=lambda each: each.metadata.creation_timestamp)
    return None


def complete_sets(sets: Iterable[ClaimPropertySet]) -> tuple[ClaimPropertySet, ...]:
    return tuple(each for each in sets if each.access_modes and each.volume_mode)


def known_modes(profile: StorageProfile) -> tuple[ClaimPropertySet, ...]:
    return complete_sets(profile.spec.claim_property_sets) or profile.status.claim_property_sets


def is_filled_in(profile: StorageProfile) -> bool:
    """Whether the profile's status has been written. It may still list no modes."""
    return bool(profile.status.storage_class or profile.status.claim_property_sets)


def with_modes(spec: ClaimSpec, storage: Storage, *, archive: bool = False) -> ClaimSpec:
    """`spec` with its class, access modes and volume mode filled in."""
    if spec.volume_mode == "FromStorageProfile":
        spec = replace(spec, volume_mode="")
    if archive:
        if spec.block:
            raise RenderingError("ContentType Archive cannot have block volumeMode. Ask for a Filesystem volume.")
        spec = replace(spec, volume_mode="Filesystem")
    if spec.storage_class_name is None and (default := default_class(storage.classes, archive=archive)):
        spec = replace(spec, storage_class_name=default.name)
    known, profile = storage.storage_class(spec.storage_class_name), storage.profile(spec.storage_class_name)
    if known and not profile and storage.can_wait:
        raise ProfilePendingError(
            f"StorageProfile {known.name} does not exist yet. If this lasts, see that the storageprofile controller "
            "runs, or use spec.pvc in place of spec.storage."
        )
    if spec.access_modes and spec.volume_mode:
        return spec
    if not known:
        return _modes_from_volumes(spec, storage.volumes)
    offered = profile and (known_modes(profile) or (SAFE_MODES if is_filled_in(profile) else ()))
    if not offered:
        raise ProfilePendingError(
            f"StorageProfile {spec.storage_class_name} has no claimPropertySets yet. If this lasts, set them in its "
            "spec, or give accessModes and volumeMode here."
        )
    return _modes_from_profile(spec, offered)


def _modes_from_profile(spec: ClaimSpec, offered: Sequence[ClaimPropertySet]) -> ClaimSpec:
    if spec.access_modes:
        sharing = (each.volume_mode for each in offered if set(each.access_modes) & set(spec.access_modes))
        return replace(spec, volume_mode=next(sharing, "Filesystem"))
    for each in offered:
        if spec.volume_mode in ("", each.volume_mode):
            return replace(spec, access_modes=each.access_modes, volume_mode=each.volume_mode)
    raise RenderingError(
        f"StorageProfile {spec.storage_class_name} has no accessMode for volumeMode {spec.volume_mode}. "
        "Give accessModes here, or add that volumeMode to the profile's spec.claimPropertySets."
    )


def _modes_from_volumes(spec: ClaimSpec, volumes: Iterable[PersistentVolume]) -> ClaimSpec:
    for volume in sorted(volumes, key=lambda each: each.name):
        offer, mode = volume.spec, volume.spec.volume_mode or "Filesystem"
        if (
            volume.status.phase == "Available"
            and offer.storage_class_name == (spec.storage_class_name or "")
            and spec.volume_mode in ("", mode)
            and set(spec.access_modes) <= set(offer.access_modes)
            and quantity.to_bytes(offer.capacity.get("storage", 0)) >= spec.requested_bytes
        ):
            writable_first = sorted(offer.access_modes, key=lambda each: each == "ReadOnlyMany")
            return replace(spec, access_modes=spec.access_modes or tuple(writable_first[:1]), volume_mode=mode)
    if spec.access_modes:
        return spec
    remedy = (
        f"StorageClass {spec.storage_class_name} does not exist: create it"
        if spec.storage_class_name
        else "There is no default StorageClass: mark one as the default, name one in storageClassName"
    )
    raise RenderingError(
        f"PVC spec is missing accessMode and no storageClass to choose profile. {remedy}, or give accessModes."
    )


def claim_size(disk_bytes: int, spec: ClaimSpec, storage: Storage, *, inflate: bool = True) -> int:
    """What to request so that a disk of this size fits. `spec` comes from `with_modes`."""
    if inflate and not spec.block:
        disk_bytes = sizes.required(disk_bytes, storage.config.overhead(spec.storage_class_name))
    profile = storage.profile(spec.storage_class_name)
    try:
        least = quantity.to_bytes(profile.annotations.get(names.MINIMUM_CLAIM_SIZE, 0)) if profile else 0
    except quantity.QuantityError:
        least = 0
    return max(disk_bytes, least)


def with_size(spec: ClaimSpec, size: int) -> ClaimSpec:
    """`spec` with this size. An unchanged size keeps its spelling, such as 1Gi."""
    if size == spec.requested_bytes:
        return spec
    return replace(spec, resources=replace(spec.resources, requests={**spec.resources.requests, "storage": str(size)}))


def render(spec: ClaimSpec, storage: Storage, *, archive: bool = False, inflate: bool = True) -> ClaimSpec:
    """The claim for a `storage` spec, whose size is that of the disk."""
    spec = with_modes(spec, storage, archive=archive)
    return with_size(spec, claim_size(spec.requested_bytes, spec, storage, inflate=inflate))
