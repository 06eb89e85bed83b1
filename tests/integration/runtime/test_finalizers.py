from types import SimpleNamespace

import pytest

from cdi_async.runtime import ConflictError, finalizer
from tests.support.gadgets import Gadget

OURS, THEIRS = "example.com/ours", "example.com/theirs"


async def nothing(context, item):
    raise AssertionError("There is nothing to clean up")


async def test_it_stays_until_a_clean_up_has_ended_and_leaves_others_alone(kube, gadget):
    async def fail(context, item):
        raise OSError("not now")

    async def meddle(context, item):
        await kube.label(Gadget, "a", {"changed": "meanwhile"})

    async def succeed(context, item):
        cleaned.append(item.name)

    async def reconcile(clean_up):
        return await finalizer(context, await kube.client.get(Gadget, gadget.key), OURS, clean_up)

    context, cleaned = SimpleNamespace(client=kube.client), []
    await kube.client.add_finalizer(gadget, THEIRS)
    with pytest.raises(ConflictError):
        await finalizer(context, gadget, OURS, nothing)
    held = await reconcile(nothing)
    assert (held.metadata.finalizers, await reconcile(nothing)) == ((THEIRS, OURS), held)
    await kube.client.delete(held)
    for clean_up, error in (fail, OSError), (meddle, ConflictError):
        with pytest.raises(error):
            await reconcile(clean_up)
    assert [await reconcile(succeed), await reconcile(nothing), cleaned] == [None, None, ["a"]]
    assert (await kube.client.get(Gadget, gadget.key)).metadata.finalizers == (THEIRS,)


async def test_a_stale_object_does_not_clean_up_after_its_successor(kube, gadget):
    await kube.client.delete(await kube.client.add_finalizer(gadget, OURS))
    stale = await kube.client.get(Gadget, gadget.key)
    await kube.client.remove_finalizer(stale, OURS)
    await kube.create(Gadget, "a")
    with pytest.raises(ConflictError):
        await finalizer(SimpleNamespace(client=kube.client), stale, OURS, nothing)
