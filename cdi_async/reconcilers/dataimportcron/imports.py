"""A cron's imports, and what is to happen to the current one."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

from cdi_async.api import names
from cdi_async.api.common import Reference
from cdi_async.api.conditions import find_condition
from cdi_async.api.dataimportcron import CurrentImport, DataImportCron
from cdi_async.api.datasource import DataSourceSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim, VolumeSnapshot
from cdi_async.api.storageprofile import StorageProfile
from cdi_async.policy.requests import is_true, is_unfinished
from cdi_async.reconcilers.dataimportcron.polls import moment
from cdi_async.runtime import Cache, Key, Resource

_DIGEST = re.compile(r"(?:sha256|uid):([0-9a-f-]{11}[0-9a-f])[0-9a-f-]{0,52}")
_IMPORT_NAME = re.compile(r".+-[0-9a-f-]{12}")
_FAILING = ("Error", "ImagePullFailed", "OOMKilled")


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where and how new imports are kept."""

    storage_class: str | None = None
    as_snapshot: bool = False
    snapshot_class: str = ""
    read_write_once: bool = False

    @classmethod
    def of(cls, cron: DataImportCron, storage_class: str | None, profile: StorageProfile | None) -> "Placement":
        """A profile that is missing, or not filled in yet, is no change of format."""
        profile = profile or StorageProfile()
        return cls(
            storage_class=storage_class,
            as_snapshot=(profile.status.data_import_cron_source_format or cron.status.source_format) == "snapshot",
            snapshot_class=profile.annotations.get(names.CRON_SNAPSHOT_CLASS) or profile.status.snapshot_class,
            read_write_once=is_true(profile.annotations.get(names.CRON_READ_WRITE_ONCE)),
        )


@dataclass(frozen=True)
class Import:
    """Whatever has the name of one version."""

    key: Key
    volume: DataVolume | None = None
    claim: Claim | None = None
    snapshot: VolumeSnapshot | None = None

    @classmethod
    def cached(cls, cache: Cache, key: Key) -> "Import":
        return cls(key, cache.get(DataVolume, key), cache.get(Claim, key), cache.get(VolumeSnapshot, key))

    @property
    def disk(self) -> tuple[Resource, ...]:
        """In the order of deletion: the DataVolume would make its claim anew."""
        return tuple(each for each in (self.volume, self.claim) if each)

    @property
    def snapshots(self) -> tuple[Resource, ...]:
        return (self.snapshot,) if self.snapshot else ()

    @property
    def parts(self) -> tuple[Resource, ...]:
        return (*self.disk, *self.snapshots)

    @property
    def filled(self) -> bool:
        """Whether the claim holds the whole image, and is staying."""
        volume, claim = self.volume, self.claim
        if any(each.terminating for each in self.disk):
            return False
        if volume:
            return volume.status.phase == "Succeeded"
        return claim is not None and not (is_unfinished(claim) or _of_a_data_volume(claim))

    @property
    def snapped(self) -> bool:
        return bool(self.snapshot and self.snapshot.status.ready_to_use and not self.snapshot.terminating)

    @property
    def failing(self) -> bool:
        if self.filled:
            return bool(self.snapshot and self.snapshot.status.error) and not self.snapped
        if not self.volume:
            return False
        running = find_condition(self.volume.status.conditions, "Running")
        return self.volume.status.phase == "Failed" or bool(running and running.reason in _FAILING)

    def source(self, *, prefer_snapshot: bool) -> DataSourceSource | None:
        """What a DataSource may point at."""
        reference = Reference(**self.key._asdict())
        if self.snapped and (prefer_snapshot or not self.filled):
            return DataSourceSource(snapshot=reference)
        return DataSourceSource(pvc=reference) if self.filled else None


def _of_a_data_volume(item: Resource) -> bool:
    found = item.controller
    return found is not None and (found.kind, found.name) == (DataVolume.kind.name, item.name)


def is_free(item: Resource) -> bool:
    """Whether nothing else, such as a virtual machine or a clone under way, has a claim on it."""
    return (not item.controller or _of_a_data_volume(item)) and names.OWNER_UID_LABEL not in item.labels


def owns(cron_name: str, parts: tuple[Resource, ...]) -> bool:
    return bool(parts) and all(each.labels.get(names.CRON_LABEL) == cron_name and is_free(each) for each in parts)


def last_used(parts: tuple[Resource, ...]) -> datetime:
    return max(moment(each.annotations.get(names.LAST_USE) or each.metadata.creation_timestamp) for each in parts)


def desired(cron: DataImportCron) -> CurrentImport | None:
    if not (digest := _DIGEST.fullmatch(cron.annotations.get(names.DESIRED_DIGEST, "").strip())):
        return None
    return CurrentImport(data_volume_name=f"{cron.spec.managed_data_source}-{digest[1]}", digest=digest[0])


def is_import_name(name: str) -> bool:
    return bool(_IMPORT_NAME.fullmatch(name))


def last_imported(cron: DataImportCron) -> str:
    return cron.status.last_imported_pvc.name if cron.status.last_imported_pvc else ""


@dataclass(frozen=True, kw_only=True)
class Step:
    current: CurrentImport | None = None
    held: Import | None = None  # What there is of it.
    finished: bool = False  # The DataSource may move to it.
    create: bool = False
    snapshot: bool = False
    abandon: tuple[Resource, ...] = ()  # These hold no image.
    redo: tuple[Resource, ...] = ()  # These do, in the wrong place, and go unless they are in use.


def plan(cron: DataImportCron, find: Callable[[str], Import], placement: Placement, *, polled: bool) -> Step:
    """`polled`: the source has answered just now, so what is deleted can be imported again."""
    wanted, current = desired(cron), next(iter(cron.status.current_imports), None)
    superseded: tuple[Resource, ...] = ()
    if current and wanted and current.data_volume_name != wanted.data_volume_name:
        held = find(current.data_volume_name)
        if held.failing:
            superseded = held.snapshots if held.filled else held.disk
        if held.failing or not _is_under_way(cron, held):
            current = wanted
    else:
        current = wanted or current
    if not current:
        return Step()
    held = find(current.data_volume_name)
    abandon, redo = _misfits(cron, held, placement, polled=polled and current == wanted)
    convert = placement.as_snapshot and held.filled and not held.snapped and owns(cron.name, held.disk)
    return Step(
        current=current,
        held=held,
        finished=(held.filled or held.snapped) and not convert,
        create=current == wanted and not held.parts,
        snapshot=convert and bool(held.claim) and not (held.snapshot or redo),
        abandon=(*(superseded if owns(cron.name, superseded) else ()), *abandon),
        redo=redo,
    )


def _is_under_way(cron: DataImportCron, held: Import) -> bool:
    """From the creation of its DataVolume until it has been recorded as imported."""
    if not (owns(cron.name, held.disk) or owns(cron.name, held.snapshots)):
        return False
    if held.filled or held.snapped:
        return held.key.name != last_imported(cron)
    return bool(held.volume and not held.volume.terminating)


def _misfits(
    cron: DataImportCron, held: Import, placement: Placement, *, polled: bool
) -> tuple[tuple[Resource, ...], tuple[Resource, ...]]:
    """What of the current import is to be abandoned, and what redone."""
    disk, snapshots = (parts if owns(cron.name, parts) else () for parts in (held.disk, held.snapshots))
    recorded, claim = cron.annotations.get(names.CRON_STORAGE_CLASS), held.claim
    moved = placement.storage_class not in (None, recorded) and not _is_in_place(held, placement)
    if held.volume and not (held.filled or held.snapped):
        misplaced = moved and claim is not None and not claim.bound
        return (disk if misplaced or (polled and held.volume.status.phase == "Failed") else ()), ()
    if moved and recorded is not None and polled and (held.filled or held.snapped):
        return (), (*disk, *snapshots)
    if not held.snapshot:
        return (), ()
    other_class = placement.snapshot_class not in ("", held.snapshot.spec.volume_snapshot_class_name)
    if not held.snapped:
        broken = polled and held.snapshot.status.error is not None
        return (snapshots if broken or other_class or not placement.as_snapshot else ()), ()
    unwanted = other_class if placement.as_snapshot else not held.filled
    return (), (snapshots if unwanted and polled else ())


def _is_in_place(held: Import, placement: Placement) -> bool:
    return held.claim is not None and held.claim.spec.storage_class_name == placement.storage_class


def class_to_record(cron: DataImportCron, step: Step, placement: Placement) -> str | None:
    """The annotation keeps the old class for as long as the current import is on it."""
    recorded = cron.annotations.get(names.CRON_STORAGE_CLASS)
    settled = not step.held or step.create or _is_in_place(step.held, placement) or (step.finished and recorded is None)
    return placement.storage_class if settled and placement.storage_class is not None else recorded
