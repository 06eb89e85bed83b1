"""The context of the controllers that run worker pods."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import anyio

from cdi_async.api.core import Event, Pod
from cdi_async.api.storage import PersistentVolume, StorageClass
from cdi_async.api.storageprofile import StorageProfile
from cdi_async.runtime import Cache, Context, Index, Key, Requeue, Resource, UnreadableError
from cdi_async.storage.config import Config
from cdi_async.storage.rendering import Storage
from cdi_async.transfer.event_lookup import EventLookup
from cdi_async.transfer.pod_lookup import PodLookup
from cdi_async.transfer.pod_status import PodReport, report
from cdi_async.transfer.settings import Settings

_by_phase = Index(PersistentVolume, lambda volume: (volume.status.phase,))


class _AvailableVolumes:
    """Looks them up only when iterated, and without a scan: every filled claim has a PersistentVolume."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def __iter__(self) -> Iterator[PersistentVolume]:
        for key in sorted(self._cache.lookup(_by_phase, "Available")):
            with suppress(UnreadableError):
                if volume := self._cache.get(PersistentVolume, key):
                    yield volume


@dataclass(frozen=True, kw_only=True)
class WorkerContext(Context):
    """A `Context` with our settings. The controller must cache CDIConfig, CDI and `WORKER_PODS`."""

    settings: Settings
    event_lookup: EventLookup
    pod_lookup: PodLookup
    signing: anyio.Lock  # So that a burst of claims creates each certificate authority once.

    @cached_property
    def config(self) -> Config:
        return Config.cached(self.cache)

    @cached_property
    def storage(self) -> Storage:
        """For a controller that also caches StorageClasses, StorageProfiles and PersistentVolumes."""
        profiles = self.cache.list(StorageProfile, skip_unreadable=True)  # Without its profile, a claim waits.
        volumes = _AvailableVolumes(self.cache)
        return Storage(self.cache.list(StorageClass), profiles, volumes, self.config, can_wait=True)

    async def latest_event(self, item: Resource) -> Event | None:
        return await self.event_lookup.about(item, self.client, self.now())

    async def report_on(self, pod: Pod, *, trust_exit_status: bool = False) -> PodReport:
        """What the pod's status means, together with the kubelet's warning if there is one."""
        return report(pod, trust_exit_status=trust_exit_status, warning=await self.latest_event(pod), now=self.now())


Reconcile = Callable[[WorkerContext, Key], Awaitable[Requeue | None]]


def with_worker_context(
    reconcile: Reconcile, settings: Settings
) -> Callable[[Context, Key], Awaitable[Requeue | None]]:
    events, pods, signing = EventLookup(), PodLookup(), anyio.Lock()
    return lambda context, key: reconcile(
        WorkerContext(**vars(context), settings=settings, event_lookup=events, pod_lookup=pods, signing=signing), key
    )
