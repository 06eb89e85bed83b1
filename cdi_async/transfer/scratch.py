"""The scratch claim, made only for a worker that has asked for one."""

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.storage import Claim
from cdi_async.protocol import sizes
from cdi_async.runtime import Cache, Json, Key
from cdi_async.storage import object_names
from cdi_async.storage.config import Config
from cdi_async.storage.requests import count, is_true
from cdi_async.transfer import blockers
from cdi_async.transfer.context import WorkerContext
from cdi_async.transfer.pod import owned_metadata

CREATING = Reason("CreatingScratchSpace", "Creating scratch space")
_SLACK = 32 * sizes.MIB  # A small filesystem loses more than the usual share to its own records.


def manifest(claim: Claim, role: str, config: Config) -> Json:
    storage_class = config.status.scratch_space_storage_class or claim.spec.storage_class_name
    if wanted := count(claim.annotations.get(names.SCRATCH_SIZE)):
        room = wanted + _SLACK
    else:
        overhead = config.overhead(claim.spec.storage_class_name, block=claim.spec.block)
        room = max(sizes.MIB, sizes.usable(claim.spec.requested_bytes, overhead))
    size = sizes.round_up(sizes.required(room, config.overhead(storage_class)))
    metadata = owned_metadata(object_names.scratch_claim(claim.name), claim, role)
    metadata["labels"]["velero.io/exclude-from-backup"] = "true"
    spec = {
        "accessModes": ["ReadWriteOnce"],
        "volumeMode": "Filesystem",
        "storageClassName": storage_class,
        "resources": {"requests": {"storage": str(size)}},
    }
    return {"metadata": metadata, "spec": spec}


def owned(cache: Cache, claim: Claim) -> Claim | None:
    scratch = cache.get(Claim, Key(claim.namespace, object_names.scratch_claim(claim.name)))
    return scratch if scratch and claim.controls(scratch) else None


def name_if_needed(claim: Claim) -> str | None:
    return object_names.scratch_claim(claim.name) if is_true(claim.annotations.get(names.REQUIRES_SCRATCH)) else None


async def ensure(context: WorkerContext, claim: Claim, role: str) -> None:
    """Create the scratch claim if one is needed, in place of one that is too small. Raises `BlockedError`."""
    if not (name := name_if_needed(claim)):
        return
    body = manifest(claim, role, context.config)
    scratch = await blockers.own_or_absent(context.client, Claim, name, claim)
    if not scratch:
        await blockers.create(context.client, Claim, body)
    elif scratch.terminating or scratch.spec.requested_bytes < int(body["spec"]["resources"]["requests"]["storage"]):
        if not scratch.terminating:
            await context.client.delete(scratch)
        raise blockers.BlockedError(Reason(CREATING.name, f"Waiting for the earlier scratch PVC {name} to go."))
