"""A cron's imports, and what is to happen to the current one."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import NamedTuple

from cdi_async.api import names
from cdi_async.api.common import Reference
from cdi_async.api.dataimportcron import CurrentImport, DataImportCron
from cdi_async.api.datasource import DataSourceSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim, VolumeSnapshot
from cdi_async.api.storageprofile import StorageProfile
from cdi_async.reconcilers.dataimportcron.polls import parse_time
from cdi_async.runtime import Cache, Key, Resource, find_condition
from cdi_async.storage.requests import is_true, is_unfinished

_DIGEST = re.compile(r"(?:sha256|uid|version):([0-9a-f-]{11}[0-9a-f])[0-9a-f-]{0,52}")
_IMPORT_NAME = re.compile(r".+-[0-9a-f-]{12}")
_FAILING = ("Error", "ImagePullFailed", "OOMKilled")
_NAMES_PER_VERSION = 8

Parts = tuple[Resource, ...]  # A DataVolume and its claim, or a snapshot: what is kept or deleted as one.


class Deletion(NamedTuple):
    parts: Parts
    cause: str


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
    """The DataVolume, claim and snapshot of one version. They share a name, and any may be absent."""

    key: Key
    volume: DataVolume | None = None
    claim: Claim | None = None
    snapshot: VolumeSnapshot | None = None

    @classmethod
    def cached(cls, cache: Cache, key: Key) -> "Import":
        return cls(key, cache.get(DataVolume, key), cache.get(Claim, key), cache.get(VolumeSnapshot, key))

    @property
    def disk(self) -> Parts:
        """The DataVolume and the claim, in the order of deletion: a DataVolume would recreate its claim."""
        return tuple(each for each in (self.volume, self.claim) if each)

    @property
    def snapshots(self) -> Parts:
        return (self.snapshot,) if self.snapshot else ()

    @property
    def parts(self) -> Parts:
        return (*self.disk, *self.snapshots)

    @property
    def filled(self) -> bool:
        """Whether the claim holds the whole image and is not being deleted."""
        volume, claim = self.volume, self.claim
        if any(each.terminating for each in self.disk):
            return False
        if volume:
            return volume.status.phase == "Succeeded"
        return claim is not None and not (is_unfinished(claim) or _of_a_data_volume(claim))

    @property
    def snapshot_ready(self) -> bool:
        return bool(self.snapshot and self.snapshot.status.ready_to_use and not self.snapshot.terminating)

    @property
    def usable(self) -> bool:
        return self.filled or self.snapshot_ready

    @property
    def storage_class(self) -> str | None:
        if self.claim:
            return self.claim.spec.storage_class_name
        return self.snapshot.annotations.get(names.CRON_STORAGE_CLASS) if self.snapshot else None

    @property
    def failing(self) -> bool:
        if self.filled:
            return bool(self.snapshot and self.snapshot.status.error) and not self.snapshot_ready
        if not self.volume:
            return False
        running = find_condition(self.volume.status.conditions, "Running")
        return self.volume.status.phase == "Failed" or bool(running and running.reason in _FAILING)

    def source(self, *, prefer_snapshot: bool) -> DataSourceSource | None:
        """What a DataSource may point at."""
        reference = Reference(**self.key._asdict())
        if self.snapshot_ready and (prefer_snapshot or not self.filled):
            return DataSourceSource(snapshot=reference)
        return DataSourceSource(pvc=reference) if self.filled else None


def _of_a_data_volume(item: Resource) -> bool:
    found = item.controller
    return found is not None and (found.kind, found.name) == (DataVolume.kind.name, item.name)


def is_free(item: Resource) -> bool:
    """Whether no virtual machine, clone or other controller owns it."""
    return (not item.controller or _of_a_data_volume(item)) and names.OWNER_UID_LABEL not in item.labels


def owns(cron_name: str, parts: Parts) -> bool:
    return bool(parts) and all(each.labels.get(names.CRON_LABEL) == cron_name and is_free(each) for each in parts)


def last_used(parts: Parts) -> datetime:
    return max(parse_time(each.annotations.get(names.LAST_USE) or each.metadata.creation_timestamp) for each in parts)


def desired(cron: DataImportCron) -> CurrentImport | None:
    if not (digest := _DIGEST.fullmatch(cron.annotations.get(names.DESIRED_DIGEST, "").strip())):
        return None
    return CurrentImport(data_volume_name=f"{cron.spec.managed_data_source}-{digest[1]}", digest=digest[0])


def names_of(cron: DataImportCron, digest_name: str) -> list[str]:
    """The names that one version may have: a successor on other storage is filled beside the import it replaces."""
    hashes = (hashlib.sha256(f"{digest_name}/{n}".encode()).hexdigest() for n in range(1, _NAMES_PER_VERSION))
    return [digest_name, *(f"{cron.spec.managed_data_source}-{each[:12]}" for each in hashes)]


def is_import(found: Import) -> bool:
    """Whether objects with a cron's label are an import. A copy or a restore inherits the label, but not the name.

    Under another name, it takes a cron's time of last use, and no sign of being a copy. Imports with RESTRICTED_PINS
    are never named otherwise.
    """
    if _IMPORT_NAME.fullmatch(found.key.name):
        return True
    if (claim := found.claim) and (claim.spec.data_source or names.CLONE_REQUEST in claim.annotations):
        return False
    marks = [each.annotations for each in found.parts]
    return all(names.LAST_USE in each and names.RESTRICTED_PINS not in each for each in marks)


def last_imported(cron: DataImportCron) -> str:
    return cron.status.last_imported_pvc.name if cron.status.last_imported_pvc else ""


@dataclass(frozen=True, kw_only=True)
class Step:
    """What one reconcile does about the current import."""

    current: CurrentImport | None = None
    import_: Import | None = None  # The objects of `current`.
    finished: bool = False  # The DataSource may move to it.
    create: bool = False
    snapshot: bool = False
    abandon: tuple[Deletion, ...] = ()  # Unfinished objects to delete.


def plan(cron: DataImportCron, find: Callable[[str], Import], placement: Placement, *, polled: bool) -> Step:
    """Decide the next step. `polled` says that a poll has just succeeded, so a failed import is retried."""
    current, abandon = _choose(cron, find, placement)
    if not current:
        return Step()
    import_, wanted = find(current.data_volume_name), desired(cron)
    is_wanted = wanted is not None and wanted.digest == current.digest
    if is_wanted and _returns_to_a_claim(cron, import_, placement):
        import_ = replace(import_, snapshot=None)  # The DataSource keeps it until the claim is filled.
    convert = placement.as_snapshot and import_.filled and not import_.snapshot_ready and owns(cron.name, import_.disk)
    convert = convert and not _is_misplaced(cron, import_, placement)  # The snapshot class is for other storage.
    return Step(
        current=current,
        import_=import_,
        finished=import_.usable and not convert,
        create=is_wanted and not import_.parts,
        snapshot=convert and bool(import_.claim) and not import_.snapshot,
        abandon=tuple(
            each
            for each in (abandon, _to_restart(cron, import_, placement, polled=polled and is_wanted))
            if each and owns(cron.name, each.parts)
        ),
    )


def _choose(
    cron: DataImportCron, find: Callable[[str], Import], placement: Placement
) -> tuple[CurrentImport | None, Deletion | None]:
    """The import to work on, and the unfinished one that is given up for it."""
    wanted, current = desired(cron), next(iter(cron.status.current_imports), None)
    if not wanted:
        return current, None
    copies = [find(name) for name in names_of(cron, wanted.data_volume_name)]
    fitting = next((each for each in copies if _fits(cron, each, placement)), None)

    def named(chosen: Import) -> CurrentImport:
        return CurrentImport(data_volume_name=chosen.key.name, digest=wanted.digest)

    first = fitting or next((each for each in copies if not is_another_disk(cron, each)), copies[0])
    if not current:
        return named(first), None
    import_ = find(current.data_volume_name)
    if import_ not in copies:
        if import_.failing:
            parts = import_.snapshots if import_.filled else import_.disk
            return named(first), Deletion(parts, "it was failing, and the source has a newer version")
        return current if _is_under_way(cron, import_) else named(first), None
    if fitting and not import_.usable and not (import_.claim and _is_in_place(import_, placement)):
        return named(fitting), Deletion(import_.disk, f"{fitting.key.name} holds this version already")
    if import_.usable and import_.key.name == last_imported(cron) and _is_misplaced(cron, import_, placement):
        return named(fitting or next((each for each in copies if not each.parts), import_)), None
    return named(import_), None


def _is_under_way(cron: DataImportCron, import_: Import) -> bool:
    """Whether an import of ours has started and is not yet recorded in the status."""
    if not (owns(cron.name, import_.disk) or owns(cron.name, import_.snapshots)):
        return False
    if import_.usable:
        return import_.key.name != last_imported(cron)
    return bool(import_.volume and not import_.volume.terminating)


def _is_ours(cron: DataImportCron, import_: Import) -> bool:
    return owns(cron.name, import_.disk if import_.filled else import_.snapshots)


def _returns_to_a_claim(cron: DataImportCron, import_: Import, placement: Placement) -> bool:
    only_a_snapshot = import_.snapshot_ready and not import_.filled and _is_ours(cron, import_)
    return only_a_snapshot and not placement.as_snapshot and import_.key.name == last_imported(cron)


def _is_in_place(import_: Import, placement: Placement) -> bool:
    return placement.storage_class in (None, import_.storage_class)


def _class_has_changed(cron: DataImportCron, import_: Import, placement: Placement) -> bool:
    recorded = cron.annotations.get(names.CRON_STORAGE_CLASS)
    return placement.storage_class != recorded and not _is_in_place(import_, placement)


def _has_other_snapshot_class(import_: Import, placement: Placement) -> bool:
    taken_with = import_.snapshot and import_.snapshot.spec.volume_snapshot_class_name
    return placement.as_snapshot and bool(import_.snapshot) and placement.snapshot_class not in ("", taken_with)


def is_another_disk(cron: DataImportCron, import_: Import) -> bool:
    """Whether it was made from an earlier template, with another size, mode or archive member."""
    wanted = cron.annotations.get(names.CRON_DISK)
    parts = import_.disk if import_.filled else import_.snapshots
    return any(each.annotations.get(names.CRON_DISK, wanted) != wanted for each in parts)


def _fits(cron: DataImportCron, import_: Import, placement: Placement) -> bool:
    """Whether it is a finished import that is where a new one would be put."""
    in_place = _is_in_place(import_, placement) and not _has_other_snapshot_class(import_, placement)
    return import_.usable and _is_ours(cron, import_) and in_place and not is_another_disk(cron, import_)


def _is_misplaced(cron: DataImportCron, import_: Import, placement: Placement) -> bool:
    """Whether a finished import needs a successor of another name. One that a new cron finds stays on its class."""
    if not _is_ours(cron, import_) or _returns_to_a_claim(cron, import_, placement):
        return False
    moved = names.CRON_STORAGE_CLASS in cron.annotations and _class_has_changed(cron, import_, placement)
    other_snapshots = import_.snapshot_ready and _has_other_snapshot_class(import_, placement)
    return moved or other_snapshots or is_another_disk(cron, import_)


def _to_restart(cron: DataImportCron, import_: Import, placement: Placement, *, polled: bool) -> Deletion | None:
    """The unfinished objects of the current import that must be deleted and made again."""
    if import_.volume and not import_.usable:
        if import_.claim and not import_.claim.bound and _class_has_changed(cron, import_, placement):
            return Deletion(
                import_.disk, f"it had not begun, and starts over on StorageClass {placement.storage_class}"
            )
        failed = polled and import_.volume.status.phase == "Failed"
        return Deletion(import_.disk, "it had failed, and is tried again") if failed else None
    if not import_.snapshot or import_.snapshot_ready:
        return None
    if polled and import_.snapshot.status.error:
        return Deletion(import_.snapshots, "it had failed, and is tried again")
    if import_.filled and (not placement.as_snapshot or _has_other_snapshot_class(import_, placement)):
        return Deletion(import_.snapshots, "it was not ready yet, and the StorageProfile no longer asks for it")
    return None


def class_to_record(cron: DataImportCron, step: Step, placement: Placement) -> str | None:
    """The value of the storage class annotation. It keeps the old class while the current import is on it."""
    recorded = cron.annotations.get(names.CRON_STORAGE_CLASS)
    settled = (
        not step.import_ or step.create or _is_in_place(step.import_, placement) or (step.finished and recorded is None)
    )
    return placement.storage_class if settled and placement.storage_class is not None else recorded
