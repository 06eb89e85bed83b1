"""Finds the Events that report rejected writes to a claim. The controller cannot record those on the claim itself."""

from datetime import UTC, datetime, timedelta

from cdi_async.api.core import Event
from cdi_async.api.storage import Claim
from cdi_async.runtime import Client, Resource

_CURRENT = timedelta(minutes=6)  # While writes fail, the Event is renewed at least every 5.5 minutes.
_FIELD_MANAGER = "cdi-async"


async def rejected_write(client: Client, claim: Claim, volume: Resource | None) -> str:
    """The message of such an Event on the claim or its DataVolume, if it is recent and no write has succeeded since."""
    fields = f"involvedObject.name={claim.name},type=Warning,reason=ErrUpdatingClaim"
    subjects = {each.metadata.uid for each in (claim, volume) if each}
    events = await client.list(Event, claim.namespace, fields=fields)
    latest = max((each for each in events if each.involved_object.uid in subjects), key=_time, default=None)
    if not latest or datetime.now(UTC) - _time(latest) > _CURRENT:
        return ""
    written = await _last_accepted_write(client, claim)
    return "" if written and written > _time(latest) else f"{latest.message} (Last seen at {latest.time}.)"


def _time(event: Event) -> datetime:
    return datetime.fromisoformat(event.time)


async def _last_accepted_write(client: Client, claim: Claim) -> datetime | None:
    entries = (await client.get_json(Claim, claim.key) or {}).get("metadata", {}).get("managedFields", ())
    ours = (each["time"] for each in entries if each.get("manager") == _FIELD_MANAGER and "time" in each)
    return max(map(datetime.fromisoformat, ours), default=None)
