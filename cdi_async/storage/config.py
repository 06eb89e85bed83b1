"""The settings that are in effect, from the CDIConfig and the active CDI resource."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from cdi_async.api import names
from cdi_async.api.cdi import CDI, CDISpec
from cdi_async.api.cdiconfig import CDIConfig, CDIConfigSpec, CDIConfigStatus, PodResources
from cdi_async.runtime import Cache, Key

CONFIG_KEY = Key("", names.CONFIG)
DEFAULT_OVERHEAD = "0.06"
DEFAULT_POD_RESOURCES = PodResources(
    limits={"cpu": "750m", "memory": "600M"}, requests={"cpu": "100m", "memory": "60M"}
)
_OVERHEAD = re.compile(r"0|1|0\.[0-9]{1,3}")


def active_cdi(resources: Sequence[CDI]) -> CDI | None:
    """The CDI resource in effect: the only one, or else the only one that is not in phase Error."""
    candidates = resources if len(resources) == 1 else [each for each in resources if each.status.phase != "Error"]
    return candidates[0] if len(candidates) == 1 else None


def first_valid_overhead(*candidates: str | None) -> str:
    return next((each for each in candidates if each and _OVERHEAD.fullmatch(each)), DEFAULT_OVERHEAD)


@dataclass(frozen=True)
class Config:
    """The cluster's settings. Without a CDIConfig or a CDI resource, each has its default."""

    spec: CDIConfigSpec
    status: CDIConfigStatus
    cdi: CDISpec

    @classmethod
    def of(cls, config: CDIConfig | None, resources: Sequence[CDI] = ()) -> "Config":
        config, active = config or CDIConfig(), active_cdi(resources)
        spec = config.spec
        if active and names.CONFIG_AUTHORITY in active.annotations:
            spec = active.spec.config or CDIConfigSpec()  # The CDIConfig's copy may lag, and a gate must not.
        return cls(spec, config.status, active.spec if active else CDISpec())

    @classmethod
    def cached(cls, cache: Cache) -> "Config":
        """Read the settings from a cache that holds CDIConfig and CDI."""
        return cls.of(cache.get(CDIConfig, CONFIG_KEY), cache.list(CDI))

    def enabled(self, feature_gate: str) -> bool:
        return feature_gate in self.spec.feature_gates

    def overhead(self, storage_class: str | None, *, block: bool = False) -> float:
        """The share of a volume that its filesystem takes. None gets the global share, and "" is no class."""
        if block or storage_class == "":
            return 0.0
        table = self.status.filesystem_overhead or self.spec.filesystem_overhead
        candidates = (table.storage_class.get(storage_class or ""), table.global_) if table else ()
        return float(first_valid_overhead(*candidates))

    @property
    def pod_resources(self) -> PodResources:
        return self.status.default_pod_resource_requirements or DEFAULT_POD_RESOURCES
