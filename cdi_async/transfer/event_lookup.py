"""Finds the latest Event about a stuck pod or claim, and says how often to poll one."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime

import anyio

from cdi_async.api.core import Event, Pod
from cdi_async.runtime import Client, RequestError, Requeue, Resource, UnreadableError

_FRESH_SECONDS = 2.0
_GRACE_SECONDS = 2.0
_LIST_SECONDS = 5.0
_SHARED_WAIT_SECONDS = 0.5
_KEPT_SECONDS = 120.0
_OUR_RECORDERS = ("import-controller", "upload-controller", "clone-controller", "datavolume-controller")


def age(item: Resource, now: datetime) -> float:
    created = item.metadata.creation_timestamp
    return (now - datetime.fromisoformat(created)).total_seconds() if created else 0.0


def look_again(item: Resource, now: datetime) -> Requeue:
    """When to poll for a change that no watch reports: after 2 to 30 seconds, later as the object ages."""
    return Requeue(min(max(age(item, now) / 5, 2.0), 30.0))


@dataclass
class _Listing:
    """The last list of one namespace's Events, or the one under way."""

    latest: dict[str, Event]  # By the UID of the object.
    began: float
    expires: float
    done: anyio.Event = field(default_factory=anyio.Event)


class EventLookup:
    """A short-lived cache of Events. The server has no index of them, so one list serves a whole namespace."""

    def __init__(self) -> None:
        self._listings: dict[tuple[str, str], _Listing] = {}

    async def about(self, item: Resource, client: Client, now: datetime) -> Event | None:
        """The latest Event about `item`. None for a new object, since most never need explaining.

        For a pod, only warnings count, and only while it is Pending on a node. At other times its status is enough.
        """
        if isinstance(item, Pod) and not (item.status.phase == "Pending" and item.spec.node_name):
            return None
        if age(item, now) < _GRACE_SECONDS:
            return None
        if not isinstance(item, Pod):
            return await self._find(item, client)
        if not (warning := await self._find(item, client, "type=Warning")):
            return None
        pull = await self._find(item, client, "reason=Pulling")  # It comes after the mounts, and can take minutes.
        return None if pull and pull.time >= warning.time else warning

    async def _find(self, item: Resource, client: Client, *only: str) -> Event | None:
        fields = ",".join((f"involvedObject.kind={item.kind.name}", *only))
        now, key = time.monotonic(), (item.namespace, fields)
        listing = self._listings.get(key)
        if not listing or listing.expires <= now:
            self._listings = {key: each for key, each in self._listings.items() if each.expires + _KEPT_SECONDS > now}
            listing = self._listings[key] = _Listing(listing.latest if listing else {}, now, now + _LIST_SECONDS)
            await _refresh(listing, client, *key)
        elif not listing.done.is_set():  # A slow list holds up one worker. The others make do with the last answer.
            with anyio.move_on_after(listing.began + _SHARED_WAIT_SECONDS - now):
                await listing.done.wait()
        return listing.latest.get(item.metadata.uid)


async def _refresh(listing: _Listing, client: Client, namespace: str, fields: str) -> None:
    # An explanation is not worth holding the work up for.
    with anyio.move_on_after(_LIST_SECONDS), suppress(RequestError, UnreadableError):
        events = await client.list(Event, namespace, fields=fields)
        theirs = (event for event in events if event.reporting_component not in _OUR_RECORDERS)
        listing.latest = {event.involved_object.uid: event for event in sorted(theirs, key=lambda event: event.time)}
    ended = time.monotonic()
    listing.expires = ended + max(_FRESH_SECONDS, 20 * (ended - listing.began))
    listing.done.set()
