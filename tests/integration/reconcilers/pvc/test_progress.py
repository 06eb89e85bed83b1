import pytest

from cdi_async.api.core import Event
from cdi_async.api.datavolume import DataVolume
from cdi_async.protocol.outcomes import Progress
from cdi_async.reconcilers import datavolume
from cdi_async.reconcilers.pvc import imports, progress


@pytest.mark.parametrize(("transfers", "seconds"), [(1, 2), (40, 2), (400, 20), (10_000, 60)])
def test_the_more_transfers_run_the_less_often_each_log_is_read(transfers, seconds):
    assert progress.interval(transfers) == seconds


async def test_a_worker_that_waits_for_a_locked_disk_is_reported_once(volumes, monkeypatch):
    kube = volumes.kube
    locked = Progress(progress=None, waiting_reason="DiskLocked", waiting_message="oVirt has the disk locked.")
    lines = iter([Progress(progress=None, waiting_reason="Invented", waiting_message="Anything"), locked, locked])

    async def read_progress(_client, _claim):
        return next(lines, Progress(progress=12.5))

    monkeypatch.setattr(progress, "read_progress", read_progress)
    monkeypatch.setattr(progress, "_INTERVAL_SECONDS", 0.1)
    async with volumes.running(datavolume, imports, progress):
        await volumes.data_volume("disk")
        await kube.bind("disk")
        await volumes.kubelet.run("importer-disk")
        await kube.until(DataVolume, "disk", lambda volume: volume["status"]["progress"] == "12.50%")
    warnings = [
        (each["reason"], each["message"], each["count"]) for each in await kube.list(Event, fields="type=Warning")
    ]
    assert warnings == [("DiskLocked", "oVirt has the disk locked.", 1)]
