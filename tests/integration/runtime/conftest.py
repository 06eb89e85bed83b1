import pytest

from cdi_async.runtime import Key
from tests.support.gadgets import CRD, Gadget


@pytest.fixture
async def gadget(kube):
    """A Gadget named `a`, without a status."""
    if not await kube.client.serves(Gadget):
        await kube.sandbox.install([CRD])
    return await kube.client.create(Gadget, {"metadata": Key(kube.namespace, "a")._asdict(), "spec": {"size": 2}})
