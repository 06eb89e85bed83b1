from datetime import UTC, datetime

import pytest

from cdi_async.api.core import ConfigMap
from cdi_async.runtime import ConflictError, Key, NotOwnedError, set_condition
from tests.support.gadgets import Gadget, Status


async def test_a_status_keeps_false_and_empty_values_and_loses_unset_ones(kube, gadget):
    conditions = set_condition((), "Ready", False, "Waiting", now=datetime(2030, 1, 1, tzinfo=UTC), generation=1)
    gadget = await kube.client.patch_status(gadget, Status(note="soon", conditions=conditions))
    condition = {"type": "Ready", "status": "False", "reason": "Waiting", "message": "", "observedGeneration": 1}
    condition["lastTransitionTime"] = "2030-01-01T00:00:00Z"
    stored = {"ready": False, "message": "", "note": "soon", "conditions": [condition]}
    assert (await kube.get(Gadget, "a"))["status"] == stored
    assert await kube.client.patch_status(gadget, Status(note="soon", conditions=conditions)) is gadget
    await kube.client.patch_status(gadget, Status())
    assert (await kube.get(Gadget, "a"))["status"] == {"ready": False, "message": "", "conditions": []}
    with pytest.raises(ConflictError):
        await kube.client.patch_status(gadget, Status(ready=True))


async def test_a_child_is_made_repaired_and_pruned_and_keeps_what_others_add(kube, gadget):
    def ensure(**data):
        return kube.client.ensure_child(gadget, ConfigMap, {"metadata": {"name": "child"}, "data": data})

    child = await ensure(a="1", b="2")
    assert gadget.controls(child)
    assert await ensure(a="1", b="2") == child
    await kube.patch(ConfigMap, "child", {"data": {"a": "edited", "theirs": "3"}})
    assert (await ensure(a="1")).data == {"a": "1", "theirs": "3"}
    with pytest.raises(ValueError, match="its owner's namespace"):
        await kube.client.ensure_child(gadget, ConfigMap, {"metadata": {"name": "child", "namespace": "default"}})


@pytest.mark.parametrize("ours_before", [False, True])
async def test_a_stranger_is_never_taken_even_if_it_comes_after_the_check(kube, gadget, monkeypatch, ours_before):
    async def get_then_lose_the_race(kind, key):
        found = await get(kind, key)
        monkeypatch.undo()
        await kube.delete(ConfigMap, "child")
        strangers.append(await kube.create(ConfigMap, "child", data={"a": "theirs"}))
        return found

    body, get, strangers = {"metadata": {"name": "child"}, "data": {"a": "ours"}}, kube.client.get, []
    if ours_before:
        await kube.client.ensure_child(gadget, ConfigMap, body)
    monkeypatch.setattr(kube.client, "get", get_then_lose_the_race)
    with pytest.raises(ConflictError):
        await kube.client.ensure_child(gadget, ConfigMap, body)
    with pytest.raises(NotOwnedError, match="belongs to something else"):
        await kube.client.ensure_child(gadget, ConfigMap, body)
    assert [await kube.get(ConfigMap, "child")] == strangers


async def test_verify_current_tells_a_change_from_a_successor(kube):
    await kube.create(ConfigMap, "a")
    item = await kube.client.get(ConfigMap, Key(kube.namespace, "a"))
    await kube.client.verify_current(item, unchanged=True)
    await kube.label(ConfigMap, "a", {"x": "y"})
    await kube.client.verify_current(item)
    with pytest.raises(ConflictError):
        await kube.client.verify_current(item, unchanged=True)
    for step in kube.delete, kube.create:
        await step(ConfigMap, "a")
        with pytest.raises(ConflictError):
            await kube.client.verify_current(item)
