"""Finds the host under which the upload proxy is reached from outside."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cdi_async.api import names
from cdi_async.api.network import HTTPRoute, Ingress, IngressBackend, Route
from cdi_async.runtime import find_condition

AnyRoute = Ingress | Route | HTTPRoute


class Exposure(NamedTuple):
    host: str
    route: AnyRoute


def find_exposure(
    ingresses: Iterable[Ingress], routes: Iterable[Route], http_routes: Iterable[HTTPRoute]
) -> Exposure | None:
    """The first object that leads to the proxy: by kind in this order, then by name."""
    kinds: tuple[Iterable[AnyRoute], ...] = (ingresses, routes, http_routes)
    ordered = (route for kind in kinds for route in sorted(kind, key=lambda each: each.name))
    return next((Exposure(host, route) for route in ordered if (host := host_of(route))), None)


def host_of(route: AnyRoute) -> str:
    """The host under which a route leads to the proxy; empty if there is none, or only a wildcard."""
    return next((host for host in _hosts(route) if host and not host.startswith("*")), "")


def _hosts(route: AnyRoute) -> Iterator[str]:
    match route:
        case Ingress(spec=spec) if spec.default_backend.service:
            if _is_proxy(spec.default_backend):
                yield from (rule.host for rule in spec.rules[:1])
        case Ingress(spec=spec):
            yield from (rule.host for rule in spec.rules if any(_is_proxy(path.backend) for path in rule.http.paths))
        case Route() if route.spec.to.name == names.UPLOAD_PROXY_SERVICE:
            yield from (admitted.host for admitted in (route.status.ingress or ())[:1])
        case HTTPRoute() if _forwards_to_proxy(route) and not _refused(route):
            yield from route.spec.hostnames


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
    """Whether every Gateway in the route's status has rejected it."""
    answers = [find_condition(parent.conditions, "Accepted") for parent in route.status.parents]
    return bool(answers) and all(answer and answer.status == "False" for answer in answers)
