"""Follows edits of a cron's spec. Hashes in its annotations say which spec its polls and imports were made for."""

import hashlib
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from cdi_async.api import names
from cdi_async.api.common import Resources
from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.reconcilers.dataimportcron import garbage_collection, manifests
from cdi_async.reconcilers.dataimportcron.imports import Deletion, owns
from cdi_async.runtime import Cache, Context, Key, metadata_patch
from cdi_async.storage import import_source
from cdi_async.storage.claim_state import Annotations

_POLL_STATE = (names.NEXT_POLL, names.POLL_FAILURES, names.POLL_ERROR)
_POLL_RESULT = (
    names.DESIRED_DIGEST,
    names.POLLED_DIGEST,
    names.IMPORT_VALIDATOR,
    names.SOURCE_CHECKSUM,
    names.IMAGE_STREAM_REFERENCE,
)


def _hash(*values: object) -> str:
    return hashlib.sha256(msgspec.json.encode(values, order="deterministic")).hexdigest()[:16]


def hashes(cron: DataImportCron) -> dict[str, str]:
    """The hashes of the schedule, of the template, and of the part of it that makes one version another disk."""
    template, annotations = cron.spec.template, manifests.claim_annotations(cron)
    claim = template.spec.claim
    # Go clients respell quantities.
    disk = _hash(
        claim.requested_bytes,
        claim.volume_mode,
        sorted(claim.access_modes),
        import_source.archive_member(annotations),
        import_source.image_format(annotations),
        annotations.get(names.REGISTRY_ARCHITECTURE),
    )
    rest = (template.metadata, replace(template.spec, pvc=None, storage=None), replace(claim, resources=Resources()))
    return {
        names.CRON_SCHEDULE: _hash(cron.spec.schedule, cron.annotations.get(names.CHECKSUM_URL)),
        names.CRON_TEMPLATE: _hash(disk, *rest, template.spec.pvc is None, cron.spec.service_account_name),
        names.CRON_DISK: disk,
    }


async def follow(context: Context, cron: DataImportCron) -> Annotations:
    """Drop what an edit has outdated. Returns the annotations to record afterwards, so that a crash repeats this."""
    current = hashes(cron)
    edited = {key for key, value in current.items() if cron.annotations.get(key, value) != value}
    annotations: Annotations = {**current, **dict.fromkeys(_POLL_STATE if edited else ())}
    if names.CRON_TEMPLATE in edited:
        await _outdate_imports(context, cron, other_disk=names.CRON_DISK in edited)
        if cron.spec.schedule:  # What the old source answered must not pin an import from the new one.
            annotations |= dict.fromkeys(_POLL_RESULT)
    return annotations


async def _outdate_imports(context: Context, cron: DataImportCron, *, other_disk: bool) -> None:
    """Delete the unfinished imports, and mark those that do not say yet which disk they hold."""
    for import_ in garbage_collection.imports_of(context.cache, cron.key):
        if import_.volume and not import_.usable and owns(cron.name, import_.disk):
            deletion = Deletion(import_.disk, "it was unfinished, and the cron's template has changed")
            await garbage_collection.delete(context, deletion, cron)
        elif other_disk:
            mark = {names.CRON_DISK: cron.annotations[names.CRON_DISK]}
            for each in import_.parts:
                if names.CRON_DISK not in each.annotations and owns(cron.name, (each,)):
                    await context.client.patch(each, metadata_patch(each, annotations=mark))


class Retention:
    """Remembers which crons keep their imports, for one that is deleted before its imports' labels follow an edit."""

    def __init__(self) -> None:
        self._keeping: set[Key] = set()

    def observe(self, _: Cache, cron: DataImportCron) -> Iterable[Key]:
        """For a watch, which shows the newer state last. It wakes nothing."""
        if cron.spec.retention_policy == "None":
            self._keeping.discard(cron.key)
        else:
            self._keeping.add(cron.key)
        return ()

    async def honour(self, context: Context, deleted: Key) -> None:
        """Take the clean-up label off a deleted cron's objects if its last policy was to keep them."""
        if deleted not in self._keeping:
            return
        parts = (each for it in garbage_collection.imports_of(context.cache, deleted) for each in it.parts)
        for each in (*parts, *garbage_collection.labelled_data_sources(context.cache, deleted)):
            if each.labels.get(names.CRON_LABEL) == deleted.name:
                await context.client.patch(each, metadata_patch(each, labels={names.CRON_CLEANUP_LABEL: None}))
        if not context.cache.get(DataImportCron, deleted):
            self._keeping.discard(deleted)
