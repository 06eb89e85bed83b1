"""Finds the host under which the upload proxy is reached from outside."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cdi_async.api import names
from cdi_async.api.network import HTTPRoute, Ingress, IngressBackend, Route
from cdi_async.runtime import find_condition

Entrance = Ingress | Route | HTTPRoute


class Exposure(NamedTuple):
    host: str
    entrance: Entrance


def find_exposure(
    ingresses: Iterable[Ingress], routes: Iterable[Route], http_routes: Iterable[HTTPRoute]
) -> Exposure | None:
    """The first object that leads to the proxy: by kind in this order, then by name."""
    kinds: tuple[Iterable[Entrance], ...] = (ingresses, routes, http_routes)
    ordered = (entrance for kind in kinds for entrance in sorted(kind, key=lambda each: each.name))
    return next((Exposure(host, entrance) for entrance in ordered if (host := host_of(entrance))), None)


def host_of(entrance: Entrance) -> str:
    """The host under which it leads to the proxy; empty if there is none that a client can dial."""
    return next((host for host in _hosts(entrance) if host and not host.startswith("*")), "")


def _hosts(entrance: Entrance) -> Iterator[str]:
    match entrance:
        case Ingress(spec=spec) if spec.default_backend.service:
            if _is_proxy(spec.default_backend):
                yield from (rule.host for rule in spec.rules[:1])
        case Ingress(spec=spec):
            yield from (rule.host for rule in spec.rules if any(_is_proxy(path.backend) for path in rule.http.paths))
        case Route() if entrance.spec.to.name == names.UPLOAD_PROXY_SERVICE:
            yield from (admitted.host for admitted in (entrance.status.ingress or ())[:1])
        case HTTPRoute() if _forwards_to_proxy(entrance) and not _refused(entrance):
            yield from entrance.spec.hostnames


def _is_proxy(backend: IngressBackend) -> bool:
    return backend.service is not None and backend.service.name == names.UPLOAD_PROXY_SERVICE


def _forwards_to_proxy(route: HTTPRoute) -> bool:
    proxy = ("", "Service", route.namespace, names.UPLOAD_PROXY_SERVICE)
    return any(
        backend.weight and (backend.group, backend.kind, backend.namespace or route.namespace, backend.name) == proxy
        for rule in route.spec.rules
        for backend in rule.backend_refs
    )


def _refused(route: HTTPRoute) -> bool:
    """Whether every Gateway that has answered said no."""
    answers = [find_condition(parent.conditions, "Accepted") for parent in route.status.parents]
    return bool(answers) and all(answer and answer.status == "False" for answer in answers)
