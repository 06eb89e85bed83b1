"""The latest Event about a pod or claim that is not getting anywhere, and how often to look."""

import time
from datetime import datetime
from typing import NamedTuple

import anyio

from cdi_async.api.core import Event, Pod
from cdi_async.policy.pod_report import Report, report
from cdi_async.runtime import Client, RequestError, Requeue, Resource, UnreadableError

_FRESH_SECONDS = 2.0
_GRACE_SECONDS = 2.0
_OUR_RECORDERS = ("import-controller", "upload-controller", "clone-controller", "datavolume-controller")


def age(item: Resource, now: datetime) -> float:
    created = item.metadata.creation_timestamp
    return (now - datetime.fromisoformat(created)).total_seconds() if created else 0.0


def look_again(item: Resource, now: datetime) -> Requeue:
    """For what no watch will report: soon while the wait is young, and twice a minute at the least."""
    return Requeue(min(max(age(item, now) / 5, 2.0), 30.0))


class _Digest(NamedTuple):
    expires: float
    latest: dict[str, Event]


class News:
    """The server has no index of Events, so one list serves every waiting object of a namespace for a moment."""

    def __init__(self) -> None:
        self._digests: dict[tuple[str, str], _Digest] = {}
        self._lock = anyio.Lock()

    async def about(self, item: Resource, client: Client, now: datetime) -> Event | None:
        """A new object has none, since most never need to be explained.

        For a pod, only warnings count, and only while it waits on its node: at other times its status says why.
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

    async def report_on(self, pod: Pod, client: Client, now: datetime, *, trust_exit_status: bool = False) -> Report:
        """What the pod's status means, together with the kubelet's warning if there is one."""
        return report(pod, trust_exit_status=trust_exit_status, warning=await self.about(pod, client, now), now=now)

    async def _find(self, item: Resource, client: Client, *only: str) -> Event | None:
        fields = ",".join((f"involvedObject.kind={item.kind.name}", *only))
        async with self._lock:
            began = time.monotonic()
            self._digests = {key: digest for key, digest in self._digests.items() if digest.expires > began}
            if not (digest := self._digests.get((item.namespace, fields))):
                latest = await _latest(client, item.namespace, fields)
                ended = time.monotonic()
                digest = _Digest(ended + max(_FRESH_SECONDS, 20 * (ended - began)), latest)
                self._digests[item.namespace, fields] = digest
        return digest.latest.get(item.metadata.uid)


async def _latest(client: Client, namespace: str, fields: str) -> dict[str, Event]:
    try:
        events = await client.list(Event, namespace, fields=fields)
    except (RequestError, UnreadableError):  # An explanation is not worth holding the work up for.
        return {}
    theirs = (event for event in events if event.reporting_component not in _OUR_RECORDERS)
    return {event.involved_object.uid: event for event in sorted(theirs, key=lambda event: event.time)}
