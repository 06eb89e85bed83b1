"""The apiVersion, kind and metadata of every object that the operator makes."""

from typing import Any

from cdi_async import installation
from cdi_async.api import names
from cdi_async.runtime.objects import Json, Key, Kind

LABELS = {
    names.ROLE_LABEL: "",
    names.APP_LABEL: names.APP,
    names.MANAGED_BY_LABEL: "cdi-operator",
    names.COMPONENT_LABEL: "storage",
}
# What a newer version no longer wants of these kinds is deleted. CRDs are never among them.
PRUNED = (
    installation.SERVICE_ACCOUNT,
    installation.ROLE,
    installation.ROLE_BINDING,
    installation.CLUSTER_ROLE,
    installation.CLUSTER_ROLE_BINDING,
    installation.SERVICE,
    installation.DEPLOYMENT,
    installation.API_SERVICE,
    *installation.WEBHOOKS,
)

KINDS = {kind.name: kind for kind in (*PRUNED, installation.CONFIG_MAP, installation.CRD)}


def key_of(body: Json) -> Key:
    return Key(body["metadata"].get("namespace", ""), body["metadata"]["name"])


def manifest(kind: Kind, name: str, namespace: str = "", labels: dict[str, str] | None = None, **body: Any) -> Json:
    metadata: Json = {"name": name, "labels": LABELS | (labels or {})}
    if kind.namespaced:
        metadata["namespace"] = namespace
    return {"apiVersion": kind.api_version, "kind": kind.name, "metadata": metadata, **body}
