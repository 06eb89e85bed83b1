"""Computes the CDIConfig's status and patch."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from cdi_async.api import names, quantity
from cdi_async.api.cdi import CDI
from cdi_async.api.cdiconfig import (
    CDIConfig,
    CDIConfigSpec,
    CDIConfigStatus,
    FilesystemOverhead,
    ImportProxy,
    ImportProxyStatus,
    PodResources,
)
from cdi_async.api.network import ClusterProxy
from cdi_async.runtime import Json, merge_patch, metadata_patch
from cdi_async.storage.config import DEFAULT_POD_RESOURCES, first_valid_overhead

LABELS = {**names.CONTROLLER_LABELS, names.ROLE_LABEL: ""}


class Observed(NamedTuple):
    """The facts about the cluster that the status depends on."""

    storage_classes: Collection[str] = ()
    proxy_host: str | None = None
    proxy_ca: str | None = None
    cluster_proxy: ClusterProxy | None = None
    cluster_proxy_ca_usable: bool = False
    proxy_secret_version: str = ""


def status_for(spec: CDIConfigSpec, observed: Observed, current: CDIConfigStatus) -> CDIConfigStatus:
    """The status, derived anew. Only the spelling of quantities is taken from `current`."""
    override, scratch = spec.upload_proxy_url_override, spec.scratch_space_storage_class
    return CDIConfigStatus(
        upload_proxy_url=observed.proxy_host if override is None else override,
        upload_proxy_ca=observed.proxy_ca if override is None else None,
        import_proxy=_own_proxy(spec.import_proxy, observed) if spec.import_proxy else _cluster_proxy(observed),
        scratch_space_storage_class=scratch if scratch in observed.storage_classes else "",
        default_pod_resource_requirements=_pod_resources(
            spec.pod_resource_requirements or PodResources(),
            current.default_pod_resource_requirements or PodResources(),
        ),
        filesystem_overhead=_overhead(spec.filesystem_overhead or FilesystemOverhead(), observed.storage_classes),
        preallocation=bool(spec.preallocation),
        image_pull_secrets=spec.image_pull_secrets,
    )


def _own_proxy(proxy: ImportProxy, observed: Observed) -> ImportProxyStatus:
    return ImportProxyStatus(**asdict(proxy), secret_version=observed.proxy_secret_version)


def _cluster_proxy(observed: Observed) -> ImportProxyStatus:
    proxy = observed.cluster_proxy or ClusterProxy()
    return ImportProxyStatus(
        http_proxy=proxy.status.http_proxy,
        https_proxy=proxy.status.https_proxy,
        no_proxy=proxy.status.no_proxy,
        trusted_ca_proxy=proxy.spec.trusted_ca.name if observed.cluster_proxy_ca_usable else "",
    )


def _overhead(asked: FilesystemOverhead, classes: Collection[str]) -> FilesystemOverhead:
    by_class = {name: first_valid_overhead(asked.storage_class.get(name), asked.global_) for name in sorted(classes)}
    return FilesystemOverhead(global_=first_valid_overhead(asked.global_), storage_class=by_class)


def _pod_resources(asked: PodResources, current: PodResources) -> PodResources:
    return PodResources(
        limits=_amounts(DEFAULT_POD_RESOURCES.limits, asked.limits, current.limits),
        requests=_amounts(DEFAULT_POD_RESOURCES.requests, asked.requests, current.requests),
    )


def _amounts(
    defaults: Mapping[str, str | int], asked: Mapping[str, str | int], current: Mapping[str, str | int]
) -> dict[str, str | int]:
    amounts = dict(defaults)
    for name, default in defaults.items():
        with suppress(quantity.QuantityError):
            value = quantity.parse(wanted := asked.get(name, default))
            amounts[name] = str(wanted)
            if name in current and quantity.parse(current[name]) == value:
                amounts[name] = current[name]
    return amounts


def new_config(spec: CDIConfigSpec, status: CDIConfigStatus, active: CDI | None) -> Json:
    metadata = {"name": names.CONFIG, "labels": LABELS, **_ownership(CDIConfig(), active)}
    return {"metadata": metadata, "spec": spec, "status": replace(status, observed_generation=1)}


def changes(config: CDIConfig, spec: CDIConfigSpec, status: CDIConfigStatus, active: CDI | None) -> Json:
    """The one patch for metadata, spec and status; empty if they are right."""
    labels = metadata_patch(config, labels={**LABELS, **config.labels}).get("metadata", {})
    status = replace(status, observed_generation=config.metadata.generation)
    if merge_patch(config.spec, spec) or merge_patch(config.status, status):
        # With no status subresource, this very write makes the next generation.
        status = replace(status, observed_generation=config.metadata.generation + 1)
    parts = {
        "metadata": labels | _ownership(config, active),
        "spec": merge_patch(config.spec, spec),
        "status": merge_patch(config.status, status),
    }
    return {name: part for name, part in parts.items() if part}


def _ownership(config: CDIConfig, active: CDI | None) -> Json:
    """The metadata patch that makes the active CDI resource the owner, unless another kind controls the config."""
    controller = config.controller
    if not active or active.terminating or active.controls(config) or (controller and controller.kind != CDI.kind.name):
        return {}
    others = [
        each for each in config.metadata.owner_references if each != controller and each.uid != active.metadata.uid
    ]
    # Blocking the owner's deletion would take a right to its finalizers.
    return {"ownerReferences": [*msgspec.to_builtins(others), active.as_owner() | {"blockOwnerDeletion": False}]}
