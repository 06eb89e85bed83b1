"""Deletes a cron's outdated imports, and all imports of a deleted cron whose retentionPolicy is None."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from cdi_async.api import names
from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.api.datasource import DataSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.populators import VolumeCloneSource
from cdi_async.api.storage import Claim, VolumeSnapshot
from cdi_async.clone import authorization
from cdi_async.clone.authorization import may_clone, service_account
from cdi_async.clone.request import CloneSource, named_by, request_of
from cdi_async.reconcilers.dataimportcron.imports import Deletion, Import, Parts, is_import, owns
from cdi_async.reconcilers.dataimportcron.usage import Usage, as_source
from cdi_async.runtime import Cache, Context, Index, Key, Requeue, Resource, UnreadableError
from cdi_async.runtime.objects import R
from cdi_async.transfer.blockers import BlockedError
from cdi_async.transfer.claim_users import users_of
from cdi_async.transfer.context import WorkerContext

RETRY_SECONDS = 30.0


def cron_of(item: Resource) -> tuple[Key, ...]:
    """The cron that an object's label names, as a tuple of one key or none."""
    name = item.labels.get(names.CRON_LABEL)
    return (Key(item.namespace, name),) if name else ()


_imports_by_cron: list[Index[Any]] = [Index(kind, cron_of) for kind in (DataVolume, Claim, VolumeSnapshot)]
_data_sources_by_cron = Index(DataSource, cron_of)


def imports_of(cache: Cache, cron: Key) -> list[Import]:
    keys = {key for index in _imports_by_cron for key in cache.lookup(index, cron)}
    return [found for key in sorted(keys) if is_import(found := Import.cached(cache, key))]


def labelled_data_sources(cache: Cache, cron: Key) -> list[DataSource]:
    return [found for key in cache.lookup(_data_sources_by_cron, cron) if (found := cache.get(DataSource, key))]


def _cached_usage(cache: Cache) -> Usage:
    def readable(kind: type[R]) -> list[R]:
        return cache.list(kind, skip_unreadable=True)

    return Usage.of(
        readable(DataSource),
        readable(DataVolume),
        readable(Claim),
        readable(VolumeSnapshot),
        readable(VolumeCloneSource),
    )


async def _live_usage(context: Context, namespace: str) -> Usage:
    """Usage from live reads. An unreadable object in `namespace` raises, since it may be using an import."""
    cache, client = context.cache, context.client

    async def everywhere(kind: type[R]) -> list[R]:
        try:
            return await client.list(kind)
        except UnreadableError:
            return [*cache.list(kind, skip_unreadable=True), *await client.list(kind, namespace)]

    snapshots = await client.list(VolumeSnapshot, namespace) if cache.serves(VolumeSnapshot) else []
    claims = await client.list(Claim, namespace)
    sources = await client.list(VolumeCloneSource, namespace) if cache.serves(VolumeCloneSource) else []
    return Usage.of(await everywhere(DataSource), await everywhere(DataVolume), claims, snapshots, sources)


def _legacy_pin(users: Iterable[Resource], parts: Parts) -> Resource | None:
    """A DataSource that keeps an import without RESTRICTED_PINS. It needs no right, so an upgrade deletes no disk."""
    if any(names.RESTRICTED_PINS in each.annotations for each in parts):
        return None
    return next((each for each in users if isinstance(each, DataSource)), None)


async def delete(context: Context, deletion: Deletion, cron: DataImportCron | None) -> None:
    """Delete an import's objects, unless they changed since they were read: they may be finished or adopted."""
    owner = None
    for each in deletion.parts:
        if not each.terminating:
            await context.client.delete(each, if_unchanged=not (owner and owner.controls(each)))
            message = f"Deleted {each.kind.name} {each.name}: {deletion.cause}."
            context.log.info(message, extra={"object": str(each.key)})
            context.events.normal(each, "ImportDeleted", message)  # A cron's own Events are thinned out when many.
            if cron:
                context.events.normal(cron, "ImportDeleted", message)
        owner = each


@dataclass
class Collector:
    """One pass of garbage collection in one namespace."""

    context: WorkerContext
    install_namespace: str
    _may_pin: dict[tuple[str, CloneSource], bool] = field(default_factory=dict)

    async def collect(
        self, deletions: Sequence[Deletion], cron: DataImportCron | None, *, just_moved: Key | None = None
    ) -> Requeue | None:
        """Delete the imports that nobody uses, after confirming that with live reads.

        A clone that has not yet resolved the DataSource `just_moved` keeps them all, since it may get any of them.
        """
        if not deletions:
            return None
        holders: list[Resource] = []

        async def unneeded(usage: Usage, among: Iterable[Deletion]) -> list[Deletion]:
            unresolved = usage.unresolved.get(just_moved, ()) if just_moved else ()
            free = []
            for each in among:
                source = as_source(each.parts)
                users = (*usage.users.get(source, ()), *unresolved)
                if holder := _legacy_pin(users, each.parts) or await self._first_authorized(users, source):
                    holders.append(holder)
                else:
                    free.append(each)
            return free

        free = await unneeded(_cached_usage(self.context.cache), deletions)
        if free := [each for each in free if not await self._is_mounted(each.parts)]:
            free = await unneeded(await _live_usage(self.context, free[0].parts[0].namespace), free)
        for each in free:
            await delete(self.context, each, cron)
        pinned = sum(isinstance(each, DataSource) for each in holders)  # Those are watched, so need no retry.
        return Requeue(RETRY_SECONDS) if len(free) + pinned < len(deletions) else None

    async def sweep(self, cron: Key) -> Requeue | None:
        """Delete what a deleted cron marked for clean-up."""

        def is_marked(parts: Parts) -> bool:
            marked = all(each.labels.get(names.CRON_CLEANUP_LABEL) == "true" for each in parts)
            return marked and owns(cron.name, parts) and not all(each.terminating for each in parts)

        cache, cause = self.context.cache, f"DataImportCron {cron.name} has gone, and its retentionPolicy was None"
        imports = [parts for it in imports_of(cache, cron) for parts in (it.disk, it.snapshots) if is_marked(parts)]
        data_sources = [each for each in labelled_data_sources(cache, cron) if is_marked((each,))]
        if not (imports or data_sources) or await self.context.client.get(DataImportCron, cron):
            return None
        unresolved, again = _cached_usage(cache).unresolved, None
        for each in data_sources:
            source = named_by(each.spec.source, each.namespace) or CloneSource(Key(each.namespace, ""))
            if await self._first_authorized(unresolved.get(each.key, ()), source):
                again = Requeue(RETRY_SECONDS)
            else:
                await delete(self.context, Deletion((each,), cause), None)
        return await self.collect([Deletion(parts, cause) for parts in imports], None) or again

    async def _first_authorized(self, users: Iterable[Resource], source: CloneSource) -> Resource | None:
        for user in sorted(users, key=lambda it: it.namespace != source.key.namespace):  # Local ones cost no request.
            if await self._is_authorized(user, source):
                return user
        return None

    async def _is_authorized(self, user: Resource, source: CloneSource) -> bool:
        """Whether `user` may keep an import alive. From another namespace, that takes the right to clone it."""
        client, namespace = self.context.client, user.namespace
        if namespace == source.key.namespace:
            return True
        if isinstance(user, DataSource):  # It has no record of its author, so its namespace's account stands in.
            if (namespace, source) not in self._may_pin:
                self._may_pin[namespace, source] = await may_clone(
                    client, service_account(namespace), source.key, namespace, snapshot=source.snapshot
                )
            return self._may_pin[namespace, source]
        if not isinstance(user, DataVolume):
            return False
        try:
            await authorization.require(client, request_of(user), source, self.install_namespace)
        except BlockedError:
            return False
        return True

    async def _is_mounted(self, parts: Parts) -> bool:
        claim = next((each for each in parts if isinstance(each, Claim)), None)
        return claim is not None and any(not claim.controls(pod) for pod in await users_of(self.context, claim))
