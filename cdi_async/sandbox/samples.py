"""The sandbox's samples, in the order in which they are shown."""

from collections.abc import Callable
from typing import NamedTuple

from cdi_async.api import names
from cdi_async.api.cdiconfig import CDIConfig
from cdi_async.api.datasource import DataSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.populators import VolumeImportSource
from cdi_async.api.storage import Claim, StorageClass
from cdi_async.runtime import Json, Key, Kind

_INGRESS = Kind("networking.k8s.io/v1", "Ingress", "ingresses")
_HERE = "default"


class Sample(NamedTuple):
    """Objects to create, and the object to watch. `outcome` describes that once a controller has acted."""

    controllers: tuple[str, ...]
    title: str
    objects: list[tuple[Kind, Json]]
    kind: Kind
    key: Key
    outcome: Callable[[Json], str | None]


def _object(kind: Kind, name: str, spec: Json, namespace: str = _HERE, **metadata: Json) -> tuple[Kind, Json]:
    meta = {"name": name, "namespace": namespace, **metadata}
    return kind, {"apiVersion": kind.api_version, "kind": kind.name, "metadata": meta, "spec": spec}


def _claim(name: str, fields: Json | None = None, **metadata: Json) -> tuple[Kind, Json]:
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "5Gi"}}, **(fields or {})}
    return _object(Claim.kind, name, spec, _HERE, **metadata)


def _data_source(name: str, member: str, target: str) -> tuple[Kind, Json]:
    return _object(DataSource.kind, name, {"source": {member: {"name": target, "namespace": _HERE}}})


def _condition(name: str, status: str) -> Callable[[Json], str | None]:
    def outcome(found: Json) -> str | None:
        matching = (it for it in found["status"]["conditions"] if (it["type"], it["status"]) == (name, status))
        return next((f"{name}={status} ({it['message']})" for it in matching), None)

    return outcome


def samples_for(namespace: str) -> list[Sample]:
    def on_data_source(title: str, objects: list[tuple[Kind, Json]], name: str, ready: str) -> Sample:
        return Sample(("datasource",), title, objects, DataSource.kind, Key(_HERE, name), _condition("Ready", ready))

    backend = {"service": {"name": names.UPLOAD_PROXY_SERVICE, "port": {"number": 443}}}
    rule = {"host": "upload.example.com", "http": {"paths": [{"path": "/", "pathType": "Prefix", "backend": backend}]}}
    volume = {
        "source": {"http": {"url": "https://images.example.com/debian.qcow2"}},
        "storage": {"resources": {"requests": {"storage": "5Gi"}}},
    }
    reference = {"apiGroup": names.GROUP, "kind": VolumeImportSource.kind.name, "name": "debian"}
    return [
        on_data_source(
            "A DataSource names a PVC that does not exist yet.",
            [_data_source("fedora", "pvc", "fedora-disk")],
            "fedora",
            "False",
        ),
        on_data_source("The PVC is created.", [_claim("fedora-disk")], "fedora", "True"),
        on_data_source(
            "A second DataSource refers to the first.",
            [_data_source("default-os", "dataSource", "fedora")],
            "default-os",
            "True",
        ),
        Sample(
            ("config",),
            "An Ingress leads to the upload proxy.",
            [_object(_INGRESS, "uploads", {"rules": [rule]}, namespace)],
            CDIConfig.kind,
            Key("", names.CONFIG),
            lambda found: f"uploadProxyURL={found['status']['uploadProxyURL']}",
        ),
        Sample(
            ("upload",),
            "A PVC asks for an upload.",
            [_claim("my-disk", annotations={names.UPLOAD_TARGET: ""})],
            Kind("v1", "Pod", "pods"),
            Key(_HERE, "cdi-upload-my-disk"),
            lambda found: found["status"]["phase"],
        ),
        Sample(
            ("datavolume",),
            "A DataVolume cannot start, and says why.",
            [_object(DataVolume.kind, "debian", volume)],
            DataVolume.kind,
            Key(_HERE, "debian"),
            _condition("Bound", "False"),
        ),
        Sample(
            ("datavolume",),
            "A PVC on CSI storage names a VolumeImportSource.",
            [
                (StorageClass.kind, {"metadata": {"name": "csi"}, "provisioner": "csi.example.com"}),
                _object(VolumeImportSource.kind, "debian", {"source": volume["source"]}),
                _claim("populated", {"storageClassName": "csi", "dataSourceRef": reference}),
            ],
            Claim.kind,
            Key(_HERE, "populated"),
            lambda found: f"to be filled through {found['metadata']['annotations'][names.PRIME_NAME]}",
        ),
    ]
