import asyncio
import json
import logging
from collections import Counter
from contextlib import asynccontextmanager
from itertools import pairwise

import msgspec
import pytest
from aiohttp import web

from cdi_async.runtime import ConfigError, Key, Lease, MissingApiError, Source, UnreadableError, WatchTiming
from cdi_async.runtime.auth.locate import find_cluster
from cdi_async.runtime.cache.informers import SharedInformers
from cdi_async.runtime.client.decoding import PAGE_SECONDS
from cdi_async.runtime.client.transport import CONNECT_SECONDS, open_transport
from cdi_async.tasks import background
from tests.support.scripted import Widget, line, listing, refusal, widget
from tests.support.waiting import eventually

QUICK = {"probe": 0.05, "longest_backoff": 0.2, "stale": 0, "first_contact": 0.2}


@pytest.fixture
def following(kubeconfig):
    @asynccontextmanager
    async def following(source=Source(Widget), **timing):  # noqa: B008
        shared = SharedInformers(WatchTiming(**QUICK | timing))
        [informer] = shared.subscribe(source)
        async with (
            open_transport(await find_cluster(kubeconfig), Counter(), pooled=False) as transport,
            background() as tasks,
        ):
            tasks.start_soon(shared.run, transport, transport)
            await shared.synced()
            yield informer

    return following


def get(informer, name):
    return informer.stores[Widget].get(Key("ns", name))


def names(informer):
    return "".join(sorted(item.name for item in informer.stores[Widget].readable()))


async def watches(script, count):
    await eventually(lambda: len(script.queries(watch=True)) >= count)
    return script.queries(watch=True)


def test_the_default_times_keep_their_promises():
    timing = WatchTiming()
    assert max(timing.watch + timing.grace, PAGE_SECONDS) + timing.longest_backoff + CONNECT_SECONDS < 90
    assert timing.probe + timing.longest_backoff < 20
    assert Lease("a", "b").retry <= 4 / 2  # A standby looks this often, which leaves as much again for its first work.


async def test_pages_are_joined_and_the_watch_starts_at_the_lists_version(script, following):
    script.answers += [listing(widget("a", "3"), version="9", more="next"), listing(widget("b", "5"), version="9")]
    async with following(Source(Widget, labels="a=b c", fields="metadata.name!=x")) as informer:
        [watch] = await watches(script, 1)
        assert names(informer) == "ab"
    selectors = {"labelSelector": "a=b c", "fieldSelector": "metadata.name!=x"}
    first = selectors | {"limit": "500"}
    assert [dict(query) for query in script.queries(watch=False)] == [first, first | {"continue": "next"}]
    assert (selectors | {"resourceVersion": "9", "allowWatchBookmarks": "true"}).items() <= dict(watch).items()


async def test_an_expired_page_discards_the_others_and_lists_all_at_once(script, following):
    script.answers += [listing(widget("a"), more="next"), refusal(410), listing(widget("b"))]
    async with following() as informer:
        assert names(informer) == "b"
    assert dict(script.queries(watch=False)[2]) == {"limit": "0"}


async def test_a_watch_resumes_from_its_bookmark_without_a_list(script, following):
    async with following() as informer:
        for chunk in line("ADDED", widget("a", "2")), line("BOOKMARK", {"metadata": {"resourceVersion": "7"}}), None:
            script.chunks.put_nowait(chunk)
        assert (await watches(script, 2))[1]["resourceVersion"] == "7"
        assert (names(informer), len(script.queries(watch=False))) == ("a", 1)


async def test_a_watch_that_ends_while_a_burst_is_gathered_loses_nothing(script, following):
    async with following() as informer:
        informer.stores[Widget].listeners.append(lambda _, new: new.name == "b" and end_with_one_more())

        def end_with_one_more():
            script.chunks.put_nowait(line("ADDED", widget("c", "4")))
            script.chunks.put_nowait(None)

        script.chunks.put_nowait(line("ADDED", widget("a", "2")) + line("ADDED", widget("b", "3")))
        assert (await watches(script, 2))[1]["resourceVersion"] == "4"
        assert names(informer) == "abc"


STALE = {
    "410 as a status": lambda: refusal(410),
    "410 inside the stream": lambda: web.Response(body=line("ERROR", {"code": 410, "reason": "Expired"})),
    "a version from the future": lambda: refusal(504, "Too large resource version"),
    "a line that is not JSON": lambda: web.Response(body=b"<html>\n"),
}


@pytest.mark.parametrize("answer", STALE.values(), ids=STALE)
async def test_a_relist_brings_the_changes_that_were_missed_and_no_others(script, following, answer):
    script.answers.append(listing(widget("a"), widget("b"), widget("c")))
    async with following() as informer:
        heard = []
        informer.stores[Widget].listeners.append(lambda old, new: heard.append((old and old.name, new and new.name)))
        await watches(script, 1)
        script.answers += [answer(), listing(widget("a"), widget("b", "8"), widget("d", "9"), version="9")]
        script.chunks.put_nowait(None)
        assert (await watches(script, 3))[2]["resourceVersion"] == "9"
        assert heard == [("b", "b"), (None, "d"), ("c", None)]


async def test_throttled_lists_and_watches_wait_as_told(script, following):
    script.answers += [refusal(429, Retry_After="1"), listing(widget("a")), refusal(429, Retry_After="1")]
    async with following() as informer:
        await watches(script, 2)
        assert names(informer) == "a"
    first_list, second_list, first_watch, second_watch = (request.time for request in script.requests)
    assert min(second_list - first_list, second_watch - first_watch) > 0.99


@pytest.mark.parametrize("status", [200, 410, 503])
async def test_a_server_that_ends_every_watch_at_once_is_reported_and_not_hammered(script, following, status):
    for _ in range(50):
        script.answers += [listing(), web.Response(status=status)]
    async with following() as informer:
        await watches(script, 4)
        assert informer.problem()
    times = [request.time for request in script.requests if "watch" in request.query]
    assert min(later - earlier for earlier, later in pairwise(times)) > 0.19


async def test_a_watch_that_outlasts_its_end_is_replaced(script, following):
    async with following(watch=1, grace=0.1) as informer:
        await watches(script, 2)
        script.chunks.put_nowait(line("ADDED", widget("a", "2")))
        await eventually(lambda: names(informer) == "a")
        assert len(script.queries(watch=False)) == 1


async def test_lines_may_be_long_and_split_anywhere(script, following):
    stream = line("ADDED", widget("a", "2", note="é" * 1_000_000)) + line("ADDED", widget("b", "3"))
    async with following() as informer:
        for start, end in pairwise([0, 1, 70_000, len(stream) - 20, len(stream) - 1, len(stream)]):
            script.chunks.put_nowait(stream[start:end])
        await eventually(lambda: names(informer) == "ab")
        assert get(informer, "a").spec.note == "é" * 1_000_000


async def test_an_unreadable_object_is_reported_and_stops_no_other(script, following, caplog):
    script.answers.append(listing(widget("a", size="big"), widget("b")))
    async with following() as informer:
        script.chunks.put_nowait(line("MODIFIED", widget("b", "2", size=[])) + line("ADDED", widget("c", "3")))
        await eventually(lambda: names(informer) == "c")
        for name in "ab":
            with pytest.raises(UnreadableError, match=rf"Widget ns/{name} cannot be read: .*spec\.size"):
                get(informer, name)
            assert f"Widget ns/{name} cannot be read" in caplog.text
        script.chunks.put_nowait(line("DELETED", widget("a", "4", size="big")) + line("MODIFIED", widget("b", "5")))
        await eventually(lambda: names(informer) == "bc")
        assert get(informer, "a") is None


async def test_an_object_nested_ten_thousand_deep_stops_no_other(script, following):
    def deep(name):
        item = json.dumps(widget(name, "2", junk="HERE", note='"[{'))
        return item.replace('"HERE"', '[{"a":' * 4990 + '"]"' + "}]" * 4990)

    items = f"{deep('a')},{json.dumps(widget('b'))}"
    script.answers.append(web.Response(text=f'{{"metadata":{{"resourceVersion":"1"}},"items":[{items}]}}'))
    async with following() as informer:
        script.chunks.put_nowait(f'{{"type":"ADDED","object":{deep("c")}}}\n'.encode())
        await eventually(lambda: names(informer) == "abc")
        assert get(informer, "c").spec.note == '"[{'


async def test_an_optional_kind_is_empty_while_its_api_is_away(script, following):
    script.answers += [refusal(404), listing(widget("a"))]
    async with following(Source(Widget, optional=True)) as informer:
        assert (informer.served, informer.problem()) == (False, None)
        await watches(script, 1)
        assert (informer.served, names(informer)) == (True, "a")
        script.answers += [refusal(404) for _ in range(100)]
        script.chunks.put_nowait(None)
        await eventually(lambda: not informer.served and not names(informer) and not informer.problem())


async def test_a_required_kind_keeps_its_objects_through_a_404(script, following):
    script.answers.append(listing(widget("a")))
    async with following() as informer:
        await watches(script, 1)
        script.answers += [refusal(404) for _ in range(100)]
        script.chunks.put_nowait(None)
        await eventually(lambda: "does not serve widgets.test.example" in (informer.problem() or ""))
        assert names(informer) == "a"


DENIED = 'User "me" cannot list resource "widgets" in API group "test.example"'
HOPELESS = {
    "a missing API": (lambda: refusal(404), MissingApiError, "Install its CRD"),
    "bad credentials": (lambda: refusal(401), ConfigError, "Log in again"),
    "no rights at all": (lambda: refusal(403, DENIED), ConfigError, "cannot list.*Grant that verb"),
    "a web page": (lambda: web.Response(text="<html>"), ConfigError, "is this an API server"),
}


@pytest.mark.parametrize(("answer", "error", "words"), HOPELESS.values(), ids=HOPELESS)
async def test_what_a_person_must_mend_ends_the_start(script, following, answer, error, words):
    script.answers += [answer() for _ in range(100)]
    with pytest.raises(error, match=words):
        async with following():
            await asyncio.Future()


async def test_forbidden_is_never_empty(script, following):
    script.answers += [refusal(403, DENIED), web.json_response({"resources": [{"name": "widgets"}]})]
    with pytest.raises(ConfigError, match="cannot list"):
        async with following(Source(Widget, optional=True)):
            pass


async def test_a_server_that_is_still_starting_is_waited_for_aloud(script, following, caplog):
    script.answers += [refusal(503, "starting") for _ in range(4)]
    async with following():
        warnings = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert warnings == ["The API server answered 503: starting"]


async def test_what_we_created_and_no_watch_reports_wakes_its_listeners(script, following, monkeypatch):
    monkeypatch.setattr("cdi_async.runtime.cache.store._AHEAD_SECONDS", 0)
    script.answers += [listing()]
    async with following(watch=1, grace=0.1) as informer:
        store, heard, created = informer.stores[Widget], [], msgspec.convert(widget("a"), Widget)
        await watches(script, 1)
        store.listeners.append(lambda *change: heard.append(change))
        store.expect(None)(created)
        assert await eventually(lambda: heard) == [(created, None)]
    assert len(script.queries(watch=False)) == 1
