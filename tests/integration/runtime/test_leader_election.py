import asyncio
import signal
import sys
from collections import Counter
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from cdi_async.api.core import ConfigMap, Secret
from cdi_async.runtime import Client, ConfigError, Lease, LeaseLostError, Manager
from cdi_async.runtime.auth.cluster import CredentialCache
from cdi_async.runtime.auth.locate import find_cluster
from cdi_async.runtime.client.transport import open_transport
from cdi_async.runtime.leader_election import LeaderElection
from tests.support.kube import LEASE, annotations
from tests.support.link import link_to
from tests.support.program import started

REPLICA = Path(__file__).parents[2] / "support/replica.py"


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


async def test_replicas_take_over_from_a_leader_that_is_stopped_killed_or_frozen(kube, stack):
    async def replica(name, role):
        command = started(sys.executable, REPLICA, kube.namespace, name, env={"KUBECONFIG": kube.sandbox.kubeconfig})
        program = await stack.enter_async_context(command)
        await program.says(role)
        return program

    async def signed(task, by):
        await kube.create(Secret, task)
        await kube.until(ConfigMap, f"{task}-by-{by}")
        assert [it.name for it in await kube.client.list(ConfigMap, kube.namespace) if task in it.name] == [
            f"{task}-by-{by}"
        ]

    first, second = await replica("a", "Leading"), await replica("b", "Standing by")
    await signed("start", by="a")
    first.process.terminate()
    assert await first.ended() == 0
    await signed("stopped", by="b")

    third = await replica("c", "Standing by")
    second.process.kill()
    await signed("killed", by="c")

    await replica("d", "Standing by")
    await signed("freeze-c", by="d")
    third.process.send_signal(signal.SIGCONT)
    assert await third.ended() == 1
    assert "Lost the Lease" in third.output
    assert await kube.get(ConfigMap, "freeze-c-by-c") is None
    assert (await kube.get(LEASE, "lease"))["spec"]["leaseTransitions"] == 3


async def election(kube, stack, kubeconfig=None, credentials=None, **times):
    cluster = await find_cluster(kubeconfig or kube.sandbox.kubeconfig)
    transport = await stack.enter_async_context(open_transport(cluster, Counter()))
    return LeaderElection(
        Lease(kube.namespace, "lease", **times), Client(transport), credentials or cluster.credentials
    )


async def test_a_leader_whose_renewals_hang_steps_down_and_leaves_the_lease_to_lapse(kube, stack, tmp_path):
    link = await stack.enter_async_context(link_to(kube.sandbox.port))
    kubeconfig = kube.sandbox.write_kubeconfig(tmp_path / "config", server=link.server)
    leader = await election(kube, stack, kubeconfig, renew_deadline=1.5, retry=0.1)
    await leader.acquire()
    link.mute(new_ones_too=True)
    with pytest.raises(LeaseLostError, match="not renewed"):
        await leader.hold()
    link.mend()
    await leader.release()
    assert (await kube.get(LEASE, "lease"))["spec"]["holderIdentity"]


async def test_a_leader_keeps_its_lease_when_that_is_edited_or_deleted(kube, stack):
    leader = await election(kube, stack, retry=0.05)
    await leader.acquire()
    holding = asyncio.create_task(leader.hold())
    before = (await kube.annotate(LEASE, "lease", {"note": "kept"}))["spec"]
    renewed = await kube.until(LEASE, "lease", lambda it: it["spec"]["renewTime"] > before["renewTime"])
    assert (annotations(renewed), renewed["spec"]["acquireTime"]) == ({"note": "kept"}, before["acquireTime"])
    await kube.delete(LEASE, "lease")
    assert (await kube.until(LEASE, "lease"))["spec"]["holderIdentity"] == before["holderIdentity"]
    assert not holding.done()
    holding.cancel()
    await asyncio.wait([holding])


async def test_a_name_that_no_lease_can_have_ends_the_start(kube):
    with pytest.raises(ConfigError, match="Bad_Name"):
        await Manager([], kubeconfig=kube.sandbox.kubeconfig, lease=Lease(kube.namespace, "Bad_Name")).run()


async def test_a_rivals_clock_is_not_believed(kube, stack):
    spec = {"holderIdentity": "rival", "leaseDurationSeconds": 1, "renewTime": "2000-01-01T00:00:00.000000Z"}
    await kube.create(LEASE, "lease", spec=spec)
    candidate, began = await election(kube, stack, retry=0.1), asyncio.get_running_loop().time()
    await candidate.acquire()
    assert asyncio.get_running_loop().time() - began >= 1


async def test_a_slow_login_is_not_cut_off_with_a_renewal(kube, stack):
    cluster, slow, finished = await find_cluster(kube.sandbox.kubeconfig), False, asyncio.Event()

    async def fetch():
        if slow:
            await asyncio.sleep(2.4)
            finished.set()
        return await cluster.credentials.current()

    leader = await election(
        kube, stack, credentials=(credentials := CredentialCache(fetch)), renew_deadline=4.5, retry=0.1
    )
    await leader.acquire()
    slow = True
    credentials.rejected(await credentials.current())
    holding = asyncio.create_task(leader.hold())
    await finished.wait()
    assert leader.leading
    holding.cancel()
    await asyncio.wait([holding])
