"""Ingresses, routes and OpenShift's egress proxy, with only the fields that we read."""

from cdi_async.api.common import LocalReference
from cdi_async.api.conditions import Condition
from cdi_async.runtime.objects import Kind, Model, Resource


class IngressBackend(Model, frozen=True, kw_only=True):
    service: LocalReference | None = None


class IngressPath(Model, frozen=True, kw_only=True):
    backend: IngressBackend = IngressBackend()


class IngressPaths(Model, frozen=True, kw_only=True):
    paths: tuple[IngressPath, ...] = ()


class IngressRule(Model, frozen=True, kw_only=True):
    host: str = ""
    http: IngressPaths = IngressPaths()


class IngressTls(Model, frozen=True, kw_only=True):
    secret_name: str = ""


class IngressSpec(Model, frozen=True, kw_only=True):
    default_backend: IngressBackend = IngressBackend()
    rules: tuple[IngressRule, ...] = ()
    tls: tuple[IngressTls, ...] = ()


class Ingress(Resource, frozen=True, kw_only=True):
    kind = Kind("networking.k8s.io/v1", "Ingress", "ingresses")

    spec: IngressSpec = IngressSpec()


class RouteSpec(Model, frozen=True, kw_only=True):
    to: LocalReference = LocalReference()


class RouteIngress(Model, frozen=True, kw_only=True):
    host: str = ""


class RouteStatus(Model, frozen=True, kw_only=True):
    ingress: tuple[RouteIngress, ...] | None = None  # OpenShift writes null until a router has seen the Route.


class Route(Resource, frozen=True, kw_only=True):
    kind = Kind("route.openshift.io/v1", "Route", "routes")

    spec: RouteSpec = RouteSpec()
    status: RouteStatus = RouteStatus()


class BackendRef(Model, frozen=True, kw_only=True):
    group: str = ""
    kind: str = "Service"
    namespace: str = ""
    name: str = ""
    weight: int = 1


class HTTPRouteRule(Model, frozen=True, kw_only=True):
    backend_refs: tuple[BackendRef, ...] = ()


class HTTPRouteSpec(Model, frozen=True, kw_only=True):
    hostnames: tuple[str, ...] = ()
    rules: tuple[HTTPRouteRule, ...] = ()


class RouteParentStatus(Model, frozen=True, kw_only=True):
    conditions: tuple[Condition, ...] = ()


class HTTPRouteStatus(Model, frozen=True, kw_only=True):
    parents: tuple[RouteParentStatus, ...] = ()


class HTTPRoute(Resource, frozen=True, kw_only=True):
    kind = Kind("gateway.networking.k8s.io/v1", "HTTPRoute", "httproutes")

    spec: HTTPRouteSpec = HTTPRouteSpec()
    status: HTTPRouteStatus = HTTPRouteStatus()


class ClusterProxySpec(Model, frozen=True, kw_only=True, rename={"trusted_ca": "trustedCA"}):
    trusted_ca: LocalReference = LocalReference()


class ClusterProxyStatus(Model, frozen=True, kw_only=True):
    http_proxy: str = ""
    https_proxy: str = ""
    no_proxy: str = ""


class ClusterProxy(Resource, frozen=True, kw_only=True):
    """OpenShift's settings for outgoing connections."""

    kind = Kind("config.openshift.io/v1", "Proxy", "proxies", namespaced=False)

    spec: ClusterProxySpec = ClusterProxySpec()
    status: ClusterProxyStatus = ClusterProxyStatus()
