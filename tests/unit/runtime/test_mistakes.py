"""What a newcomer gets wrong is refused where it is written, in words that say how to put it right."""

import asyncio
import copy

import msgspec
import pytest

from cdi_async import UserError, create_manager
from cdi_async.runtime import (
    ConfigError,
    Controller,
    ForbiddenError,
    Key,
    Kind,
    Manager,
    MissingApiError,
    Resource,
    Source,
    Watch,
    connect,
    same_name,
)
from tests.support.scripted import Widget, listing, refusal, widget
from tests.support.waiting import eventually


class Kindless(Resource, frozen=True, kw_only=True):
    pass


class KindAsField(Resource, frozen=True, kw_only=True):
    kind: Kind = Widget.kind


async def do_nothing(context, key):
    pass


DECLARATIONS = {
    "no kind": (lambda: Controller(Kindless, do_nothing), "Kindless needs a line like `kind = Kind"),
    "an annotated kind": (lambda: Source(KindAsField), "with no annotation"),
    "a Kind for a type": (lambda: Watch(Widget.kind, same_name), "not a subclass of Resource"),
    "labels as a dictionary": (lambda: Source(Widget, labels={"a": "b"}), "text, as for kubectl"),
    "a type for a watch": (lambda: Controller(Widget, do_nothing, watches=[Widget]), r"Watch\(source, wakes\)"),
    "no time to work": (lambda: Controller(Widget, do_nothing, timeout=0), "timeout above 0"),
    "resyncs without a pause": (lambda: Controller(Widget, do_nothing, resync=0), "resync above 0"),
}


@pytest.mark.parametrize(("declare", "words"), DECLARATIONS.values(), ids=DECLARATIONS)
def test_a_wrong_declaration(declare, words):
    with pytest.raises((TypeError, ValueError), match=words):
        declare()


WRITES = {
    "no metadata": (lambda client: client.create(Widget, {}), "needs metadata.namespace"),
    "no namespace": (
        lambda client: client.apply(Widget, {"metadata": {"name": "a"}}, manager="me"),
        "namespaced=False",
    ),
    "a replacement without a version": (
        lambda client: client.replace(Widget, {"metadata": {"namespace": "ns", "name": "a"}}),
        "not read from a server",
    ),
    "a deletion without a UID": (
        lambda client: client.delete(msgspec.convert({"metadata": {"namespace": "ns", "name": "a"}}, Widget)),
        "not read from a server",
    ),
}


@pytest.mark.parametrize(("write", "words"), WRITES.values(), ids=WRITES)
async def test_a_wrong_write_is_not_sent(script, kubeconfig, write, words):
    async with connect(kubeconfig) as client:
        with pytest.raises(ValueError, match=words):
            await write(client)
    assert script.requests == []


async def test_untyped_reads_take_the_type_as_well_as_its_kind(script, kubeconfig):
    script.answers += [listing(widget("a")), refusal(404), refusal(404)]
    async with connect(kubeconfig) as client:
        assert await client.list_json(Widget) == [widget("a")]
        assert await client.get_json(Widget, Key("ns", "a")) is None
        assert not await client.serves(Widget)


async def returns_seconds(context, key):
    return 5


async def gets_by_name(context, key):
    context.cache.get(Widget, key.name)


@pytest.mark.parametrize(
    ("reconcile", "words"), [(returns_seconds, "None or Requeue(seconds)"), (gets_by_name, "Key(namespace, name)")]
)
async def test_a_wrong_reconcile(script, kubeconfig, caplog, reconcile, words):
    script.answers.append(listing(widget("a")))
    async with Manager([Controller(Widget, reconcile)], kubeconfig=kubeconfig).running():
        await eventually(lambda: words in caplog.text)


async def test_a_manager_that_cannot_start_fails_its_block(script, kubeconfig):
    script.answers.append(refusal(404))
    with pytest.raises(MissingApiError, match="check the version and the plural"):
        async with Manager([Controller(Widget, do_nothing)], kubeconfig=kubeconfig).running():
            pytest.fail("The block was entered")


async def test_a_block_may_end_in_another_task_as_a_fixture_does(kubeconfig):
    running = Manager([Controller(Widget, do_nothing)], kubeconfig=kubeconfig).running()
    before = asyncio.all_tasks()
    await asyncio.create_task(running.__aenter__())
    await asyncio.create_task(running.__aexit__(None, None, None))
    await eventually(lambda: asyncio.all_tasks() <= before)


async def test_a_selector_that_the_server_refuses_is_named(script, kubeconfig):
    script.answers.append(refusal(400, "unable to parse requirement"))
    with pytest.raises(ConfigError, match=r"widgets.test.example by 'a==\('.*unable to parse"):
        async with Manager([Controller(Source(Widget, labels="a==("), do_nothing)], kubeconfig=kubeconfig).running():
            pass


def test_nobody_is_told_to_grant_rights_to_anonymous():
    error = ForbiddenError(403, "Forbidden", 'User "system:anonymous" cannot list resource "a" in API group ""')
    assert "no credentials" in str(error)
    assert "Grant" not in str(error)


@pytest.mark.parametrize("change", ["labels['a'] = 'b'", "labels.update(a='b')", "labels |= {'a': 'b'}"])
def test_a_label_put_on_one_object_cannot_appear_on_all(change):
    with pytest.raises(TypeError, match="metadata_patch"):
        exec(change, {"labels": Widget().labels})
    assert copy.deepcopy(Widget()).labels | {"a": "b"} == {"a": "b"}
    assert msgspec.json.decode(msgspec.json.encode(Widget()))["metadata"]["labels"] == {}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"controllers": "datasource, nope"}, "no controller 'nope'"),
        ({"namespace": "My/Space"}, "not a namespace's name"),
        ({"worker_pull_policy": "sometimes"}, "Always, IfNotPresent, Never"),
    ],
)
def test_create_manager_checks_its_arguments_as_the_command_does(options, words):
    with pytest.raises(UserError, match=words):
        create_manager(**options)
