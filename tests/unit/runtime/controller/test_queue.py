from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from cdi_async.runtime.controller.queue import FIRST_BACKOFF, LIVE_STREAK, LONGEST_BACKOFF, Priority, WorkQueue

LIVE, BACKLOG = Priority.LIVE, Priority.BACKLOG


class QueueAgainstModel(RuleBasedStateMachine):
    """The model is one wish per key: the highest priority and the earliest time asked for since it last began."""

    def __init__(self):
        super().__init__()
        self.queue, self.now = WorkQueue(), 0.0
        self.wishes, self.running, self.failures = {}, {}, {}
        self.passed_over = 0

    def wish(self, key, priority, delay):
        earlier_priority, earlier_due = self.wishes.get(key, (priority, self.now + delay))
        self.wishes[key] = max(priority, earlier_priority), min(self.now + delay, earlier_due)

    def ready(self):
        return {key: rank for key, (rank, due) in self.wishes.items() if due <= self.now and key not in self.running}

    @rule(key=st.integers(0, 4), priority=st.sampled_from(Priority), delay=st.sampled_from([0, 0, 1, 4]))
    def add(self, key, priority, delay):
        self.queue.add(key, priority, self.now, delay)
        self.wish(key, priority, delay)

    @rule(seconds=st.sampled_from([1 / 32, 1, 3]))
    def wait(self, seconds):
        self.now += seconds

    @rule()
    def take(self):
        ready, work = self.ready(), self.queue.take(self.now)
        if not ready:
            assert work is None
            waiting = [due for key, (_, due) in self.wishes.items() if key not in self.running]
            assert self.queue.next_due() == min(waiting, default=None)
            return
        backlog_waits = BACKLOG in ready.values()
        expected = (
            LIVE if LIVE in ready.values() and not (backlog_waits and self.passed_over == LIVE_STREAK) else BACKLOG
        )
        assert ready[work.key] == work.priority == expected
        self.passed_over = self.passed_over + 1 if backlog_waits and expected is LIVE else 0
        del self.wishes[work.key]
        self.running[work.key] = work

    @precondition(lambda self: self.running)
    @rule(data=st.data(), outcome=st.sampled_from(["done", "failed", "failed", "again"]))
    def finish(self, data, outcome):
        work = self.running.pop(data.draw(st.sampled_from(sorted(self.running))))
        self.queue.done(work, self.now, failed=outcome == "failed", again_after=2 if outcome == "again" else None)
        failures = self.failures.pop(work.key, 0)
        if outcome == "failed":
            self.failures[work.key] = failures + 1
            self.wish(work.key, work.priority, min(FIRST_BACKOFF * 2**failures, LONGEST_BACKOFF))
        elif outcome == "again":
            self.wish(work.key, work.priority, 2)

    @invariant()
    def runs_what_the_model_runs(self):
        assert self.queue.running.keys() == self.running.keys()

    def teardown(self):
        for work in self.running.values():
            self.queue.done(work, self.now)
        assert sorted(drain(self.queue, self.now + 1000)) == sorted(self.wishes)


TestQueueAgainstModel = QueueAgainstModel.TestCase
TestQueueAgainstModel.settings = settings(max_examples=100, stateful_step_count=50)


def drain(queue, now=0):
    keys = []
    while work := queue.take(now):
        keys.append(work.key)
        queue.done(work, now)
    return keys


def test_live_changes_go_first_and_each_priority_keeps_its_order():
    queue = WorkQueue()
    for key, priority in ("a", BACKLOG), ("b", BACKLOG), ("c", BACKLOG), ("d", LIVE), ("b", LIVE), ("d", BACKLOG):
        queue.add(key, priority, 0)
    assert drain(queue) == ["d", "b", "a", "c"]


def test_a_key_that_never_stops_changing_starves_nobody():
    queue, order = WorkQueue(), []
    for key in "ab":
        queue.add(key, BACKLOG, 0)
    queue.add("busy", LIVE, 0)
    for _ in range(2 * (LIVE_STREAK + 1)):
        order.append((work := queue.take(0)).key)
        queue.add("busy", LIVE, 0)
        queue.done(work, 0)
    assert order == ["busy"] * LIVE_STREAK + ["a"] + ["busy"] * LIVE_STREAK + ["b"]


def test_backoff_doubles_up_to_a_limit_however_often_a_key_fails():
    queue, pauses = WorkQueue(), []
    queue.add("a", LIVE, 0)
    for _ in range(1100):
        queue.done(queue.take(1000), 0, failed=True)
        pauses.append(queue.next_due())
    assert pauses[:4] == [0.02, 0.04, 0.08, 0.16]
    assert max(pauses) == pauses[-1] == 60


def test_requeues_that_changes_cut_short_do_not_pile_up():
    queue = WorkQueue()
    queue.add("sooner", LIVE, 0, 10_000)
    for now in range(1000):
        queue.add("a", LIVE, now)
        queue.done(queue.take(now), now, again_after=86_400)
    assert len(queue._timeline) < 100
    assert drain(queue, 100_000) == ["sooner", "a"]
