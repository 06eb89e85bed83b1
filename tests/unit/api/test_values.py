from datetime import UTC, datetime, timedelta
from fractions import Fraction

import msgspec
import pytest

from cdi_async.api import quantity
from cdi_async.api.common import Reference
from cdi_async.api.conditions import set_condition
from cdi_async.api.core import Secret
from cdi_async.api.datavolume import DataVolumeSource
from cdi_async.api.duration import DurationError, format_duration, parse_duration

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)
LATER = NOON + timedelta(hours=1)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1Gi", 2**30),
        ("1.5G", 1_500_000_000),
        ("750m", Fraction(3, 4)),
        ("1E", 10**18),
        ("1E3", 1000),
        ("12e-1", Fraction(6, 5)),
        (".5Ki", 512),
        ("-1k", -1000),
        (4096, 4096),
    ],
)
def test_quantities_are_exact(text, value):
    assert quantity.parse(text) == value


@pytest.mark.parametrize("text", ["", "Gi", "10GB", "1gi", "1K", "1 Gi", "1e999999999", "9" * 5000, "1/2"])
def test_what_is_no_quantity_is_refused_with_an_example(text):
    with pytest.raises(quantity.QuantityError, match="10Gi"):
        quantity.parse(text)


def test_bytes_round_up_and_are_written_exactly():
    assert quantity.to_bytes("1.1") == 2
    assert [quantity.from_bytes(n) for n in (0, 1000, 3 * 2**29, 2**40)] == ["0", "1000", "1536Mi", "1Ti"]


@pytest.mark.parametrize(
    ("text", "seconds"), [("1h30m", 5400), ("48h0m0s", 172800), ("1.5h", 5400), ("500ms", 0.5), ("0", 0), ("10s", 10)]
)
def test_durations_read_and_write_like_go(text, seconds):
    assert parse_duration(text) == timedelta(seconds=seconds)
    assert parse_duration(format_duration(timedelta(seconds=seconds))) == timedelta(seconds=seconds)


@pytest.mark.parametrize("text", ["48h0m0s", "1h0m30s", "20m0s", "1m1.5s", "45s", "0s"])
def test_a_duration_is_written_as_go_writes_it(text):
    assert format_duration(parse_duration(text)) == text


@pytest.mark.parametrize("text", ["", "1d", "5", "-1h", "1h 30m", "99999999999999h"])
def test_what_is_no_duration_is_refused(text):
    with pytest.raises(DurationError):
        parse_duration(text)


@pytest.mark.parametrize(
    ("holds", "message", "transition", "moved"),
    [
        (True, "old", False, (False, False)),
        (True, "new", False, (False, True)),
        (False, "old", False, (True, True)),
        (True, "old", True, (True, True)),
    ],
)
def test_condition_times_move_only_with_what_they_record(holds, message, transition, moved):
    before = set_condition(set_condition((), "Ready", True, "Why", "old", now=NOON), "Bound", False, now=NOON)
    after = set_condition(before, "Ready", holds, "Why", message, now=LATER, transition=transition)
    times = (after[0].last_transition_time, after[0].last_heartbeat_time)
    assert times == tuple("2030-01-01T13:00:00Z" if each else "2030-01-01T12:00:00Z" for each in moved)
    assert (after[0].holds, after[0].message, after[1]) == (holds, message, before[1])
    assert (after is before) == (moved == (False, False))


def test_required_keys_are_written_even_when_empty():
    assert msgspec.to_builtins(Reference(name="disk")) == {"namespace": "", "name": "disk"}


def test_an_empty_source_counts_by_its_presence():
    assert msgspec.json.decode(b'{"blank": {}}', type=DataVolumeSource).member == "blank"
    assert DataVolumeSource().member == ""


def test_a_secret_is_decoded_but_never_shown():
    secret = msgspec.json.decode(b'{"metadata": {"name": "s"}, "data": {"k": "aHVudGVy"}}', type=Secret)
    assert secret.data == {"k": b"hunter"}
    assert "hunter" not in repr(secret)
