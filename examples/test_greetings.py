"""Tests greetings.py on a real API server: pytest examples"""

from datetime import UTC, datetime

from greetings import ConfigMap, Greeting, controller, crd

from cdi_async.runtime import Key, Manager, connect, eventually, find_condition


async def test_a_greeting_waits_until_its_name_is_free(kube_sandbox, kube_namespace):
    await kube_sandbox.install([crd])
    key = Key(kube_namespace, "hello")
    manager = Manager([controller], kubeconfig=kube_sandbox.kubeconfig, clock=lambda: datetime(2030, 1, 1, tzinfo=UTC))

    async def ready(reason):
        found = find_condition((await client.get(Greeting, key)).status.conditions, "Ready")
        return found if found and found.reason == reason else None

    async with manager.running(), connect(kube_sandbox.kubeconfig) as client:
        stranger = await client.create(ConfigMap, {"metadata": key._asdict()})
        await client.create(Greeting, {"metadata": key._asdict(), "spec": {"text": "Hello"}})
        assert not (await eventually(lambda: ready("NameTaken"))).holds
        await client.delete(stranger)
        assert (await eventually(lambda: ready("Published"))).last_transition_time == "2030-01-01T00:00:00Z"
        assert (await client.get_json(ConfigMap, key))["data"] == {"text": "Hello"}
