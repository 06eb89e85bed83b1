"""What the steps of a clone have in common."""

from dataclasses import dataclass

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.core import Pod
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim, VolumeSnapshot, VolumeSnapshotContent
from cdi_async.clone import authorization
from cdi_async.clone.request import CloneSource
from cdi_async.clone.temporary_objects import TemporaryObjects
from cdi_async.installation.settings import Settings
from cdi_async.reconcilers.datavolume.hold import HoldError
from cdi_async.runtime import Context, Json, metadata_patch
from cdi_async.runtime.objects import R
from cdi_async.storage.rendering import Storage
from cdi_async.transfer.blockers import BlockedError
from cdi_async.transfer.event_lookup import EventLookup
from cdi_async.transfer.pod_status import PodReport

SCHEDULED = "CloneScheduled"
SOURCE_UID = names.CLONE_SOURCE_LABEL  # As an annotation: the object that a driver is to make this one from.
TEMPORARY_OBJECTS = TemporaryObjects(DataVolume, Pod, Claim, VolumeSnapshot, VolumeSnapshotContent)


class UnderwayError(HoldError):
    """A hold during which the clone's temporary objects are needed. Any other removes them."""


def temporary_name(volume: DataVolume) -> str:
    """Of its snapshot, and of a mirror's two objects."""
    return f"tmp-snapshot-{volume.metadata.uid}"


def waiting(reason: Reason, *, poll: bool = False) -> HoldError:
    return HoldError(reason, phase=SCHEDULED, poll=poll)


def unfit(message: str, *, poll: bool = False) -> HoldError:
    return waiting(Reason("CloneValidationFailed", message), poll=poll)


@dataclass
class Clone:
    """One pass over a DataVolume that clones. `volume` follows the writes that are made through this."""

    context: Context
    volume: DataVolume
    storage: Storage
    settings: Settings
    news: EventLookup

    async def note(self, annotations: dict[str, str | None], labels: dict[str, str] | None = None) -> None:
        patch = metadata_patch(self.volume, annotations=annotations, labels=labels)
        self.volume = await self.context.client.patch(self.volume, patch)

    async def require(self, source: CloneSource) -> authorization.CloneToken | None:
        return await authorization.require(self.context.client, self.volume, source, self.settings.namespace)

    async def ensure(self, kind: type[R], body: Json, phase: str = SCHEDULED) -> R:
        """A temporary object, made if it is missing."""
        try:
            self.volume, made = await TEMPORARY_OBJECTS.ensure(self.context, kind, body, self.volume)
        except BlockedError as blocked:
            raise UnderwayError(blocked.reason, phase=phase, poll=True) from blocked
        return made

    async def report(self, pod: Pod) -> PodReport:
        return await self.news.report_on(pod, self.context.client, self.context.now())
