"""DataImportCron: imports each new version of an image, and points a DataSource at the latest."""

from typing import Annotated

from msgspec import field

from cdi_async.api import names
from cdi_async.api.common import Reference
from cdi_async.api.conditions import Condition
from cdi_async.api.datavolume import DataVolumeSpec, DataVolumeStatus
from cdi_async.runtime.crd.schema import Int32, Required, Schema, Time
from cdi_async.runtime.objects import Kind, Model, Resource


class TemplateMeta(Model, frozen=True, kw_only=True):
    labels: dict[str, str] = {}
    """Labels for each DataVolume."""
    annotations: dict[str, str] = {}
    """Annotations for each DataVolume."""


class Template(Model, frozen=True, kw_only=True):
    api_version: str = ""
    """Ignored."""
    kind: str = ""
    """Ignored."""
    metadata: Annotated[TemplateMeta, Schema(**{"x-kubernetes-preserve-unknown-fields": True})] = TemplateMeta()
    """Labels and annotations for each DataVolume. Its name is derived from the digest."""
    spec: Required[DataVolumeSpec] = field(default_factory=DataVolumeSpec)
    """The spec of each DataVolume, with a registry, http, s3 or pvc source."""
    status: DataVolumeStatus = DataVolumeStatus()
    """Ignored."""


class DataImportCronSpec(Model, frozen=True, kw_only=True):
    template: Required[Template] = field(default_factory=Template)
    """The DataVolume to make for each new version."""
    schedule: Annotated[str, Schema(maxLength=1024)]
    """When to look for a new version: five cron fields, or a form like @daily or `@every 6h`, in UTC unless it starts
    with CRON_TZ=. Empty: never."""
    managed_data_source: str
    """The DataSource, in this namespace, that is pointed at the latest import."""
    garbage_collect: str = ""
    """`Outdated` (the default) deletes old imports. `Never` keeps them all."""
    imports_to_keep: Int32 | None = None
    """How many imports garbage collection leaves. Default: 3."""
    retention_policy: str = ""
    """What stays when this object is deleted: `All` (the default), or `None` of its imports and DataSource."""
    service_account_name: str = ""
    """The account that must be allowed to clone a pvc source in another namespace. Default: `default`."""


class CurrentImport(Model, frozen=True, kw_only=True, rename="pascal"):
    data_volume_name: str
    """The DataVolume that imports this version."""
    digest: str
    """What identifies the version: `sha256:` of an image or file, `version:` for an ETag or the like, or `uid:`."""


class DataImportCronStatus(Model, frozen=True, kw_only=True):
    current_imports: tuple[CurrentImport, ...] = ()
    """The newest import, finished or not."""
    last_imported_pvc: Reference | None = field(default=None, name="lastImportedPVC")
    """The latest finished import, even when it is kept as a snapshot."""
    last_import_timestamp: Time = ""
    """When that import finished."""
    last_execution_timestamp: Time = ""
    """When the source was last polled."""
    source_format: str = ""
    """How imports are kept: `pvc` or `snapshot`."""
    conditions: tuple[Condition, ...] = ()
    """Progressing and UpToDate."""
    observed_generation: int = 0
    """The `metadata.generation` that this status is about."""


class DataImportCron(Resource, frozen=True, kw_only=True):
    """Polls a source on a schedule, imports each new version, and points a DataSource at the latest."""

    kind = Kind(names.API_VERSION, "DataImportCron", "dataimportcrons")

    spec: Required[DataImportCronSpec] = DataImportCronSpec(schedule="", managed_data_source="")
    """What to import and when. All but `managedDataSource` can be changed."""
    status: DataImportCronStatus = DataImportCronStatus()
    """The latest poll and import."""
