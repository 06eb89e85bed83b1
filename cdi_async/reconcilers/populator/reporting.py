"""Shows the state of a populator's work on its target."""

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.storage import Claim
from cdi_async.clone import snapshots
from cdi_async.reconcilers.populator import manifests
from cdi_async.runtime import Requeue
from cdi_async.storage import claim_state
from cdi_async.storage.claim_state import Annotations
from cdi_async.storage.requests import Request, populator_request
from cdi_async.transfer import blockers
from cdi_async.transfer.blockers import BlockedError
from cdi_async.transfer.claim_updates import update_claim, warn
from cdi_async.transfer.context import WorkerContext
from cdi_async.transfer.event_lookup import look_again
from cdi_async.transfer.pod_status import is_trouble

_CLONE_PHASES = {snapshots.SNAPSHOT_PHASE: "Snapshot", snapshots.RESTORE_PHASE: "SnapshotClone"}


async def annotate(
    context: WorkerContext, target: Claim, annotations: Annotations, labels: dict[str, str] | None = None
) -> Claim:
    """Annotate the target, with a Warning for trouble that is new."""
    written = await update_claim(context.client, target, annotations, labels)
    reason = claim_state.running_reason(written)
    if reason != claim_state.running_reason(target) and is_trouble(reason):
        context.events.warning(written, *reason)
    failure = written.annotations.get(names.UPLOAD_LAST_FAILURE)
    if failure and failure != target.annotations.get(names.UPLOAD_LAST_FAILURE):
        warn(context, written, Reason("UploadInterrupted", failure))
    return written


async def record_blocker(context: WorkerContext, target: Claim, blocked: BlockedError) -> Requeue | None:
    """Say why the target has no prime."""
    reason = blocked.reason
    if blocked.refused and reason.name == blockers.QUOTA:
        advice = f'A populator needs room for a second PVC; a DataVolume with {names.USE_POPULATOR}: "false" does not.'
        reason = reason._replace(message=f"{reason.message} {advice}")
    # What is routine shows in the clone's phase, and is no reason for a Warning.
    shown = Reason() if blocked.routine else reason
    phase = _CLONE_PHASES.get(blocked.phase or "", "Pending")
    await annotate(context, target, manifests.without_prime(target, shown, phase))
    # No watch of this controller reports on a clone's source.
    watched = blocked.watched and not (reason.name and populator_request(target) is Request.CLONE)
    return None if watched else look_again(target, context.now())
