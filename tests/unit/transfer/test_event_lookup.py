import asyncio
from datetime import UTC, datetime

from cdi_async.api.common import ObjectReference
from cdi_async.api.core import Event
from cdi_async.api.storage import Claim
from cdi_async.runtime import ObjectMeta
from cdi_async.transfer import event_lookup

NOW = datetime(2030, 1, 1, tzinfo=UTC)


def claim(namespace):
    return Claim(metadata=ObjectMeta(namespace=namespace, uid=namespace, creation_timestamp="2020-01-01T00:00:00Z"))


class Server:
    """It never answers about the namespace "slow"."""

    def __init__(self):
        self.asked = []

    async def list(self, _, namespace, fields):
        self.asked.append(namespace)
        if namespace == "slow":
            await asyncio.Event().wait()
        about = ObjectReference(uid=namespace)
        return [Event(metadata=ObjectMeta(), involved_object=about, message="provisioning")]


async def test_a_list_that_hangs_holds_up_only_the_worker_that_sent_it(monkeypatch):
    monkeypatch.setattr(event_lookup, "_LIST_SECONDS", 3600)
    monkeypatch.setattr(event_lookup, "_SHARED_WAIT_SECONDS", 0)
    lookup, server = event_lookup.EventLookup(), Server()
    hanging = asyncio.create_task(lookup.about(claim("slow"), server, NOW))
    await asyncio.sleep(0)
    assert (await lookup.about(claim("other"), server, NOW)).message == "provisioning"
    assert await lookup.about(claim("slow"), server, NOW) is None
    assert (server.asked, hanging.done()) == (["slow", "other"], False)
    hanging.cancel()


async def test_a_list_that_hangs_is_given_up_and_not_sent_again_at_once(monkeypatch):
    monkeypatch.setattr(event_lookup, "_LIST_SECONDS", 0.01)
    lookup, server = event_lookup.EventLookup(), Server()
    assert [await lookup.about(claim("slow"), server, NOW) for _ in range(2)] == [None, None]
    assert server.asked == ["slow"]
