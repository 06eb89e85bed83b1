"""The importer as a process, with imageio and vddk sources: its outcomes, its signals, and chains of deltas."""

import json
import os
import signal

import msgspec
import pytest

from cdi_async.images import SettingError
from cdi_async.protocol import jobs
from cdi_async.protocol.jobs import JOB_VARIABLE, Checkpoint, ImportJob, Origin, Volume
from cdi_async.workers import importer
from tests.support import migrations, ovirt, vsphere
from tests.support.chains import two_snapshots
from tests.support.disks import KIB, MIB
from tests.support.migrations import check_random_chains, imageio_origin, vddk_origin
from tests.support.program import CDI_ASYNC, started
from tests.support.waiting import eventually

DELTA = Checkpoint(current="snapshot-1", previous="snapshot-0")

daemon, tls = migrations.daemon, migrations.tls  # Fixtures.


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    return two_snapshots(tmp_path_factory.mktemp("chain"))


@pytest.fixture
async def engine(daemon, chain):
    async with ovirt.running_engine(daemon, [each.layer for each in chain.snapshots]) as running:
        yield running


@pytest.fixture
async def server(chain, tls, tmp_path, monkeypatch):
    vsphere.stand_in_for_vddk(directory := tmp_path / "vddk", chain.directory)
    monkeypatch.setenv("PATH", f"{directory}:{os.environ['PATH']}")
    monkeypatch.setattr(jobs, "VDDK_DIRECTORY", str(directory))
    async with vsphere.running_vsphere(chain.snapshots, *tls) as running:
        yield running


@pytest.fixture
def volume(tmp_path):
    (data := tmp_path / "data").mkdir()
    return Volume(path=str(data), requested_bytes=12 * MIB)


@pytest.mark.parametrize("kind", ["imageio", "vddk"])
@pytest.mark.parametrize("block", [False, True], ids=["file", "device"])
async def test_random_chains_of_deltas_survive_kills(tmp_path, volume, daemon, tls, kind, block):
    if block:  # A file stands in for it here. The end-to-end tests use a real one.
        (device := tmp_path / "device").write_bytes(b"\xff" * 12 * MIB)
        volume = Volume(path=str(device), block=True, requested_bytes=12 * MIB)
    await check_random_chains(tmp_path, kind, volume, range(2 * block, 2 * block + 2), daemon, tls)


async def test_a_worker_says_that_it_waits_and_closes_its_transfer_on_sigterm(tmp_path, engine, volume, tls):
    job = ImportJob(origin=imageio_origin(tmp_path, engine, tls[0]), volume=volume)
    command, variables = (
        (*CDI_ASYNC, "worker", "import"),
        {JOB_VARIABLE: msgspec.json.encode(job).decode(), "no_proxy": "*"},
    )
    engine.is_locked = True
    async with started(*command, env=variables) as worker:
        await worker.says("disks are locked")
        assert json.loads(worker.output.splitlines()[-1])["waitingReason"] == "DiskLocked"
    engine.is_locked = False
    async with (
        ovirt.faulty_link(engine, after=200 * KIB, stall=True) as stalls,
        started(*command, env=variables) as worker,
    ):
        await eventually(lambda: stalls)
        worker.process.terminate()
        assert await worker.ended() == 128 + signal.SIGTERM
    assert [each.phase for each in engine.transfers] == ["finished_success"]


async def test_a_vddk_import_reports_its_library_and_host(tmp_path, server, volume):
    outcome = await importer.fetch(ImportJob(origin=vddk_origin(tmp_path, server), volume=volume))
    assert (outcome.result, outcome.vddk_version, outcome.vddk_host) == ("complete", "8.0.3", "esx1.test")
    assert (outcome.receipt.disk_bytes, outcome.transferred_bytes) == (6 * MIB, 2 * MIB)


async def test_each_way_of_being_stuck_has_its_reason_and_is_tried_again(
    tmp_path, engine, server, volume, tls, monkeypatch
):
    async def reason(origin, checkpoint=None, **changes):
        job = ImportJob(origin=msgspec.structs.replace(origin, **changes), volume=volume, checkpoint=checkpoint)
        outcome = await importer.fetch(job)
        assert outcome.result == "retry"
        return outcome.reason

    assert await reason(imageio_origin(tmp_path, engine, tls[0], "guess")) == "LoginRefused"
    assert await reason(imageio_origin(tmp_path, engine, tls[0]), DELTA) == "CheckpointMismatch"
    vddk = vddk_origin(tmp_path, server)
    assert await reason(vddk, thumbprint="00" * 20) == "CertificateNotTrusted"
    assert await reason(vddk, disk="gone") == "SourceDiskNotFound"
    assert await reason(vddk, Checkpoint(current="gone")) == "CheckpointNotFound"
    server.tracks_changes = False
    assert await reason(vddk, DELTA) == "ChangeTrackingOff"
    monkeypatch.setattr(jobs, "VDDK_DIRECTORY", str(tmp_path))
    assert await reason(vddk) == "VDDKFailed"


MISTAKES = {
    "a delta from another source": ({"origin": Origin(kind="none"), "checkpoint": DELTA}, "Only imageio and vddk"),
    "no Secret": ({"origin": Origin(kind="imageio")}, "needs a login"),
    "no current": ({"origin": Origin(kind="vddk"), "checkpoint": Checkpoint(current="", previous="a")}, "no `current`"),
}


@pytest.mark.parametrize(("job", "text"), MISTAKES.values(), ids=MISTAKES)
async def test_a_job_that_makes_no_sense_keeps_the_disk(tmp_path, volume, job, text):
    (disk := tmp_path / "data/disk.img").write_bytes(b"kept")
    with pytest.raises(SettingError, match=text):
        await importer.fetch(ImportJob(volume=volume, **job))
    assert disk.read_bytes() == b"kept"
