import json

import pytest

from cdi_async.runtime import ApiError
from tests.support.gadgets import Gadget

REFUSED = {
    "should be greater than 0": {"size": 0},
    "It cannot shrink": {"size": 1},
    "Unsupported value": {"colour": "green"},
    "must be of type number": {"ratios": ["half"]},
}


async def test_the_server_enforces_what_the_type_says(kube, gadget):
    for words, spec in REFUSED.items():
        with pytest.raises(ApiError, match=words):
            await kube.client.patch(gadget, {"spec": spec})
    with pytest.raises(ApiError, match="Choose another name"):
        await kube.create(Gadget, "taboo")
    changed = await kube.client.patch(gadget, {"spec": {"ratios": [0.5]}, "status": {"ready": True, "message": ""}})
    assert (changed.spec.ratios, changed.status.ready) == ([0.5], False)  # The status has a subresource.
    as_table = "application/json;as=Table;g=meta.k8s.io;v=v1"
    table = json.loads(await kube.client.transport.request("GET", Gadget.kind.path(kube.namespace), accept=as_table))
    assert table["rows"][0]["cells"] == ["a", 2]
