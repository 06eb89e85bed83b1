"""The CustomResourceDefinitions of our kinds, made from their types."""

import copy
from collections.abc import Callable

from cdi_async.api import validation
from cdi_async.api.cdi import CDI
from cdi_async.api.cdiconfig import CDIConfig
from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.api.datasource import DataSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.installation import CRD
from cdi_async.api.openapi import resource_schema
from cdi_async.api.storageprofile import StorageProfile
from cdi_async.runtime.objects import Json, Resource

_RULES: dict[type[Resource], Callable[[Json], None]] = {
    CDI: validation.cdi,
    StorageProfile: validation.storage_profile,
    DataImportCron: validation.data_import_cron,
    DataVolume: validation.data_volume,
}


def crds() -> list[Json]:
    """In install order. DataVolume is last: once KubeVirt sees that kind, it stalls until it can list the others."""
    age = _column("Age", ".metadata.creationTimestamp", "date")
    phase = _column("Phase", ".status.phase")
    return [
        _crd(CDI, short_names=("cdi", "cdis"), status=True, columns=(age, phase), also_served=("v1alpha1",)),
        _crd(CDIConfig),
        _crd(StorageProfile, status=True),
        _crd(DataSource, short_names=("das",)),
        _crd(DataImportCron, short_names=("dic", "dics"), columns=(_column("Format", ".status.sourceFormat"),)),
        _crd(
            DataVolume,
            short_names=("dv", "dvs"),
            status=True,
            columns=(
                phase,
                _column("Progress", ".status.progress"),
                _column("Restarts", ".status.restartCount", "integer"),
                age,
            ),
        ),
    ]


def _column(name: str, path: str, type_: str = "string") -> Json:
    return {"name": name, "jsonPath": path, "type": type_}


def _crd(
    resource: type[Resource],
    *,
    short_names: tuple[str, ...] = (),
    status: bool = False,
    columns: tuple[Json, ...] = (),
    also_served: tuple[str, ...] = (),
) -> Json:
    kind = resource.kind
    stored = kind.api_version.rpartition("/")[2]
    names: Json = {
        "kind": kind.name,
        "listKind": f"{kind.name}List",
        "plural": kind.plural,
        "singular": kind.name.lower(),
    }
    if short_names:
        names["shortNames"] = list(short_names)
    if kind.namespaced:
        names["categories"] = ["all"]
    schema = resource_schema(resource)
    if resource in _RULES:
        _RULES[resource](schema)
    version: Json = {"schema": {"openAPIV3Schema": schema}}
    if status:
        version["subresources"] = {"status": {}}
    if columns:
        version["additionalPrinterColumns"] = list(columns)
    return {
        "apiVersion": CRD.api_version,
        "kind": CRD.name,
        "metadata": {"name": str(kind)},
        "spec": {
            "group": kind.group,
            "scope": "Namespaced" if kind.namespaced else "Cluster",
            "names": names,
            "versions": [
                {"name": name, "served": True, "storage": name == stored, **copy.deepcopy(version)}
                for name in (*also_served, stored)
            ],
        },
    }
