import pytest

from cdi_async.installation import LAST_APPLIED
from cdi_async.reconcilers.operator.merge import merged

PORT = {"port": 1}
CPU = [{"limits": {"cpu": 0.5}}]

# What we applied last, what is there, what we want now, and the result.
CASES = {
    "a changed value is restored": ({"a": 1}, {"a": 2}, {"a": 1}, {"a": 1}),
    "another's field stays": ({"a": 1}, {"a": 1, "b": 2}, {"a": 1}, {"a": 1, "b": 2}),
    "a field that we dropped goes": ({"a": 1, "b": 2}, {"a": 1, "b": 2}, {"a": 1}, {"a": 1}),
    "a dropped map keeps another's keys": ({"m": {"a": 1}}, {"m": {"a": 1, "b": 2}}, {}, {"m": {"b": 2}}),
    "a default in a list is no drift": ({"l": [PORT]}, *[{"l": [PORT | {"protocol": "TCP"}]}, {"l": [PORT]}], None),
    "another field in a list is": ({"l": [PORT]}, {"l": [PORT | {"hostPort": 1}]}, {"l": [PORT]}, {"l": [PORT]}),
    "an extra item is": ({"l": [1]}, {"l": [1, 2]}, {"l": [1]}, {"l": [1]}),
    "a default that we no longer set is reset": (*[{"l": [{"scheme": "HTTPS"}]}] * 2, {"l": [{}]}, {"l": [{}]}),
    "what the server omits is not missing": ({"a": False, "l": []}, {}, {"a": False, "l": []}, None),
    "quantities compare by value": ({"l": CPU}, {"l": [{"limits": {"cpu": "500m"}}]}, {"l": CPU}, None),
    "an empty label is a label": ({"labels": {"a": ""}}, {"labels": {}}, *[{"labels": {"a": ""}}] * 2),
    "a new false is sent, since absent may mean true": ({}, {}, {"a": False}, {"a": False}),
    "zero is a value": ({"a": 1}, {"a": 1}, {"a": 0}, {"a": 0}),
}


@pytest.mark.parametrize(("last", "live", "wanted", "result"), CASES.values(), ids=CASES)
def test_the_merge(last, live, wanted, result):
    metadata = merged({"metadata": {}, "spec": last}, {"metadata": {}})["metadata"]
    after = merged({"metadata": {}, "spec": wanted}, {"metadata": metadata, "spec": live})
    assert after["spec"] == (live if result is None else result)
    assert merged({"metadata": {}, "spec": wanted}, after) == after


@pytest.mark.parametrize("record", ["", "{", "[]", "null", '{"metadata": null}', '{"metadata": {}, "data": {"a": 1}}'])
def test_a_strange_record_removes_nothing(record):
    live = {"metadata": {"annotations": {LAST_APPLIED: record}}, "data": {"a": 1}}
    assert merged({"metadata": {}}, live)["data"] == {"a": 1}


def test_a_webhooks_namespaces_are_the_clouds_until_a_patch_changes_them():
    def hook(*excluded):
        selector = {"namespaceSelector": {"matchLabels": dict.fromkeys(excluded, "no")}} if excluded else {}
        return {"metadata": {}, "webhooks": [{"name": "w", **selector}]}

    narrowed = merged(hook("a"), {"metadata": {}}) | {"webhooks": hook("a", "cloud")["webhooks"]}
    assert merged(hook("a"), narrowed) == narrowed
    for changed in (hook("b"), hook()):
        assert merged(changed, narrowed)["webhooks"] == changed["webhooks"]


NODE_PORTS = {
    "it outlives a change to its port": ("NodePort", {"name": "upload"}, 31000),
    "a load balancer has one too": ("LoadBalancer", {"name": "upload"}, 31000),
    "one that is asked for wins": ("NodePort", {"nodePort": 32000}, 32000),
    "another port gets its own": ("NodePort", {"port": 444}, None),
    "a ClusterIP may not have one": ("ClusterIP", {"name": "upload"}, None),
}


@pytest.mark.parametrize(("type_", "change", "result"), NODE_PORTS.values(), ids=NODE_PORTS)
def test_the_node_port_that_clients_know(type_, change, result):
    def service(type_, port):
        return {"kind": "Service", "metadata": {}, "spec": {"type": type_, "ports": [{"port": 443} | port]}}

    live = merged(service("NodePort", {}), {"metadata": {}}) | {
        "spec": service("NodePort", {"nodePort": 31000})["spec"]
    }
    after = merged(service(type_, change), live)
    assert after["spec"]["ports"][0].get("nodePort") == result
    assert merged(service(type_, change), after) == after
