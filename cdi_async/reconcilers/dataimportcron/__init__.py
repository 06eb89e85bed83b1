"""Polls each DataImportCron's source, imports every new version, and keeps its DataSource at the latest."""

from collections.abc import Iterable
from functools import partial

from cdi_async.api.cdi import CDI
from cdi_async.api.cdiconfig import CDIConfig
from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.api.datasource import DataSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.populators import VolumeCloneSource
from cdi_async.api.storage import Claim, StorageClass, VolumeSnapshot
from cdi_async.api.storageprofile import StorageProfile
from cdi_async.clone.request import named_by
from cdi_async.reconcilers.dataimportcron.edits import Retention
from cdi_async.reconcilers.dataimportcron.garbage_collection import cron_of
from cdi_async.reconcilers.dataimportcron.imports import desired, last_imported
from cdi_async.reconcilers.dataimportcron.publishing import data_source_key
from cdi_async.reconcilers.dataimportcron.queue import PollQueue, is_polling
from cdi_async.reconcilers.dataimportcron.reconciler import reconcile
from cdi_async.runtime import Cache, Controller, Index, Key, Resource, Source, Watch, owner
from cdi_async.transfer.claim_users import WORKER_PODS
from cdi_async.transfer.context import with_worker_context
from cdi_async.transfer.settings import Settings


def _import_keys(cron: DataImportCron) -> Iterable[Key]:
    """The imports that a cron refers to. They may lack its label."""
    found = (each.data_volume_name for each in (desired(cron), *cron.status.current_imports) if each)
    return [Key(cron.namespace, name) for name in (*found, last_imported(cron)) if name]


_by_import = Index(DataImportCron, _import_keys)
_by_data_source = Index(DataImportCron, lambda cron: (data_source_key(cron),))
_every = Index(DataImportCron, lambda _: (None,))


def _crons_of_import(cache: Cache, changed: Resource) -> Iterable[Key]:
    return (*cron_of(changed), *cache.lookup(_by_import, changed.key))


def _crons_of_data_source(cache: Cache, changed: DataSource) -> Iterable[Key]:
    """The crons that manage a DataSource, and the cron of its target, which may now be free to collect."""
    yield from (*cron_of(changed), *cache.lookup(_by_data_source, changed.key))
    for source in (changed.spec.source, changed.status.source):
        if target := named_by(source, changed.namespace):
            found = cache.get(VolumeSnapshot, target.key) if target.snapshot else cache.get(Claim, target.key)
            yield from cron_of(found) if found else ()


def _crons_of_same_data_source(cache: Cache, changed: DataImportCron) -> Iterable[Key]:
    return cache.lookup(_by_data_source, data_source_key(changed))


def _all(cache: Cache, _: Resource) -> Iterable[Key]:
    return cache.lookup(_every, None)


def controller(settings: Settings) -> Controller:
    queue, retention = PollQueue(), Retention()
    return Controller(
        DataImportCron,
        with_worker_context(partial(reconcile, queue, retention), settings),
        watches=(
            Watch(DataImportCron, retention.observe),
            Watch(DataImportCron, _crons_of_same_data_source, on=data_source_key),
            Watch(WORKER_PODS, owner(DataImportCron)),
            Watch(WORKER_PODS, queue.next_in_line, on=is_polling),
            # A cron that was next has gone, or its poller was refused.
            Watch(DataImportCron, queue.next_in_line, on=lambda it: it.annotations),
            Watch(DataSource, _crons_of_data_source, on=lambda it: (it.spec, it.status.source, it.labels)),
            Watch(DataVolume, _crons_of_import, on=lambda it: (it.status.phase, it.status.conditions, it.labels)),
            Watch(Claim, _crons_of_import),
            Watch(Source(VolumeSnapshot, optional=True), _crons_of_import),
            Watch(StorageClass, _all),
            Watch(StorageProfile, _all),
        ),
        reads=(CDIConfig, CDI, Source(VolumeCloneSource, optional=True)),
    )
