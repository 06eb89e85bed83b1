"""Transfers that take several steps by their user: uploads that are cut, and multi-stage imports.

Each is made directly and through a populator, in the tenant's namespace, whose edits hit their pods and primes too.
"""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from itertools import groupby
from random import Random

import anyio

from cdi_async.admin.proxy_route import RouteOptions
from cdi_async.admin.upload import Upload, upload
from cdi_async.api import names
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.errors import UserError
from cdi_async.runtime import AlreadyExistsError, RequestError
from cdi_async.tasks import task_group
from tests.faults.upload_path import DISK_BYTES
from tests.support.clones import storage
from tests.support.kube import annotations
from tests.support.link import link_to
from tests.support.stand_in import FATE, REAL
from tests.support.uploads import MIB, sha256
from tests.support.volumes import IMAGEIO, checkpoints, uid
from tests.support.waiting import eventually


class Transfers:
    def __init__(self, volumes, uploads, ledger, class_name, random, patience):
        self._volumes, self._kube, self._uploads, self._ledger = volumes, volumes.kube, uploads, ledger
        self._class_name, self._random, self._patience = class_name, random, patience
        self.counts = Counter()

    async def make_one_of_each(self):
        async with task_group() as tasks:
            for mode in ("direct", "populated"):
                tasks.start_soon(self._upload, f"upload-{mode}", Random(self._random.random()))
                tasks.start_soon(self._migrate, f"migration-{mode}", Random(self._random.random()))

    async def _until(self, step):
        """As `eventually`, while the API server may be down."""

        async def attempt():
            try:
                return await step()
            except RequestError as error:
                raise AssertionError(error) from error

        return await eventually(attempt, timeout=self._patience)

    async def _create(self, name, source, **more):
        """In place of the one of the round before."""

        async def gone():
            await self._kube.delete(DataVolume, name)
            return not await self._kube.get(Claim, name)

        async def create():
            marks = {names.USE_POPULATOR: str(name.endswith("populated")).lower()}
            wish = storage("1Gi", storageClassName=self._class_name)
            with suppress(AlreadyExistsError):
                await self._volumes.data_volume(name, source, annotations=marks, pvc=wish, **more)
            return "deletionTimestamp" not in (await self._kube.until(DataVolume, name))["metadata"]

        await self._until(gone)
        await self._until(create)

    async def _phase(self, name, *wanted):
        async def look():
            volume = await self._kube.get(DataVolume, name)
            assert volume.get("status", {}).get("phase") in wanted, volume
            return volume["status"]["phase"]

        return await self._until(look)

    async def _filled(self, name):
        """The claim and its disk, once the DataVolume has succeeded."""
        await self._phase(name, "Succeeded")
        claim = await self._until(lambda: self._kube.get(Claim, name))
        assert ("dataSourceRef" in claim["spec"]) == name.endswith("populated"), claim
        self.counts[name] += 1
        return claim, self._ledger.disks[uid(claim)]

    async def _upload(self, name, random):
        """No connection carries the whole image, so only an upload that resumes can finish."""
        image = random.randbytes(2 * MIB) + bytes(MIB) + random.randbytes(DISK_BYTES - 3 * MIB)
        path = self._uploads.directory / name
        path.write_bytes(image)
        await self._create(name, {"upload": {}}, labels={FATE: REAL})
        async with link_to(self._uploads.port) as link:

            def cut():
                link.reset()
                self.counts["cuts"] += 1
                link.faults[link.carried + random.randrange(MIB, 2 * MIB)] = cut

            route = RouteOptions(url=link.server.replace("127.0.0.1", "localhost"), ca_file=self._uploads.public.bundle)
            wish = Upload(path=path, name=name, namespace=self._kube.namespace, route=route)
            with anyio.fail_after(self._patience):
                with anyio.CancelScope() as ctrl_c:
                    link.faults = {random.randrange(MIB // 2, MIB): ctrl_c.cancel}
                    await self._run_command(wish)
                cut()
                await self._run_command(wish)
        claim, disk = await self._filled(name)
        assert disk.digest == annotations(claim)[names.SOURCE_DIGEST] == sha256(image), claim

    async def _run_command(self, wish):
        """Again after each error, as the error advises."""
        while True:
            try:
                await upload(self._kube.client, wish, self._note)
            except UserError as error:
                print(f"{time.strftime('%X')} {wish.name}: {error}")
                self.counts["commands that failed"] += 1
                if "not waiting for an upload" in str(error):
                    return
                await asyncio.sleep(0.5)
            else:
                claim = await self._until(lambda: self._kube.get(Claim, wish.name))
                assert self._ledger.disks[uid(claim)].whole, claim
                return

    def _note(self, line):
        self.counts.update(each for each in ("Continuing", "Starting over") if line.startswith(each))

    async def _migrate(self, name, random):
        """Checkpoints are added during a stage or after it. The last comes with `finalCheckpoint`, or before it."""
        snapshots = [f"snapshot-{number}" for number in range(random.randrange(2, 5))]

        async def edit(**spec):
            await self._until(lambda: self._kube.patch(DataVolume, name, {"spec": spec}))

        async def paused_after(snapshot):
            async def copied():
                claim = await self._kube.get(Claim, name)
                assert claim
                assert annotations(claim).keys() & {names.CHECKPOINT_COPIED + snapshot, names.CHECKPOINTS_DONE}, claim
                return True

            await self._until(copied)
            assert await self._phase(name, "Paused", "Succeeded") == "Paused"

        await self._create(name, IMAGEIO, checkpoints=checkpoints(snapshots[0]))
        for listed in range(1, len(snapshots)):
            await (paused_after(snapshots[listed - 1]) if random.random() < 0.6 else asyncio.sleep(random.random()))
            final = listed + 1 == len(snapshots) and random.random() < 0.5
            await edit(checkpoints=checkpoints(*snapshots[: listed + 1]), finalCheckpoint=final)
        if not final:
            await paused_after(snapshots[-1])
            await edit(finalCheckpoint=True)
        _, disk = await self._filled(name)
        # A stage may be repeated, but none is left out, cut short, or begun after a later one.
        for stages in (disk.checkpoints, disk.completed):
            assert [each for each, _ in groupby(stages)] == snapshots, (name, disk)
        self.counts["deltas"] += len(snapshots) - 1
