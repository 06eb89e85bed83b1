import asyncio
import logging
import signal
from collections import Counter
from contextlib import AsyncExitStack

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from cdi_async.api.core import ConfigMap, Event, Secret
from cdi_async.runtime import (
    Controller,
    Key,
    Lease,
    LeaseLostError,
    Manager,
    Requeue,
    Resource,
    Source,
    Task,
    TerminalError,
    Watch,
    WatchTiming,
    owner,
)
from cdi_async.runtime.cache import informer as informer_module
from tests.support.kube import LEASE, idle, total, writes
from tests.support.link import link_to
from tests.support.waiting import eventually

QUICK = WatchTiming(watch=1, grace=0.5, longest_backoff=0.3, stale=0.2)


def on_config_maps(kube, reconcile, **options):
    return Controller(Source(ConfigMap, namespace=kube.namespace), reconcile, **options)


def mirror(kube, seen, **options):
    async def reconcile(context, key):
        seen.pop(key.name, None)
        if found := context.cache.get(ConfigMap, key):
            seen[key.name] = found.data.get("x")

    return on_config_maps(kube, reconcile, **options)


async def test_controllers_share_one_paged_list_and_one_watch(kube, monkeypatch):
    class Names(Resource, frozen=True, kw_only=True):
        kind = ConfigMap.kind

    async def count(context, _):
        counts.add(len(context.cache.list(Names)))

    monkeypatch.setattr(informer_module, "PAGE_SIZE", 2)
    data = dict(zip("abcde", ["1", "2", "3", "4", "m" * 1_000_000], strict=True))
    for name, value in data.items():
        await kube.create(ConfigMap, name, data={"x": value})
    one, two, counts = {}, {}, set()
    third = Controller(Source(Names, namespace=kube.namespace), count, name="third")
    async with kube.running(mirror(kube, one, name="one"), mirror(kube, two, name="two"), third) as manager:
        await eventually(lambda: one == two == data)
        await kube.create(ConfigMap, "f", data={"x": data["e"]})
        await eventually(lambda: one == two == data | {"f": data["e"]} and 6 in counts)
        assert total(manager, "rest_client_requests_total") == 3 + 1


async def test_a_reconcile_that_raises_or_hangs_affects_only_its_key(kube, caplog):
    calls = Counter()

    async def reconcile(_, key):
        calls[key.name] += 1
        match key.name, calls[key.name] < 3:
            case "raises", True:
                raise ZeroDivisionError("from https://me:hunter2@host/")
            case "hangs", True:
                await asyncio.Future()
            case "cancelled", True:
                raise asyncio.CancelledError
            case "misuses", True:
                return Requeue("soon")
            case "requeues", True:
                return Requeue(0.01)
            case "terminal", _:
                raise TerminalError("hopeless")
        return None

    expected = dict.fromkeys(("raises", "hangs", "cancelled", "misuses", "requeues"), 3) | {"terminal": 1, "fine": 1}
    keys = [Key(kube.namespace, name) for name in expected]
    async with kube.running(on_config_maps(kube, reconcile, initial=keys, timeout=0.1, workers=2)) as manager:
        await eventually(lambda: calls == expected)
        await idle(manager)
    counted = ("reconcile_errors", "reconcile_panics", "reconcile_timeouts", "terminal_reconcile_errors")
    assert [total(manager, f"controller_runtime_{name}_total") for name in counted] == [9, 6, 2, 1]
    assert total(manager, "controller_runtime_reconcile_total", result="requeue_after") == 2
    assert caplog.messages.count("Reconcile failed: from https://...@host/") == 1


async def test_a_change_during_a_reconcile_runs_it_again_afterwards(kube):
    release, began, others = asyncio.Event(), [], {}

    async def reconcile(context, key):
        began.append(context.cache.get(ConfigMap, key).data["x"])
        await release.wait()

    await kube.create(ConfigMap, "a", data={"x": "1"})
    async with kube.running(on_config_maps(kube, reconcile), mirror(kube, others, name="others")) as manager:
        await eventually(lambda: began)
        for value in "23":
            await kube.patch(ConfigMap, "a", {"data": {"x": value}})
        await eventually(lambda: others == {"a": "3"})
        assert began == ["1"]
        release.set()
        await idle(manager)
        assert began == ["1", "3"]


async def test_only_objects_that_count_are_reconciled_and_resynced(kube):
    calls = Counter()

    async def reconcile(_, key):
        calls[key.name] += 1

    await kube.create(ConfigMap, "ignored")
    await kube.create(ConfigMap, "counts", data={"x": ""})
    async with kube.running(on_config_maps(kube, reconcile, when=lambda it: "x" in it.data, resync=0.05)):
        await eventually(lambda: calls["counts"] >= 3)
    assert set(calls) == {"counts"}


async def test_a_trigger_that_raises_spoils_only_its_own_change(kube, caplog):
    seen = {}
    async with kube.running(mirror(kube, seen, when=lambda it: it.data["x"])):
        await kube.create(ConfigMap, "bad")
        await kube.create(ConfigMap, "good", data={"x": "1"})
        await eventually(lambda: seen == {"good": "1"} and "A trigger failed" in caplog.text)


async def test_a_dependent_wakes_its_owner_and_is_made_only_once(kube):
    async def reconcile(context, key):
        if (parent := context.cache.get(ConfigMap, key)) and not context.cache.get(Secret, key):
            await context.client.create(Secret, {"metadata": {**key._asdict(), "ownerReferences": [parent.as_owner()]}})
            return Requeue(0)
        return None

    watch = Watch(Source(Secret, namespace=kube.namespace), owner(ConfigMap))
    async with kube.running(on_config_maps(kube, reconcile, watches=[watch])) as manager:
        await kube.create(ConfigMap, "a")
        await kube.until(Secret, "a")
        await idle(manager)
        await kube.delete(Secret, "a")
        await kube.until(Secret, "a")
        await idle(manager)
        assert writes(manager) == 2


async def test_events_are_counted_shortened_and_free_of_secrets(kube):
    async def reconcile(context, key):
        for _ in range(3):
            context.events.warning(context.cache.get(ConfigMap, key), "Odd", "\udc80 https://host/?key=1 " + "x" * 2000)

    await kube.create(ConfigMap, "a")
    async with kube.running(on_config_maps(kube, reconcile)):
        await kube.until(Event, (await kube.event("a", "Odd"))["metadata"]["name"], lambda it: it["count"] == 3)
    [event] = await kube.list(Event)
    assert (event["type"], event["source"]) == ("Warning", {"component": "configmap-controller"})
    assert event["message"] == "? https://host/?... ".ljust(1024, "x")


@pytest.mark.parametrize("finishes", [True, False])
async def test_stopping_drains_for_a_while_and_only_then_releases_the_lease(kube, finishes):
    began, release = asyncio.Event(), asyncio.Event()

    async def reconcile(context, key):
        began.set()
        await release.wait()
        await context.client.create(ConfigMap, {"metadata": key._asdict()})

    controller = on_config_maps(kube, reconcile, initial=[Key(kube.namespace, "last")])
    lease, drain = Lease(kube.namespace, "lease"), 60 if finishes else 0.1
    task = asyncio.create_task(
        Manager([controller], kubeconfig=kube.sandbox.kubeconfig, lease=lease, drain=drain).run()
    )
    await began.wait()
    task.cancel()
    if finishes:
        assert (await kube.get(LEASE, "lease"))["spec"]["holderIdentity"]
        release.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert bool(await kube.get(ConfigMap, "last")) == finishes
    assert (await kube.get(LEASE, "lease"))["spec"]["holderIdentity"] == ""


async def answers(http, path, status):
    async def look():
        answer = await http.get(path)
        return answer.status == status and await answer.text()

    return await eventually(look)


@pytest.mark.parametrize("fault", ["cut", "mute"])
async def test_changes_made_while_the_link_is_down_arrive(kube, tmp_path, fault):
    seen, app = {}, web.Application()
    await kube.create(ConfigMap, "changed", data={"x": "1"})
    await kube.create(ConfigMap, "deleted", data={"x": "1"})
    async with link_to(kube.sandbox.port) as link:
        kubeconfig = kube.sandbox.write_kubeconfig(tmp_path / "config", server=link.server)
        manager = Manager([mirror(kube, seen)], kubeconfig=kubeconfig, timing=QUICK)
        manager.mount(app, prefix="/cdi/")
        async with TestClient(TestServer(app)) as http:
            await eventually(lambda: len(seen) == 2 and total(manager, "rest_client_requests_total") > 1)
            getattr(link, fault)()
            await kube.patch(ConfigMap, "changed", {"data": {"x": "2"}})
            await kube.delete(ConfigMap, "deleted")
            if fault == "cut":
                assert "configmaps is not in sync: Cannot reach" in await answers(http, "/cdi/readyz", 500)
                assert await answers(http, "/cdi/readyz?exclude=configmaps&verbose", 200) == "[+]manager ok\n"
                assert await answers(http, "/cdi/healthz", 200) == "ok"
                link.mend()
            await eventually(lambda: seen == {"changed": "2"})
            assert await answers(http, "/cdi/readyz/configmaps", 200) == "ok"


@pytest.mark.timeout(300)
async def test_changes_arrive_after_the_api_server_is_killed_and_has_forgotten_its_history(own_kube, tmp_path):
    kube, seen = own_kube, {}
    await kube.create(ConfigMap, "deleted", data={"x": "1"})
    async with link_to(kube.sandbox.port) as link:
        kubeconfig = kube.sandbox.write_kubeconfig(tmp_path / "config", server=link.server)
        async with kube.running(mirror(kube, seen), kubeconfig=kubeconfig, timing=QUICK):
            await eventually(lambda: seen == {"deleted": "1"})
            link.cut()
            await kube.delete(ConfigMap, "deleted")
            await kube.create(ConfigMap, "meanwhile", data={"x": "2"})
            kube.sandbox.kill_api_server()
            link.mend()
            await kube.sandbox.start_api_server()
            await kube.create(ConfigMap, "after", data={"x": "3"})
            await eventually(lambda: seen == {"meanwhile": "2", "after": "3"})


async def test_a_failure_beside_a_block_is_logged_at_once_and_raised_at_its_end(kube, caplog):
    async def usurp():
        async with kube.running(mirror(kube, {}), lease=Lease(kube.namespace, "lease", retry=0.1)):
            await kube.until(LEASE, "lease")
            await kube.patch(LEASE, "lease", {"spec": {"holderIdentity": "usurper"}})
            await eventually(lambda: "The controllers have stopped: Lost the Lease" in caplog.text)
            reached.append("the end")

    reached = []
    with pytest.raises(LeaseLostError):
        await usurp()
    assert reached


async def test_a_host_outlives_a_lost_lease_and_keeps_its_signals_and_logging(kube):
    def imposed():
        return signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT), list(logging.root.handlers)

    app, failures, before = web.Application(), [], imposed()
    lease = Lease(kube.namespace, "lease", retry=0.1)
    Manager([mirror(kube, {})], kubeconfig=kube.sandbox.kubeconfig, lease=lease).mount(app, on_failure=failures.append)
    async with TestClient(TestServer(app)) as http:
        await kube.until(LEASE, "lease")
        assert imposed() == before
        await kube.patch(LEASE, "lease", {"spec": {"holderIdentity": "usurper"}})
        assert "to usurper" in await answers(http, "/healthz", 500)
        assert 'leader_election_master_status{name="lease"} 0.0' in await answers(http, "/metrics", 200)
    assert [type(failure).__name__ for failure in failures] == ["LeaseLostError"]
    assert (await kube.get(LEASE, "lease"))["spec"]["holderIdentity"] == "usurper"


async def test_a_key_is_woken_from_outside_even_before_the_start(kube):
    async def reconcile(_, key):
        woken.append(key.name)

    woken, controller = [], on_config_maps(kube, reconcile)
    manager = Manager([controller], kubeconfig=kube.sandbox.kubeconfig)
    manager.wake(controller, Key(kube.namespace, "early"))
    async with manager.running():
        await eventually(lambda: woken)
        manager.wake(controller, Key(kube.namespace, "late"))
        await eventually(lambda: woken == ["early", "late"])
    with pytest.raises(ValueError, match="does not run the controller 'secret'"):
        manager.wake(Controller(Secret, reconcile), Key("a", "b"))


async def test_a_task_runs_only_on_the_leader_and_ends_before_the_next_begins(kube):
    def replica(name):
        async def run(_):
            history.append(f"{name} begins")
            try:
                await asyncio.Future()
            finally:
                history.append(f"{name} ends")

        return kube.running(tasks=[Task(run, name="task")], lease=Lease(kube.namespace, "lease", retry=0.1))

    history = []
    async with AsyncExitStack() as first:
        await first.enter_async_context(replica("first"))
        await eventually(lambda: history)
        async with replica("second") as standby:
            await eventually(lambda: total(standby, "rest_client_requests_total") >= 2)
            await first.aclose()
            await eventually(lambda: len(history) == 3)
    assert history == ["first begins", "first ends", "second begins", "second ends"]


async def test_a_task_that_raises_stops_the_manager(kube):
    async def run(_):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        await Manager([], tasks=[Task(run, name="task")], kubeconfig=kube.sandbox.kubeconfig).run()
