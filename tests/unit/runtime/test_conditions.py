from datetime import UTC, datetime

import pytest

from cdi_async.runtime import set_condition

THEN, NOW = datetime(2030, 1, 1, tzinfo=UTC), datetime(2031, 1, 1, tzinfo=UTC)
BEFORE = set_condition(set_condition((), "Ready", True, "Up", now=THEN, generation=1), "Other", True, "Up", now=THEN)

CASES = {
    "nothing changes": (True, "Up", 1, "True", "2030"),
    "a new reason is no transition": (True, "Again", 1, "True", "2030"),
    "nor is a new generation": (True, "Up", 2, "True", "2030"),
    "a new status is": (False, "Up", 1, "False", "2031"),
    "None is unknown": (None, "Up", 1, "Unknown", "2031"),
}


@pytest.mark.parametrize(("holds", "reason", "generation", "status", "year"), CASES.values(), ids=CASES)
def test_the_transition_time_moves_only_with_the_status(holds, reason, generation, status, year):
    ready, other = set_condition(BEFORE, "Ready", holds, reason, now=NOW, generation=generation)
    assert (ready.status, ready.reason, ready.observed_generation) == (status, reason, generation)
    assert (ready.last_transition_time[:4], other) == (year, BEFORE[1])
