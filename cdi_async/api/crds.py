"""The CustomResourceDefinitions of our kinds, made from their types."""

from collections.abc import Callable
from typing import Any

from cdi_async.api import validation
from cdi_async.api.cdi import CDI
from cdi_async.api.cdiconfig import CDIConfig
from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.api.datasource import DataSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.populators import SOURCE_KINDS, VolumeImportSource, VolumeUploadSource
from cdi_async.api.storageprofile import StorageProfile
from cdi_async.runtime import Column, Json, Resource, crd_for

_RULES: dict[type[Resource], Callable[[Json], None]] = {
    CDI: validation.cdi,
    StorageProfile: validation.storage_profile,
    DataImportCron: validation.data_import_cron,
    DataVolume: validation.data_volume,
    VolumeImportSource: validation.volume_import_source,
    VolumeUploadSource: validation.volume_upload_source,
}


def crds() -> list[Json]:
    """In install order. DataVolume is last: once KubeVirt sees that kind, it stalls until it can list the others."""
    age, phase = Column("Age", ".metadata.creationTimestamp", "date"), Column("Phase", ".status.phase")
    progress, restarts = Column("Progress", ".status.progress"), Column("Restarts", ".status.restartCount", "integer")
    source_columns = (age, _condition("Ready"), Column("Target", ".spec.source.*.name"))
    cron_columns = (
        Column("Format", ".status.sourceFormat"),
        _condition("UpToDate"),
        Column("Last-Import", ".status.lastImportedPVC.name"),
        Column("Imported", ".status.lastImportTimestamp", "date"),
    )
    reason = Column("Reason", ".status.reason")
    return [
        _crd(CDI, short_names=("cdi", "cdis"), columns=(age, phase), also_served=("v1alpha1",)),
        _crd(CDIConfig, status_subresource=False),
        _crd(StorageProfile),
        _crd(DataSource, short_names=("das",), columns=source_columns, status_subresource=False),
        _crd(DataImportCron, short_names=("dic", "dics"), columns=cron_columns, status_subresource=False),
        *(_crd(kind, status_subresource=False, categories=()) for kind in SOURCE_KINDS),
        _crd(DataVolume, short_names=("dv", "dvs"), columns=(phase, progress, restarts, age, reason)),
    ]


def _condition(type_: str) -> Column:
    return Column(type_, f'.status.conditions[?(@.type=="{type_}")].status')


def _crd(resource: type[Resource], **options: Any) -> Json:
    crd = crd_for(resource, **{"categories": ("all",) if resource.kind.namespaced else (), **options})
    if add_rules := _RULES.get(resource):
        for version in crd["spec"]["versions"]:
            add_rules(version["schema"]["openAPIV3Schema"])
    return crd
