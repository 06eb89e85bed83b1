import msgspec
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from cdi_async.runtime import Index, Key, UnreadableError
from cdi_async.runtime.cache import store as store_module
from cdi_async.runtime.cache.store import Store
from tests.support.scripted import Widget, widget

KEY = Key("ns", "a")
keys = st.sampled_from([Key("ns", name) for name in "abc"])
by_letter = Index(Widget, lambda it: it.spec.note)


def made(version, name="a", **spec):
    return msgspec.convert(widget(name, str(version), **spec), Widget)


class StoreAgainstModel(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.store, self.version = Store(Widget), 0
        self.objects, self.unreadable, self.heard = {}, set(), {}
        self.store.listeners.append(self.listen)

    def listen(self, old, new):
        key = (old or new).key
        assert self.heard.pop(key, None) == old
        if new:
            self.heard[key] = new

    @rule(key=keys, note=st.text("xyz", max_size=3))
    def put(self, key, note):
        self.version += 1
        self.objects[key] = made(self.version, key.name, note=note)
        self.unreadable.discard(key)
        self.store.put(key, self.objects[key])

    @rule(key=keys)
    def spoil(self, key):
        self.unreadable.add(key)
        self.store.put_unreadable(key, "spoilt")

    @rule(key=keys)
    def remove(self, key):
        self.objects.pop(key, None)
        self.unreadable.discard(key)
        self.store.remove(key)

    @rule(letter=st.sampled_from("xyz"))
    def an_index_finds_what_a_scan_finds(self, letter):
        scanned = [key for key, item in self.objects.items() if letter in item.spec.note]
        assert sorted(self.store.lookup(by_letter, letter)) == sorted(scanned)

    @rule(key=keys)
    def unreadable_is_never_absent(self, key):
        if key in self.unreadable:
            with pytest.raises(UnreadableError):
                self.store.get(key)
        else:
            assert self.store.get(key) == self.objects.get(key)

    @invariant()
    def listeners_hear_every_change(self):
        assert self.heard == self.objects
        assert self.store.keys() == self.objects.keys() | self.unreadable


class OwnWritesAgainstServer(RuleBasedStateMachine):
    """One object's history on the server, a watch that lags it, and our writes, whose answers may come late."""

    def __init__(self):
        super().__init__()
        self.store, self.history, self.watched = Store(Widget), [None], 0
        self.answer, self.known = None, 0

    def write(self):
        self.history.append(made(len(self.history)))

    @rule()
    def a_stranger_writes(self):
        self.write()

    @precondition(lambda self: self.history[-1])
    @rule()
    def a_stranger_deletes(self):
        self.history.append(None)

    @precondition(lambda self: not self.answer and self.store.get(KEY) == self.history[-1])
    @rule()
    def we_write_and_the_guard_holds(self):
        current = self.history[-1]
        in_step = current or self.watched == len(self.history) - 1
        record = self.store.expect(current and current.metadata.resource_version)
        self.write()
        self.answer = record, len(self.history) - 1, in_step

    @precondition(lambda self: self.answer)
    @rule()
    def the_answer_arrives(self):
        (record, position, in_step), self.answer = self.answer, None
        record(self.history[position])
        if in_step and None not in self.history[max(self.watched, 1) : position - 1]:
            self.known = position

    @precondition(lambda self: self.watched < len(self.history) - 1)
    @rule()
    def the_watch_reports(self):
        self.watched += 1
        if item := self.history[self.watched]:
            self.store.put(KEY, item)
        else:
            self.store.remove(KEY)
            self.known = 0

    @invariant()
    def a_read_is_never_older_than_the_watch(self):
        assert self.store.get(KEY) in self.history[self.watched :]

    @invariant()
    def a_read_is_never_older_than_our_own_write(self):
        assert self.store.get(KEY) in self.history[self.known :]


TestStoreAgainstModel, TestOwnWritesAgainstServer = StoreAgainstModel.TestCase, OwnWritesAgainstServer.TestCase
TestStoreAgainstModel.settings = settings(max_examples=50, stateful_step_count=30)
TestOwnWritesAgainstServer.settings = settings(max_examples=150, stateful_step_count=25)


def test_a_relist_that_brings_nothing_new_wakes_nobody():
    store, heard = Store(Widget), []
    store.put(KEY, made(1))
    store.listeners.append(lambda *change: heard.append(change))
    store.put(KEY, made(1))
    assert heard == []


def test_a_write_that_no_watch_reports_is_forgotten(monkeypatch):
    store = Store(Widget)
    store.expect(None)(made(1))
    assert store.get(KEY) == made(1)
    monkeypatch.setattr(store_module, "_AHEAD_SECONDS", 0)
    store.expect(None)(made(2, "b"))
    assert store.get(Key("ns", "b")) is None


@pytest.mark.parametrize("other_removals", [0, 1])
def test_a_relist_without_what_we_created_is_a_change(other_removals):
    store, heard = Store(Widget), []
    store.listeners.append(lambda *change: heard.append(change))
    record = store.expect(None)
    for _ in range(other_removals):
        store.remove(Key("ns", "b"))
    record(made(1))
    assert store.get(KEY) == (None if other_removals else made(1))
    for key in store.keys():  # noqa: SIM118
        store.remove(key)
    assert heard == [(made(1), None)]


@pytest.mark.parametrize("broken", [lambda: 1 / 0, lambda: [["unhashable"]]])
def test_an_index_that_fails_for_one_object_holds_the_others(broken, caplog):
    store, index = Store(Widget), Index(Widget, lambda it: broken() if it.name == "b" else ["x"])
    assert not store.lookup(index, "x")
    for name in "ab":
        store.put(Key("ns", name), made(1, name))
    assert list(store.lookup(index, "x")) == [KEY]
    assert "An index function failed" in caplog.text
