"""Workers under LimitRanges, judged by the API server's own admission."""

import random

import pytest

from cdi_async.api import names, quantity
from cdi_async.api.core import Pod
from cdi_async.api.limitrange import LimitRange
from cdi_async.transfer import limit_range
from cdi_async.transfer.blockers import BlockedError
from tests.support.kube import unique
from tests.support.volumes import QUOTA

CONFIGURED = {"requests": {"cpu": "100m", "memory": "60M"}, "limits": {"cpu": "750m", "memory": "600M"}}
SWITCHED_OFF = {side: dict.fromkeys(("cpu", "memory"), "0") for side in CONFIGURED}
# For each resource, choices of min and max that leave room for two containers.
BOUNDS = {
    "cpu": (("1m", "110m", "150m"), ("333m", "500m", "2")),
    "memory": (("1Mi", "64Mi", "170M"), ("350M", "512Mi", "4Gi")),
    "ephemeral-storage": (("1Mi", "100Mi"), ("500Mi", "10Gi")),
}


def pod(namespace, resources=CONFIGURED, *, helpers=False):
    def container(name, program):
        return {"name": name, "image": "it", "command": [program], "resources": resources}

    spec = {"containers": [container("worker", "cdi-async")]}
    if helpers:
        spec = {
            "containers": [*spec["containers"], container("server", "sh")],
            "initContainers": [container("init", "cp")],
        }
    return {"metadata": {"name": unique("pod"), "namespace": namespace}, "spec": spec}


def some_limits(rng, type_):
    item = {"type": type_, "min": {}, "max": {}, "maxLimitRequestRatio": {}}
    for resource, (least, most) in BOUNDS.items():
        for field, choices in (("min", least), ("max", most), ("maxLimitRequestRatio", ("1", "1.1", "1.7"))):
            if rng.random() < 0.4:
                item[field][resource] = rng.choice(choices)
    return item


async def admitted(kube, body):
    created = await limit_range.create_pod(kube.client, body)
    return [each["resources"] for each in (await kube.get(Pod, created.name))["spec"]["containers"]]


async def test_a_pod_fits_any_ranges_that_leave_room(kube):
    rng = random.Random(0)
    for _ in range(16):
        tenant = await kube.elsewhere()
        for type_ in ("Container", "Pod"):
            await tenant.create(LimitRange, type_.lower(), spec={"limits": [some_limits(rng, type_)]})
        for resources in (CONFIGURED, SWITCHED_OFF, {}):
            worker, *_ = await admitted(tenant, pod(tenant.namespace, resources, helpers=rng.random() < 0.5))
            assert not 0 < quantity.to_bytes(worker.get("limits", {}).get("memory", 0)) < 160 << 20
        await kube.client.request("DELETE", Pod.kind.path(tenant.namespace))


async def test_only_what_must_change_does_and_a_helper_gives_way_first(kube):
    await kube.create(LimitRange, "small", spec={"limits": [{"type": "Pod", "max": {"memory": "512Mi"}}]})
    worker, helper = await admitted(kube, pod(kube.namespace, helpers=True))
    assert worker == {"requests": CONFIGURED["requests"], "limits": {"cpu": "750m", "memory": "480Mi"}}
    assert helper == {"requests": {"cpu": "100m", "memory": "32Mi"}, "limits": {"cpu": "750m", "memory": "32Mi"}}


@pytest.mark.parametrize(
    ("limits", "text"),
    [
        ({"type": "Pod", "max": {"memory": "170Mi"}}, "max.memory to 170Mi for each Pod, and a worker needs 192Mi"),
        ({"type": "Container", "max": {"cpu": "50m"}}, "max.cpu to 50m for each Container, and a worker needs 100m"),
        ({"type": "Pod", "min": {"example.com/gpu": "1"}}, "minimum example.com/gpu usage per Pod is 1"),
    ],
)
async def test_a_range_without_room_is_named_with_its_setting(kube, limits, text):
    await kube.create(LimitRange, "tight", spec={"limits": [limits]})
    with pytest.raises(BlockedError, match=f"in namespace {kube.namespace}") as raised:
        await admitted(kube, pod(kube.namespace, helpers=True))
    assert text in str(raised.value)
    assert "whoever administers" in str(raised.value)


async def test_an_import_starts_within_a_range_and_a_quota_names_its_namespace(volumes):
    kube = volumes.kube
    await kube.create(LimitRange, "small", spec={"limits": [{"type": "Container", "max": {"memory": "256Mi"}}]})
    await volumes.quota({"pods": "0"}, {"pods": "0"})
    async with volumes.running():
        await volumes.data_volume("disk", annotations={names.BIND_IMMEDIATELY: ""})
        await kube.bind("disk")
        await volumes.says("disk", "Running", "ErrExceededQuota", f"ResourceQuota in namespace {kube.namespace}")
        await kube.delete(QUOTA, "quota")
        importer = await volumes.kubelet.released("importer-disk")
    assert importer["spec"]["containers"][0]["resources"]["limits"] == {"cpu": "750m", "memory": "256Mi"}
