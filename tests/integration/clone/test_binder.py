"""Kubernetes' real volume binder, by whose marks a clone tells a provisioned volume from one that was there."""

import pytest

from cdi_async.api.storage import Claim, PersistentVolume, StorageClass
from cdi_async.clone.source import require_provisioned
from cdi_async.runtime import Key
from cdi_async.sandbox.daemon import Daemon
from cdi_async.sandbox.programs import program
from cdi_async.transfer.blockers import BlockedError
from tests.support.kube import annotations
from tests.support.volumes import uid


@pytest.fixture
async def kube(own_kube):
    flags = ("--controllers=persistentvolume-binder-controller", "--leader-elect=false", "--secure-port=0")
    command = [await program("kube-controller-manager"), f"--kubeconfig={own_kube.sandbox.kubeconfig}", *flags]
    binder = Daemon([*command, "--pvclaimbinder-sync-period=1s"], own_kube.sandbox.directory / "binder.log")
    yield own_kube
    binder.kill()


async def test_only_a_volume_that_was_made_for_the_claim_counts(kube):
    """Each case has a class of its name."""

    async def volume(name, **spec):
        spec |= {"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"}, "storageClassName": name}
        await kube.create(PersistentVolume, name, spec={**spec, "csi": {"driver": "disks", "volumeHandle": name}})

    async def judge(name):
        await kube.until(Claim, name, lambda it: it["status"]["phase"] == "Bound")
        await require_provisioned(kube.client, await kube.client.get(Claim, Key(kube.namespace, name)))

    await volume("spare")
    await volume("reserved", claimRef={"namespace": kube.namespace, "name": "reserved"})
    for name in ("spare", "reserved"):
        await kube.until(PersistentVolume, name, lambda it: it["status"]["phase"] == "Available")
    for name in ("spare", "reserved", "late", "provisioned"):
        await kube.create(StorageClass, name, provisioner="disks")
        source = {"kind": Claim.kind.name, "name": "golden"}
        claim = await kube.claim(name, spec={"storageClassName": name, "dataSource": source})
    for name in ("late", "provisioned"):
        await kube.until(Claim, name, lambda it: annotations(it)["volume.kubernetes.io/storage-provisioner"])
    await volume("late")
    await volume("provisioned", claimRef={"namespace": kube.namespace, "name": "provisioned", "uid": uid(claim)})

    await judge("provisioned")
    for name in ("spare", "reserved", "late"):
        with pytest.raises(BlockedError, match="existed already"):
            await judge(name)
