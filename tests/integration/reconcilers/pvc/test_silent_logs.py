"""Workers whose logs never come, as when the API server cannot reach their node."""

import asyncio

from cdi_async.reconcilers import datavolume
from cdi_async.reconcilers.pvc import imports, progress
from cdi_async.runtime import Client
from tests.support.waiting import eventually


async def test_logs_that_hang_delay_neither_their_own_volumes_nor_others(volumes, monkeypatch):
    request, hanging = Client.request, set()

    async def hang_on_logs(client, method, path, *arguments, **options):
        if path.endswith("/log"):
            hanging.add(path)
            await asyncio.Event().wait()
        return await request(client, method, path, *arguments, **options)

    async def start(name):
        await volumes.data_volume(name)
        await volumes.kube.bind(name)
        await volumes.kubelet.run(f"importer-{name}")

    monkeypatch.setattr(Client, "request", hang_on_logs)
    monkeypatch.setattr(progress, "_INTERVAL_SECONDS", 0.1)
    slow = [f"slow-{index}" for index in range(datavolume.controller(volumes.settings).workers)]
    async with volumes.running(datavolume, imports, progress):
        await asyncio.gather(*map(start, slow))
        await eventually(lambda: len(hanging) == len(slow))
        await start("other")
        for name in ("other", slow[0]):
            await volumes.kubelet.finish(f"importer-{name}")
            await volumes.phase(name, "Succeeded")
