import asyncio
import logging
from collections import Counter

import msgspec
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from cdi_async.api.core import Secret
from cdi_async.runtime import (
    ApiError,
    Client,
    Key,
    LeaseLostError,
    UnreachableError,
    connect,
    merge_patch,
    metadata_patch,
)
from cdi_async.runtime.auth.locate import find_cluster
from cdi_async.runtime.client.transport import open_transport
from cdi_async.runtime.redaction import redacted
from tests.support.scripted import Widget, refusal, serving, widget, write_kubeconfig

A = msgspec.convert(widget("a"), Widget)


@pytest.mark.parametrize(("method", "status", "tries"), [("GET", 503, 2), ("POST", 429, 2), ("POST", 503, 1)])
async def test_only_what_cannot_have_landed_is_sent_again(script, kubeconfig, method, status, tries):
    script.answers += [refusal(status, Retry_After="0"), refusal(400)]
    async with connect(kubeconfig) as client:
        with pytest.raises(ApiError):
            await client.request(method, "/x")
    assert len(script.requests) == tries


async def test_throttling_without_end_is_given_up(script, kubeconfig):
    script.answers += [refusal(429, Retry_After="0") for _ in range(20)]
    async with connect(kubeconfig) as client:
        with pytest.raises(ApiError, match="429"):
            await client.request("GET", "/x")
    assert len(script.requests) == 10


async def test_a_redirect_is_not_followed_and_a_proxys_page_becomes_one_line(script, kubeconfig):
    script.answers.append(web.Response(status=302, headers={"Location": "/login"}, text="<p>\n  Sign in\n</p>"))
    async with connect(kubeconfig) as client:
        with pytest.raises(ApiError, match="answered 302: <p> Sign in </p>"):
            await client.request("GET", "/x")


async def test_a_request_has_a_deadline(tmp_path):
    async def never(_):
        await asyncio.Future()

    async with (
        serving(never) as port,
        connect(write_kubeconfig(tmp_path / "config", {"server": f"http://127.0.0.1:{port}"})) as client,
    ):
        with pytest.raises(UnreachableError, match="no answer in time"):
            await client.request("GET", "/x", timeout=0.05)


async def test_a_write_that_waited_for_its_connection_meets_the_fence_again(script, kubeconfig):
    checks = []

    def fence():
        checks.append(None)
        if len(checks) > 1:
            raise LeaseLostError("lapsed")

    async with open_transport(await find_cluster(kubeconfig), Counter()) as transport:
        client = Client(transport, fence=fence)
        with pytest.raises(LeaseLostError):
            await client.patch(A, {"spec": {"size": 1}})
        await client.request("GET", "/x")
    assert [request.method for request in script.requests] == ["GET"]


@pytest.mark.parametrize(("name", "sent"), [("..", "%2E%2E"), ("../../secrets?x#y", "..%2F..%2Fsecrets%3Fx%23y")])
async def test_a_name_cannot_reach_another_path(script, kubeconfig, name, sent):
    async with connect(kubeconfig) as client:
        await client.get_json(Widget.kind, Key("ns", name))
        assert await client.get_json(Widget.kind, Key("ns", "")) is None
    assert [request.path for request in script.requests] == [f"/apis/test.example/v1/namespaces/ns/widgets/{sent}"]


async def test_a_dry_run_sends_nothing_and_logs_no_secret(script, kubeconfig, caplog):
    caplog.set_level(logging.INFO)
    body = widget("a", note="https://me:hunter2@images.example/disk?signature=hunter2")
    body["metadata"]["labels"] = None
    async with connect(kubeconfig, dry_run=True) as client:
        assert (await client.create(Widget, body)).name == "a"
        await client.replace(Widget, body)
        await client.apply(Widget, body, manager="me")
        await client.patch(A, {"spec": {"size": 2}})
        await client.delete(A)
        await client.request("POST", "/x", body)
        await client.create(Secret, {"metadata": {"namespace": "ns", "name": "s"}, "stringData": {"key": "hunter2"}})
    assert script.requests == []
    verbs = [record.message.split()[1] for record in caplog.records]
    assert verbs == ["create", "replace", "apply", "patch", "delete", "send", "create"]
    assert caplog.records[3].change == {"spec": {"size": 2}}
    assert "hunter2" not in str([vars(record) for record in caplog.records])


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("from https://me:p@ss@host/a?sig=1&b=2 failed", "from https://...@host/a?... failed"),
        ('Invalid value: "s3://host/a?key=1": bad', 'Invalid value: "s3://host/a?...": bad'),
        ("docker://host/image@sha256:1 is it?", "docker://host/image@sha256:1 is it?"),
    ],
)
def test_urls_lose_their_secrets(text, shown):
    assert redacted(text) == shown


documents = st.dictionaries(
    st.sampled_from("abc"),
    st.recursive(
        st.sampled_from(["x", "", 2, False, [], [1]]),
        lambda inner: st.dictionaries(st.sampled_from("abc"), inner),
        max_leaves=4,
    ),
)


def merged(target, patch):
    if not isinstance(patch, dict):
        return patch
    target = target if isinstance(target, dict) else {}
    changed = {name: merged(target.get(name), value) for name, value in patch.items()}
    return {name: value for name, value in (target | changed).items() if value is not None}


@given(documents, documents)
def test_a_merge_patch_leads_from_one_document_to_the_other(current, wanted):
    patch = merge_patch(current, wanted)
    assert merged(current, patch) == wanted
    assert bool(patch) == (current != wanted)


def test_a_metadata_patch_holds_only_the_difference():
    item = msgspec.convert({"metadata": {"labels": {"same": "1", "old": "1"}}}, Widget)
    wanted = {"same": "1", "old": None, "never": None, "new": ""}
    assert metadata_patch(item, labels=wanted) == {"metadata": {"labels": {"old": None, "new": ""}}}
    assert metadata_patch(item, labels={"same": "1"}, annotations={"never": None}) == {}
