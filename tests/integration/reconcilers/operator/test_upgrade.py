import pytest

from cdi_async import installation as kinds
from cdi_async.admin.deploy import deploy
from cdi_async.api.cdi import CDI
from cdi_async.api.crds import crds
from cdi_async.api.datasource import DataSource
from cdi_async.errors import UserError
from cdi_async.runtime import connect
from tests.support.installation import RBAC
from tests.support.kube import condition
from tests.support.waiting import eventually

SOURCES = "datasources.cdi.kubevirt.io"


@pytest.fixture(autouse=True)
async def forget_who_wrote_the_crds(kube):
    yield
    for crd in crds():
        await kube.label(kinds.CRD, crd["metadata"]["name"], {kinds.CRD_VERSION: None})


async def test_an_upgrade_prunes_and_a_downgrade_is_refused(installation, kube):
    async def helm_hook(version, timeout=60, rollout=""):
        async with connect(installation.kubeconfig_of("cdi-operator")) as client:
            await deploy(
                client, kube.namespace, "cdi", installation.spec(), rollout=rollout, timeout=timeout, version=version
            )

    async with installation.operator(rollout="a"):
        await helm_hook("1.0.0", rollout="a")
        resource = await kube.get(CDI, "cdi")
        assert resource["status"]["phase"] == "Deployed"
        with pytest.raises(UserError, match="has not taken up"):
            await helm_hook("1.0.0", timeout=0, rollout="b")
        with pytest.raises(UserError, match=r"has not installed the CRDs of 1\.1\.0"):
            await helm_hook("1.1.0", timeout=0)

    owned = {"ownerReferences": (await kube.get(kinds.CONFIG_MAP, "cdi-config"))["metadata"]["ownerReferences"]}
    made_by_us = {kinds.CREATE_VERSION_LABEL: "1.0.0"}
    await kube.create(kinds.SERVICE_ACCOUNT, "dropped", labels=made_by_us, metadata=owned)
    await kube.create(kinds.SERVICE_ACCOUNT, "only-labelled", labels=made_by_us)
    await kube.create(kinds.SERVICE_ACCOUNT, "only-owned", metadata=owned)
    await kube.delete(kinds.ROLE_BINDING, "cdi-deployment")
    await kube.create(kinds.ROLE_BINDING, "cdi-deployment", roleRef={"apiGroup": RBAC, "kind": "Role", "name": "old"})

    installation.stuck = {"cdi-uploadproxy"}
    async with installation.operator(version="1.1.0", image="example/cdi:2"):
        status = (await installation.says("Progressing", "cdi-uploadproxy is not ready"))["status"]
        assert [status[field] for field in ("phase", "observedVersion", "targetVersion")] == [
            "Upgrading",
            "1.0.0",
            "1.1.0",
        ]
        assert await kube.get(kinds.SERVICE_ACCOUNT, "dropped")

        async def hook_names_the_component():  # At first it may still be waiting for the new CRDs.
            with pytest.raises(UserError, match="cdi-uploadproxy is not ready"):
                await helm_hook("1.1.0", timeout=1)
            return True

        await eventually(hook_names_the_component)

        await installation.unstick("cdi-uploadproxy")
        await helm_hook("1.1.0")
        await installation.event(resource, "UpgradeStarted")
        await installation.event(resource, "DeleteResourceSuccess", "ServiceAccount dropped")
        await kube.gone(kinds.SERVICE_ACCOUNT, "dropped")
        assert await kube.get(kinds.SERVICE_ACCOUNT, "only-labelled")
        assert await kube.get(kinds.SERVICE_ACCOUNT, "only-owned")
        assert (await kube.get(kinds.ROLE_BINDING, "cdi-deployment"))["roleRef"]["name"] == "cdi-deployment"
        labels = (await kube.get(kinds.DEPLOYMENT, "cdi-deployment"))["metadata"]["labels"]
        assert (labels[kinds.CREATE_VERSION_LABEL], labels[kinds.UPDATE_VERSION_LABEL]) == ("1.0.0", "1.1.0")
        await kube.until(
            kinds.CRD,
            "datavolumes.cdi.kubevirt.io",
            lambda crd: crd["metadata"]["labels"][kinds.CRD_VERSION] == "1.1.0",
        )

    await kube.delete(kinds.SECRET, "cdi-uploadproxy-server-cert")
    async with installation.operator():
        with pytest.raises(UserError, match=r"Version 1\.1\.0 is installed"):
            await helm_hook("1.0.0")
        assert condition(await kube.get(CDI, "cdi"), "Degraded")["reason"] == "DowngradeRefused"
        await kube.until(kinds.SECRET, "cdi-uploadproxy-server-cert")
        assert (await installation.pod_spec("cdi-deployment"))["containers"][0]["image"] == "example/cdi:2"
        assert (await kube.get(kinds.CRD, SOURCES))["metadata"]["labels"][kinds.CRD_VERSION] == "1.1.0"


async def test_objects_are_rewritten_before_their_version_leaves_a_crd(installation, kube):
    (current,) = (await kube.get(kinds.CRD, SOURCES))["spec"]["versions"]
    await kube.patch(
        kinds.CRD, SOURCES, {"spec": {"versions": [current | {"storage": False}, current | {"name": "v1alpha1"}]}}
    )
    old_kind = DataSource.kind._replace(api_version="cdi.kubevirt.io/v1alpha1")
    await kube.until(kinds.CRD, SOURCES, lambda crd: "v1alpha1" in crd["status"]["storedVersions"])
    await eventually(lambda: kube.client.serves(old_kind))
    spec = {"source": {"pvc": {"name": "disk", "namespace": "images"}}}
    stored = await kube.create(old_kind, "old", spec=spec)

    async with installation.operator():
        crd = await kube.until(kinds.CRD, SOURCES, lambda crd: crd["spec"]["versions"] == [current])

    assert crd["status"]["storedVersions"] == ["v1beta1"]
    rewritten = await kube.get(DataSource, "old")
    assert rewritten["spec"] == spec
    assert rewritten["metadata"]["resourceVersion"] != stored["metadata"]["resourceVersion"]
