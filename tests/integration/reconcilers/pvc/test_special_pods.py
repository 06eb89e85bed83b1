"""The importers of the VDDK and of image streams, whose pods need more than the others."""

from cdi_async.api import names
from cdi_async.api.core import ConfigMap, Pod
from cdi_async.protocol import jobs
from tests.support.kube import condition
from tests.support.volumes import job_of, uid

VDDK = {"url": "https://vcenter.example.com", "uuid": "u", "backingFile": "f", "thumbprint": "t", "secretRef": "s"}
STREAM = {"registry": {"imageStream": "fedora:41", "pullMethod": "node"}}
RESOLVE_NAMES = "alpha.image.policy.openshift.io/resolve-names"


def mounts(container):
    return {each["name"]: each["mountPath"] for each in container["volumeMounts"]}


async def test_a_vddk_import_waits_for_its_image_and_follows_a_corrected_one(volumes):
    kube, home = volumes.kube, volumes.home
    await kube.create(ConfigMap, "tuning", data={"vddk-node-selector": "zone: a"})
    async with volumes.running():
        await volumes.data_volume("disk", {"vddk": VDDK}, annotations={names.VDDK_EXTRA_ARGUMENTS: "tuning"})
        await kube.bind("disk")
        waiting = await volumes.says("disk", "Bound", "AwaitingVDDK", "waiting for v2v-vmware configmap or")
        assert condition(waiting, "Bound")["status"] == "False"
        await home.create(ConfigMap, "v2v-vmware", data={"vddk-init-image": "registry.example.com/wrong\n"})
        await volumes.says("disk", "Running", "ErrStartingPod", "vddk-node-selector in ConfigMap")
        await kube.patch(ConfigMap, "tuning", {"data": {"vddk-node-selector": '{"zone": "a"}'}})
        wrong = await volumes.kubelet.released("importer-disk")
        await home.patch(ConfigMap, "v2v-vmware", {"data": {"vddk-init-image": "registry.example.com/vddk"}})
        await volumes.kubelet.crash("importer-disk", "The image has no VDDK library.")
        pod = await volumes.kubelet.replaced(wrong)
    (init,), (importer,) = pod["spec"]["initContainers"], pod["spec"]["containers"]
    assert (init["image"], init.get("command")) == ("registry.example.com/vddk", None)
    assert mounts(init) == {"vddk-vol-mount": "/opt"}
    assert mounts(importer)["vddk-vol-mount"] == jobs.VDDK_DIRECTORY != "/opt"
    assert mounts(importer)["vddk-extra-args"] == jobs.VDDK_ARGUMENTS_DIRECTORY
    assert pod["spec"]["nodeSelector"] == {"kubernetes.io/arch": "amd64", "zone": "a"}
    assert job_of(pod)["origin"].items() >= {"kind": "vddk", "disk": "f", "machineUuid": "u", "thumbprint": "t"}.items()


async def test_an_image_streams_pod_is_left_to_openshift_to_resolve_and_then_controlled(volumes):
    kube = volumes.kube
    async with volumes.running():
        await volumes.data_volume("disk", STREAM)
        claim = await kube.bind("disk")
        pod = await volumes.kubelet.released("importer-disk")
    assert (pod["spec"]["containers"][1]["image"], pod["metadata"]["annotations"][RESOLVE_NAMES]) == ("fedora:41", "*")
    (owner,) = pod["metadata"]["ownerReferences"]
    assert (owner["uid"], owner["controller"]) == (uid(claim), True)

    # As if the controller had died just after it created the pod.
    await kube.patch(Pod, "importer-disk", {"metadata": {"ownerReferences": [owner | {"controller": False}]}})
    async with volumes.running():
        await volumes.kubelet.finish("importer-disk")
        await volumes.phase("disk", "Succeeded")
        await kube.gone(Pod, "importer-disk")
