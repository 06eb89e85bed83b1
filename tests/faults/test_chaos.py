"""Random edits, while everything between two replicas and the API server fails in turn.

CHAOS_SEED chooses the edits and the order of the faults; timing still differs from run to run. With SOAK_MINUTES,
rounds go on for that long, and the leader's memory, tasks and descriptors must not grow. A round that fails then leaves
its objects and the replicas' logs in the test's directory, and fails the test only at the end.
"""

import asyncio
import json
import os
import signal
import time
import traceback
from contextlib import suppress
from random import Random

import aiohttp
import pytest

from cdi_async import reconcilers
from cdi_async.api import names
from cdi_async.api.crds import crds
from cdi_async.runtime import Lease, WatchTiming
from cdi_async.tasks import background
from tests.faults.replicas import metrics_of, replicas
from tests.faults.tenant import Tenant
from tests.faults.transfers import Transfers
from tests.faults.upload_path import open_upload_path
from tests.support.csi import open_driver
from tests.support.gateway import ANSWER_LOST, CUT, EXPIRED, FAILED, STALLED, THROTTLED, gateway_to
from tests.support.kube import LEASE, NAMESPACE
from tests.support.stand_in import StandIn
from tests.support.volumes import RESTRICTED, open_volumes, writes_due
from tests.support.waiting import eventually

SEED = int(os.environ.get("CHAOS_SEED", "1"))
SOAK_SECONDS = 60 * float(os.environ.get("SOAK_MINUTES", "0"))
FAULT_SECONDS = 1.5
SETTLING_SECONDS = 900 if SOAK_SECONDS else 180  # A soak may share its machine.
FEWEST_SAMPLES = 4  # The first is a warm-up.
# How much each may rise between the first and the last half of the rounds under one leader.
ALLOWED_GROWTH = {"process_resident_memory_bytes": 6 << 20, "asyncio_tasks": 5, "process_open_fds": 10}


class Faults:
    def __init__(self, home, gateway, group, random):
        self._home, self._gateway, self._group, self._random = home, gateway, group, random
        self._dice = Random(random.random())  # How often it is thrown depends on timing.
        self.of_the_link = [self.cut, self.stall, self.lag, self.refuse, self.lose_answers, self.expire]
        self.of_processes = [self.restart_api_server, self.kill_leader, self.freeze_leader]
        self._thaws = []

    async def _answer(self, *faults, reset=False):
        self._gateway.fault = lambda _: self._dice.choice(faults)
        if reset:
            self._gateway.reset()
        await asyncio.sleep(FAULT_SECONDS)
        self._gateway.fault = lambda _: None
        self._gateway.release()

    async def cut(self):
        await self._answer(CUT, reset=True)

    async def stall(self):
        await self._answer(STALLED, None)

    async def lag(self):
        self._gateway.hold(self._random.choice(["datavolumes", "persistentvolumeclaims", "pods", "volumesnapshots"]))
        await self._answer(None)

    async def refuse(self):
        await self._answer(THROTTLED, FAILED, None)

    async def lose_answers(self):
        await self._answer(ANSWER_LOST, None)

    async def expire(self):
        await self._answer(EXPIRED, reset=True)

    async def restart_api_server(self):
        """History is compacted meanwhile, so no watch can go on from where it was."""
        sandbox = self._home.sandbox
        revision = (await self._home.annotate(NAMESPACE, "default", {"at": str(time.time())}))["metadata"]
        sandbox.kill_api_server()
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            await session.post(f"{sandbox.etcd}/v3/kv/compaction", json={"revision": revision["resourceVersion"]})
        await sandbox.start_api_server()

    async def kill_leader(self):
        await self._depose(signal.SIGKILL)

    async def freeze_leader(self):
        """It wakes after its time is up, in the middle of whatever it was doing."""
        frozen = await self._depose(signal.SIGSTOP)
        self._thaws.append(asyncio.create_task(self._thaw(frozen)))

    async def _depose(self, how):
        leader = await self._group.leader()
        leader.process.send_signal(how)
        self._group.deposed.add(leader)
        # It will not write again, so the standby need not sit out the whole lease.
        await self._home.patch(LEASE, names.CONTROLLER_LEASE, {"spec": {"leaseDurationSeconds": 1}})
        return leader

    async def _thaw(self, frozen):
        await asyncio.sleep(Lease("", "").renew_deadline)
        frozen.process.send_signal(signal.SIGCONT)
        assert await frozen.ended() == 1, frozen.output

    async def strike(self, faults):
        for fault in self._random.sample(faults, len(faults)):
            await self._group.leader()
            print(f"{time.strftime('%X')} {fault.__name__}")
            await fault()
            await asyncio.sleep(FAULT_SECONDS / 2)
        while self._thaws:
            await self._thaws.pop()


async def nothing_is_due(volumes, caplog):
    manager = reconcilers.create_manager(kubeconfig=volumes.kubeconfig, namespace=volumes.home.namespace, dry_run=True)
    assert not await writes_due(manager.running(), caplog)
    return True


async def at_rest(program):
    figures = await metrics_of(program)
    busy = figures.get("workqueue_depth") or figures.get("controller_runtime_active_workers")
    return figures if figures.get("controller_runtime_reconcile_total") and not busy else None


async def leader_at_rest(group):
    leader = await group.leader()
    with suppress(aiohttp.ClientError):  # On a starved machine it may lose its lease, and end.
        return (figures := await at_rest(leader)) and (leader, figures)


def assert_no_growth(samples):
    """The lowest figures are compared, because connections and buffers come and go."""
    half = len(samples) // 2
    for name, allowed in ALLOWED_GROWTH.items():
        figures = [sample[name] for sample in samples]
        print(name, figures)
        assert min(figures[half:]) - min(figures[1:half]) <= allowed, name


async def keep_evidence(directory, tenant, group):
    directory.mkdir()
    (directory / "objects.json").write_text(json.dumps(await tenant.everything(), indent=1))
    for number, program in enumerate(group.lives):
        (directory / f"replica-{number}.log").write_text(program.output)
    print(f"{time.strftime('%X')} This round failed. See {directory}\n{traceback.format_exc()}")


@pytest.mark.timeout(5 * SETTLING_SECONDS + SOAK_SECONDS)
async def test_everything_settles_after_chaos(own_kube, tmp_path, caplog):
    home, began = own_kube, time.monotonic()
    await home.sandbox.install(crds())
    library = await home.elsewhere(RESTRICTED)
    stand_in = StandIn(library.namespace)
    async with (
        open_volumes(home, tmp_path) as volumes,
        open_driver(volumes, stand_in.ledger, stand_in.namespaces, populators=True) as stand_in.driver,
        gateway_to(home.sandbox) as gateway,
        open_upload_path(home, tmp_path / "uploads", stand_in) as uploads,
    ):
        stand_in.namespaces.add(volumes.kube.namespace)
        kubeconfig = gateway.kubeconfig_like(volumes.kubeconfig)
        tenant = Tenant(volumes, library, stand_in.driver, Random(SEED))
        node = home.running(*stand_in.controllers(collect=True), timing=WatchTiming(longest_backoff=1))

        async def edit_under(chosen):
            async with background() as tasks:
                tasks.start_soon(tenant.keep_editing)
                await faults.strike(chosen)
            await tenant.calm_down()

        async def transfer_and_edit_under(chosen):
            """A transfer that fails is raised only once the faults have been undone."""
            transferring = asyncio.create_task(transfers.make_one_of_each())
            try:
                await edit_under(chosen)
                await transferring
            finally:
                transferring.cancel()

        async def settle():
            await eventually(lambda: stand_in.ledger.violations or tenant.settled(), timeout=SETTLING_SECONDS)
            assert not stand_in.ledger.violations
            await eventually(lambda: nothing_is_due(volumes, caplog), timeout=SETTLING_SECONDS)
            await tenant.assert_nothing_foreign_was_touched()

        async def play_round(chosen):
            """Returns the leader and its figures at rest."""
            rounds.append(True)
            try:
                await transfer_and_edit_under(chosen)
                if len(rounds) == 1:
                    await tenant.assert_the_blocked_say_why()
                    await tenant.remove_the_blocked()
                await settle()
            except Exception:
                if not SOAK_SECONDS:
                    raise
                rounds[-1] = False
                await keep_evidence(tmp_path / f"round-{len(rounds)}", tenant, group)
                await tenant.start_afresh()
            leader, figures = await eventually(lambda: leader_at_rest(group), timeout=SETTLING_SECONDS)
            print(f"{time.strftime('%X')} round {len(rounds)}: {tenant.edits} edits", *map(figures.get, ALLOWED_GROWTH))
            return leader, figures

        async with node:
            await tenant.move_in()
            fast, rounds = tenant.driver_classes[0], []
            transfers = Transfers(volumes, uploads, stand_in.ledger, fast, Random(SEED), SETTLING_SECONDS)
            async with replicas(2, kubeconfig, home.namespace) as group:
                faults = Faults(home, gateway, group, Random(SEED))
                await group.leader()
                await tenant.fill_some()
                while not rounds or time.monotonic() - began < SOAK_SECONDS / 3:
                    await play_round(faults.of_the_link + faults.of_processes)
                samples, longest = {}, []
                # Growth shows only in a process that is left alive.
                while SOAK_SECONDS and (time.monotonic() - began < SOAK_SECONDS or len(longest) < FEWEST_SAMPLES):
                    leader, figures = await play_round(faults.of_the_link)
                    samples.setdefault(leader, []).append(figures)
                    longest = max(samples.values(), key=len)
                print(f"{len(rounds)} rounds, {dict(transfers.counts)}")
                assert not group.tracebacks()
                assert tenant.edits >= 10
                if SOAK_SECONDS:
                    assert_no_growth(longest)

            await home.delete(LEASE, names.CONTROLLER_LEASE)
            async with gateway_to(home.sandbox) as quiet:
                async with replicas(1, quiet.kubeconfig_like(volumes.kubeconfig), home.namespace) as fresh:
                    leader = await fresh.leader()
                    await eventually(lambda: at_rest(leader))
                assert not quiet.writes
    print(f"{tenant.edits} edits, {len(gateway.writes)} writes, {len(group.lives)} processes")
    assert not stand_in.ledger.violations
    assert all(rounds), f"{rounds.count(False)} rounds failed"
