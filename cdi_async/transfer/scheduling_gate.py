"""The scheduling gate behind which every pod that writes a claim is created.

A leader that froze may send its create long after another has filled the claim, and a worker begins by emptying the
volume. Behind the gate that pod cannot start, even with no controller running. Lifting the gate is guarded by the pod's
resourceVersion, and no other worker starts on the claim while that pod exists, so a late patch is harmless too.
"""

from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.storage import Claim
from cdi_async.runtime import Client, ConflictError, Json
from cdi_async.storage.requests import requests
from cdi_async.transfer.lifecycle import needs_no_worker
from cdi_async.transfer.superseded import is_superseded


def gated(manifest: Json) -> Json:
    return manifest | {"spec": manifest["spec"] | {"schedulingGates": [{"name": names.SCHEDULING_GATE}]}}


def is_gated(pod: Pod) -> bool:
    return any(gate.name == names.SCHEDULING_GATE for gate in pod.spec.scheduling_gates)


async def lift(client: Client, pod: Pod, claim: Claim) -> None:
    """Let the pod start. Raises `ConflictError` unless the claim, read live, still asks for its work."""
    live = await client.get(Claim, claim.key)
    wanted = live and live.metadata.uid == claim.metadata.uid and requests(live) == requests(claim)
    if not (live and wanted) or needs_no_worker(live) or is_superseded(pod, live):
        raise ConflictError(409, "Conflict", f"The cached PersistentVolumeClaim {claim.key} is out of date.")
    others = [gate for gate in pod.spec.scheduling_gates if gate.name != names.SCHEDULING_GATE]
    await client.patch(pod, {"spec": {"schedulingGates": others or None}})
