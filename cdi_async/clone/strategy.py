"""How a clone is made, and how large its claim must be."""

from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from cdi_async.api import names, quantity
from cdi_async.api.conditions import Reason
from cdi_async.api.storage import Claim, ClaimSpec, VolumeSnapshot, VolumeSnapshotContent
from cdi_async.protocol import sizes
from cdi_async.runtime import Key
from cdi_async.storage.prime import MAX_ROUNDING
from cdi_async.storage.rendering import Storage, claim_size, with_size

# Tools compare the annotation cloneFallbackReason with these phrases, so the cause is added only in the Event.
_FALLBACK_PHRASES = {
    "NoPopulator": "In tree storage class does not support snapshot/clone",
    "NoVolumeSnapshotClass": "No compatible volumesnapshotclass found",
    "IncompatibleProvisioners": "Provisioners are incompatible",
    "NoProvisionerMatch": "The storageclass provisioner does not match the volumesnapshotcontent driver",
    "IncompatibleVolumeModes": "The volume modes of source and target are incompatible",
    "NoVolumeExpansion": "No volume expansion is possible",
}


class Strategy(StrEnum):
    CSI_CLONE = "csi-clone"
    SNAPSHOT = "snapshot"
    COPY = "copy"


class Choice(NamedTuple):
    strategy: Strategy
    fallback_reason: Reason | None = None
    fell_back: bool = False  # A faster one was asked for.
    snapshot_class: str = ""

    @property
    def fallback_annotation(self) -> str | None:
        reason = self.fallback_reason
        return _FALLBACK_PHRASES.get(reason.name, reason.message) if reason else None


def _fallback(name: str, cause: str) -> Reason:
    return Reason(name, f"{_FALLBACK_PHRASES[name]}. {cause}")


@dataclass(frozen=True, kw_only=True)
class Original:
    """The facts about a source claim or snapshot that decide the strategy and the size."""

    namespace: str
    snapshot: bool = False
    driver: str = ""
    storage_class: str | None = None
    block: bool | None = None  # An old snapshot does not say.
    capacity: int = 0  # 0 if a snapshot does not say.
    requested: int = 0  # Less than the capacity if the driver rounded it up.

    @classmethod
    def of_claim(cls, claim: Claim, driver: str) -> "Original":
        return cls(
            namespace=claim.namespace,
            driver=driver,
            storage_class=claim.spec.storage_class_name,
            block=claim.spec.block,
            capacity=max(claim.capacity_bytes, claim.spec.requested_bytes),
            requested=claim.spec.requested_bytes,
        )

    @classmethod
    def of_snapshot(cls, snapshot: VolumeSnapshot, content: VolumeSnapshotContent) -> "Original":
        annotations = snapshot.annotations  # A DataImportCron records what some drivers do not report.
        mode = content.spec.source_volume_mode or annotations.get(names.SOURCE_VOLUME_MODE)
        advised = 0
        with suppress(quantity.QuantityError):
            advised = quantity.to_bytes(annotations.get(names.ADVISED_RESTORE_SIZE, 0))
        size = quantity.to_bytes(snapshot.status.restore_size) or advised
        return cls(
            namespace=snapshot.namespace,
            snapshot=True,
            driver=content.spec.driver,
            block=mode == "Block" if mode else None,
            capacity=size,
            requested=advised if 0 < advised < size else size,
        )


@dataclass(frozen=True, kw_only=True)
class Target:
    key: Key
    spec: ClaimSpec  # With its class and modes. Its size is 0 if none was given.
    binds_at_once: bool = True
    movable: bool = False  # It can be created beside the source, since its volume is handed on afterwards.
    has_csi_driver: bool = True
    snapshots_served: bool = True
    asks_for: str = ""  # The strategy that the claim itself names.


def choose(original: Original, target: Target, storage: Storage) -> Choice:
    profile, override = storage.profile(target.spec.storage_class_name), storage.config.cdi.clone_strategy_override
    usual = profile.status.clone_strategy if profile and not original.snapshot else ""
    preferred = override or target.asks_for or usual
    if preferred == Strategy.COPY:
        if target.asks_for == Strategy.COPY:
            return Choice(Strategy.COPY)
        who = "cloneStrategyOverride in the CDI resource" if override else f"StorageProfile {profile and profile.name}"
        return Choice(Strategy.COPY, Reason("CopyConfigured", f"{who} says to copy"))
    if obstacle := _obstacle(original, target, storage):
        return Choice(Strategy.COPY, obstacle, fell_back=True)
    if original.snapshot:
        return Choice(Strategy.SNAPSHOT)
    no_csi_clone = _obstacle_to_csi_clone(original, target) if preferred == Strategy.CSI_CLONE else None
    if preferred == Strategy.CSI_CLONE and not no_csi_clone:
        return Choice(Strategy.CSI_CLONE)
    profiles = (storage.profile(original.storage_class), profile)
    snapshot_class = next((each.status.snapshot_class for each in profiles if each and each.status.snapshot_class), "")
    if snapshot_class and target.snapshots_served:
        return Choice(Strategy.SNAPSHOT, no_csi_clone, bool(no_csi_clone), snapshot_class)
    message = f"There is no VolumeSnapshotClass for the driver {original.driver}"
    both = f"{no_csi_clone.message}. {message}" if no_csi_clone else message
    return Choice(Strategy.COPY, _fallback("NoVolumeSnapshotClass", both), fell_back=True)


def _obstacle(original: Original, target: Target, storage: Storage) -> Reason | None:
    """What keeps the storage driver from making this clone in any way."""
    spec, size = target.spec, target.spec.requested_bytes
    storage_class = storage.storage_class(spec.storage_class_name)
    if not (storage_class and target.has_csi_driver):
        return _fallback("NoPopulator", "The target has no StorageClass with a CSI driver")
    if original.driver != storage_class.provisioner:
        message = f"The source is not on the target's provisioner, {storage_class.provisioner}"
        return _fallback("NoProvisionerMatch" if original.snapshot else "IncompatibleProvisioners", message)
    if original.block not in (None, spec.block):
        return _fallback("IncompatibleVolumeModes", f"Only the {'target' if spec.block else 'source'} is Block")
    if 0 < size < max(original.requested, original.capacity - MAX_ROUNDING):
        return Reason("TargetSmallerThanSource", f"The target is smaller than the source's {original.capacity} bytes")
    if 0 < original.capacity < size and not storage_class.allow_volume_expansion:
        message = f"The target is larger than the source, and StorageClass {storage_class.name} cannot expand volumes"
        return _fallback("NoVolumeExpansion", message)
    if spec.selector:
        return Reason("ExistingVolume", "The target selects a PersistentVolume, and a driver fills only a new one")
    if existing := existing_volume(target.key, with_size(spec, original.capacity or size), storage):
        return Reason(
            "ExistingVolume", f"The target could get PersistentVolume {existing}, and a driver fills only a new one"
        )
    return None


def existing_volume(key: Key, spec: ClaimSpec, storage: Storage) -> str:
    """The name of a PersistentVolume that Kubernetes would bind this claim to, ignoring its `dataSource`."""
    if spec.volume_name:
        return spec.volume_name
    for volume in (each for each in storage.volumes if each.status.phase == "Available" and not each.terminating):
        offer, holder = volume.spec, volume.spec.claim_ref
        meant = (
            (holder.namespace, holder.name) == key if holder else offer.storage_class_name == spec.storage_class_name
        )
        fits = (offer.volume_mode == "Block") == spec.block and set(spec.access_modes) <= set(offer.access_modes)
        if meant and fits and quantity.to_bytes(offer.capacity.get("storage", 0)) >= spec.requested_bytes:
            return volume.name
    return ""


def _obstacle_to_csi_clone(original: Original, target: Target) -> Reason | None:
    if original.namespace != target.key.namespace and not target.movable:
        return Reason("CrossNamespaceClone", "A CSI clone cannot leave its namespace")
    if not target.binds_at_once:
        return Reason("WaitsForFirstConsumer", "A CSI clone would read the source only once the target has a consumer")
    return None


def must_measure(original: Original, spec: ClaimSpec) -> bool:
    """Whether a copy's size depends on the length of the disk file, which only a pod can see."""
    return not (original.snapshot or original.block) and spec.requested_bytes < original.requested


def size_if_omitted(original: Original, disk_bytes: int, spec: ClaimSpec, storage: Storage) -> int:
    """The size of a copy for which none was given. `disk_bytes` is 0 unless the disk file was measured."""
    has_overhead = original.snapshot and not original.block
    return claim_size(sizes.round_up(disk_bytes or original.capacity), spec, storage, inflate=not has_overhead)


def room_needed(original: Original, disk_bytes: int, spec: ClaimSpec) -> int:
    """The bytes that a copy is known to need, or 0 if only the workers can tell."""
    if not original.block:
        return disk_bytes
    # A driver that rounded the source's device up is likely to do the same for the target's.
    return original.requested if spec.block else original.capacity
