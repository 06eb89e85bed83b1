"""Durations as Go writes them, such as `1h30m`."""

import re
from datetime import timedelta

from cdi_async.errors import UserError

_SECONDS = {"h": 3600.0, "ms": 1e-3, "m": 60.0, "s": 1.0, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ns": 1e-9}
_PART = re.compile(rf"([0-9]{{1,19}}(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_SECONDS)})")
_LONGEST_SECONDS = 2**63 / 1e9


class DurationError(UserError, ValueError):
    """The text is not a duration."""


def parse_duration(text: str) -> timedelta:
    """Parse a Go duration. A negative one is refused: none of our fields has a use for it."""
    parts = text.removeprefix("+")
    if parts == "0":
        return timedelta()
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in _PART.findall(parts))
    if not parts or _PART.sub("", parts) or seconds > _LONGEST_SECONDS:
        raise DurationError(f"{text!r} is not a duration. Write it like 90s, 1h30m or 48h.")
    return timedelta(seconds=seconds)


def format_duration(duration: timedelta) -> str:
    minutes, seconds = divmod(duration.total_seconds(), 60)
    hours, minutes = divmod(int(minutes), 60)
    return f"{hours}h{minutes}m{seconds:f}".rstrip("0").rstrip(".").removeprefix("0h").removeprefix("0m") + "s"
