"""The protocol. The examples' and the API server's tests have a real caller."""

import base64
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from cdi_async.api.datavolume import DataVolume
from cdi_async.errors import UserError
from cdi_async.runtime import AdmissionRequest, UserInfo, Webhook
from tests.support.scripted import Widget


async def resize(request):
    size, old = request.object.spec.size, request.old_object
    if old and size < old.spec.size:
        return request.deny("It cannot shrink.")
    return request.allow() if size else request.patch({"spec": {"size": 1, "note": None}}, "It had no size.")


async def post(body, *, mutating=True):
    app = web.Application()
    app.add_routes([Webhook("/resize", Widget, resize, mutating=mutating).route()])
    async with TestClient(TestServer(app)) as http:
        answer = await http.post("/resize", json=body)
        return (await answer.json())["response"] if answer.ok else answer.status


def review(new, old=None):
    def widget(spec):  # As Kubernetes before 1.34 spells a new object.
        return spec and {"metadata": {"name": "a", "creationTimestamp": None}, "spec": spec}

    return {"request": {"uid": "1", "object": widget(new), "oldObject": widget(old)}}


MISFIT = "This is not a valid Widget: Expected `int`, got `str` - at `$.spec.size`"
CASES = {
    "allowed": (review({"size": 1}), None),
    "deleted": (review(None, {"size": 1}), None),
    "denied": (review({"size": 1}, {"size": 2}), {"code": 403, "message": "It cannot shrink."}),
    "unreadable": (review({"size": "big"}), {"code": 400, "message": MISFIT}),
}


@pytest.mark.parametrize(("body", "status"), CASES.values(), ids=CASES)
async def test_verdicts(body, status):
    assert await post(body) == {"uid": "1", "allowed": not status} | ({"status": status} if status else {})


async def test_a_patch_touches_only_what_it_names():
    response = await post(review({"note": "x", "undeclared": 1}))
    operations = sorted(json.loads(base64.b64decode(response["patch"])), key=str)
    assert operations == [{"op": "add", "path": "/spec/size", "value": 1}, {"op": "remove", "path": "/spec/note"}]
    assert response["warnings"] == ["It had no size."]


async def test_mistakes_admit_nothing(caplog):
    assert [await post({}), await post(review({"note": "x"}), mutating=False)] == [400, 500]
    assert "needs mutating=True" in caplog.text


def test_a_service_gets_the_path():
    manifest = Webhook("/resize", Widget, resize).manifest("a.example.com", {"service": {"name": "s"}})
    assert manifest["kind"] == "ValidatingWebhookConfiguration"
    assert manifest["webhooks"][0]["clientConfig"] == {"service": {"name": "s", "path": "/resize"}}


def test_a_missing_field_is_named_as_the_api_server_would():
    body = {"spec": {"source": {"pvc": {"namespace": "images"}}}}
    with pytest.raises(UserError, match=r"spec\.source\.pvc\.name: Required value"):
        _ = AdmissionRequest(kind=DataVolume, operation="CREATE", user=UserInfo(), raw=body).object
