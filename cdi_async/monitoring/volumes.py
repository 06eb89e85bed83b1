"""Metrics of unfinished volumes: DataVolumes, and claims that ask for a transfer without one."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from prometheus_client.core import GaugeMetricFamily, Metric

from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim, StorageClass
from cdi_async.clone.temporary_objects import is_temporary
from cdi_async.monitoring import volume_state
from cdi_async.monitoring.collector import CacheCollector
from cdi_async.runtime import Cache, Context, Index, Resource, UnreadableError
from cdi_async.runtime.objects import R
from cdi_async.storage.prime import target_of
from cdi_async.storage.requests import is_unfinished
from cdi_async.transfer.event_lookup import age

_LABELS = ("namespace", "state", "reason")


def _is_own_transfer(claim: Claim) -> bool:
    owner = claim.controller
    return is_unfinished(claim) and not is_temporary(claim) and not (owner and owner.kind == DataVolume.kind.name)


# With these, a scrape takes no longer for all the volumes that have finished.
_UNFINISHED_VOLUMES = Index(DataVolume, lambda volume: () if volume.status.phase == "Succeeded" else (None,))
_UNFINISHED_CLAIMS = Index(Claim, lambda claim: (None,) if _is_own_transfer(claim) else ())


def collector() -> CacheCollector:
    return CacheCollector("datavolume", _metrics, DataVolume, Claim, StorageClass)


def _metrics(context: Context) -> Iterator[Metric]:
    volumes = list(_indexed(context.cache, _UNFINISHED_VOLUMES))
    yield GaugeMetricFamily(
        "kubevirt_cdi_datavolume_pending",
        "DataVolumes that name no storage class and are pending.",
        sum(each.status.phase in ("", "Pending") and each.spec.claim.storage_class_name is None for each in volumes),
    )
    ages: dict[tuple[str, ...], list[float]] = defaultdict(list)
    for item, standing in _standings(context, volumes):
        ages[item.namespace, *standing].append(max(age(item, context.now()), 0))
    counts = GaugeMetricFamily("cdi_unfinished_volumes", "Volumes that have not been filled.", labels=_LABELS)
    oldest = GaugeMetricFamily(
        "cdi_oldest_unfinished_volume_age_seconds", "Time since the oldest of them was created.", labels=_LABELS
    )
    for labels, seconds in ages.items():
        counts.add_metric(labels, len(seconds))
        oldest.add_metric(labels, max(seconds))
    yield from (counts, oldest)


def _standings(context: Context, volumes: list[DataVolume]) -> Iterator[tuple[Resource, volume_state.Standing]]:
    cache, now = context.cache, context.now()
    classes: dict[str | None, StorageClass] = {it.name: it for it in cache.list(StorageClass, skip_unreadable=True)}
    for volume in volumes:
        yield volume, volume_state.of_data_volume(volume, now)
    for claim in _indexed(cache, _UNFINISHED_CLAIMS):
        with suppress(UnreadableError):
            if target_of(cache, claim) is claim:  # A prime counts as its target.
                yield claim, volume_state.of_claim(claim, classes.get(claim.spec.storage_class_name), now)


def _indexed(cache: Cache, index: Index[R]) -> Iterator[R]:
    for key in cache.lookup(index, None):
        with suppress(UnreadableError):  # controller_runtime_unreadable_objects counts these.
            if (item := cache.get(index.kind, key)) and not item.terminating:
                yield item
