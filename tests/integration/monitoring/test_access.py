"""Authenticated metrics, from the real command and with the API server's own reviews."""

import json
import re
import ssl
from datetime import UTC, datetime, timedelta

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from cdi_async.installation import CLUSTER_ROLE, CLUSTER_ROLE_BINDING, SERVICE_ACCOUNT
from cdi_async.monitoring import access
from cdi_async.pki.certificates import Identity, issue_authority, issue_leaf, new_ec_key
from cdi_async.runtime import connect
from tests.support.kube import unique
from tests.support.program import CDI_ASYNC, started
from tests.support.waiting import eventually


async def token_of(kube, account, *, may_read):
    await kube.create(SERVICE_ACCOUNT, account)
    if may_read:
        role = unique("metrics")
        await kube.create(CLUSTER_ROLE, role, rules=[{"nonResourceURLs": ["/metrics"], "verbs": ["get"]}])
        await kube.create(
            CLUSTER_ROLE_BINDING,
            role,
            roleRef={"apiGroup": CLUSTER_ROLE.group, "kind": CLUSTER_ROLE.name, "name": role},
            subjects=[{"kind": "ServiceAccount", "name": account, "namespace": kube.namespace}],
        )
    answer = await kube.client.request("POST", SERVICE_ACCOUNT.path(kube.namespace, account, "token"), {"spec": {}})
    return json.loads(answer)["status"]["token"]


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


async def test_only_a_reader_gets_metrics_and_only_over_tls(kube, tmp_path):
    reader, tenant = await token_of(kube, "reader", may_read=True), await token_of(kube, "tenant", may_read=False)
    now, day = datetime.now(UTC), timedelta(days=1)
    authority = issue_authority("metrics", new_ec_key(), day, now)
    leaf = issue_leaf(Identity("metrics", ("metrics",)), new_ec_key(), authority, day, now)
    trust = {
        "ssl": ssl.create_default_context(cadata=authority.files()["tls.crt"].decode()),
        "server_hostname": "metrics",
    }
    command = (
        *(
            *CDI_ASYNC,
            "run",
            "--controllers=datasource",
            f"--kubeconfig={kube.sandbox.kubeconfig}",
            "-n",
            kube.namespace,
        ),
        *("--health-address=127.0.0.1:0", "--metrics-address=127.0.0.1:0"),
        *("--metrics-authenticated", f"--metrics-tls-dir={tmp_path}"),
    )
    async with started(*command) as program, aiohttp.ClientSession() as http:
        await program.says("Caches are filled")  # It works without the certificate.
        await program.says("Metrics are not served until")
        for name, content in leaf.files().items():
            (tmp_path / f"{name}.new").write_bytes(content)
            (tmp_path / f"{name}.new").rename(tmp_path / name)
        await program.says("Serving authenticated metrics")
        health, metrics = (re.search(f'{scheme}://127[^"]+', program.output)[0] for scheme in ("http", "https"))

        async def get(url, headers=None):
            async with http.get(url, headers=headers, **(trust if url.startswith("https") else {})) as answer:
                return answer.status, await answer.text()

        status, text = await get(metrics, bearer(reader))
        assert (status, "process_resident_memory_bytes" in text) == (200, True)
        status, text = await get(metrics, bearer(tenant))
        assert (status, f"{kube.namespace}:tenant may not get /metrics" in text) == (403, True)
        for headers in (None, bearer("expired"), bearer("é"), bearer(""), {"Authorization": f"Basic {reader}"}):
            assert (await get(metrics, headers))[0] == 401
        assert (await get(f"{health}/metrics", bearer(reader)))[0] == 404
        assert await get(f"{health}/healthz") == (200, "ok")
        program.process.terminate()
        assert await program.ended() == 0
    assert reader not in program.output
    assert tenant not in program.output


def guarded(client):
    async def answer(_):
        return web.Response()

    app = web.Application(middlewares=[access.MetricsAccess(client).middleware])
    app.add_routes([web.get("/metrics", answer), web.get("/healthz", answer)])
    return TestClient(TestServer(app))


@pytest.mark.parametrize(("remembered", "reviews"), [(60, 2), (0, 6)])
async def test_an_approval_is_remembered_for_a_while(kube, monkeypatch, remembered, reviews):
    monkeypatch.setattr(access, "REMEMBERED_SECONDS", remembered)
    reader = await token_of(kube, "reader", may_read=True)

    async def is_granted():
        async with guarded(kube.client) as http:
            return (await http.get("/metrics", headers=bearer(reader))).ok

    await eventually(is_granted)
    async with connect(kube.sandbox.kubeconfig) as client, guarded(client) as http:
        assert [(await http.get("/metrics", headers=bearer(reader))).status for _ in range(3)] == [200] * 3
        assert client.transport.answers.total() == reviews


async def test_metrics_stay_closed_when_no_review_can_be_made(kube, tmp_path, caplog):
    async with connect(await kube.kubeconfig_with([], tmp_path / "config")) as client, guarded(client) as http:
        assert (await http.get("/metrics", headers=bearer(kube.sandbox.token))).status == 503
        assert (await http.get("/healthz")).status == 200
    assert "tokenreviews" in caplog.text
