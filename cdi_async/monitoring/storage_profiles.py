"""CDI's metric of StorageProfiles."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric

from cdi_async.api import names
from cdi_async.api.storage import CSIDriver, StorageClass
from cdi_async.api.storageprofile import StorageProfile
from cdi_async.monitoring.collector import CacheCollector, flag
from cdi_async.runtime import Context
from cdi_async.storage.rendering import is_filled_in


def collector() -> CacheCollector:
    return CacheCollector("storageprofile", _metrics, StorageProfile, StorageClass, CSIDriver)


def _metrics(context: Context) -> Iterator[Metric]:
    cache = context.cache
    family = GaugeMetricFamily("kubevirt_cdi_storageprofile_info", "What each storage class offers.")
    classes = {each.name: each for each in cache.list(StorageClass, skip_unreadable=True)}
    drivers = {each.name for each in cache.list(CSIDriver, skip_unreadable=True)}
    for profile in filter(is_filled_in, cache.list(StorageProfile, skip_unreadable=True)):
        if found := classes.get(profile.name):
            family.add_sample(family.name, _labels(profile, found, has_driver=found.provisioner in drivers), 1)
    yield family


def _labels(profile: StorageProfile, storage_class: StorageClass, *, has_driver: bool) -> dict[str, str]:
    status = profile.status
    shared = any("ReadWriteMany" in each.access_modes for each in status.claim_property_sets)
    smart_clone = {"csi-clone": has_driver, "snapshot": bool(status.snapshot_class)}.get(status.clone_strategy, False)
    return {
        "storageclass": storage_class.name,
        "provisioner": storage_class.provisioner,
        "complete": flag(bool(status.claim_property_sets)),
        "default": flag(storage_class.annotations.get(names.DEFAULT_CLASS) == "true"),
        "virtdefault": flag(storage_class.annotations.get(names.DEFAULT_VIRT_CLASS) == "true"),
        "rwx": flag(shared),
        "smartclone": flag(smart_clone),
        "degraded": flag(not (shared and smart_clone)),
    }
