"""Kubernetes' storage kinds, with only the fields that we read. A claim's spec is whole: DataVolumes embed it."""

from typing import Annotated

from cdi_async.api import quantity
from cdi_async.api.common import LabelSelector, ObjectReference, Resources
from cdi_async.runtime.crd.schema import Schema
from cdi_async.runtime.objects import Kind, Model, Resource


class ClaimSource(Model, frozen=True, kw_only=True):
    api_group: str | None = ""  # The API server spells an absent one as null.
    """The object's API group. Empty for a PersistentVolumeClaim."""
    kind: str
    """The object's kind."""
    name: str
    """The object's name."""


class ClaimSourceRef(ClaimSource, frozen=True, kw_only=True):
    namespace: str = ""
    """Not supported: the object must be in the claim's namespace."""


class ClaimSpec(Model, frozen=True, kw_only=True):
    access_modes: Annotated[tuple[str, ...], Schema(maxItems=64)] = ()
    """ReadWriteOnce, ReadOnlyMany, ReadWriteMany or ReadWriteOncePod."""
    volume_mode: str = ""
    """Filesystem or Block. Under `storage` also FromStorageProfile, which is the same as leaving it out."""
    resources: Resources = Resources()
    """The size, in `requests.storage`."""
    storage_class_name: str | None = None
    """The StorageClass. Left out, it is the default class; empty, it is none."""
    volume_name: str = ""
    """A particular PersistentVolume to bind to."""
    selector: LabelSelector | None = None
    """Labels that the PersistentVolume must have."""
    data_source: ClaimSource | None = None
    """An object from which the storage driver or a populator fills the volume."""
    data_source_ref: ClaimSourceRef | None = None
    """Like `dataSource`, for any kind of object."""

    @property
    def block(self) -> bool:
        return self.volume_mode == "Block"

    @property
    def requested_bytes(self) -> int:
        """0 if no size is given."""
        return quantity.to_bytes(self.resources.requests.get("storage", 0))


class FullClaimSpec(ClaimSpec, frozen=True, kw_only=True):
    volume_attributes_class_name: str | None = None
    """The VolumeAttributesClass."""


class ClaimCondition(Model, frozen=True, kw_only=True):
    type: str = ""


class ClaimStatus(Model, frozen=True, kw_only=True):
    phase: str = ""
    capacity: dict[str, str] = {}
    conditions: tuple[ClaimCondition, ...] = ()


class Claim(Resource, frozen=True, kw_only=True):
    kind = Kind("v1", "PersistentVolumeClaim", "persistentvolumeclaims")

    spec: FullClaimSpec = FullClaimSpec()
    status: ClaimStatus = ClaimStatus()

    @property
    def bound(self) -> bool:
        return self.status.phase == "Bound"

    @property
    def capacity_bytes(self) -> int:
        """0 until it is bound."""
        return quantity.to_bytes(self.status.capacity.get("storage", 0))


class PersistentVolumeSpec(Model, frozen=True, kw_only=True):
    storage_class_name: str = ""
    access_modes: tuple[str, ...] = ()
    volume_mode: str = ""
    capacity: dict[str, str] = {}
    claim_ref: ObjectReference | None = None


class PersistentVolumeStatus(Model, frozen=True, kw_only=True):
    phase: str = ""


class PersistentVolume(Resource, frozen=True, kw_only=True):
    kind = Kind("v1", "PersistentVolume", "persistentvolumes", namespaced=False)

    spec: PersistentVolumeSpec = PersistentVolumeSpec()
    status: PersistentVolumeStatus = PersistentVolumeStatus()


class StorageClass(Resource, frozen=True, kw_only=True):
    kind = Kind("storage.k8s.io/v1", "StorageClass", "storageclasses", namespaced=False)

    provisioner: str = ""
    parameters: dict[str, str] = {}
    volume_binding_mode: str = ""
    allow_volume_expansion: bool = False

    @property
    def waits_for_consumer(self) -> bool:
        return self.volume_binding_mode == "WaitForFirstConsumer"


class CSIDriver(Resource, frozen=True, kw_only=True):
    kind = Kind("storage.k8s.io/v1", "CSIDriver", "csidrivers", namespaced=False)


class SnapshotSource(Model, frozen=True, kw_only=True):
    persistent_volume_claim_name: str = ""
    volume_snapshot_content_name: str = ""


class VolumeSnapshotSpec(Model, frozen=True, kw_only=True):
    source: SnapshotSource = SnapshotSource()
    volume_snapshot_class_name: str = ""


class SnapshotError(Model, frozen=True, kw_only=True):
    message: str = ""


class VolumeSnapshotStatus(Model, frozen=True, kw_only=True):
    ready_to_use: bool = False
    restore_size: int | str = 0
    bound_volume_snapshot_content_name: str = ""
    error: SnapshotError | None = None


class VolumeSnapshot(Resource, frozen=True, kw_only=True):
    kind = Kind("snapshot.storage.k8s.io/v1", "VolumeSnapshot", "volumesnapshots")

    spec: VolumeSnapshotSpec = VolumeSnapshotSpec()
    status: VolumeSnapshotStatus = VolumeSnapshotStatus()


class VolumeSnapshotClass(Resource, frozen=True, kw_only=True):
    kind = Kind("snapshot.storage.k8s.io/v1", "VolumeSnapshotClass", "volumesnapshotclasses", namespaced=False)

    driver: str = ""
    parameters: dict[str, str] = {}


class ContentSource(Model, frozen=True, kw_only=True):
    snapshot_handle: str = ""


class VolumeSnapshotContentSpec(Model, frozen=True, kw_only=True):
    source: ContentSource = ContentSource()
    driver: str = ""
    deletion_policy: str = ""
    source_volume_mode: str = ""
    volume_snapshot_class_name: str = ""
    volume_snapshot_ref: ObjectReference = ObjectReference()


class VolumeSnapshotContentStatus(Model, frozen=True, kw_only=True):
    snapshot_handle: str = ""
    ready_to_use: bool = False
    restore_size: int = 0


class VolumeSnapshotContent(Resource, frozen=True, kw_only=True):
    kind = Kind("snapshot.storage.k8s.io/v1", "VolumeSnapshotContent", "volumesnapshotcontents", namespaced=False)

    spec: VolumeSnapshotContentSpec = VolumeSnapshotContentSpec()
    status: VolumeSnapshotContentStatus = VolumeSnapshotContentStatus()
