"""A Prometheus collector that reads the leader's cache at each scrape, so it makes no request and is never stale."""

from collections.abc import Callable, Iterable
from typing import Any

import anyio
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from cdi_async.runtime import Context, Resource, Source, Task


class CacheCollector(Collector):
    """Give `task` to a manager, and register this with its registry.

    A task runs only on the leader, so a standby reports nothing, and a sum over replicas counts each object once.
    """

    def __init__(
        self, name: str, metrics: Callable[[Context], Iterable[Metric]], *reads: type[Resource] | Source[Any]
    ) -> None:
        self.task = Task(self._report_while_leading, name=f"{name}-metrics", reads=reads)
        self._metrics = metrics
        self._context: Context | None = None

    def collect(self) -> Iterable[Metric]:
        return self._metrics(self._context) if self._context else ()

    async def _report_while_leading(self, context: Context) -> None:
        self._context = context
        try:
            await anyio.sleep_forever()
        finally:
            self._context = None


def flag(holds: bool) -> str:
    """A yes or no as a label value."""
    return "true" if holds else "false"
