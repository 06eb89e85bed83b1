"""Kubernetes' LimitRange, with only the fields that we read."""

from cdi_async.runtime.objects import Kind, Model, Resource


class LimitRangeItem(Model, frozen=True, kw_only=True):
    """Each field but `type` holds quantities by resource name."""

    type: str = ""
    min: dict[str, str] = {}
    max: dict[str, str] = {}
    default: dict[str, str] = {}
    default_request: dict[str, str] = {}
    max_limit_request_ratio: dict[str, str] = {}


class LimitRangeSpec(Model, frozen=True, kw_only=True):
    limits: tuple[LimitRangeItem, ...] | None = None


class LimitRange(Resource, frozen=True, kw_only=True):
    kind = Kind("v1", "LimitRange", "limitranges")

    spec: LimitRangeSpec = LimitRangeSpec()
