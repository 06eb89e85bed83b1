"""Deletes imports: the surplus of a cron, and all of one that has gone and asked for that."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from cdi_async.api import names
from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.api.datasource import DataSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim, VolumeSnapshot
from cdi_async.reconcilers.dataimportcron.imports import Import, is_import_name, owns
from cdi_async.reconcilers.dataimportcron.usage import Parts, Usage, as_source
from cdi_async.runtime import Cache, Context, Index, Key, Requeue, Resource
from cdi_async.transfers.pods import users_of

RETRY_SECONDS = 30.0


def cron_of(item: Resource) -> tuple[Key, ...]:
    name = item.labels.get(names.CRON_LABEL)
    return (Key(item.namespace, name),) if name else ()


_imports_by_cron: list[Index[Any]] = [Index(kind, cron_of) for kind in (DataVolume, Claim, VolumeSnapshot)]
_data_sources_by_cron = Index(DataSource, cron_of)


def imports_of(cache: Cache, cron: Key) -> list[Import]:
    """The label alone proves nothing: a copy or a restore under another name has it too."""
    keys = {key for index in _imports_by_cron for key in cache.lookup(index, cron)}
    return [Import.cached(cache, key) for key in sorted(keys) if is_import_name(key.name)]


def labelled_data_sources(cache: Cache, cron: Key) -> list[DataSource]:
    return [found for key in cache.lookup(_data_sources_by_cron, cron) if (found := cache.get(DataSource, key))]


def cached_usage(cache: Cache) -> Usage:
    """It raises if anything is unreadable, since that may be a user."""
    return Usage.of(cache.list(DataSource), cache.list(DataVolume), cache.list(Claim), cache.list(VolumeSnapshot))


async def unused(context: Context, candidates: Sequence[Parts], spared: Callable[[Usage, Parts], bool]) -> list[Parts]:
    """Those that nothing reads or mounts, and `spared` lets go. What the cache lets go is confirmed live."""

    def free(usage: Usage, among: Iterable[Parts]) -> list[Parts]:
        return [parts for parts in among if as_source(parts) not in usage.read and not spared(usage, parts)]

    cache, client = context.cache, context.client
    found = free(cached_usage(cache), candidates) if candidates else []
    if not (found := [parts for parts in found if not await _is_mounted(context, parts)]):
        return []
    live = await client.list(DataSource), await client.list(DataVolume)
    return free(Usage.of(*live, (), ()), found)


async def _is_mounted(context: Context, parts: Parts) -> bool:
    claim = next((each for each in parts if isinstance(each, Claim)), None)
    return claim is not None and any(not claim.controls(pod) for pod in await users_of(context, claim))


async def delete(context: Context, parts: Iterable[Resource]) -> None:
    """Only as they were seen: one that has changed may have finished, or be somebody else's now."""
    owner = None
    for each in parts:
        if not each.terminating:
            await context.client.delete(each, if_unchanged=not (owner and owner.controls(each)))
            context.log.info("Deleted an import", extra={"kind": each.kind.name, "object": str(each.key)})
        owner = each


async def sweep(context: Context, cron: Key) -> Requeue | None:
    """For a cron that is not in the cache."""

    def is_doomed(parts: Parts) -> bool:
        marked = all(each.labels.get(names.CRON_CLEANUP_LABEL) == "true" for each in parts)
        return marked and owns(cron.name, parts) and not all(each.terminating for each in parts)

    cache = context.cache
    imports = [parts for it in imports_of(cache, cron) for parts in (it.disk, it.snapshots) if is_doomed(parts)]
    data_sources = [each for each in labelled_data_sources(cache, cron) if is_doomed((each,))]
    if not (imports or data_sources) or await context.client.get(DataImportCron, cron):
        return None
    consulted = cached_usage(cache).consulted
    doomed: list[Parts] = [(each,) for each in data_sources if each.key not in consulted]
    doomed += await unused(context, imports, lambda *_: False)
    for parts in doomed:
        await delete(context, parts)
    return Requeue(RETRY_SECONDS) if len(doomed) < len(imports) + len(data_sources) else None
