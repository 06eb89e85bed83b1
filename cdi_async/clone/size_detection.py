"""Learns the length of a source's disk file from a pod that mounts it read-only."""

from typing import Any

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.core import Pod
from cdi_async.api.storage import Claim
from cdi_async.clone.context import Clone
from cdi_async.clone.source_pod import reader_plan, volume_of
from cdi_async.clone.temporary_objects import retains_pods
from cdi_async.protocol import jobs
from cdi_async.runtime import Key
from cdi_async.storage.requests import count
from cdi_async.transfer.blockers import BlockedError
from cdi_async.transfer.one_shot import delete_once

_RETRY_SECONDS = 30


async def disk_bytes(clone: Clone[Any], source: Claim) -> int:
    """The length of the source's disk file, or 0 if it has none. Concurrent clones share the first one's pod."""
    context, owner, uid = clone.context, clone.owner, source.metadata.uid
    measured, _, size = owner.annotations.get(names.CLONE_DISK_SIZE, "").partition(" ")
    retained = retains_pods(owner, source.namespace)
    # A retained pod is not shared, or its answer would be taken long after the disk has grown.
    key = Key(source.namespace, f"size-detection-{uid}" + (f"-{owner.metadata.uid[:8]}" if retained else ""))
    if measured == uid:
        # Even a finished pod would keep the source from being deleted.
        done = None if retained else context.cache.get(Pod, key)
        if done and done.labels.get(names.OWNER_UID_LABEL) == owner.metadata.uid:
            await delete_once(context, done)
        return count(size)
    plan = reader_plan(source, "measure", jobs.MeasureJob(volume=volume_of(source)), context.config)
    observed = (await clone.run_pod(key, plan, retry_after=_RETRY_SECONDS)).observed
    if observed.outcome and observed.complete:
        await clone.annotate({names.CLONE_DISK_SIZE: f"{uid} {observed.outcome.disk_bytes}"})
        return observed.outcome.disk_bytes
    what = f"Pod {key} is measuring the source's disk"
    if observed.trouble:
        raise BlockedError(Reason(observed.reason.name, f"{what}. {observed.reason.message}"), in_progress=True)
    raise BlockedError(Reason("SizeDetectionInProgress", what), routine=True, in_progress=True)
