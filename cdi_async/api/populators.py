"""The three kinds that a PVC's `dataSourceRef` can name to have a volume populator fill it."""

from typing import Annotated

from cdi_async.api import names
from cdi_async.api.common import Empty
from cdi_async.api.datavolume import Checkpoint, ImportSource
from cdi_async.api.storage import ClaimSource
from cdi_async.runtime.crd.schema import Required, Schema
from cdi_async.runtime.objects import Kind, Model, Resource

_ContentType = Annotated[str, Schema(maxLength=64)]


class VolumeImportSourceSpec(Model, frozen=True, kw_only=True):
    source: ImportSource | None = None
    """Where the content comes from. Set exactly one member."""
    content_type: _ContentType = ""
    """`kubevirt` (the default): a disk image, stored raw. `archive`: a tar file, unpacked into the volume."""
    preallocation: bool | None = None
    """Allocate all of the disk's space at once. Default: as the CDIConfig says."""
    target_claim: str = ""
    """The only PVC that this source may fill. A multi-stage import needs it."""
    checkpoints: tuple[Checkpoint, ...] = ()
    """The stages of a warm migration from imageio or vddk. Append one for each snapshot."""
    final_checkpoint: bool = False
    """The last entry of `checkpoints` ends the migration."""


class VolumeImportSource(Resource, frozen=True, kw_only=True):
    """An import into each PVC whose `dataSourceRef` names this object."""

    kind = Kind(names.API_VERSION, "VolumeImportSource", "volumeimportsources")

    spec: Required[VolumeImportSourceSpec] = VolumeImportSourceSpec()
    """What to import. Only the checkpoints can be changed later."""
    status: Empty | None = None
    """Never written. Each PVC has its own state in its annotations."""


class VolumeUploadSourceSpec(Model, frozen=True, kw_only=True):
    content_type: _ContentType = ""
    """`kubevirt` (the default): a disk image, stored raw. `archive`: a tar file, unpacked into the volume."""
    preallocation: bool | None = None
    """Allocate all of the disk's space at once. Default: as the CDIConfig says."""


class VolumeUploadSource(Resource, frozen=True, kw_only=True):
    """Makes each PVC whose `dataSourceRef` names this object wait for an upload."""

    kind = Kind(names.API_VERSION, "VolumeUploadSource", "volumeuploadsources")

    spec: Required[VolumeUploadSourceSpec] = VolumeUploadSourceSpec()
    """What kind of upload to expect. It cannot be changed later."""
    status: Empty | None = None
    """Never written. Each PVC has its own state in its annotations."""


class VolumeCloneSourceSpec(Model, frozen=True, kw_only=True):
    source: Required[ClaimSource] = ClaimSource(kind="", name="")
    """A PersistentVolumeClaim or a VolumeSnapshot in this object's namespace."""
    preallocation: bool | None = None
    """Allocate all of the disk's space at once. Default: as the CDIConfig says."""
    priority_class_name: str = ""
    """The priority class of the worker pods."""


class VolumeCloneSource(Resource, frozen=True, kw_only=True):
    """A clone into each PVC whose `dataSourceRef` names this object."""

    kind = Kind(names.API_VERSION, "VolumeCloneSource", "volumeclonesources")

    spec: Required[VolumeCloneSourceSpec] = VolumeCloneSourceSpec()
    """What to clone."""


SOURCE_KINDS: tuple[type[Resource], ...] = (VolumeImportSource, VolumeUploadSource, VolumeCloneSource)
