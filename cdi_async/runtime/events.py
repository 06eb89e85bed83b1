"""Records Kubernetes Events in the background, combining repeats and limiting their rate."""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

import tenacity

from cdi_async.runtime.client.client import Client
from cdi_async.runtime.errors import (
    AlreadyExistsError,
    ApiError,
    ConfigError,
    NotFoundError,
    RequestError,
    UnreachableError,
)
from cdi_async.runtime.objects import Json, Kind, Resource, timestamp
from cdi_async.runtime.redaction import redacted
from cdi_async.tasks import task_group

log = logging.getLogger(__name__)

_EVENTS = Kind("v1", "Event", "events")
_WAITING = 4000  # Beyond this, Normal Events are dropped.
_WAITING_WARNINGS = 2 * _WAITING  # So that a burst of routine Events leaves room for those that explain a fault.
_SENDERS = 4
_REMEMBERED = 4096
_LONGEST_MESSAGE = 1024
_DIFFERENT_MESSAGES = 10
_QUIET_SECONDS = 600
_BURST = 25
_REFILL_SECONDS = 300


@dataclass
class Series:
    """One Event object, and how often it has happened."""

    name: str
    first: str
    count: int = 0


@dataclass
class _Group:
    """The recent messages and the rate limit of one object and reason."""

    last: float
    allowance: float = _BURST
    series: dict[str | None, Series] = field(default_factory=dict)


class Correlator:
    """Folds repeats into a count, and many different messages into one Event; then limits the rate."""

    def __init__(self) -> None:
        self._groups: OrderedDict[Hashable, _Group] = OrderedDict()

    def admit(self, topic: Hashable, message: str, new: Series, now: float) -> tuple[Series, str] | None:
        group = self._groups.setdefault(topic, _Group(now))
        self._groups.move_to_end(topic)
        if len(self._groups) > _REMEMBERED:
            self._groups.popitem(last=False)
        if now - group.last > _QUIET_SECONDS:
            group.series.clear()
        group.allowance = min(_BURST, group.allowance + (now - group.last) / _REFILL_SECONDS)
        group.last = now
        combined = message not in group.series and len(group.series) >= _DIFFERENT_MESSAGES - 1
        series = group.series.setdefault(None if combined else message, new)
        series.count += 1
        if group.allowance < 1:
            return None
        group.allowance -= 1
        return series, f"(combined from similar events): {message}" if combined else message


class _Pending(NamedTuple):
    body: Json
    repeat: bool


class EventSink:
    """Sends what recorders hand it, in order for each object. What does not fit in its queues is dropped."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._correlator = Correlator()
        self._queues = [asyncio.Queue[_Pending]() for _ in range(_SENDERS)]

    def record(self, component: str, about: Resource, severity: str, reason: str, message: str) -> None:
        now, meta = timestamp(datetime.now(UTC)), about.metadata
        new = Series(f"{meta.name[:230].rstrip('.-')}.{time.time_ns():x}", now)
        topic = component, meta.uid, severity, reason
        message = redacted(message)[:_LONGEST_MESSAGE].encode(errors="replace").decode()  # JSON has no lone surrogates.
        if not (admitted := self._correlator.admit(topic, message, new, time.monotonic())):
            return
        series, message = admitted
        subject = {"apiVersion": about.kind.api_version, "kind": about.kind.name, "name": meta.name, "uid": meta.uid}
        body = {
            "metadata": {"name": series.name, "namespace": meta.namespace or "default"},
            "involvedObject": {**subject, "namespace": meta.namespace},
            "type": severity,
            "reason": reason,
            "message": message,
            "source": {"component": component},
            "reportingComponent": component,
            "firstTimestamp": series.first,
            "lastTimestamp": now,
            "count": series.count,
        }
        if self._client.dry_run:
            log.info("Would record an Event", extra={"object": str(about.key), "reason": reason, "text": message})
            return
        queue = self._queues[hash(meta.uid) % _SENDERS]
        if queue.qsize() < (_WAITING_WARNINGS if severity == "Warning" else _WAITING) // _SENDERS:
            queue.put_nowait(_Pending(body, repeat=series is not new))

    async def run(self) -> None:
        async with task_group() as tasks:
            for queue in self._queues:
                tasks.start_soon(self._drain, queue)

    async def flush(self) -> None:
        for queue in self._queues:
            await queue.join()

    async def _drain(self, queue: asyncio.Queue[_Pending]) -> None:
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(_may_pass),
            wait=tenacity.wait_random_exponential(max=10),
            stop=tenacity.stop_after_attempt(12),
            reraise=True,
        )
        last_failure = ""
        while True:
            pending = await queue.get()
            try:
                await retrying(self._send, pending)
            except (AlreadyExistsError, NotFoundError):
                pass  # An earlier try landed, or the namespace has gone.
            except (RequestError, ConfigError) as error:
                if str(error) != last_failure and "being terminated" not in str(error):
                    log.warning("An Event was dropped: %s", error)
                last_failure = str(error)
            finally:
                queue.task_done()

    async def _send(self, pending: _Pending) -> None:
        body, meta = pending.body, pending.body["metadata"]
        if pending.repeat:
            patch = {name: body[name] for name in ("count", "lastTimestamp", "message")}
            path = _EVENTS.path(meta["namespace"], meta["name"])
            with suppress(NotFoundError):
                await self._client.request("PATCH", path, patch, content_type="application/merge-patch+json")
                return
        await self._client.request("POST", _EVENTS.path(meta["namespace"]), body)


def _may_pass(error: BaseException) -> bool:
    return isinstance(error, UnreachableError) or (isinstance(error, ApiError) and error.status >= 429)


@dataclass(frozen=True)
class Recorder:
    """Records Events in one controller's name. It returns at once and never fails."""

    _sink: EventSink
    _component: str

    def normal(self, about: Resource, reason: str, message: str) -> None:
        self._sink.record(self._component, about, "Normal", reason, message)

    def warning(self, about: Resource, reason: str, message: str) -> None:
        self._sink.record(self._component, about, "Warning", reason, message)
