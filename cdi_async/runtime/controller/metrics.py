"""Metrics under controller-runtime's names, so that its dashboards work."""

import asyncio
import time
from collections import Counter as Tally
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from cdi_async.runtime.controller.queue import Priority, WorkQueue
from cdi_async.runtime.objects import Key

_RECONCILE_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_QUEUE_BUCKETS = (1e-5, 1e-4, 0.001, 0.01, 0.1, 1, 10, 100, 1000)
_RESULTS = ("success", "error", "requeue", "requeue_after")


@dataclass(frozen=True)
class ControllerMetrics:
    results: dict[str, Counter]
    errors: Counter
    terminal_errors: Counter
    panics: Counter
    timeouts: Counter
    reconcile_time: Histogram
    adds: Counter
    retries: Counter
    waited: Histogram
    work_time: Histogram

    def finished(self, result: str, seconds: float, *, retried: bool) -> None:
        self.results[result].inc()
        self.reconcile_time.observe(seconds)
        self.work_time.observe(seconds)
        if result == "error":
            self.errors.inc()
        if retried:
            self.retries.inc()


class _Requests(Collector):
    def __init__(self) -> None:
        self.host = ""
        self.answers: Tally[tuple[str, str]] = Tally()

    def collect(self) -> Iterable[Metric]:
        labels = ("code", "method", "host")
        family = CounterMetricFamily("rest_client_requests", "Requests to the API server.", labels=labels)
        for (code, method), count in self.answers.items():
            family.add_metric((code, method, self.host), count)
        return (family,)


def _count_tasks() -> int:
    try:
        return len(asyncio.all_tasks())
    except RuntimeError:  # The registry is being read from another thread.
        return 0


class Metrics:
    """One manager's metrics, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        Gauge("asyncio_tasks", "Tasks on the event loop.", registry=registry).set_function(_count_tasks)
        self.requests = _Requests()
        registry.register(self.requests)
        self.leader = Gauge("leader_election_master_status", "1 while leading.", ["name"], registry=registry)
        self.unreadable = Gauge(
            "controller_runtime_unreadable_objects", "Objects that do not fit their type.", ["kind"], registry=registry
        )
        runtime: dict[str, Any] = {
            "namespace": "controller_runtime",
            "registry": registry,
            "labelnames": ("controller",),
        }
        queue: dict[str, Any] = {"namespace": "workqueue", "registry": registry, "labelnames": ("name", "controller")}
        self._families: dict[str, Any] = {
            name: make(name, text, **options)
            for make, name, text, options in (
                (Counter, "reconcile", "Reconciles.", runtime | {"labelnames": ("controller", "result")}),
                (Counter, "reconcile_errors", "Reconciles that failed.", runtime),
                (Counter, "terminal_reconcile_errors", "Failures that are not retried.", runtime),
                (Counter, "reconcile_panics", "Unexpected exceptions.", runtime),
                (Counter, "reconcile_timeouts", "Reconciles cut off at their deadline.", runtime),
                (Histogram, "reconcile_time_seconds", "Time per reconcile.", runtime | {"buckets": _RECONCILE_BUCKETS}),
                (Gauge, "max_concurrent_reconciles", "Workers.", runtime),
                (Gauge, "active_workers", "Workers that are busy.", runtime),
                (Gauge, "depth", "Keys that are ready.", queue | {"labelnames": ("name", "controller", "priority")}),
                (Counter, "adds", "Keys added.", queue),
                (Counter, "retries", "Keys added again after a failure.", queue),
                (Histogram, "queue_duration_seconds", "Time a key waited.", queue | {"buckets": _QUEUE_BUCKETS}),
                (Histogram, "work_duration_seconds", "Time a key ran.", queue | {"buckets": _QUEUE_BUCKETS}),
                (Gauge, "unfinished_work_seconds", "Time spent on the running keys.", queue),
                (Gauge, "longest_running_processor_seconds", "Time spent on the oldest running key.", queue),
            )
        }

    def for_controller(self, name: str, workers: int, queue: WorkQueue[Key]) -> ControllerMetrics:
        family = self._families

        def ages() -> list[float]:
            return [time.monotonic() - began for began in queue.running.values()]

        family["max_concurrent_reconciles"].labels(name).set(workers)
        family["active_workers"].labels(name).set_function(lambda: len(queue.running))
        family["unfinished_work_seconds"].labels(name, name).set_function(lambda: sum(ages()))
        family["longest_running_processor_seconds"].labels(name, name).set_function(lambda: max(ages(), default=0))
        for priority in Priority:
            family["depth"].labels(name, name, str(priority.value)).set_function(partial(queue.depth, priority))
        return ControllerMetrics(
            results={result: family["reconcile"].labels(name, result) for result in _RESULTS},
            errors=family["reconcile_errors"].labels(name),
            terminal_errors=family["terminal_reconcile_errors"].labels(name),
            panics=family["reconcile_panics"].labels(name),
            timeouts=family["reconcile_timeouts"].labels(name),
            reconcile_time=family["reconcile_time_seconds"].labels(name),
            adds=family["adds"].labels(name, name),
            retries=family["retries"].labels(name, name),
            waited=family["queue_duration_seconds"].labels(name, name),
            work_time=family["work_duration_seconds"].labels(name, name),
        )
