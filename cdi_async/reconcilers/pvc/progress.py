"""Copies a worker's progress into its DataVolume and onto a populator's target.

This controller has workers of its own, so a slow log delays nothing else.
"""

import time
from dataclasses import dataclass

from msgspec.structs import replace

from cdi_async.api import names
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.runtime import Context, Controller, Key, RequestError, Requeue, Watch, find_condition, metadata_patch
from cdi_async.storage.requests import is_true
from cdi_async.transfer.settings import Settings
from cdi_async.transfer.worker_log import read_progress

_INTERVAL_SECONDS = 2.0
_SLOW_INTERVAL_SECONDS = 15.0
_LONGEST_INTERVAL_SECONDS = 60.0
_READS_PER_SECOND = 20
_FAILURES_BEFORE_WARNING = 3
_DISK_LOCKED = "DiskLocked"  # The one reason taken from a log, which a tenant can write to.


def is_moving(volume: DataVolume) -> bool:
    running = find_condition(volume.status.conditions, "Running")
    return volume.status.phase in ("ImportInProgress", "CloneInProgress") and bool(running and running.holds)


def _is_being_populated(claim: Claim) -> bool:
    return names.POPULATOR_PROGRESS in claim.annotations and is_true(claim.annotations.get(names.RUNNING_CONDITION))


def interval(transfers: int) -> float:
    """The seconds between two reads of one log. Each read takes the API server to a kubelet, so they share a budget."""
    return min(max(_INTERVAL_SECONDS, transfers / _READS_PER_SECOND), _LONGEST_INTERVAL_SECONDS)


@dataclass
class _Reading:
    due: float
    failures: int = 0
    waiting_for: str = ""


class Reader:
    def __init__(self) -> None:
        self._readings: dict[Key, _Reading] = {}

    async def reconcile(self, context: Context, key: Key) -> Requeue | None:
        volume, claim = context.cache.get(DataVolume, key), context.cache.get(Claim, key)
        volume = volume if volume and is_moving(volume) else None
        if not (claim and (volume or _is_being_populated(claim))):
            self._readings.pop(key, None)
            return None
        now, pause = time.monotonic(), interval(len(self._readings))
        reading = self._readings.setdefault(key, _Reading(now + pause))
        if now >= reading.due:
            reading.due = now + pause
            await self._read(context, volume, claim, reading)
        return Requeue(max(reading.due - time.monotonic(), 0.1))

    async def _read(self, context: Context, volume: DataVolume | None, claim: Claim, reading: _Reading) -> None:
        try:
            line = await read_progress(context.client, claim)
        except RequestError as error:
            reading.failures += 1
            if reading.failures == _FAILURES_BEFORE_WARNING:
                message = (
                    f"The transfer goes on, but its progress is in the worker's log, which cannot be read. {error}"
                )
                context.events.warning(volume or claim, "ProgressUnavailable", message)
            if reading.failures >= _FAILURES_BEFORE_WARNING:
                reading.due = max(reading.due, time.monotonic() + _SLOW_INTERVAL_SECONDS)
            return
        reading.failures = 0
        waiting_for = line.waiting_message[:1000] if line and line.waiting_reason == _DISK_LOCKED else ""
        if waiting_for not in ("", reading.waiting_for):
            context.events.warning(volume or claim, _DISK_LOCKED, waiting_for)
        reading.waiting_for = waiting_for
        if line and line.progress is not None:
            text = f"{min(line.progress, 99.99):.2f}%"  # 100% is for a disk that is whole and synced.
            if volume:
                await context.client.patch_status(volume, replace(volume.status, progress=text))
            if _is_being_populated(claim):
                await context.client.patch(claim, metadata_patch(claim, annotations={names.POPULATOR_PROGRESS: text}))


def controller(_: Settings) -> Controller:
    targets = Watch(Claim, lambda _, claim: (claim.key,) if _is_being_populated(claim) else ())
    return Controller(DataVolume, Reader().reconcile, name="progress", when=is_moving, watches=(targets,))
