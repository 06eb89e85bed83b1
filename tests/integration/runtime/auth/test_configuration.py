"""A host application's kubernetes-asyncio settings, on the real API server."""

import json

import pytest
from kubernetes_asyncio import config
from kubernetes_asyncio.client import ApiClient, Configuration

from cdi_async import create_manager
from cdi_async.api.core import ConfigMap
from cdi_async.installation import ROLE, ROLE_BINDING, SERVICE_ACCOUNT
from cdi_async.runtime import ConfigError, Controller, Manager, Source, connect, eventually, metadata_patch
from cdi_async.runtime.auth import configuration as configuration_module
from cdi_async.runtime.auth.locate import find_cluster
from cdi_async.sandbox.identity import write_pair
from tests.support.kube import annotations


def bare(sandbox):
    return Configuration(host=f"{sandbox.server}/", ssl_ca_cert=str(sandbox.directory / "ca.crt"))


async def username(configuration):
    async with connect(configuration=configuration) as client:
        answer = await client.request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews")
    return json.loads(answer)["status"]["userInfo"]["username"]


async def test_a_manager_follows_a_token_that_rotates(kube, monkeypatch):
    async def token_of(account):
        await kube.create(SERVICE_ACCOUNT, account)
        subjects = [{"kind": "ServiceAccount", "name": account}]
        await kube.create(ROLE_BINDING, account, roleRef={"kind": "Role", "name": "all"}, subjects=subjects)
        path = SERVICE_ACCOUNT.path(kube.namespace, account, "token")
        return json.loads(await kube.client.request("POST", path, {"spec": {}}))["status"]["token"]

    async def refresh(configuration):
        configuration.api_key["BearerToken"] = tokens[0]

    async def sign(context, key):
        answer = json.loads(await context.client.request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews"))
        found, who = context.cache.get(ConfigMap, key), answer["status"]["userInfo"]["username"]
        await context.client.patch(found, metadata_patch(found, annotations={"by": who.rpartition(":")[2]}))

    monkeypatch.setattr(configuration_module, "_REREAD_SECONDS", 0.05)
    await kube.create(ROLE, "all", rules=[{"apiGroups": [""], "resources": ["configmaps"], "verbs": ["*"]}])
    tokens, settings = [await token_of("first"), await token_of("second")], bare(kube.sandbox)
    settings.refresh_api_key_hook, settings.api_key_prefix = refresh, {"BearerToken": "Bearer"}
    controller = Controller(Source(ConfigMap, namespace=kube.namespace), sign, resync=0.1)
    await kube.create(ConfigMap, "a")

    async def permitted():
        async with connect(configuration=settings) as client:
            review = {
                "spec": {"resourceAttributes": {"namespace": kube.namespace, "verb": "list", "resource": "configmaps"}}
            }
            answer = await client.request("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review)
        return json.loads(answer)["status"]["allowed"]

    await eventually(permitted)
    async with Manager([controller], configuration=settings).running():
        await kube.until(ConfigMap, "a", lambda found: annotations(found)["by"] == "first")
        del tokens[0]
        await kube.until(ConfigMap, "a", lambda found: annotations(found)["by"] == "second")


async def test_a_rejected_token_is_replaced_at_once(sandbox):
    tokens, settings = ["expired", sandbox.token], bare(sandbox)
    settings.refresh_api_key_hook = lambda each: each.api_key.update(BearerToken=f"Bearer {tokens.pop(0)}\n")
    assert await username(settings) == "admin"


async def test_what_the_library_loaded_and_an_api_clients_headers_are_used(sandbox):
    settings = Configuration()
    await config.load_kube_config(str(sandbox.kubeconfig), client_configuration=settings)
    async with ApiClient(settings, "Impersonate-User", "ann") as api:
        assert [await username(settings), await username(api)] == ["admin", "ann"]


async def test_a_client_certificate(sandbox):
    write_pair(sandbox.directory, "host", "host", issuer="ca")
    settings = bare(sandbox)
    settings.cert_file, settings.key_file = (str(sandbox.directory / f"host.{end}") for end in ("crt", "key"))
    assert await username(settings) == "host"


async def test_no_credential_goes_to_a_plain_server():
    cluster = await find_cluster(configuration=Configuration("http://127.0.0.1:1", {"BearerToken": "Bearer hunter2"}))
    assert not (await cluster.credentials.current()).authorization


async def test_mistakes_are_named(sandbox):
    settings = bare(sandbox)
    settings.refresh_api_key_hook = lambda _: {}["hunter2"]
    with pytest.raises(ConfigError, match="refresh_api_key_hook failed with KeyError") as raised:
        await create_manager("datasource", configuration=settings).run()
    assert "hunter2" not in str(raised.value)
    with pytest.raises(ValueError, match="either a configuration"):
        await find_cluster(sandbox.kubeconfig, configuration=settings)
    with pytest.raises(TypeError, match="not dict"):
        await find_cluster(configuration={})
    with pytest.raises(ConfigError, match="host is not a URL"):
        await find_cluster(configuration=Configuration(host="nowhere"))
    settings.proxy_headers = {"Proxy-Authorization": "x"}
    with pytest.raises(ConfigError, match="proxy_headers"):
        await find_cluster(configuration=settings)
