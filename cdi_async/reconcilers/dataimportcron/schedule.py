"""Schedules, read as a Kubernetes CronJob reads them."""

import re
from datetime import UTC, datetime, timedelta, tzinfo

from cdi_async.api.duration import DurationError, parse_duration
from cdi_async.errors import UserError

_ZONE = re.compile(r"(?:CRON_)?TZ=(\S*)\s+(.*)", re.DOTALL)
_WORDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


class ScheduleError(UserError):
    def __init__(self, schedule: str, cause: str) -> None:
        super().__init__(f"Illegal cron schedule {schedule[:100]!r}: {cause}. Correct spec.schedule.")


def next_time(schedule: str, after: datetime) -> datetime:
    """The first whole second past `after` that the schedule names."""
    zoned = _ZONE.fullmatch(schedule.strip())
    zone, text = (_zone(zoned[1], schedule), zoned[2]) if zoned else (UTC, schedule.strip())
    if text.startswith("@every "):
        try:
            pause = parse_duration(text.removeprefix("@every ").strip())
        except DurationError:
            raise ScheduleError(schedule, "@every needs a duration like 90m or 6h") from None
        return after.replace(microsecond=0) + timedelta(seconds=max(1, int(pause.total_seconds())))
    fields = _WORDS.get(text, text).replace("?", "*").split()
    if len(fields) != 5:
        raise ScheduleError(schedule, "it needs five fields")
    fields[2], fields[4] = _days(fields[2], 1, 31), _days(fields[4], 0, 6)

    from cronsim import CronSim, CronSimError

    try:
        moments = CronSim(" ".join(fields), after.astimezone(zone))
        # In the hour that is repeated when clocks go back, the first match may lie in the past.
        return next(moment for each in moments if (moment := each.astimezone(UTC)) > after)
    except CronSimError as error:
        raise ScheduleError(schedule, str(error).lower()) from None
    except StopIteration:
        raise ScheduleError(schedule, "that time never comes") from None


def _zone(name: str, schedule: str) -> tzinfo:
    if name in ("", "UTC", "Local"):
        return UTC
    from zoneinfo import ZoneInfo

    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ScheduleError(schedule, "there is no such time zone; name one like Europe/Paris") from None


def _days(field: str, first: int, last: int) -> str:
    """Spell out open ranges: cronsim takes `*/2` for unrestricted, and lets `1/2` run on to day 7, a Sunday."""
    terms = []
    for term in field.split(","):
        start, slash, step = term.partition("/")
        if term in ("*", "*/1"):
            return "*"
        if slash and "-" not in start:
            start = f"{first if start == '*' else start}-{last}"
        terms.append(f"{start}{slash}{step}")
    return ",".join(terms)
