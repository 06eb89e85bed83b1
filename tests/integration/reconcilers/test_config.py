import base64
import logging
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from cdi_async.api import names
from cdi_async.api.cdi import CDI
from cdi_async.api.cdiconfig import CDIConfig
from cdi_async.api.core import ConfigMap, Secret
from cdi_async.api.network import ClusterProxy, HTTPRoute, Ingress, Route
from cdi_async.api.storage import StorageClass
from cdi_async.pki.certificates import bundle_pem, issue_authority, new_ec_key
from cdi_async.reconcilers.config import controller
from cdi_async.reconcilers.operator import rbac
from cdi_async.runtime import WatchTiming
from cdi_async.transfer.settings import Settings
from tests.support.cluster_wide import Scratch, kubeconfig_holding
from tests.support.kube import NAMESPACE, Kube, idle, unique, writes
from tests.support.waiting import eventually


@pytest.fixture
async def scratch(kube):
    async with Scratch(kube) as scratch:
        scratch.remove_later(CDIConfig, "config")
        yield scratch


@pytest.fixture
async def running(kube, scratch, tmp_path):
    kubeconfig = await kubeconfig_holding(kube, rbac.CONTROLLER, tmp_path / "controller")
    ours = controller(Settings(kube.namespace))
    return partial(kube.running, ours, kubeconfig=kubeconfig, timing=WatchTiming(probe=0.2))


async def shows(kube, **fields):
    """None stands for an unset field."""
    return await kube.until(CDIConfig, "config", lambda it: {name: it["status"].get(name) for name in fields} == fields)


def ingress(host, service="cdi-uploadproxy", **more):
    backend = {"service": {"name": service, "port": {"number": 443}}}
    return {
        "rules": [{"host": host, "http": {"paths": [{"pathType": "Prefix", "path": "/", "backend": backend}]}}]
    } | more


def certificate(lifetime=timedelta(days=1)):
    return bundle_pem([issue_authority("ca", new_ec_key(), lifetime, datetime.now(UTC)).certificate]).strip()


def tls_data(pem):
    return {"tls.crt": base64.b64encode(pem.encode()).decode()}


async def test_it_is_created_whole_returns_and_is_not_written_on_a_restart(kube, scratch, running):
    fast = unique("fast")
    await scratch.create(CDIConfig, "other", spec={})
    async with running() as manager:
        first = await kube.until(CDIConfig, "config")
        assert (first["spec"], first["status"]["filesystemOverhead"]["global"]) == ({}, "0.06")
        assert first["metadata"]["labels"]["app"] == "containerized-data-importer"
        assert first["status"]["observedGeneration"] == first["metadata"]["generation"]
        await idle(manager)
        assert writes(manager) == 1

        await kube.delete(CDIConfig, "config")
        await kube.until(CDIConfig, "config", lambda it: it["metadata"]["uid"] != first["metadata"]["uid"])

        spec = {
            "scratchSpaceStorageClass": fast,
            "filesystemOverhead": {"storageClass": {fast: "0.2"}},
            "podResourceRequirements": {"limits": {"cpu": 2}},
            "imagePullSecrets": [{"name": "pull"}, {}],
            "importProxy": {},
            "preallocation": True,
        }
        await kube.patch(CDIConfig, "config", {"spec": spec})
        await shows(kube, preallocation=True, importProxy={}, scratchSpaceStorageClass=None)
        await scratch.create(StorageClass, fast, provisioner="example.com/disk")
        status = (await shows(kube, scratchSpaceStorageClass=fast))["status"]
        assert status["filesystemOverhead"]["storageClass"][fast] == "0.2"
        assert status["defaultPodResourceRequirements"]["limits"] == {"cpu": "2", "memory": "600M"}

    async with running() as manager:
        await idle(manager)
        assert writes(manager) == 0
        await kube.delete(StorageClass, fast)
        status = (await shows(kube, scratchSpaceStorageClass=None))["status"]
    assert fast not in status["filesystemOverhead"].get("storageClass", {})
    assert "status" not in await kube.get(CDIConfig, "other")


async def test_the_status_names_the_generation_after_each_edit_in_one_write(kube, running):
    async with running() as manager:
        await kube.until(CDIConfig, "config")
        for count, spec in enumerate(({"logVerbosity": 2}, {"preallocation": True}), 2):
            await kube.patch(CDIConfig, "config", {"spec": spec})
            await kube.until(
                CDIConfig, "config", lambda it: it["status"]["observedGeneration"] == it["metadata"]["generation"]
            )
            await idle(manager)
            assert writes(manager) == count


async def test_the_status_follows_the_version_of_the_proxys_secret_but_not_its_content(kube, running):
    proxy = {"HTTPProxy": "http://proxy:3128", "secretRef": "login"}
    await kube.create(CDIConfig, "config", spec={"importProxy": proxy})
    async with running():
        await shows(kube, importProxy=proxy)
        await kube.create(Secret, "login")
        for password in ("first", "second"):
            await kube.patch(Secret, "login", {"stringData": {"username": "ann", "password": password}})
            version = (await kube.get(Secret, "login"))["metadata"]["resourceVersion"]
            await shows(kube, importProxy=proxy | {"secretVersion": version})


async def test_the_active_resource_has_authority_once_it_is_annotated(kube, scratch, running):
    theirs = {"preallocation": True, "tlsSecurityProfile": {"type": "Modern", "modern": {}}}
    await kube.create(CDIConfig, "config", spec={"featureGates": ["Own"]})
    async with running():
        resource = await scratch.create(CDI, "cdi", spec={"config": theirs})
        owned = await kube.until(CDIConfig, "config", lambda it: it["metadata"]["ownerReferences"])
        assert owned["metadata"]["ownerReferences"][0]["uid"] == resource["metadata"]["uid"]
        assert owned["spec"] == {"featureGates": ["Own"]}

        await kube.annotate(CDI, "cdi", {names.CONFIG_AUTHORITY: ""})
        assert (await shows(kube, preallocation=True))["spec"] == theirs
        await kube.patch(CDIConfig, "config", {"spec": {"preallocation": False, "logVerbosity": 3}})
        await kube.until(CDIConfig, "config", lambda it: it["spec"] == theirs)
        await kube.patch(CDI, "cdi", {"spec": {"config": None}})
        assert (await shows(kube, preallocation=None))["spec"] == {}

    await scratch.create(CDI, "rival", spec={})
    await kube.patch(CDIConfig, "config", {"spec": {"uploadProxyURLOverride": "kept"}})
    async with running():
        await shows(kube, uploadProxyURL="kept")


async def test_the_url_and_its_ca_follow_the_ingresses(kube, running):
    tenant, first, renewed = await kube.elsewhere(), certificate(), certificate()
    await tenant.create(Ingress, "a", spec=ingress("tenant.example"))
    await kube.create(
        Ingress, "b", spec={"defaultBackend": {"service": {"name": "cdi-uploadproxy", "port": {"number": 1}}}}
    )
    await kube.create(Ingress, "c", spec={"rules": [{"host": "bare.example"}]})
    await kube.create(Ingress, "z", spec=ingress("z.example"))
    async with running():
        await shows(kube, uploadProxyURL="z.example", uploadProxyCA=None)
        await kube.create(Ingress, "y", spec=ingress("y.example", tls=[{"secretName": "tls"}]))
        await shows(kube, uploadProxyURL="y.example", uploadProxyCA=None)
        await kube.create(Secret, "tls", data=tls_data(first))
        await shows(kube, uploadProxyCA=first)
        await kube.patch(Secret, "tls", {"data": tls_data("garbage")})
        await shows(kube, uploadProxyURL="y.example", uploadProxyCA=None)
        await kube.patch(Secret, "tls", {"data": tls_data(f"{renewed}\n{certificate(timedelta(seconds=2))}")})
        await shows(kube, uploadProxyCA=renewed)  # Only once the other has expired, of which no event tells.

        await kube.patch(CDIConfig, "config", {"spec": {"uploadProxyURLOverride": ""}})
        await shows(kube, uploadProxyURL="", uploadProxyCA=None)
        await kube.patch(CDIConfig, "config", {"spec": {"uploadProxyURLOverride": None}})
        await kube.patch(Ingress, "y", {"spec": ingress("y.example", "another-service")})
        await shows(kube, uploadProxyURL="z.example", uploadProxyCA=None)
        await kube.delete(Ingress, "z")
        await shows(kube, uploadProxyURL=None)


async def test_route_apis_are_picked_up_when_they_appear(kube, scratch, running):
    root = certificate()
    async with running():
        await shows(kube, uploadProxyURL=None)
        await scratch.install(Route, HTTPRoute)
        spec = {"hostnames": ["gateway.example"], "rules": [{"backendRefs": [{"name": "cdi-uploadproxy"}]}]}
        await kube.create(HTTPRoute, "a", spec=spec)
        await kube.create(Route, "b", spec={"to": {"name": "cdi-uploadproxy"}}, status={"ingress": None})
        await shows(kube, uploadProxyURL="gateway.example")
        await kube.patch(Route, "b", {"status": {"ingress": [{"host": "route.example"}]}})
        await shows(kube, uploadProxyURL="route.example", uploadProxyCA=None)
        await kube.create(ConfigMap, "kube-root-ca.crt", data={"ca.crt": root})
        await shows(kube, uploadProxyCA=root)
        await kube.patch(Route, "b", {"spec": {"to": {"name": "another-service"}}})
        await shows(kube, uploadProxyURL="gateway.example", uploadProxyCA=None)


async def test_openshifts_proxy_is_used_and_only_our_copy_of_its_ca_is_touched(kube, scratch, running, monkeypatch):
    monkeypatch.setattr("cdi_async.reconcilers.config._CA_POLL_SECONDS", 0.2)
    openshift = Kube(kube.sandbox, kube.client, "openshift-config")
    await openshift.create(NAMESPACE, openshift.namespace)
    for name in ("corporate", "taken"):
        await openshift.create(ConfigMap, name, data={"ca-bundle.crt": "first"})
    foreign = await kube.create(ConfigMap, "taken", data={"ca.crt": "the admin's"})
    await scratch.install(ClusterProxy)
    addresses = {"httpProxy": "http://p:1", "httpsProxy": "http://p:2", "noProxy": ".local"}
    await kube.create(ClusterProxy, "cluster", spec={"trustedCA": {"name": "corporate"}}, status=addresses)

    async def trusts(name, shown):
        await kube.patch(ClusterProxy, "cluster", {"spec": {"trustedCA": {"name": name}}})
        expected = {"HTTPProxy": "http://p:1", "HTTPSProxy": "http://p:2", "noProxy": ".local", "trustedCAProxy": shown}
        await shows(kube, importProxy=expected)

    async with running():
        await trusts("corporate", "corporate")
        assert (await kube.get(ConfigMap, "corporate"))["data"] == {"ca.crt": "first"}
        await openshift.patch(ConfigMap, "corporate", {"data": {"ca-bundle.crt": "second"}})
        await kube.until(ConfigMap, "corporate", lambda it: it["data"] == {"ca.crt": "second"})
    async with running() as manager:
        await idle(manager)
        assert writes(manager) == 0
        events = Kube(kube.sandbox, kube.client, "default")
        await trusts("taken", "taken")
        await events.event("cluster", "ProxyCANotCopied", "is not ours")
        await kube.gone(ConfigMap, "corporate")
        await trusts("missing", "")
        await events.event("cluster", "ProxyCANotCopied", "There is no ConfigMap openshift-config/missing")
        await idle(manager)
    assert await kube.get(ConfigMap, "taken") == foreign


async def test_a_dry_run_says_what_it_would_write_but_no_password(kube, scratch, running, caplog):
    caplog.set_level(logging.INFO, "cdi_async")
    config = {"importProxy": {"HTTPProxy": "http://ann:hunter2@proxy.example"}}
    await scratch.create(CDI, "cdi", annotations={names.CONFIG_AUTHORITY: ""}, spec={"config": config})
    async with running(dry_run=True) as manager:
        said = await eventually(lambda: [each for each in caplog.records if each.getMessage() == "Would create"])
        await idle(manager)
        assert writes(manager) == 0
    assert "proxy.example" in said[0].change["status"]["importProxy"]["HTTPProxy"]
    assert "hunter2" not in str([vars(each) for each in caplog.records])
    assert not await kube.get(CDIConfig, "config")
