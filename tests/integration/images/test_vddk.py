"""vSphere disks, from a scripted vSphere and the real nbdkit, which serves a file in place of VMware's library."""

import asyncio
import logging
import os
from pathlib import Path

import msgspec
import pytest

from cdi_async.images import FileTarget, errors
from cdi_async.images.extents import import_extents
from cdi_async.images.sources.network import Login, Network
from cdi_async.images.sources.vddk.source import VddkSource
from tests.support import migrations, vsphere
from tests.support.chains import two_snapshots
from tests.support.disks import KIB, MIB, allocated
from tests.support.waiting import eventually

FIRST, SECOND = {"current": "snapshot-0"}, {"current": "snapshot-1", "previous": vsphere.change_id(0)}

tls = migrations.tls  # Fixtures.


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    return two_snapshots(tmp_path_factory.mktemp("chain"))


@pytest.fixture
async def server(chain, tls):
    async with vsphere.running_vsphere(chain.snapshots, *tls) as running:
        yield running
        assert not running.sessions, "A session was left open"


@pytest.fixture
def vddk(tmp_path, chain, monkeypatch):
    vsphere.stand_in_for_vddk(directory := tmp_path / "vddk", chain.directory)
    monkeypatch.setenv("PATH", f"{directory}:{os.environ['PATH']}")
    yield directory
    if (directory / "run.json").exists():
        assert not Path(f"/proc/{vsphere.last_run(directory)['pid']}").exists(), "nbdkit was left running"


@pytest.fixture
def source(server, vddk):
    return VddkSource(
        url=server.url,
        login=Login(vsphere.USER, vsphere.PASSWORD),
        machine_uuid=vsphere.INSTANCE_UUID,
        backing_file=vsphere.BASE_FILE,
        library=vddk / "vmware-vix-disklib-distrib",
        thumbprint=server.thumbprint,
    )


@pytest.fixture
def path(out):
    return out / "disk.img"


@pytest.fixture
def copy(source, path):
    return lambda **changes: import_extents(msgspec.structs.replace(source, **changes), FileTarget(path, "discard"))


def holds(path, snapshot):
    return path.read_bytes() == snapshot.content


async def test_only_allocated_ranges_are_read_and_the_password_goes_by_descriptor(
    copy, source, server, chain, path, vddk, caplog
):
    caplog.set_level(logging.DEBUG, "cdi_async")
    imported = await copy(machine_uuid=vsphere.BIOS_UUID, config_file=Path("/vddk-args/file"))
    assert holds(path, chain["snapshot-0"])
    assert imported.received_bytes == allocated(path) == 2 * MIB
    assert (source.log.version, source.log.host) == ("8.0.3", "esx1.test")
    run = vsphere.last_run(vddk)
    assert run.pop("password") == vsphere.PASSWORD
    assert "careless library says ***" in caplog.text
    assert vsphere.PASSWORD not in str(run) + caplog.text
    del run["settings"]["password"]
    assert run["settings"] == {
        "libdir": str(source.library),
        "config": "/vddk-args/file",
        "server": "127.0.0.1",
        "port": server.url.removesuffix("/sdk").rpartition(":")[2],
        "thumbprint": server.thumbprint,
        "user": vsphere.USER,
        "vm": "moref=vm-7",
        "file": vsphere.BASE_FILE,
    }


@pytest.mark.parametrize("by_name", [False, True], ids=["as Forklift asks", "by the snapshots' paths"])
async def test_a_delta_reads_only_the_changed_data(copy, server, chain, path, vddk, by_name):
    await copy(**FIRST)
    server.oldest = 0 if by_name else 1  # Forklift has removed the older snapshot by now.
    imported = await copy(**({"current": "take 0/take 0", "previous": "snapshot-0"} if by_name else SECOND))
    assert holds(path, chain["snapshot-1"])
    assert imported.received_bytes == 576 * KIB
    assert allocated(path) <= 2 * MIB
    settings = vsphere.last_run(vddk)["settings"]
    assert (settings["snapshot"], settings["file"]) == ("snapshot-1", "[data store] vm/snapshot-1.vmdk")


async def test_a_machine_without_snapshots_is_copied(copy, server, chain, path):
    server.oldest = len(chain.snapshots)
    await copy(backing_file="[data store] vm/snapshot-1.vmdk")
    assert holds(path, chain["snapshot-1"])


async def test_what_the_server_cannot_tell_about_is_read(copy, chain, path, vddk):
    vsphere.stand_in_for_vddk(vddk, chain.directory, ["error"], ["error-extents-rate=1"])
    assert (await copy()).received_bytes == 6 * MIB
    assert holds(path, chain["snapshot-0"])


async def test_a_failed_read_is_explained_by_nbdkit_and_keeps_the_disk(copy, chain, path, vddk):
    await copy(**FIRST)
    vsphere.stand_in_for_vddk(vddk, chain.directory, ["error"], ["error-pread-rate=1"])
    with pytest.raises(errors.VddkError, match="injecting EIO error into pread"):
        await copy(**SECOND)
    vsphere.stand_in_for_vddk(vddk, chain.directory)
    await copy(**SECOND)
    assert holds(path, chain["snapshot-1"])


@pytest.mark.parametrize("how", ["cancelled", "nbdkit dies"])
async def test_an_import_that_is_stopped_leaves_no_disk(copy, chain, path, vddk, how):
    vsphere.stand_in_for_vddk(vddk, chain.directory, ["delay"], ["delay-read=600"])
    task = asyncio.create_task(copy())
    await eventually(lambda: list(path.parent.iterdir()))
    if how == "cancelled":
        task.cancel()
    else:
        os.kill(vsphere.last_run(vddk)["pid"], 9)
    with pytest.raises(asyncio.CancelledError if how == "cancelled" else errors.VddkError):
        await task
    assert not list(path.parent.iterdir())


async def test_an_nbdkit_that_cannot_start_says_why(copy, tmp_path, vddk):
    vsphere.stand_in_for_vddk(vddk, tmp_path / "nowhere")
    with pytest.raises(errors.VddkError, match="No such file or directory"):
        await copy()


async def test_the_server_is_trusted_by_a_thumbprint_in_any_spelling_or_by_its_authority(copy, server, vddk, tls):
    long = vsphere.thumbprint_of(tls[0], "sha256")
    for changes, passed_on in (
        ({"thumbprint": f" {long.lower().replace(':', '')}\n"}, long),
        ({"thumbprint": "", "network": Network(ca_paths=tls[:1])}, server.thumbprint),
    ):
        await copy(**changes)
        assert vsphere.last_run(vddk)["settings"]["thumbprint"] == passed_on


@pytest.mark.parametrize("thumbprint", ["", "AB:" * 19 + "AB"], ids=["none", "wrong"])
async def test_nothing_is_sent_to_a_server_that_is_not_trusted(copy, server, tls, thumbprint):
    with pytest.raises(errors.TlsError, match=server.thumbprint if thumbprint else "Give its thumbprint"):
        await copy(thumbprint=thumbprint, network=Network(ca_paths=tls[:1] if thumbprint else ()))
    assert not server.requests


REFUSALS = {
    "a wrong password": ({"login": Login(vsphere.USER, "guess")}, errors.LoginError, "refused the login"),
    "no thumbprint": ({"thumbprint": "testprint"}, errors.SettingError, "not valid"),
    "no TLS": ({"url": "http://127.0.0.1/sdk"}, errors.SettingError, "only with TLS"),
    "no library": ({"library": Path("/nowhere")}, errors.VddkError, "VDDK image's entrypoint"),
    "an unknown machine": ({"machine_uuid": "gone"}, errors.UnknownDiskError, "no machine"),
    "an unknown disk": ({"backing_file": "gone"}, errors.UnknownDiskError, r"its own: \[data store\] other.vmdk, "),
    "an unknown snapshot": ({"current": "gone"}, errors.UnknownCheckpointError, "no snapshots called 'gone'"),
    "a name of two snapshots": ({"current": "take 0"}, errors.UnknownCheckpointError, "2 snapshots called"),
}


@pytest.mark.parametrize(("changes", "kind", "text"), REFUSALS.values(), ids=REFUSALS)
async def test_a_refusal_names_its_cause_and_leaves_the_volume_alone(copy, path, changes, kind, text):
    path.write_bytes(b"kept")
    with pytest.raises(kind, match=text):
        await copy(**changes)
    assert path.read_bytes() == b"kept"


@pytest.mark.parametrize("previous", ["snapshot-0", vsphere.change_id(0)], ids=["snapshot", "change ID"])
async def test_a_delta_needs_changed_block_tracking(copy, server, previous):
    server.tracks_changes = False
    with pytest.raises(errors.ChangeTrackingError, match="ctkEnabled"):
        await copy(current="snapshot-1", previous=previous)


async def test_a_missing_privilege_is_named(copy, server):
    server.may_read_changes = False
    with pytest.raises(errors.LoginError, match="DiskRandomRead"):
        await copy(**SECOND)
    server.may_read_machine = False
    with pytest.raises(errors.LoginError, match=r"System\.Read"):
        await copy()
