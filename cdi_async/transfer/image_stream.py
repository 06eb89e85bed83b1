"""Has OpenShift resolve the name of an image stream in a worker pod.

Its admission plugin leaves a pod alone that has a controller. So the claim at first only owns the pod, and takes
control once the pod exists.
"""

from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.storage import Claim
from cdi_async.runtime import Client, Json
from cdi_async.storage.requests import is_true

_RESOLVE_NAMES = "alpha.image.policy.openshift.io/resolve-names"


def resolvable(manifest: Json, claim: Claim) -> Json:
    """The pod's manifest, changed if the claim imports from an image stream."""
    if not is_true(claim.annotations.get(names.REGISTRY_IMAGE_STREAM)):
        return manifest
    metadata = manifest["metadata"]
    changed = {
        "annotations": metadata["annotations"] | {_RESOLVE_NAMES: "*"},
        "ownerReferences": [claim.as_owner() | {"controller": False}],
    }
    return manifest | {"metadata": metadata | changed}


async def take_control(client: Client, pod: Pod, claim: Claim) -> Pod:
    """Make the claim the controller of a pod that was created as `resolvable`. Any other is returned as it is."""
    owners = [each.uid for each in pod.metadata.owner_references]
    if pod.controller or owners != [claim.metadata.uid] or _RESOLVE_NAMES not in pod.annotations:
        return pod
    return await client.patch(pod, {"metadata": {"ownerReferences": [claim.as_owner()]}})
