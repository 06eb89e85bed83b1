"""Which claims and snapshots somebody depends on, and which of a cron's are surplus."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.api.datasource import DataSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.populators import VolumeCloneSource
from cdi_async.api.storage import Claim, VolumeSnapshot
from cdi_async.clone.request import CloneSource, copied_from, data_source_of, named_by, request_of
from cdi_async.reconcilers.dataimportcron.imports import (
    Deletion,
    Import,
    Parts,
    Placement,
    desired,
    last_used,
    names_of,
    owns,
)
from cdi_async.runtime import Key, Resource
from cdi_async.storage.requests import Request, is_unfinished, populator_request

_DEFAULT_KEEP = 3


def as_source(parts: Parts) -> CloneSource:
    return CloneSource(parts[0].key, isinstance(parts[0], VolumeSnapshot))


@dataclass(frozen=True)
class Usage:
    """The objects that refer to each claim or snapshot. Their rights to do so are not checked here."""

    users: Mapping[CloneSource, Sequence[Resource]]  # DataSources, and unfinished clones, restores and snapshots.
    unresolved: Mapping[Key, Sequence[DataVolume]]  # By DataSource: the clones that have yet to resolve it.

    @classmethod
    def of(
        cls,
        data_sources: Iterable[DataSource],
        volumes: Iterable[DataVolume],
        claims: Sequence[Claim],
        snapshots: Iterable[VolumeSnapshot],
        clone_sources: Iterable[VolumeCloneSource] = (),
    ) -> "Usage":
        """Collect the references from the objects of every namespace."""
        known = {each.key: each for each in data_sources}
        unfinished = {each.key: each for each in volumes if each.status.phase != "Succeeded"}
        uses = [*_of_data_sources(known.values()), *_of_claims(claims, unfinished), *_of_snapshots(snapshots)]
        uses += _of_targets(claims, {each.key: each for each in clone_sources})
        unresolved = defaultdict(list)
        for volume in unfinished.values():
            chain = [key] if (key := data_source_of(volume)) else []
            if key and key in known and (hop := known[key].spec.source.data_source):
                chain.append(hop.key(key.namespace))
            targets = (named_by(known[each].spec.source, each.namespace) for each in chain if each in known)
            pinned = request_of(volume).source
            uses += [(source, volume) for source in {pinned, *targets} if source]
            for each in () if pinned else chain:
                unresolved[each].append(volume)
        users = defaultdict(list)
        for source, user in uses:
            users[source].append(user)
        return cls(dict(users), dict(unresolved))


_Uses = Iterator[tuple[CloneSource, Resource]]


def _of_data_sources(data_sources: Iterable[DataSource]) -> _Uses:
    for each in data_sources:
        # KubeVirt goes by the status, which follows the spec a moment later.
        sources = {named_by(source, each.namespace) for source in (each.spec.source, each.status.source)}
        yield from ((source, each) for source in sources if source)


def _of_claims(claims: Iterable[Claim], volumes: Mapping[Key, DataVolume]) -> _Uses:
    for claim in claims:
        if (key := copied_from(claim)) and is_unfinished(claim):
            volume = volumes.get(claim.key)  # It has the token, and names no source if CDI began the clone.
            yield CloneSource(key), volume if volume and volume.controls(claim) else claim
        origin = claim.spec.data_source or claim.spec.data_source_ref
        if origin and not claim.bound and origin.kind in (Claim.kind.name, VolumeSnapshot.kind.name):
            key = Key(getattr(origin, "namespace", "") or claim.namespace, origin.name)
            yield CloneSource(key, origin.kind == VolumeSnapshot.kind.name), claim


def _of_targets(claims: Iterable[Claim], clone_sources: Mapping[Key, VolumeCloneSource]) -> _Uses:
    """A VolumeCloneSource holds nothing by itself, only through a claim that it has yet to fill."""
    for claim in claims:
        reference = claim.spec.data_source_ref
        waiting = populator_request(claim) is Request.CLONE and is_unfinished(claim)
        if reference and waiting and (found := clone_sources.get(Key(claim.namespace, reference.name))):
            named = found.spec.source
            yield CloneSource(Key(claim.namespace, named.name), named.kind == VolumeSnapshot.kind.name), claim


def _of_snapshots(snapshots: Iterable[VolumeSnapshot]) -> _Uses:
    for snapshot in snapshots:
        if not snapshot.status.ready_to_use:
            yield CloneSource(Key(snapshot.namespace, snapshot.spec.source.persistent_volume_claim_name)), snapshot


def surplus(cron: DataImportCron, current: Import, imports: Sequence[Import], placement: Placement) -> list[Deletion]:
    """The imports to delete once `current` is finished, unless they are in use."""
    everything = [current, *(each for each in imports if each.key != current.key)]
    disks = [each for each in everything if _is_live(cron, each.disk)]
    snapshots = [each for each in everything if _is_live(cron, each.snapshots)]
    if placement.as_snapshot:
        deletions = [Deletion(each.disk, "its snapshot has replaced it") for each in disks if each.snapshot_ready]
        disks = [each for each in disks if not each.snapshot_ready]
    else:
        deletions = [
            Deletion(it.snapshots, "its PVC has replaced it") for it in snapshots if it is current and it.filled
        ]
    if cron.spec.garbage_collect == "Never":
        return deletions
    keep = _DEFAULT_KEEP if cron.spec.imports_to_keep is None else cron.spec.imports_to_keep
    copies = names_of(cron, wanted.data_volume_name) if (wanted := desired(cron)) else []
    replaced = copies if current.key.name in copies else []
    for found in ([(it.disk, it.filled) for it in disks], [(it.snapshots, it.snapshot_ready) for it in snapshots]):
        older = [(parts, usable) for parts, usable in found if parts[0].key != current.key]
        room = max(0, keep - (len(found) - len(older)))
        for parts, usable in sorted(older, key=lambda it: _recency(it[0]), reverse=True):
            if not usable:
                deletions.append(Deletion(parts, f"it is unfinished, and {current.key.name} is current"))
            elif parts[0].name in replaced:
                deletions.append(Deletion(parts, f"{current.key.name} holds this version as it is now asked for"))
            elif room:
                room -= 1
            else:
                deletions.append(Deletion(parts, f"it is outdated, and importsToKeep is {keep}"))
    return deletions


def _is_live(cron: DataImportCron, parts: Parts) -> bool:
    return owns(cron.name, parts) and not any(each.terminating for each in parts)


def _recency(parts: Parts) -> tuple[object, ...]:
    return last_used(parts), parts[0].name
