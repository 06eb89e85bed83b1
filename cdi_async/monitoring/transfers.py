"""Metrics of finished transfers. Only the leader records an outcome, so each is counted once."""

from datetime import datetime

from prometheus_client import Counter, Histogram

from cdi_async.api.core import Pod
from cdi_async.protocol.outcomes import Outcome, Result
from cdi_async.storage.requests import Request

_BUCKETS = (5, 15, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 14400, 43200)
_RESULTS = {Result.COMPLETE: "succeeded", Result.FATAL: "failed"}
# A tenant who can enter a worker can forge its outcome, and a huge addend would leave the counter no precision.
_MOST_BYTES = 1 << 46


class TransferMetrics:
    def __init__(self) -> None:
        self._count = Counter("cdi_transfers", "Transfers that have ended.", ["kind", "result"], registry=None)
        self._bytes = Counter("cdi_transferred_bytes", "Bytes that they received.", ["kind"], registry=None)
        self._duration = Histogram(
            "cdi_transfer_duration_seconds",
            "How long a successful worker ran.",
            ["kind"],
            buckets=_BUCKETS,
            registry=None,
        )
        for kind in map(str.lower, Request):  # rate() misses the first increase of a series that did not start at 0.
            self._bytes.labels(kind)
            self._duration.labels(kind)
            for result in _RESULTS.values():
                self._count.labels(kind, result)
        self.collectors = (self._count, self._bytes, self._duration)

    def record(self, request: Request, pod: Pod, outcome: Outcome) -> None:
        """Count a worker whose outcome is final."""
        kind = request.lower()
        self._count.labels(kind, _RESULTS[outcome.result]).inc()
        self._bytes.labels(kind).inc(min(max(outcome.transferred_bytes, 0), _MOST_BYTES))
        if outcome.result is Result.COMPLETE and (seconds := _run_time(pod)) is not None:
            self._duration.labels(kind).observe(seconds)


def _run_time(pod: Pod) -> float | None:
    worker = pod.spec.containers[0].name
    ended = next((each.state.terminated for each in pod.status.container_statuses if each.name == worker), None)
    if not (ended and ended.started_at and ended.finished_at):
        return None
    return max(
        (datetime.fromisoformat(ended.finished_at) - datetime.fromisoformat(ended.started_at)).total_seconds(), 0
    )
