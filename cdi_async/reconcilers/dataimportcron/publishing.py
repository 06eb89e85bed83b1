"""The managed DataSource, and the labels that say which cron something belongs to."""

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.api.datasource import DataSource
from cdi_async.reconcilers.dataimportcron import garbage_collection, manifests
from cdi_async.reconcilers.dataimportcron.imports import (
    Import,
    Placement,
    Step,
    is_free,
    last_imported,
    last_used,
    owns,
)
from cdi_async.reconcilers.dataimportcron.polls import LONG_AGO, parse_time
from cdi_async.runtime import Cache, Context, Key, Resource, merge_patch, metadata_patch
from cdi_async.transfer import blockers


def data_source_key(cron: DataImportCron) -> Key:
    return Key(cron.namespace, cron.spec.managed_data_source)


def _other_cron(cron: DataImportCron, item: Resource) -> Key | None:
    return next((key for key in garbage_collection.cron_of(item) if key != cron.key), None)


def conflict(cache: Cache, cron: DataImportCron) -> Reason | None:
    """The reason to report if another cron already manages this cron's DataSource."""
    data_source = cache.get(DataSource, data_source_key(cron))
    key = _other_cron(cron, data_source) if data_source else None
    if not (key and (other := cache.get(DataImportCron, key)) and data_source_key(other) == data_source_key(cron)):
        return None
    message = f"DataSource {cron.spec.managed_data_source} is already managed by DataImportCron {other.name}"
    return Reason("ErrDataSourceAlreadyManaged", message)


def is_pinned(cache: Cache, cron: DataImportCron) -> bool:
    """Whether the DataSource exists without this cron's label, and so stays where it is."""
    data_source = cache.get(DataSource, data_source_key(cron))
    return data_source is not None and data_source.labels.get(names.CRON_LABEL) != cron.name


async def adopt(context: Context, cron: DataImportCron, import_: Import) -> None:
    """Label a finished import of the wanted version as ours, unless another cron or controller has it."""
    for parts, usable in ((import_.disk, import_.filled), (import_.snapshots, import_.snapshot_ready)):
        if not usable or owns(cron.name, parts) or not all(map(is_free, parts)):
            continue
        others = {key for each in parts if (key := _other_cron(cron, each))}
        cache, client = context.cache, context.client
        if any([cache.get(DataImportCron, key) or await client.get(DataImportCron, key) for key in others]):
            continue
        for each in parts:
            await client.patch(each, metadata_patch(each, labels=manifests.managed_labels(cron)))


async def relabel(context: Context, cron: DataImportCron) -> None:
    """Update the labels of a cron's objects. An earlier cron of its name may have had another retention policy."""
    for import_ in garbage_collection.imports_of(context.cache, cron.key):
        for each in import_.parts:
            if owns(cron.name, (each,)) and not each.terminating:
                await context.client.patch(each, metadata_patch(each, labels=manifests.managed_labels(cron)))
    for each in garbage_collection.labelled_data_sources(context.cache, cron.key):
        if each.key != data_source_key(cron):  # CDI hands the labels on to users' own, which must outlive the cron.
            await context.client.patch(each, metadata_patch(each, labels={names.CRON_CLEANUP_LABEL: None}))


async def _ensure_data_source(context: Context, cron: DataImportCron) -> DataSource:
    found = context.cache.get(DataSource, data_source_key(cron))
    return found or await blockers.create(
        context.client, DataSource, manifests.data_source(cron), "ErrCreatingDataSource"
    )


async def _make_newest(context: Context, cron: DataImportCron, import_: Import) -> None:
    others = (each for each in garbage_collection.imports_of(context.cache, cron.key) if each.key != import_.key)
    latest = max((last_used(each.parts) for each in others if each.parts), default=LONG_AGO)
    for each in import_.parts:
        if owns(cron.name, (each,)) and parse_time(each.annotations.get(names.LAST_USE)) <= latest:
            await context.client.patch(each, metadata_patch(each, annotations=manifests.last_use(context.now())))


async def publish(context: Context, cron: DataImportCron, step: Step, placement: Placement) -> None:
    """Point the DataSource at the latest finished import. Without our label it has been pinned by hand."""
    import_ = step.import_
    if not (import_ and step.finished):
        import_ = Import.cached(context.cache, Key(cron.namespace, last_imported(cron)))
    elif import_.key.name != last_imported(cron):
        await _make_newest(context, cron, import_)
    data_source = await _ensure_data_source(context, cron)
    if data_source.labels.get(names.CRON_LABEL) != cron.name or data_source.terminating:
        return
    labels, source = manifests.managed_labels(cron), import_.source(prefer_snapshot=placement.as_snapshot)
    if not (source and owns(cron.name, import_.snapshots if source.snapshot else import_.disk)):
        # The DataSource controller copies the target's labels, and the two would overwrite each other for ever.
        labels = {
            key: it for key, it in labels.items() if key not in data_source.labels or key.startswith(names.CRON_LABEL)
        }
    patch = metadata_patch(data_source, labels=labels)
    if source and (change := merge_patch(data_source.spec.source, source)):
        patch["spec"] = {"source": change}
        context.log.info("Moving a DataSource", extra={"object": str(data_source.key), "to": import_.key.name})
    await context.client.patch(data_source, patch)
