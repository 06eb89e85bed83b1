import json
import re

import pytest
import yaml

from cdi_async import installation as kinds
from cdi_async.admin.takeover import take_over
from cdi_async.admin.undeploy import undeploy
from cdi_async.api import names
from cdi_async.api.cdi import CDI
from cdi_async.api.core import Pod
from cdi_async.api.crds import crds
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.populators import SOURCE_KINDS, VolumeImportSource
from cdi_async.api.storage import Claim, PersistentVolume
from cdi_async.api.storageprofile import StorageProfile
from cdi_async.errors import UserError
from cdi_async.installation.orphan import orphan
from cdi_async.runtime import Kind, connect
from tests.support import program
from tests.support.installation import RBAC, patch
from tests.support.kube import annotations, open_crd
from tests.support.volumes import HTTP, uid

POD = {"containers": [{"name": "main", "image": "example/upstream:1"}]}
WORKER = {"app": "containerized-data-importer", "cdi.kubevirt.io": "cdi-upload-server"}
CLONING = "cdi.kubevirt.io/clonePopulator"


def owned_by(owner):
    meta = owner["metadata"]
    reference = {"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": meta["name"], "uid": meta["uid"]}
    return {"ownerReferences": [reference | {"controller": True, "blockOwnerDeletion": True}]}


@pytest.fixture
async def tenant(kube):
    """A namespace with the DataVolume `disk`, which owns its claim."""
    tenant = await kube.elsewhere()
    spec = {"source": {"blank": {}}, "storage": {"resources": {"requests": {"storage": "1Gi"}}}}
    await tenant.claim("disk", metadata=owned_by(await tenant.create(DataVolume, "disk", spec=spec)))
    yield tenant
    await tenant.delete(DataVolume, "disk")


async def helm_hook(installation, timeout=60):
    async with connect(installation.kubeconfig_of("cdi-operator")) as client:
        await undeploy(client, installation.namespace, timeout=timeout)


async def assert_kept(tenant):
    for kind in (DataVolume, Claim):
        metadata = (await tenant.get(kind, "disk"))["metadata"]
        assert not {"deletionTimestamp", "finalizers"} & metadata.keys()


async def target_with_prime(tenant, name, phase):
    """A populator's target, and a prime whose worker is in `phase`. Returns the name of prime and volume."""
    reference = {"apiGroup": names.GROUP, "kind": "VolumeImportSource", "name": "source"}
    target = await tenant.claim(name, spec={"dataSourceRef": reference})
    prime, metadata = f"prime-{uid(target)}", owned_by(target) | {"finalizers": [names.PRIME_FINALIZER]}
    made = await tenant.claim(
        prime, spec={"volumeName": prime}, annotations={names.POD_PHASE: phase}, metadata=metadata
    )
    spec = {
        "capacity": {"storage": "1Gi"},
        "accessModes": ["ReadWriteOnce"],
        "csi": {"driver": "d", "volumeHandle": "h"},
    }
    holder = {"namespace": tenant.namespace, "name": prime, "uid": uid(made)}
    await tenant.create(PersistentVolume, prime, spec=spec | {"claimRef": holder})
    return prime


async def test_uninstalling_ends_the_workers_and_keeps_the_volumes(installation, kube, tenant):
    await tenant.patch(Claim, "disk", {"metadata": {"finalizers": ["cdi.kubevirt.io/cloneSource"]}})
    await tenant.create(Pod, "worker", labels=WORKER, spec=POD)
    await tenant.create(kinds.SERVICE, "worker", labels=WORKER, spec={"clusterIP": "None"})
    filled = await target_with_prime(tenant, "filled", "Succeeded")
    unfilled = await target_with_prime(tenant, "unfilled", "Running")
    await tenant.delete(Claim, filled)
    for name, target in (("of-a-clone", "elsewhere/disk"), ("of-nothing", "../%")):
        await tenant.claim(
            name, annotations={names.PRIME_TARGET: target}, metadata={"finalizers": [names.PRIME_FINALIZER]}
        )
    await tenant.create(Pod, "bystander", labels={"cdi.kubevirt.io": "importer"}, spec=POD)
    await kube.create(Pod, "controller", labels={"cdi.kubevirt.io": "cdi-deployment"}, spec=POD)
    async with installation.operator():
        await installation.create(uninstallStrategy="BlockUninstallIfWorkloadsExist")
        await installation.deployed()
        with pytest.raises(UserError, match=f"1 DataVolumes present: {tenant.namespace}/disk.*`kubectl edit cdi cdi`"):
            await helm_hook(installation)

        await installation.change()
        await kube.gone(kinds.VALIDATING_WEBHOOK, "cdi-api-validate")
        await kube.delete(CDI, "cdi")
        assert (await installation.says("Progressing", "pod controller has not ended"))["status"]["phase"] == "Deleting"
        with pytest.raises(UserError, match="pod controller has not ended"):
            await helm_hook(installation, timeout=0)
        assert await tenant.get(Pod, "worker")

        await kube.delete(Pod, "controller")
        await helm_hook(installation)
        await helm_hook(installation)  # Nothing to delete is no failure.

    assert not await kube.get(kinds.API_SERVICE, kinds.UPLOAD_API)
    assert [pod["metadata"]["name"] for pod in await tenant.list(Pod)] == ["bystander"]
    assert not await tenant.list(kinds.SERVICE)
    holders = [(await kube.get(PersistentVolume, name))["spec"]["claimRef"]["name"] for name in (filled, unfilled)]
    assert holders == ["filled", unfilled]
    assert [bool(await tenant.get(Claim, name)) for name in ("of-a-clone", "of-nothing")] == [False, True]
    assert annotations(await tenant.get(Claim, "filled"))[names.POPULATED_VOLUME] == filled
    assert not [claim for claim in await tenant.list(Claim) if "finalizers" in claim["metadata"]]
    for kind, name in (
        (kinds.CLUSTER_ROLE, "cdi"),
        (kinds.DEPLOYMENT, "cdi-apiserver"),
        (kinds.SECRET, "cdi-apiserver-signer"),
    ):
        await kube.gone(kind, name)
    assert await kube.get(kinds.SECRET, "cdi-api-signing-key")
    await assert_kept(tenant)


async def test_remove_workloads_deletes_volumes_only_of_an_installation_that_came_up(installation, kube, tenant):
    installation.stuck = {"cdi-deployment"}
    async with installation.operator():
        await installation.create(uninstallStrategy="RemoveWorkloads")
        await installation.says("Progressing", "cdi-deployment is not ready")
        await helm_hook(installation)
        await assert_kept(tenant)

        installation.stuck = set()
        await installation.create(uninstallStrategy="RemoveWorkloads")
        await installation.deployed()
        await helm_hook(installation)

    await tenant.gone(DataVolume, "disk")
    await tenant.gone(Claim, "disk")


@pytest.fixture
async def upstream(installation, kube):
    """What matters of an upstream installation: its CDI resource owns everything, the CRDs too."""
    exposed = patch("Service", "cdi-uploadproxy", {"spec": {"type": "NodePort"}})
    resource = await installation.create(exposed, config={"preallocation": True})
    await kube.patch(CDI, "cdi", {"metadata": {"finalizers": [kinds.FINALIZER]}})
    await kube.set_status(CDI, "cdi", phase="Deployed", observedVersion="v1.62.0")
    owned, labels = owned_by(resource), {kinds.CREATE_VERSION_LABEL: "v1.62.0"}
    for crd in crds()[1:]:
        await kube.patch(kinds.CRD, crd["metadata"]["name"], {"metadata": owned | {"labels": labels}})
    unserved = open_crd(Kind("cdi.kubevirt.io/v1beta1", "ObjectTransfer", "objecttransfers", namespaced=False))
    await kube.create(kinds.CRD, "objecttransfers.cdi.kubevirt.io", metadata=owned, spec=unserved["spec"])
    await kube.create(StorageProfile, kube.namespace, metadata=owned, spec={})
    await kube.create(kinds.CONFIG_MAP, "cdi-config", metadata=owned)
    await kube.create(kinds.SECRET, "cdi-api-signing-key", metadata=owned)

    def deployment(selector, **pod):
        return {
            "selector": {"matchLabels": selector},
            "template": {"metadata": {"labels": selector}, "spec": POD | pod},
        }

    await kube.create(kinds.DEPLOYMENT, "cdi-operator", spec=deployment({"name": "cdi-operator"}))
    await kube.create(kinds.DEPLOYMENT, "cdi-uploadproxy", metadata=owned, spec=deployment({"older": "selector"}))
    theirs = deployment({"cdi.kubevirt.io": "cdi-deployment"}, volumes=[{"name": "theirs", "emptyDir": {}}])
    record = {kinds.LAST_APPLIED: json.dumps({"metadata": {"creationTimestamp": None}, "spec": theirs, "status": {}})}
    await kube.create(kinds.DEPLOYMENT, "cdi-deployment", metadata=owned, annotations=record, spec=theirs)
    await kube.create(kinds.SERVICE_ACCOUNT, "cdi-operator")
    await kube.create(kinds.CLUSTER_ROLE, "cdi-operator-cluster")
    reference = {"apiGroup": RBAC, "kind": "ClusterRole", "name": "cdi-operator-cluster"}
    await kube.create(kinds.CLUSTER_ROLE_BINDING, "cdi-operator", roleRef=reference)
    await kube.create(kinds.VALIDATING_WEBHOOK, "cdi-api-datavolume-validate", labels={"cdi.kubevirt.io": "cdi-api"})
    job = {"schedule": "0 0 * * *", "jobTemplate": {"spec": {"template": {"spec": POD | {"restartPolicy": "Never"}}}}}
    of_a_cron = {"labels": {"cdi.kubevirt.io/dataImportCron": "os"}, "metadata": owned}
    await kube.create(kinds.CRON_JOB, "poller", spec=job, **of_a_cron)
    await kube.create(kinds.JOB, "first-poll", spec=job["jobTemplate"]["spec"], **of_a_cron)
    proxy = {"type": "NodePort", "ports": [{"port": 443, "targetPort": 8443}]}
    await kube.create(kinds.SERVICE, "cdi-uploadproxy", metadata=owned, spec=proxy)
    yield resource
    await kube.delete(kinds.CLUSTER_ROLE, "cdi-operator-cluster")
    await kube.delete(kinds.CLUSTER_ROLE_BINDING, "cdi-operator")
    await orphan(kube.client, kube.namespace)  # Or a test that fails early takes the CRDs with it.
    await kube.delete(kinds.CRD, "objecttransfers.cdi.kubevirt.io")
    await kube.gone(kinds.CRD, "objecttransfers.cdi.kubevirt.io")


async def test_a_takeover_and_a_later_uninstall_lose_no_volume(installation, kube, tenant, upstream):
    async def refuses(why):
        with pytest.raises(UserError, match=why):
            await take_over(kube.client, kube.namespace, timeout=0, say=pytest.fail)

    async def takeover(*options):
        command = ("takeover", "--kubeconfig", kube.sandbox.kubeconfig, "-n", kube.namespace, *options)
        status, output = await program.run(*program.CDI_ASYNC, *command)
        assert status == 0, output
        return output

    async def controller_replicas():
        return (await kube.get(kinds.DEPLOYMENT, "cdi-deployment"))["spec"]["replicas"]

    async def node_port():
        return (await kube.get(kinds.SERVICE, "cdi-uploadproxy"))["spec"]["ports"][0]["nodePort"]

    known_to_clients = await node_port()
    with pytest.raises(UserError, match=r"would delete CRDs that it owns.*cdi-async takeover"):
        await helm_hook(installation)
    await tenant.create(Pod, "worker", labels=WORKER, spec=POD)
    await refuses(f"under way in the pods {tenant.namespace}/worker")
    await tenant.delete(Pod, "worker")
    await tenant.claim("cloned-by-the-driver", metadata={"finalizers": [CLONING]})
    await refuses(f"under way into the PVCs {tenant.namespace}/cloned-by-the-driver")
    await tenant.patch(Claim, "cloned-by-the-driver", {"metadata": {"finalizers": None}})
    await kube.label(kinds.DEPLOYMENT, "cdi-operator", {"olm.owner": "cdioperator.v1.62.0"})
    await refuses("managed by the Operator Lifecycle Manager")
    await kube.label(kinds.DEPLOYMENT, "cdi-operator", {"olm.owner": None})

    for kind in SOURCE_KINDS:
        versions = open_crd(kind, status=True)["spec"]["versions"]
        await kube.patch(kinds.CRD, str(kind.kind), {"spec": {"versions": versions}})
    source = await tenant.create(VolumeImportSource, "source", spec={"source": HTTP, "contentType": "kubevirt"})
    ours = {"apiGroup": "cdi.kubevirt.io", "kind": "VolumeImportSource", "name": "source"}
    await tenant.claim("never-started", spec={"dataSourceRef": ours})
    populator = {"apiGroup": "forklift.cdi.kubevirt.io", "kind": "OvirtVolumePopulator", "name": "source"}
    unfilled = [f"unfilled-{number}" for number in range(7)]
    for name in unfilled:
        await tenant.claim(name, spec={"dataSourceRef": populator})
    await tenant.claim("filled", spec={"dataSourceRef": populator}, bound=True)
    plan = await takeover("--dry-run")
    assert re.findall(rf"^  {tenant.namespace}/(.*)", plan, re.MULTILINE) == unfilled
    assert "Would cut CustomResourceDefinition datavolumes.cdi.kubevirt.io loose" in plan
    assert "Would delete ClusterRole cdi-operator-cluster" in plan
    assert (await kube.get(kinds.CRD, "datavolumes.cdi.kubevirt.io"))["metadata"]["ownerReferences"]
    assert await kube.get(kinds.DEPLOYMENT, "cdi-operator")
    assert await controller_replicas() == 1

    output = await takeover()
    assert await controller_replicas() == 0
    values = {"cdi": {"name": "cdi", "defaults": None, "spec": upstream["spec"]}}
    assert yaml.safe_load(output[output.index("\ncdi:\n") :]) == values
    assert not await kube.get(kinds.DEPLOYMENT, "cdi-operator")
    assert not await kube.get(kinds.CLUSTER_ROLE, "cdi-operator-cluster")
    assert await take_over(kube.client, kube.namespace, timeout=0, say=lambda _: None) == values

    async with installation.operator():
        assert (await installation.deployed())["metadata"]["uid"] == upstream["metadata"]["uid"]
        await installation.event(upstream, "UpgradeStarted")
        assert "volumes" not in await installation.pod_spec("cdi-deployment")
        assert not await kube.get(kinds.VALIDATING_WEBHOOK, "cdi-api-datavolume-validate")
        assert not await kube.get(kinds.CRON_JOB, "poller")
        assert not await kube.get(kinds.JOB, "first-poll")
        assert await node_port() == known_to_clients
        for crd in crds():
            wanted = [version["schema"] for version in crd["spec"]["versions"]]
            await kube.until(
                kinds.CRD,
                crd["metadata"]["name"],
                lambda it, wanted=wanted: [version["schema"] for version in it["spec"]["versions"]] == wanted,
            )
        assert (await tenant.get(VolumeImportSource, "source"))["spec"] == source["spec"]
        assert await controller_replicas() == 1
        await helm_hook(installation)

    await kube.gone(kinds.CONFIG_MAP, "cdi-config")  # So the collector has been through what the resource owned.
    await kube.gone(kinds.DEPLOYMENT, "cdi-uploadproxy")
    for name in (*(crd["metadata"]["name"] for crd in crds()), "objecttransfers.cdi.kubevirt.io"):
        assert not {"ownerReferences", "deletionTimestamp"} & (await kube.get(kinds.CRD, name))["metadata"].keys()
    assert await kube.get(StorageProfile, kube.namespace)
    assert await kube.get(kinds.SECRET, "cdi-api-signing-key")
    await assert_kept(tenant)


async def test_a_takeover_waits_for_the_controller_and_frees_a_clone_that_it_began_last(kube, tenant, upstream):
    said = []
    await kube.create(Pod, "controller", labels={"cdi.kubevirt.io": "cdi-deployment"}, spec=POD)
    with pytest.raises(UserError, match=f"pod {kube.namespace}/controller has not ended"):
        await take_over(kube.client, kube.namespace, timeout=0, say=said.append)

    populator = {"apiGroup": "cdi.kubevirt.io", "kind": "VolumeCloneSource", "name": "source"}
    await tenant.claim("late", spec={"dataSourceRef": populator}, metadata={"finalizers": [CLONING, "example.com/a"]})
    await kube.delete(Pod, "controller")
    await take_over(kube.client, kube.namespace, timeout=0, say=said.append)

    assert (await tenant.get(Claim, "late"))["metadata"]["finalizers"] == ["example.com/a"]
