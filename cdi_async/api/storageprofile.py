"""StorageProfile: what is known about one StorageClass."""

from typing import Annotated

from cdi_async.api import names
from cdi_async.api.conditions import Condition
from cdi_async.runtime.crd.schema import Required, Schema, one_of
from cdi_async.runtime.objects import Kind, Model, Resource


class ClaimPropertySet(Model, frozen=True, kw_only=True):
    access_modes: Annotated[tuple[str, ...], Schema(maxItems=4)]
    """The access modes to ask for."""
    volume_mode: Annotated[str, one_of("Block", "Filesystem")]
    """The volume mode that goes with them."""


ClaimPropertySets = Annotated[tuple[ClaimPropertySet, ...], Schema(maxItems=8)]


class StorageProfileSpec(Model, frozen=True, kw_only=True):
    claim_property_sets: ClaimPropertySets = ()
    """The combinations of modes that work with this class, best first."""
    clone_strategy: str = ""
    """How to clone into this class: `copy`, `snapshot` or `csi-clone`."""
    data_import_cron_source_format: str = ""
    """How DataImportCrons keep their imports: `pvc` or `snapshot`."""
    snapshot_class: str = ""
    """The VolumeSnapshotClass for volumes of this class."""


class StorageProfileStatus(StorageProfileSpec, frozen=True, kw_only=True):
    storage_class: str = ""
    """The StorageClass that this describes."""
    provisioner: str = ""
    """That class's provisioner."""
    conditions: tuple[Condition, ...] = ()
    """Recognized is False where the values are safe assumptions and not knowledge of the provisioner."""
    observed_generation: int = 0
    """The `metadata.generation` that this status is about."""


class StorageProfile(Resource, frozen=True, kw_only=True):
    """The modes and clone strategy that suit the StorageClass of the same name."""

    kind = Kind(names.API_VERSION, "StorageProfile", "storageprofiles", namespaced=False)

    spec: Required[StorageProfileSpec] = StorageProfileSpec()
    """An administrator's choices, which win over what is known about the provisioner."""
    status: StorageProfileStatus = StorageProfileStatus()
    """The values in effect."""
