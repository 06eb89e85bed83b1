"""DataSource: a stable name for whichever volume or snapshot is current."""

from msgspec import field

from cdi_async.api import names
from cdi_async.api.common import Reference
from cdi_async.api.conditions import Condition
from cdi_async.runtime.crd.schema import Required
from cdi_async.runtime.objects import Kind, Model, Resource


class DataSourceSource(Model, frozen=True, kw_only=True):
    pvc: Reference | None = None
    """A PersistentVolumeClaim. An empty namespace means the DataSource's own."""
    snapshot: Reference | None = None
    """A VolumeSnapshot. An empty namespace means the DataSource's own."""
    data_source: Reference | None = None
    """Another DataSource in the same namespace, which itself names a PVC or a snapshot."""


class DataSourceSpec(Model, frozen=True, kw_only=True):
    # A factory, so that the required key is encoded even when it is empty.
    source: Required[DataSourceSource] = field(default_factory=DataSourceSource)
    """What this DataSource stands for. Of several members, `dataSource` wins, then `pvc`."""


class DataSourceStatus(Model, frozen=True, kw_only=True):
    source: DataSourceSource = DataSourceSource()
    """The PVC or snapshot that the source leads to, while it is ready."""
    conditions: tuple[Condition, ...] = ()
    """Ready says whether the source can be cloned, or why not."""
    observed_generation: int = 0
    """The `metadata.generation` that this status is about."""


class DataSource(Resource, frozen=True, kw_only=True):
    """A stable name for a volume or snapshot, which DataVolumes clone through `sourceRef`."""

    kind = Kind(names.API_VERSION, "DataSource", "datasources")

    spec: Required[DataSourceSpec] = DataSourceSpec()
    """What the name stands for."""
    status: DataSourceStatus = DataSourceStatus()
    """Whether that is ready."""
