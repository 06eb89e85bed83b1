"""How many connections a download gets, on simulated links and a virtual clock."""

from collections import Counter

import pytest

from cdi_async.images.chunks import MIB
from cdi_async.images.sources.tuner import LEAST_BYTES, Tuner

TICK = 0.125


class Simulation:
    def __init__(self, most=7):
        self.now, self.tuner = 0.0, Tuner(most, 0.0)

    def run(self, link, seconds, *, reader=10_000, remaining=1 << 40):
        """The connections at each tick. `link` gives the MiB/s of so many, and `reader` is the most that is taken."""
        used = []
        for _ in range(int(seconds / TICK)):
            used.append(self.tuner.connections)
            rate = min(link(used[-1]), reader)
            self.now += TICK
            waited = TICK * (1 - rate / reader)
            self.tuner.observe(self.now, arrived=int(rate * MIB * TICK), waited=waited, remaining=remaining)
        return used

    def refuse(self):
        self.tuner.refused(self.now)


def per_connection(count):
    return 16 * count


def usual(used):
    ((count, ticks),) = Counter(used).most_common(1)
    assert ticks > 0.9 * len(used)
    return count


LINKS = {
    "a limit on each connection": (per_connection, 7),
    "a limit on all together": (lambda count: 10, 1),
    "a gain too small to matter": (lambda count: 10 + count / 4, 1),
    "a link that four connections fill": (lambda count: min(16 * count, 70), 4),
    "a server that punishes more than one": (lambda count: 16 if count == 1 else 1, 1),
    "a server that never answers a second": (lambda count: 16 if count == 1 else 0, 1),
}


@pytest.mark.parametrize(("link", "best"), LINKS.values(), ids=LINKS)
def test_it_settles_on_the_fewest_connections_that_fill_the_link(link, best):
    assert usual(Simulation().run(link, 600)) == best


@pytest.mark.parametrize("most", [2, 3, 5, 7, 9, 15])
def test_it_reaches_the_cap_within_three_seconds_and_never_passes_it(most):
    used = Simulation(most).run(per_connection, 600)
    assert used[int(3 / TICK)] == max(used) == most


NO_TRIAL = {
    "loopback": (lambda count: 500 * count, {}),
    "a slow decompressor": (per_connection, {"reader": 10}),
    "little is left": (per_connection, {"remaining": LEAST_BYTES - 1}),
}


@pytest.mark.parametrize(("link", "options"), NO_TRIAL.values(), ids=NO_TRIAL)
def test_no_second_connection_is_tried_where_it_cannot_help(link, options):
    assert set(Simulation().run(link, 600, **options)) == {1}


def test_new_connections_have_time_to_start():
    simulation = Simulation()
    assert simulation.run(lambda count: 16 if simulation.now < 2 else 16 * count, 6)[-1] == 7


def test_a_burst_is_no_gain():
    simulation = Simulation()
    used = simulation.run(lambda count: 100 if count > 1 and 0.5 <= simulation.now < 1 else 16, 6)
    assert (max(used), used[-1]) == (4, 1)


def test_it_follows_a_link_that_changes():
    simulation = Simulation()
    for link, best in ((per_connection, 7), (lambda count: 16, 1), (per_connection, 7)):
        simulation.run(link, 1300)
        assert usual(simulation.run(link, 600)) == best


@pytest.mark.parametrize(("seconds", "refused", "kept"), [(0.5, 4, 1), (1.5, 7, 4)])
def test_a_step_that_is_refused_on_trial_is_never_tried_again(seconds, refused, kept):
    simulation = Simulation()
    simulation.run(per_connection, seconds)
    assert simulation.tuner.connections == refused
    simulation.refuse()
    used = simulation.run(per_connection, 600)
    assert max(used) == usual(used) == kept


def test_a_later_refusal_means_one_stream_for_a_while():
    simulation = Simulation()
    simulation.run(per_connection, 10)
    simulation.refuse()
    assert set(simulation.run(per_connection, 15)) == {1}
    assert simulation.run(per_connection, 15)[-1] == 7
