"""Fits a worker pod's requests and limits to the LimitRanges of its namespace.

They are read only after the API server has refused a pod, so other namespaces cost no request and no cache.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from cdi_async.api import quantity
from cdi_async.api.conditions import Reason
from cdi_async.api.core import Pod
from cdi_async.api.limitrange import LimitRange
from cdi_async.runtime import Client, ForbiddenError, Json
from cdi_async.transfer import blockers
from cdi_async.transfer.blockers import BlockedError


class _Needs(NamedTuple):
    """The limits on one resource with which a container still works, and the one it gets if it must have any."""

    worker: str
    helper: str  # A container that does not run cdi-async.
    ample: str


_NEEDS = {
    "cpu": _Needs("100m", "10m", "750m"),
    "memory": _Needs("160Mi", "32Mi", "600M"),
    "ephemeral-storage": _Needs("32Mi", "8Mi", "3Gi"),  # A spool that outgrows it moves to a scratch claim.
}


async def create_pod(client: Client, body: Json) -> Pod:
    """Create the pod, with other requests and limits if a LimitRange demands that. Raises `BlockedError`."""
    try:
        return await blockers.create(client, Pod, body)
    except BlockedError as blocked:
        ranges: list[LimitRange] = []
        if blocked.reason.name != blockers.QUOTA:  # A quota is asked last, so the LimitRanges have agreed.
            with suppress(ForbiddenError):
                ranges = await client.list(LimitRange, body["metadata"]["namespace"])
        if (fitting := fitted(body, ranges)) == body:
            raise
    return await blockers.create(client, Pod, fitting)


def fitted(body: Json, ranges: Sequence[LimitRange]) -> Json:
    """The pod, changed no more than the ranges demand. Raises `BlockedError` if no worker could run within them."""
    spec = body["spec"]
    groups = {name: [dict(each) for each in spec.get(name, ())] for name in ("containers", "initContainers")}
    for resource in _NEEDS:
        bounds = _Bounds(resource, ranges)
        if bounds.apply:
            _fit(groups["containers"], bounds, reach_pod_minimum=True)
            for each in groups["initContainers"]:  # They run one at a time.
                _fit([each], bounds, reach_pod_minimum=False)
    return {**body, "spec": spec | {name: group for name, group in groups.items() if group}}


class _Bound(NamedTuple):
    value: Fraction
    text: str
    range: str


@dataclass(frozen=True)
class _Bounds:
    """What all of a namespace's LimitRanges say of one resource. Amounts are millicores or bytes."""

    resource: str
    ranges: Sequence[LimitRange]

    @property
    def apply(self) -> bool:
        fields = ("min", "max", "default", "default_request", "max_limit_request_ratio")
        return any(self._all(type_, field) for type_ in ("Container", "Pod") for field in fields)

    def _all(self, type_: str, field: str) -> list[_Bound]:
        return [
            _Bound(quantity.parse(text), text, each.name)
            for each in self.ranges
            for item in each.spec.limits or ()
            if item.type == type_ and (text := getattr(item, field).get(self.resource))
        ]

    def amount(self, text: str | int) -> int:
        return math.ceil(quantity.parse(text) * (1000 if self.resource == "cpu" else 1))

    def text(self, amount: int) -> str:
        return f"{amount}m" if self.resource == "cpu" else quantity.from_bytes(amount)

    def least(self, type_: str) -> int:
        return max((self.amount(each.text) for each in self._all(type_, "min")), default=0)

    def most(self, type_: str) -> int | None:
        return min((self.amount(each.text) for each in self._all(type_, "max")), default=None)

    def default(self, field: str) -> int:
        return max((self.amount(each.text) for each in self._all("Container", field)), default=0)

    @property
    def ratio(self) -> Fraction | None:
        """The strictest of both types: a pod keeps to a ratio if each of its containers does."""
        found = (each.value for type_ in ("Container", "Pod") for each in self._all(type_, "max_limit_request_ratio"))
        return min(found, default=None)

    def too_tight(self, type_: str, needed: int) -> BlockedError:
        bound, namespace = min(self._all(type_, "max")), self.ranges[0].namespace
        message = (
            f"LimitRange {bound.range} in namespace {namespace} sets max.{self.resource} to {bound.text} for each "
            f"{type_}, and a worker needs {self.text(needed)}. Ask whoever administers that namespace to raise it, "
            "and the work goes on by itself."
        )
        return BlockedError(Reason(blockers.STARTING, message), refused=True)


def _fit(containers: Sequence[Json], bounds: _Bounds, *, reach_pod_minimum: bool) -> None:
    """Set one resource of containers that run side by side. The first does the work, and is the last to give way."""
    least, pod_least = bounds.least("Container"), bounds.least("Pod") if reach_pod_minimum else 0
    limits = _limits(containers, bounds, pod_least)
    wanted = (_given(each, "requests", bounds) or bounds.default("default_request") for each in containers)
    requests = [
        min(limit, max(request, least, _for_ratio(limit, bounds.ratio)))
        for request, limit in zip(wanted, limits, strict=True)
    ]
    for index, limit in enumerate(limits):
        requests[index] = min(limit, requests[index] + max(0, pod_least - sum(requests)))
    for each, request, limit in zip(containers, requests, limits, strict=True):
        resources = dict(each.get("resources", {}))
        for side, amount in (("requests", request), ("limits", limit)):
            if not amount or amount != _given(each, side, bounds):
                resources[side] = {**resources.get(side, {}), bounds.resource: bounds.text(amount)}
        each["resources"] = resources


def _limits(containers: Sequence[Json], bounds: _Bounds, pod_least: int) -> list[int]:
    least, most, pod_most = bounds.least("Container"), bounds.most("Container"), bounds.most("Pod")
    needs, limits, floors = _NEEDS[bounds.resource], list[int](), list[int]()
    for each in containers:
        unlimited = max(bounds.default("default") or bounds.amount(needs.ample), _given(each, "requests", bounds))
        wanted = _given(each, "limits", bounds) or unlimited
        needed = bounds.amount(needs.worker if each.get("command", [])[:1] == ["cdi-async"] else needs.helper)
        # Whoever has configured less than the least knows their images.
        floors.append(max(least, min(needed, _given(each, "limits", bounds) or needed)))
        if most is not None and floors[-1] > most:
            raise bounds.too_tight("Container", floors[-1])
        limits.append(min(max(wanted, floors[-1]), most or max(wanted, floors[-1])))
    if pod_most is not None:
        if sum(floors) > pod_most:
            raise bounds.too_tight("Pod", sum(floors))
        for index in reversed(range(len(limits))):
            limits[index] = max(floors[index], limits[index] - max(0, sum(limits) - pod_most))
    for index in range(len(limits)):
        raised = limits[index] + max(0, pod_least - sum(limits))
        limits[index] = min(raised, most or raised)
    return limits


def _given(container: Json, side: str, bounds: _Bounds) -> int:
    """0 if the container has none, which is also how a limit is switched off."""
    return bounds.amount(container.get("resources", {}).get(side, {}).get(bounds.resource, 0))


def _for_ratio(limit: int, ratio: Fraction | None) -> int:
    """The least request for a limit. Kubernetes divides in floating point, so the exact quotient may be refused."""
    return math.floor(limit / ratio) + 1 if ratio else 0
