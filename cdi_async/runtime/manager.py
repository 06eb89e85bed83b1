"""Runs controllers on shared caches, under one lease."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import UTC, datetime
from functools import partial
from typing import Self

import anyio
from aiohttp import web
from prometheus_client import CollectorRegistry
from yarl import URL

from cdi_async.errors import UserError
from cdi_async.runtime.auth.cluster import Cluster
from cdi_async.runtime.auth.locate import HostConfiguration, Kubeconfig, find_cluster
from cdi_async.runtime.cache.cache import Cache
from cdi_async.runtime.cache.informer import WatchTiming
from cdi_async.runtime.cache.informers import SharedInformers
from cdi_async.runtime.client.client import Client
from cdi_async.runtime.client.transport import no_fence, open_transport
from cdi_async.runtime.controller.controller import Context, Controller, Task, sources_of
from cdi_async.runtime.controller.metrics import Metrics
from cdi_async.runtime.controller.worker import WorkerPool
from cdi_async.runtime.events import EventSink, Recorder
from cdi_async.runtime.health import metrics_route, probe_routes
from cdi_async.runtime.leader_election import LeaderElection, Lease
from cdi_async.runtime.objects import Key, Kind
from cdi_async.tasks import background, task_group

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 1


class Manager:
    """Runs controllers and tasks, once. It installs no signal handler and configures no logging.

    Without a `lease` it works at once, so run only one replica. A dry run takes no lease and only logs its writes.
    When it is stopped, reconciles under way have `drain` seconds to end. `clock` is what `Context.now` calls.
    """

    def __init__(
        self,
        controllers: Iterable[Controller],
        *,
        kubeconfig: Kubeconfig = None,
        context: str | None = None,
        lease: Lease | None = None,
        dry_run: bool = False,
        drain: float = 10,
        timing: WatchTiming | None = None,
        configuration: HostConfiguration = None,
        tasks: Iterable[Task] = (),
        clock: Callable[[], datetime] | None = None,
    ) -> None:
        self._controllers = tuple(controllers)
        self._tasks = tuple(tasks)
        readers: list[Controller | Task] = [*self._controllers, *self._tasks]
        names = [reader.name for reader in readers]
        if len(set(names)) < len(names):
            raise ValueError(f"Controllers need different names, but these are {', '.join(names)}")
        self._find_cluster = partial(find_cluster, kubeconfig, context, configuration)
        self._clock = clock or partial(datetime.now, UTC)
        self._lease = None if dry_run else lease
        self._dry_run, self._drain = dry_run, drain
        self._shared = SharedInformers(timing or WatchTiming())
        self._informers = {
            reader.name: {source.kind: self._shared.subscribe(source) for source in sources_of(reader)}
            for reader in readers
        }
        self._pools: dict[str, WorkerPool] = {}
        self._woken_early: set[tuple[str, Key]] = set()
        self._metrics = Metrics()
        for kind in {informer.kind for informer in self._shared.informers.values()}:
            self._metrics.unreadable.labels(str(kind)).set_function(partial(self._count_unreadable, kind))
        self._started = False
        self._failure: str | None = None

    @property
    def registry(self) -> CollectorRegistry:
        """What `/metrics` serves. Register your own metrics here."""
        return self._metrics.registry

    async def synced(self) -> None:
        """Wait until every cache has been filled, which is never if `run` fails first."""
        await self._shared.synced()

    def wake(self, controller: Controller, key: Key) -> None:
        """Have `key` reconciled, for a cause outside the cluster. Call this on the manager's event loop.

        A standby ignores it: whoever comes to lead reconciles every object anyway.
        """
        if controller.name not in self._informers:
            raise ValueError(f"This manager does not run the controller {controller.name!r}")
        if not isinstance(key, Key):
            raise TypeError(f"Wake Key(namespace, name), not {key!r}")
        if pool := self._pools.get(controller.name):
            pool.wake(key)
        elif not self._lease:
            self._woken_early.add((controller.name, key))

    async def run(self) -> None:
        """Work until cancelled; then drain and release the lease.

        Raises `ConfigError` if the cluster cannot be used at the start, and `LeaseLostError` if the lease is lost.
        """
        await self._run(await self._find_cluster())

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        """Run in the background of an `async with` block, which begins once the caches are filled.

        A failure before that is raised at once. A later one is logged, and raised when the block ends.
        """
        # No task group: a pytest fixture enters in one task and leaves in another.
        work, synced = asyncio.create_task(self.run()), asyncio.create_task(self.synced())
        try:
            await asyncio.wait([work, synced], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                work.add_done_callback(_log_end)
                yield self
        finally:
            work.cancel()
            synced.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([work, synced])
            if not work.cancelled():
                work.result()

    def routes(self, *, prefix: str = "") -> list[web.RouteDef]:
        """`/healthz`, `/readyz` and `/metrics`. A standby is ready; an API server outage fails only `/readyz`."""
        prefix = prefix.rstrip("/")
        return [
            *probe_routes(f"{prefix}/healthz", lambda: {"manager": self._failure}),
            *probe_routes(f"{prefix}/readyz", self._readiness),
            metrics_route(f"{prefix}/metrics", self.registry),
        ]

    def mount(
        self, app: web.Application, *, prefix: str = "", on_failure: Callable[[Exception], object] | None = None
    ) -> None:
        """Add the routes to `app`, and run from its start-up to its clean-up.

        If the manager fails, the application lives on: `/healthz` fails, and `on_failure` is called.
        """

        async def supervise(cluster: Cluster) -> None:
            try:
                await self._run(cluster)
            except Exception as error:
                _log_failure(error)
                if on_failure:
                    on_failure(error)

        async def lifetime(_: web.Application) -> AsyncIterator[None]:
            task = asyncio.create_task(supervise(await self._find_cluster()))
            yield
            task.cancel()
            await asyncio.wait([task])

        app.add_routes(self.routes(prefix=prefix))
        app.cleanup_ctx.append(lifetime)

    def _readiness(self) -> dict[str, str | None]:
        checks = {"manager": self._failure}
        for informer in self._shared.informers.values():
            problem = informer.problem()
            checks[str(informer.kind)] = checks.get(str(informer.kind)) or (problem and f"is not in sync: {problem}")
        return checks

    def _count_unreadable(self, kind: Kind) -> int:
        informers = (informer for informer in self._shared.informers.values() if informer.kind == kind)
        return len({key for informer in informers for store in informer.stores.values() for key in store.unreadable})

    async def _run(self, cluster: Cluster) -> None:
        if self._started:
            raise RuntimeError("A Manager runs once; make a new one")
        self._started = True
        stop = anyio.Event()

        async def shielded() -> None:
            with anyio.CancelScope(shield=True):  # Our caller's cancellation becomes `stop`, so that we can drain.
                await self._live(cluster, stop)

        try:
            async with task_group() as tasks:
                tasks.start_soon(shielded)
                try:
                    await anyio.sleep_forever()
                finally:
                    stop.set()
        except Exception as error:
            self._failure = f"has stopped: {error}"
            raise

    async def _live(self, cluster: Cluster, stop: anyio.Event) -> None:
        requests = self._metrics.requests
        requests.host = URL(cluster.server).authority
        async with AsyncExitStack() as stack:
            # Watches always dial anew, or a dead connection could be replaced by another from the pool.
            watches = await stack.enter_async_context(open_transport(cluster, requests.answers, pooled=False))
            work = await stack.enter_async_context(open_transport(cluster, requests.answers))
            election = None
            if self._lease:  # A pool of its own, so that a renewal never waits behind the work.
                renewals = await stack.enter_async_context(open_transport(cluster, requests.answers))
                election = LeaderElection(self._lease, Client(renewals), cluster.credentials)
                self._metrics.leader.labels(self._lease.name).set_function(lambda: bool(election and election.leading))
                stack.push_async_callback(election.release)
            tasks = await stack.enter_async_context(background())
            tasks.start_soon(self._shared.run, watches, work)
            if not await _unless(stop, self._shared.synced):
                return
            if election:
                if not await _unless(stop, election.acquire):
                    return
                tasks.start_soon(election.hold)
            fence = election.fence if election else no_fence
            await self._work(Client(work, fence=fence, dry_run=self._dry_run, observer=self._shared), stop)

    async def _work(self, client: Client, stop: anyio.Event) -> None:
        sink = EventSink(client)

        def context_of(name: str) -> Context:
            events, logger = Recorder(sink, f"{name}-controller"), logging.getLogger(f"cdi_async.{name}")
            cache = Cache(self._informers[name])
            return Context(cache=cache, client=client, events=events, log=logger, _clock=self._clock)

        for controller in self._controllers:
            name = controller.name
            self._pools[name] = WorkerPool(controller, self._informers[name], context_of(name), self._metrics)
        for name, key in self._woken_early:
            self._pools[name].wake(key)
        log.info("Started", extra={"controllers": ",".join(self._pools)})
        async with background() as senders:
            senders.start_soon(sink.run)
            async with task_group() as workers:
                for pool in self._pools.values():
                    workers.start_soon(pool.run)
                async with background() as tasks:
                    for task in self._tasks:
                        tasks.start_soon(task.run, context_of(task.name))
                    await stop.wait()
                    for pool in self._pools.values():
                        pool.drain()
                    workers.cancel_scope.deadline = anyio.current_time() + self._drain
            with anyio.move_on_after(_FLUSH_SECONDS):
                await sink.flush()


def _log_end(work: asyncio.Task[None]) -> None:
    if not work.cancelled() and (error := work.exception()):
        _log_failure(error)


def _log_failure(error: BaseException) -> None:
    log.error("The controllers have stopped: %s", error, exc_info=None if isinstance(error, UserError) else error)


async def _unless(stop: anyio.Event, action: Callable[[], Awaitable[None]]) -> bool:
    """Run `action` until it ends or `stop` is set. Return whether to go on."""
    async with task_group() as tasks:

        async def race(contender: Callable[[], Awaitable[None]]) -> None:
            await contender()
            tasks.cancel_scope.cancel()

        tasks.start_soon(race, action)
        tasks.start_soon(race, stop.wait)
    return not stop.is_set()
