import asyncio
import json

import pytest

from cdi_async.api.core import ConfigMap
from cdi_async.runtime import Controller, Index, Key, Source, Task, eventually, metadata_only, open_cache
from cdi_async.runtime.cache import informer
from cdi_async.runtime.client import client
from tests.support.gadgets import Gadget


async def test_several_namespaces_are_one_cache_and_wake_one_controller(kube):
    async def reconcile(context, key):
        seen.add(key)

    second, third, seen = await kube.elsewhere(), await kube.elsewhere(), set()
    source, by_name = (
        Source(ConfigMap, namespaces={kube.namespace, second.namespace}),
        Index(ConfigMap, lambda each: [each.name]),
    )
    await kube.create(ConfigMap, "a")
    async with open_cache(kube.client, source) as cache, kube.running(Controller(source, reconcile)):
        assert cache.get(ConfigMap, Key(kube.namespace, "a"))
        for each in third, second:
            await each.create(ConfigMap, "a")
        keys = {Key(kube.namespace, "a"), Key(second.namespace, "a")}
        await eventually(lambda: seen == keys == {each.key for each in cache.list(ConfigMap)})
        assert set(cache.lookup(by_name, "a")) == keys
        assert cache.get(ConfigMap, Key(third.namespace, "a")) is None


@pytest.mark.parametrize("given", [[], [""], "one"])
def test_no_namespaces_do_not_come_to_mean_all(given):
    with pytest.raises(ValueError, match="at least one name"):
        Source(ConfigMap, namespaces=given)


async def test_only_metadata_travels_for_a_type_that_reads_no_more(kube, monkeypatch):
    def decode(kind, content):
        received.append(json.loads(bytes(content)))
        return original(kind, content)

    original, received, names = informer.decode, [], metadata_only(ConfigMap)
    for module in informer, client:
        monkeypatch.setattr(module, "decode", decode)
    await kube.create(ConfigMap, "listed", data={"a": "b"})
    async with open_cache(kube.client, Source(names, namespace=kube.namespace)) as cache:
        await kube.create(ConfigMap, "watched", data={"a": "b"})
        await kube.delete(ConfigMap, "listed")
        await eventually(lambda: [each.name for each in cache.list(names)] == ["watched"])
    await kube.client.get(names, Key(kube.namespace, "watched"))
    for cached in False, True:
        await eventually(lambda: kube.client.list(names, kube.namespace, cached=cached))  # noqa: B023
    assert len(received) >= 5
    assert not [each for each in received if "data" in each]


async def test_an_apply_is_in_the_cache_before_the_watch_reports_it(kube, gadget, monkeypatch):
    async def run(context):
        for name, ready in ("a", True), ("a", True), ("a", False), ("new", None):
            key, subresource = Key(kube.namespace, name), "" if ready is None else "status"
            body = {"metadata": key._asdict()} | ({subresource: {"ready": ready, "message": ""}} if subresource else {})
            written = await context.client.apply(Gadget, body, manager="test", subresource=subresource)
            assert (context.cache.get(Gadget, key), written.status.ready) == (written, bool(ready))
        done.set()

    done = asyncio.Event()
    monkeypatch.setattr(informer.Informer, "_apply", lambda *_: None)  # The watch falls silent.
    async with kube.running(tasks=[Task(run, name="applier", reads=[Source(Gadget, namespace=kube.namespace)])]):
        await eventually(done.is_set)
