"""What is left to do for a clone once it has its claim."""

from cdi_async.api import names
from cdi_async.api.conditions import Why
from cdi_async.api.core import Pod
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim, VolumeSnapshot
from cdi_async.policy.clone_plan import Original
from cdi_async.policy.clone_source import CloneSource, copied_from, is_driver_clone, restored_claim, source_of
from cdi_async.protocol import sizes
from cdi_async.reconcilers.datavolume.clones import finding, provenance, snapshots
from cdi_async.reconcilers.datavolume.clones.steps import SOURCE_UID, TEMPORARIES, Clone
from cdi_async.reconcilers.datavolume.hold import HoldError
from cdi_async.runtime import ApiError, Key, metadata_patch
from cdi_async.storage.claim_state import waits_for_binding
from cdi_async.storage.requests import count, is_filled
from cdi_async.transfer.blockers import BlockedError, is_refusal, refusal
from cdi_async.transfer.pod import PodPlan, Program, claim_mount
from cdi_async.transfers import clone_sources, temporaries


def _copied_snapshot(volume: DataVolume, claim: Claim) -> CloneSource | None:
    source = source_of(volume)
    return source if source and source.snapshot and copied_from(claim) == restored_claim(volume, source.key) else None


def has_work(volume: DataVolume, claim: Claim) -> bool:
    """For a claim that the DataVolume controls. Without work, it needs no temporary object."""
    if is_filled(claim) or claim.terminating or volume.status.phase == "Succeeded":
        return False
    return is_driver_clone(claim) or bool(_copied_snapshot(volume, claim))


async def advance(clone: Clone, claim: Claim) -> tuple[Claim, Why | None]:
    """The claim as it is afterwards, and what is in the way."""
    try:
        if source := _copied_snapshot(clone.volume, claim):
            await _restore(clone, source, claim)
            return claim, None
        return await _finish(clone, claim) if claim.bound else (claim, await _bind(clone, claim))
    except (HoldError, BlockedError) as stop:
        return claim, stop.why


async def _restore(clone: Clone, source: CloneSource, claim: Claim) -> None:
    cache = clone.context.cache
    await clone.require(source)
    restored = cache.get(Claim, restored_claim(clone.volume, source.key))
    if restored and restored.spec.data_source and restored.spec.data_source.name != source.key.name:
        await TEMPORARIES.remove(clone.context, restored)  # The pin has changed since.
        return
    if restored and restored.bound:
        await clone_sources.require_provisioned(clone.context.client, restored)
        return
    if not (snapshot := cache.get(VolumeSnapshot, source.key)):
        raise BlockedError(clone_sources.missing(source))
    original = Original.of_snapshot(snapshot, await finding.ready_content(clone, snapshot))
    if not restored:
        await snapshots.restore_for_copy(clone, snapshot, original, claim.spec)


async def _bind(clone: Clone, claim: Claim) -> Why | None:
    if not claim.spec.volume_name and await provenance.cannot_be_filled(clone, claim):
        await clone.context.client.delete(claim, if_unchanged=True)  # It holds nothing, and the clone starts over.
        return None
    if leaving := provenance.source_is_leaving(clone, claim):
        return leaving
    storage_class = clone.storage.storage_class(claim.spec.storage_class_name)
    forced = storage_class and storage_class.waits_for_consumer and not waits_for_binding(claim, clone.storage.config)
    return await _mount(clone, claim) if forced else None


async def _finish(clone: Clone, claim: Claim) -> tuple[Claim, Why | None]:
    client, size = clone.context.client, count(claim.annotations[names.CLONE_SIZE])
    await clone_sources.require_provisioned(client, claim)
    if await provenance.may_hold_other_data(clone, claim):
        await client.delete(claim, if_unchanged=True)  # Nobody was told that it is filled, and the clone starts over.
        return claim, None
    vouched_for: dict[str, str | None] = {SOURCE_UID: None}  # What becomes of the source no longer matters.
    if claim.capacity_bytes >= size:
        done = vouched_for | {names.POD_PHASE: "Succeeded", names.CLONE_OF: "true"}
        return await client.patch(claim, metadata_patch(claim, annotations=done)), None
    if claim.spec.requested_bytes < size:
        larger = {"spec": {"resources": {"requests": {"storage": str(size)}}}}
        try:
            return await client.patch(claim, metadata_patch(claim, annotations=vouched_for) | larger), None
        except ApiError as error:
            if not is_refusal(error):
                raise
            return claim, refusal(f"Growing PVC {claim.name} to {sizes.readable(size)}", error, "ExpansionRefused")
    needs_node = any(each.type == "FileSystemResizePending" for each in claim.status.conditions)
    return claim, await _mount(clone, claim) if needs_node else None


async def _mount(clone: Clone, claim: Claim) -> Why | None:
    """Binding and the last step of growing both wait for a pod, so run one that does nothing."""
    role = names.CLONE_PREPARATION_ROLE
    plan = PodPlan(role=role, programs=(Program(name=role, command=("true",), mounts=(claim_mount(claim),)),))
    key = Key(claim.namespace, f"prep-{clone.volume.metadata.uid}")
    pod = await clone.ensure(Pod, temporaries.pod(key, plan, clone.volume, clone.storage.config, clone.settings))
    if pod.finished:
        await TEMPORARIES.remove(clone.context, pod)
        return None
    seen = await clone.report(pod)
    return seen.why if seen.trouble else None
