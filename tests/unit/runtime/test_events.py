from collections import Counter
from types import SimpleNamespace

from cdi_async.runtime import ObjectMeta
from cdi_async.runtime.events import Correlator, EventSink, Series
from cdi_async.tasks import background
from tests.support.scripted import Widget


def say(correlator, message, now=0, topic="topic"):
    admitted = correlator.admit(topic, message, Series(f"{message}@{now}", ""), now)
    return admitted and (admitted[0].name, admitted[0].count, admitted[1])


def test_a_repeat_raises_the_count_until_it_has_been_quiet_for_long():
    correlator = Correlator()
    said = [say(correlator, "a", now) for now in (0, 500, 1200)]
    assert said == [("a@0", 1, "a"), ("a@0", 2, "a"), ("a@1200", 1, "a")]


def test_the_tenth_different_message_starts_a_combined_event():
    correlator = Correlator()
    assert [say(correlator, str(number)) for number in range(11)][8:] == [
        ("8@0", 1, "8"),
        ("9@0", 1, "(combined from similar events): 9"),
        ("9@0", 2, "(combined from similar events): 10"),
    ]


def test_a_flood_is_held_back_but_counted_and_silences_no_other_topic():
    correlator = Correlator()
    assert sum(bool(say(correlator, "a")) for _ in range(100)) == 25
    assert say(correlator, "a", topic="other")
    assert say(correlator, "a", now=300) == ("a@0", 101, "a")


async def test_a_burst_of_normal_events_leaves_room_for_warnings_and_both_are_bounded():
    sent = Counter()

    async def request(_method, _path, body):
        sent[body["type"]] += 1

    sink = EventSink(SimpleNamespace(dry_run=False, request=request))
    for severity in ("Normal", "Warning"):
        for number in range(6000):
            sink.record("test", Widget(metadata=ObjectMeta(name="a", uid=str(number))), severity, "Reason", "Text")
    async with background() as tasks:
        tasks.start_soon(sink.run)
        await sink.flush()
    assert sent == {"Normal": 4000, "Warning": 4000}
