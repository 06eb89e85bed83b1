"""CDI's metric of DataImportCrons."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric

from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.api.storage import StorageClass
from cdi_async.monitoring.collector import CacheCollector, flag
from cdi_async.runtime import Context, find_condition
from cdi_async.storage.rendering import default_class


def collector() -> CacheCollector:
    return CacheCollector("dataimportcron", _metrics, DataImportCron, StorageClass)


def _metrics(context: Context) -> Iterator[Metric]:
    family = GaugeMetricFamily(
        "kubevirt_cdi_dataimportcron_outdated",
        "1 unless the DataImportCron is up to date. It is pending if it waits for a default storage class.",
        labels=("namespace", "cron_name", "pending"),
    )
    has_default = default_class(context.cache.list(StorageClass, skip_unreadable=True)) is not None
    for cron in context.cache.list(DataImportCron, skip_unreadable=True):
        up_to_date = find_condition(cron.status.conditions, "UpToDate")
        outdated = not (up_to_date and up_to_date.holds)
        pending = outdated and not has_default and cron.spec.template.spec.claim.storage_class_name is None
        family.add_metric((cron.namespace, cron.name, flag(pending)), outdated)
    yield family
