"""Reads metrics as a scrape would."""

from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import eventually


def series(registry, name, *by, **labels):
    """The values of a metric's samples that have these labels, keyed by their labels `by`."""
    families = text_string_to_metric_families(generate_latest(registry).decode())
    samples = [each for family in families for each in family.samples if each.name == name]
    return {
        tuple(each.labels[label] for label in by): each.value
        for each in samples
        if labels.items() <= each.labels.items()
    }


async def reports(expected, registry, name, *by, **labels):
    """Wait until `series` is this."""

    def look():
        assert series(registry, name, *by, **labels) == expected
        return True

    await eventually(look)
