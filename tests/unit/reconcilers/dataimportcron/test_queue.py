from collections import Counter

from cdi_async.reconcilers.dataimportcron import queue
from cdi_async.reconcilers.dataimportcron.queue import MAX_IN_CLUSTER, MAX_PER_NAMESPACE, PollQueue
from cdi_async.runtime import Key


class Cluster:
    """A cache of running pollers, each named like its cron."""

    def __init__(self, pods=()):
        self.pods, self.queue = list(pods), PollQueue()

    def lookup(self, *_):
        return self.pods

    def get(self, _, key):
        return key in self.pods

    def ask(self, crons):
        admitted = [cron for cron in crons if self.queue.admit(self, cron, cron)]
        self.pods += admitted
        self.queue.next_in_line(self)
        return admitted

    def finish(self, pod):
        self.pods.remove(pod)
        return self.ask(self.queue.next_in_line(self))


def crons(namespace, count):
    return [Key(namespace, f"cron-{n}") for n in range(count)]


def test_two_hundred_crons_all_poll_within_the_limits_and_in_order():
    cluster, every = Cluster(), [cron for n in range(10) for cron in crons(f"ns-{n}", 20)]
    started = cluster.ask(every)
    assert len(started) == MAX_IN_CLUSTER
    while cluster.pods:
        assert len(cluster.pods) <= MAX_IN_CLUSTER
        assert max(Counter(pod.namespace for pod in cluster.pods).values()) <= MAX_PER_NAMESPACE
        started += cluster.finish(cluster.pods[0])
    assert sorted(started, key=lambda cron: cron.namespace) == every


def test_a_namespace_full_of_stuck_or_forged_pollers_holds_only_its_share():
    cluster = Cluster(crons("stuck", 100))
    assert not cluster.ask([Key("stuck", "more")])
    assert len(cluster.ask(Key(f"ns-{n}", "cron") for n in range(50))) == MAX_IN_CLUSTER - MAX_PER_NAMESPACE


def test_a_newcomer_goes_before_the_backlog_of_those_who_had_a_turn():
    cluster, newcomer = Cluster(), Key("new", "cron")
    cluster.ask(Key(f"ns-{n}", name) for name in "abc" for n in range(MAX_IN_CLUSTER))
    assert not cluster.ask([newcomer])
    assert cluster.finish(cluster.pods[0]) == [newcomer]


def test_a_place_is_taken_before_the_cache_shows_it_and_is_not_kept_for_ever(monkeypatch):
    cluster, (*first, next_one, last) = Cluster(), crons("ns", MAX_PER_NAMESPACE + 2)
    line = cluster.queue
    assert [cron for cron in (*first, next_one, last) if line.admit(cluster, cron, cron)] == first
    line.release(first[0])
    assert line.next_in_line(cluster) == [next_one]
    line.leave(next_one)
    assert line.next_in_line(cluster) == [last]
    monkeypatch.setattr(queue, "_FORGET_SECONDS", -1)
    assert not line.next_in_line(cluster)
    monkeypatch.undo()
    assert cluster.ask(first) == first
