"""Learns the length of a source's disk file from a pod that mounts it read-only."""

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.core import Pod
from cdi_async.api.storage import Claim
from cdi_async.clone import temporary_objects
from cdi_async.clone.context import SCHEDULED, TEMPORARY_OBJECTS, Clone, UnderwayError
from cdi_async.clone.source_pod import reader_plan, volume_of
from cdi_async.protocol import jobs
from cdi_async.protocol.outcomes import Result
from cdi_async.runtime import Key
from cdi_async.storage.requests import count
from cdi_async.transfer.event_lookup import age

_RETRY_SECONDS = 30


async def disk_bytes(clone: Clone, source: Claim) -> int:
    """0 if it has no disk file. Clones that ask at the same time share one pod, which is the first one's."""
    context, volume, uid = clone.context, clone.volume, source.metadata.uid
    measured, _, size = volume.annotations.get(names.CLONE_DISK_SIZE, "").partition(" ")
    key = Key(source.namespace, f"size-detection-{uid}")
    if measured == uid:
        # Even a finished pod would keep the source from being deleted.
        if (done := context.cache.get(Pod, key)) and done.labels.get(names.OWNER_UID_LABEL) == volume.metadata.uid:
            await TEMPORARY_OBJECTS.remove(context, done)
        return count(size)
    job = jobs.MeasureJob(volume=volume_of(source))
    plan = reader_plan(source, "measure", job, clone.storage.config)
    body = temporary_objects.pod(
        key, plan, volume, clone.storage.config, clone.settings, volume.spec.priority_class_name
    )
    pod = await clone.ensure(Pod, body)
    observed = await clone.report(pod)
    if observed.outcome and observed.outcome.result is Result.COMPLETE:
        await clone.note({names.CLONE_DISK_SIZE: f"{uid} {observed.outcome.disk_bytes}"})
        return observed.outcome.disk_bytes
    if pod.finished and age(pod, context.now()) > _RETRY_SECONDS:
        await TEMPORARY_OBJECTS.remove(context, pod)
    what = f"Pod {key} is measuring the source's disk"
    reason = (
        Reason(observed.reason.name, f"{what}. {observed.reason.message}")
        if observed.trouble
        else Reason("SizeDetectionInProgress", what)
    )
    raise UnderwayError(reason, phase=SCHEDULED, routine=not observed.trouble, poll=True)
