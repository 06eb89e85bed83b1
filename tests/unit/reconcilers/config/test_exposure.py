import pytest

from cdi_async.api.network import HTTPRoute, Ingress, Route
from cdi_async.reconcilers.config.exposure import find_exposure, host_of
from tests.support.structs import make

PROXY, OTHER = {"service": {"name": "cdi-uploadproxy"}}, {"service": {"name": "other"}}
BUCKET = {"resource": {"kind": "Bucket", "name": "cdi-uploadproxy"}}


def rule(host, *backends):
    return {"host": host, "http": {"paths": [{"backend": backend} for backend in backends]}}


def ingress(*rules, name="", **spec):
    return make(Ingress, name, spec={"rules": rules, **spec})


def route(*hosts, name="", to="cdi-uploadproxy"):
    status = {"ingress": [{"host": host} for host in hosts] or None}
    return make(Route, name, spec={"host": "asked", "to": {"name": to}}, status=status)


def http_route(*hosts, accepted=(), **backend):
    spec = {"hostnames": hosts, "rules": [{}, {"backendRefs": [{"name": "cdi-uploadproxy", **backend}]}]}
    parents = [{"conditions": [{"type": "Accepted", "status": answer}]} for answer in accepted]
    return make(HTTPRoute, metadata={"namespace": "cdi"}, spec=spec, status={"parents": parents})


CASES = {
    "the first rule that leads there": (ingress(rule("a", OTHER), rule("b", OTHER, PROXY), rule("c", PROXY)), "b"),
    "rules without http or host": (ingress({"host": "a"}, rule("", PROXY), rule("c", PROXY)), "c"),
    "a backend that is no Service": (ingress(rule("a", BUCKET), rule("b", PROXY), defaultBackend=BUCKET), "b"),
    "a wildcard cannot be dialled": (ingress(rule("*.example", PROXY), rule("b", PROXY)), "b"),
    "another default backend": (ingress(rule("a", PROXY), defaultBackend=OTHER), ""),
    "the proxy as default backend": (ingress({"host": "a"}, rule("b", PROXY), defaultBackend=PROXY), "a"),
    "a default backend without rules": (ingress(defaultBackend=PROXY), ""),
    "an admitted Route": (route("a", "b"), "a"),
    "a Route that no router has seen": (route(), ""),
    "a Route to another Service": (route("a", to="other"), ""),
    "an HTTPRoute": (http_route("*.example", "b"), "b"),
    "an HTTPRoute that spells it all out": (http_route("a", namespace="cdi", kind="Service", group=""), "a"),
    "an HTTPRoute without host names": (http_route(), ""),
    "a namesake in another namespace": (http_route("a", namespace="tenant"), ""),
    "a namesake of another kind": (http_route("a", kind="ServiceImport"), ""),
    "a backend without traffic": (http_route("a", weight=0), ""),
    "refused by its Gateway": (http_route("a", accepted=["False"]), ""),
    "accepted by one of two": (http_route("a", accepted=["False", "True"]), "a"),
}


@pytest.mark.parametrize(("exposed_by", "host"), CASES.values(), ids=CASES)
def test_the_host_of_one_object(exposed_by, host):
    assert host_of(exposed_by) == host


def test_the_choice_is_by_kind_then_by_name():
    ingresses = [
        ingress(rule("last", PROXY), name="z"),
        ingress(rule("first", PROXY), name="y"),
        ingress(name="x", defaultBackend=PROXY),
    ]
    routes, http_routes = [route("route", name="a")], [http_route("gateway")]
    assert find_exposure(ingresses, routes, http_routes).host == "first"
    assert find_exposure([], routes, http_routes).host == "route"
    assert find_exposure([], [], http_routes).host == "gateway"
    assert find_exposure([], [], []) is None
