"""The operator crashes after each single write of an uninstall, and a fresh one goes on from there."""

import pytest

from cdi_async import installation as kinds
from cdi_async.api import names
from cdi_async.api.cdi import CDI
from cdi_async.api.core import Pod
from cdi_async.api.crds import crds
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.reconcilers.operator.callbacks import CALLBACKS
from cdi_async.reconcilers.operator.controllers import TIMING, controllers
from cdi_async.reconcilers.operator.settings import Settings
from tests.integration.reconcilers.operator.conftest import collecting_sandbox, installation, rsa_keys
from tests.support.crashes import Fuse, install_fuses, mortal
from tests.support.volumes import size, uid
from tests.support.waiting import eventually

__all__ = ["collecting_sandbox", "installation", "rsa_keys"]

WORKER = {names.APP_LABEL: names.APP, names.ROLE_LABEL: names.UPLOAD_SERVER_ROLE}
POD = {"containers": [{"name": "main", "image": "example/worker:1"}]}
INSTALLED = (kinds.API_SERVICE, *kinds.WEBHOOKS, kinds.CLUSTER_ROLE_BINDING, kinds.DEPLOYMENT, kinds.SERVICE)


@pytest.mark.timeout(600)
async def test_an_uninstall_converges_after_a_crash_at_any_write(installation, monkeypatch):
    install_fuses(monkeypatch)
    kube, tenant = installation.kube, await installation.kube.elsewhere()
    volume = await tenant.create(DataVolume, "disk", spec={"source": {"blank": {}}, "storage": size("1Gi")})
    owner = {"apiVersion": names.API_VERSION, "kind": "DataVolume", "name": "disk", "uid": uid(volume)}
    await tenant.claim("disk", metadata={"ownerReferences": [owner], "finalizers": [names.CLAIM_FINALIZER]})
    await tenant.create(Pod, "worker", labels=WORKER, spec=POD)
    await tenant.create(kinds.SERVICE, "worker", labels=WORKER, spec={"clusterIP": "None"})
    bystander = await tenant.create(Pod, "bystander", spec=POD)
    async with installation.operator():
        await installation.create()
        await installation.deployed()
    await kube.delete(CDI, "cdi")

    settings = Settings(namespace=kube.namespace, image="example/cdi:1", version="1.0.0")
    options = {"kubeconfig": installation.kubeconfig_of("cdi-operator"), "timing": TIMING, "drain": 0}
    survived, fuse = set(), None

    def judge(method, path, body):
        """A write that every start repeats is a crash point only once."""
        if not fuse.writes:
            if (write := (method, path, (body or {}).get("status", {}).get("phase", ""))) in survived:
                return None
            survived.add(write)
        return fuse

    async def crashed_or_done():
        return fuse.blown or not await kube.get(CDI, "cdi")

    while await kube.get(CDI, "cdi"):
        assert len(survived) < 40, survived
        fuse = Fuse(1)
        async with mortal(kube.running(*controllers(settings, CALLBACKS), **options), judge):
            await eventually(crashed_or_done)

    async def nothing_is_left():
        assert not [each for kind in INSTALLED for each in await kube.list(kind, labels=names.ROLE_LABEL)]
        return True

    await eventually(nothing_is_left)
    assert len(survived) >= 8
    assert [uid(each) for kind in (Pod, kinds.SERVICE) for each in await tenant.list(kind)] == [uid(bystander)]
    for kind in (DataVolume, Claim):
        assert not {"deletionTimestamp", "finalizers"} & (await tenant.get(kind, "disk"))["metadata"].keys()
    for crd in crds():
        assert "deletionTimestamp" not in (await kube.get(kinds.CRD, crd["metadata"]["name"]))["metadata"]
    await tenant.delete(DataVolume, "disk")
