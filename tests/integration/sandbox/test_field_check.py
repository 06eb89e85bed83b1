import pytest

from cdi_async.api import storage
from cdi_async.runtime import Kind, Model, Resource


class Address(Model, frozen=True):
    ip: str = ""
    port: int = 0


class Status(Model, frozen=True):
    pod_ip: str = ""
    host_i_ps: tuple[Address, ...] = ()


class Pod(Resource, frozen=True, kw_only=True):
    kind = Kind("v1", "Pod", "pods")

    status: Status | None = None


async def test_a_field_that_would_read_nothing_is_named(kube_sandbox):
    with pytest.raises(AssertionError) as raised:
        await kube_sandbox.check_fields(Pod, storage.Claim)
    assert str(raised.value).splitlines() == [
        'Pod.status has no field podIp. Declare pod_ip with msgspec.field(name="podIP").',
        "Pod.status.hostIPs has no field port.",
    ]
