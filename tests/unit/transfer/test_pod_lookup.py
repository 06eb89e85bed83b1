import asyncio

import anyio
import pytest

from cdi_async.runtime.errors import UnreachableError
from cdi_async.transfer.pod_lookup import PodLookup


class Server:
    """Each list waits until the test answers it."""

    def __init__(self):
        self.lists, self.lookup = [], PodLookup()

    async def list(self, _kind, _namespace, **_selectors):
        self.lists.append(asyncio.get_running_loop().create_future())
        return await self.lists[-1]

    async def asked(self, *namespaces):
        callers = [asyncio.create_task(self.lookup.others(self, namespace)) for namespace in namespaces]
        await anyio.wait_all_tasks_blocked()
        return callers


async def test_those_who_ask_during_a_list_share_the_next_one():
    server = Server()
    (first,) = await server.asked("a")
    later = await server.asked("a", "a", "a")
    server.lists[0].set_result(["old"])
    await anyio.wait_all_tasks_blocked()
    server.lists[1].set_result(["new"])
    assert await asyncio.gather(first, *later) == [["old"], ["new"], ["new"], ["new"]]
    assert len(server.lists) == 2


async def test_a_failed_list_answers_nobody():
    server = Server()
    await server.asked("a")
    failing, last = await server.asked("a", "a")
    server.lists[0].set_result(["old"])
    await anyio.wait_all_tasks_blocked()
    server.lists[1].set_exception(UnreachableError("Down."))
    with pytest.raises(UnreachableError):
        await failing
    await anyio.wait_all_tasks_blocked()
    server.lists[2].set_result(["new"])
    assert await last == ["new"]


async def test_a_slow_namespace_holds_up_no_other():
    server = Server()
    slow, other = await server.asked("a", "b")
    server.lists[1].set_result(["theirs"])
    assert await other == ["theirs"]
    assert slow.cancel()
