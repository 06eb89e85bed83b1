"""Warm migrations from a scripted oVirt and vSphere, and chains of deltas on a real block device."""

import platform

import pytest

from cdi_async.protocol.jobs import Volume
from tests.e2e.harness.disks import assert_holds, loop_device
from tests.e2e.harness.hypervisors import make_vddk_context, running_hypervisors
from tests.support import migrations, ovirt, vsphere
from tests.support.chains import two_snapshots
from tests.support.disks import MIB

daemon, tls = migrations.daemon, migrations.tls  # Fixtures.

FIRST = {"previous": "", "current": "snapshot-0"}


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    return two_snapshots(tmp_path_factory.mktemp("chain"))


@pytest.fixture(scope="module")
def hypervisors(node, authority, tmp_path_factory):
    with running_hypervisors(node, authority, tmp_path_factory.mktemp("hypervisors")) as addresses:
        yield addresses


def login(imports, user, password):
    return imports.secret("login", {"accessKeyId": user, "secretKey": password})


@pytest.fixture
def cut_over(cluster, imports, namespace, volumes, chain):
    def cut_over(previous):
        """The first stage pauses with its snapshot, and the final one succeeds with the next."""
        imports.reaches("warm", "Paused")
        assert_holds(volumes.read(namespace, "warm"), chain["snapshot-0"].content)
        checkpoints = [FIRST, {"previous": previous, "current": "snapshot-1"}]
        cluster.patch("datavolume", "warm", {"spec": {"checkpoints": checkpoints, "finalCheckpoint": True}}, namespace)
        imports.holds("warm", chain["snapshot-1"].content)

    return cut_over


def test_a_warm_import_from_ovirt(cluster, imports, authority, hypervisors, cut_over):
    source = {"url": hypervisors["ovirt"], "diskId": ovirt.DISK, "secretRef": "login", "certConfigMap": "ca"}
    cluster.apply(
        login(imports, ovirt.USER, ovirt.PASSWORD),
        imports.authorities("ca", authority),
        imports.data_volume("warm", {"imageio": source}, spec={"checkpoints": [FIRST]}, mode="Block"),
    )
    cut_over("snapshot-0")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="VDDK and its plugin exist only for amd64")
def test_a_warm_import_from_vsphere_through_the_real_plugin(tmp_path, node, imports, hypervisors, chain, cut_over):
    make_vddk_context(tmp_path, chain)
    source = {
        "url": hypervisors["vsphere"],
        "thumbprint": hypervisors["thumbprint"],
        "uuid": vsphere.INSTANCE_UUID,
        "backingFile": vsphere.BASE_FILE,
        "secretRef": "login",
        "initImageURL": node.build(tmp_path),
    }
    node.apply(
        login(imports, vsphere.USER, vsphere.PASSWORD),
        imports.data_volume("warm", {"vddk": source}, spec={"checkpoints": [FIRST]}),
    )
    cut_over(vsphere.change_id(0))
    annotations = imports.get("warm", "pvc")["metadata"]["annotations"]
    reported = [annotations[f"cdi.kubevirt.io/storage.pod.vddk.{key}"] for key in ("version", "host")]
    assert reported == ["8.0.3", "esx1.test"]


@pytest.mark.parametrize(("kind", "sector"), [("imageio", 512), ("vddk", 4096)])
async def test_random_chains_of_deltas_survive_kills_on_a_device(tmp_path, daemon, tls, kind, sector):
    (backing := tmp_path / "backing").write_bytes(b"\xff" * 12 * MIB)
    with loop_device(backing, f"--sector-size={sector}") as device:
        volume = Volume(path=str(device), block=True, requested_bytes=12 * MIB)
        await migrations.check_random_chains(tmp_path, kind, volume, range(4, 6), daemon, tls)
