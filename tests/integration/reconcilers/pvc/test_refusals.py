"""What the cluster's admission rules and quotas let an import have."""

import pytest

from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.runtime import ApiError, Kind
from tests.support.kube import condition
from tests.support.volumes import size
from tests.support.waiting import eventually

_ADMISSION = "admissionregistration.k8s.io/v1"
POLICY = Kind(_ADMISSION, "ValidatingAdmissionPolicy", "validatingadmissionpolicies", namespaced=False)
BINDING = Kind(_ADMISSION, "ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings", namespaced=False)
POD = "importer-disk"


async def forbid(volumes, name):
    """Have admission deny any object of this name in the test's namespace."""
    kube, own = volumes.kube, volumes.kube.namespace
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["*"]}
    check = {"expression": f"object.metadata.name != '{name}'", "message": "house rules"}
    policy = {"matchConstraints": {"resourceRules": [rule]}, "validations": [check]}
    here = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": own}}}
    await volumes.cluster_wide.create(POLICY, own, spec=policy)
    await volumes.cluster_wide.create(
        BINDING, own, spec={"policyName": own, "validationActions": ["Deny"], "matchResources": here}
    )

    async def in_effect():
        try:
            probe = {"metadata": {"name": name}}
            await kube.client.request("POST", f"/api/v1/namespaces/{own}/configmaps", probe, query={"dryRun": "All"})
        except ApiError as error:
            return "house rules" in str(error)
        return False

    await eventually(in_effect)


@pytest.mark.parametrize(
    ("denied", "type_", "reason"),
    [("disk", "Bound", "ErrCreatingPVC"), ("disk-scratch", "Running", "ErrStartingPod")],
)
async def test_what_admission_denies_is_named_and_made_once_it_is_allowed(volumes, denied, type_, reason):
    kube = volumes.kube
    await forbid(volumes, denied)
    async with volumes.running():
        await volumes.data_volume("disk", annotations={names.REQUIRES_SCRATCH: "true"})
        volume = await volumes.says("disk", type_, reason, "house rules")
        assert denied in condition(volume, type_)["message"]
        await kube.patch(BINDING, kube.namespace, {"spec": {"validationActions": ["Audit"]}})
        await kube.until(Pod, POD)
        await kube.until(DataVolume, "disk", lambda it: "house rules" not in str(it["status"]))


async def test_a_large_device_and_the_scratch_for_its_download_fit_a_tight_quota(volumes):
    kube = volumes.kube
    await volumes.quota({"requests.storage": "25Gi"}, {"requests.storage": "0"})
    async with volumes.running():
        await volumes.data_volume("disk", pvc={"accessModes": ["ReadWriteOnce"], "volumeMode": "Block", **size("20Gi")})
        await kube.bind("disk")
        pod = await kube.until(Pod, POD)
        await volumes.kubelet.finish(POD, {"result": "needsScratch", "scratchBytes": 3 << 30})
        await volumes.kubelet.replaced(pod)
        await kube.bind("disk-scratch")
        await volumes.kubelet.finish(POD)
        await volumes.phase("disk", "Succeeded")
        await kube.gone(Claim, "disk-scratch")
