import pytest

from cdi_async import installation as kinds
from cdi_async.api.cdi import CDI
from cdi_async.errors import UserError
from cdi_async.protocol.routes import PUBLIC_PATHS
from cdi_async.reconcilers.operator import rbac
from cdi_async.reconcilers.operator.lifecycle import State
from cdi_async.reconcilers.operator.manifests import manifest
from cdi_async.runtime import metadata_only
from tests.support.kube import annotations, idle, open_crd, total, writes
from tests.support.waiting import eventually


async def test_a_callback_sees_every_state_and_can_edit_or_prevent_a_write(installation, kube):
    seen, refusing = {}, True

    async def record(call):
        if call.name == "cdi-api-validate":
            seen[call.state.name] = (call.desired is not None, call.current is not None)
            if call.state is State.PRE_CREATE and refusing:
                raise UserError("Not today.")
            if call.state is State.PRE_CREATE:
                call.desired["metadata"]["labels"]["edited"] = "before-create"
            if call.state is State.PRE_UPDATE:
                call.current["metadata"]["labels"]["edited"] = "before-update"

    def edited(when):
        return kube.until(
            kinds.VALIDATING_WEBHOOK, "cdi-api-validate", lambda found: found["metadata"]["labels"]["edited"] == when
        )

    guarded = {"uninstallStrategy": "BlockUninstallIfWorkloadsExist"}
    async with installation.operator([(kinds.VALIDATING_WEBHOOK, record)]):
        await installation.create(**guarded)
        await installation.says("Degraded", "Not today.")
        assert not await kube.get(kinds.VALIDATING_WEBHOOK, "cdi-api-validate")
        assert not await kube.list(kinds.DEPLOYMENT)

        refusing = False
        await kube.annotate(CDI, "cdi", {"try": "again"})
        await edited("before-update")  # The second pass finds the first edit, which is not desired, and drops it.
        await installation.change()
        await kube.gone(kinds.VALIDATING_WEBHOOK, "cdi-api-validate")
        await installation.change(**guarded)
        await installation.deployed()
        await kube.delete(CDI, "cdi")
        await kube.gone(CDI, "cdi")

    assert seen == {
        "PRE_CREATE": (True, False),
        "POST_CREATE": (True, True),
        "POST_READ": (True, True),
        "PRE_UPDATE": (True, True),
        "POST_UPDATE": (True, True),
        "PRE_DELETE": (False, True),
        "POST_DELETE": (False, True),
        "CDI_DELETE": (True, False),
    }


async def test_leftovers_of_old_versions_go_but_not_strangers_of_the_same_name(installation, kube):
    await kube.create(kinds.SECRET, "cdi-api-server-cert", labels={"cdi.kubevirt.io": ""})
    await kube.create(kinds.CONFIG_MAP, "cdi-insecure-registries", labels={"cdi.kubevirt.io": ""})
    await kube.create(kinds.SECRET, "cdi-upload-proxy-ca-key")
    await kube.create(kinds.SERVICE_ACCOUNT, "cdi-sa", annotations={"cdi-scc": '["anyuid"]', "other": "kept"})
    async with installation.operator():
        await installation.create()
        await installation.deployed()
    assert not await kube.get(kinds.SECRET, "cdi-api-server-cert")
    assert not await kube.get(kinds.CONFIG_MAP, "cdi-insecure-registries")
    assert await kube.get(kinds.SECRET, "cdi-upload-proxy-ca-key")
    assert annotations(await kube.get(kinds.SERVICE_ACCOUNT, "cdi-sa")).keys() == {"other", kinds.LAST_APPLIED}


async def test_the_source_kinds_are_registered_where_a_validator_asks_for_that(installation, kube):
    await kube.sandbox.install([open_crd(kinds.VOLUME_POPULATOR)])
    await eventually(lambda: kube.client.serves(kinds.VOLUME_POPULATOR))
    try:
        async with installation.operator():
            await installation.create()
            await installation.deployed()
        made = await kube.list(kinds.VOLUME_POPULATOR)
    finally:
        await kube.delete(kinds.CRD, str(kinds.VOLUME_POPULATOR))
        await kube.gone(kinds.CRD, str(kinds.VOLUME_POPULATOR))
    assert {each["metadata"]["name"]: each["sourceKind"] for each in made} == {
        name.lower(): {"group": "cdi.kubevirt.io", "kind": name}
        for name in ("VolumeImportSource", "VolumeUploadSource", "VolumeCloneSource")
    }
    assert {each["metadata"]["ownerReferences"][0]["kind"] for each in made} == {"CDI"}


@pytest.fixture
async def openshift(kube):
    await kube.sandbox.install([open_crd(kinds.ROUTE), open_crd(kinds.SCC)])
    for kind in (kinds.ROUTE, kinds.SCC):
        await eventually(lambda kind=kind: kube.client.serves(kind))
    yield
    for kind in (kinds.ROUTE, kinds.SCC):
        await kube.delete(kinds.CRD, str(kind))
        await kube.gone(kinds.CRD, str(kind))


async def test_routes_and_security_context_constraints(installation, kube, openshift, monkeypatch):
    def user(account):
        return f"system:serviceaccount:{kube.namespace}:{account}"

    async def apply(kind, name, **fields):  # The API server holds up a POST to a CRD that is new.
        body = {"metadata": {"name": name, "namespace": kube.namespace, **fields.pop("metadata", {})}, **fields}
        await kube.client.apply(metadata_only(kind), body, manager="test")

    async def users(name):
        return (await kube.get(kinds.SCC, name))["users"]

    asking = manifest(kinds.SERVICE_ACCOUNT, "asking", kube.namespace)
    asking["metadata"]["annotations"] = {"cdi-scc": '["anyuid"]'}
    monkeypatch.setattr(rbac, "objects", lambda namespace, ours=rbac.objects, **_: [*ours(namespace), asking])
    await apply(kinds.SCC, "anyuid", users=["someone", user("cdi-sa")])
    inject = {"annotations": {"operator.cdi.kubevirt.io/injectUploadProxyCert": "true"}}
    await apply(kinds.ROUTE, "own", metadata=inject, spec={"tls": {"termination": "reencrypt"}})
    await apply(kinds.ROUTE, "unrelated", spec={"tls": {"termination": "edge"}})

    async with installation.operator():
        resource = await installation.create()
        await installation.deployed()
        authority = (await kube.get(kinds.CONFIG_MAP, "cdi-uploadproxy-signer-bundle"))["data"]["ca-bundle.crt"]
        route, scc = (
            await kube.get(kinds.ROUTE, "cdi-uploadproxy"),
            await kube.get(kinds.SCC, "containerized-data-importer"),
        )
        tls = {"termination": "reencrypt", "destinationCACertificate": authority}
        to = {"kind": "Service", "name": "cdi-uploadproxy"}
        assert route["spec"] == {
            "to": to,
            "path": "/v1beta1",
            "tls": tls | {"insecureEdgeTerminationPolicy": "Redirect"},
        }
        assert route["metadata"]["ownerReferences"][0]["name"] == "cdi-deployment"
        assert (await kube.get(kinds.ROUTE, "own"))["spec"]["tls"] == tls
        assert (await kube.get(kinds.ROUTE, "unrelated"))["spec"]["tls"] == {"termination": "edge"}
        await installation.event(resource, "UploadProxyRouteInjectSuccess")
        assert (scc["users"], scc["runAsUser"]) == ([user("cdi-sa")], {"type": "MustRunAsNonRoot"})
        assert await users("anyuid") == ["someone", user("asking")]

    await kube.patch(
        kinds.ROUTE, "cdi-uploadproxy", {"spec": {"host": "disks.example", "tls": {"termination": "edge"}}}
    )
    await kube.patch(
        kinds.SCC,
        "containerized-data-importer",
        {"priority": 10, "users": ["someone"], "volumes": scc["volumes"][::-1]},
    )
    async with installation.operator():
        await kube.until(
            kinds.ROUTE, "cdi-uploadproxy", lambda found: found["spec"] == route["spec"] | {"host": "disks.example"}
        )
        repaired = await kube.get(kinds.SCC, "containerized-data-importer")
        assert (repaired.get("priority"), repaired["users"]) == (None, ["someone", user("cdi-sa")])
        assert repaired["volumes"] == scc["volumes"][::-1]
        for name in ("v1alpha1", "healthz"):
            sibling = await kube.until(kinds.ROUTE, f"cdi-uploadproxy-{name}")
            assert sibling["spec"] == route["spec"] | {"host": "disks.example", "path": f"/{name}"}
            assert annotations(sibling) == annotations(route)
        prefixes = tuple(f"{each['spec']['path']}/" for each in await kube.list(kinds.ROUTE, labels="cdi.kubevirt.io"))
        assert all(path.startswith(prefixes) for path in PUBLIC_PATHS)

    await kube.create(kinds.SECRET, "own")
    async with installation.operator(proxy_tls_secret="own"):
        for name in ("v1alpha1", "healthz"):
            await kube.gone(kinds.ROUTE, f"cdi-uploadproxy-{name}")
        spec = (await kube.get(kinds.ROUTE, "cdi-uploadproxy"))["spec"]
        assert (spec["tls"]["termination"], spec.get("path")) == ("passthrough", None)
        await kube.until(kinds.DEPLOYMENT, "cdi-uploadproxy", lambda it: it["status"]["observedGeneration"] > 1)
        await installation.deployed()

    async with installation.operator(proxy_tls_secret="own") as operator:
        await eventually(lambda: total(operator, "controller_runtime_reconcile_total", controller="operator"))
        await idle(operator)
        assert writes(operator) == 0
        await kube.delete(CDI, "cdi")
        await kube.gone(CDI, "cdi")
    assert await users("anyuid") == ["someone"]
