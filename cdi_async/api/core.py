"""Kubernetes' core kinds, with only the fields that we read. Those about storage are in `storage`."""

from msgspec import field

from cdi_async.api.common import ObjectReference
from cdi_async.api.conditions import Condition
from cdi_async.runtime.objects import Kind, Model, Resource


class ClaimVolume(Model, frozen=True, kw_only=True):
    claim_name: str = ""
    read_only: bool = False


class SecretVolume(Model, frozen=True, kw_only=True):
    secret_name: str = ""


class PodVolume(Model, frozen=True, kw_only=True):
    name: str = ""
    secret: SecretVolume | None = None
    persistent_volume_claim: ClaimVolume | None = None


class VolumeUse(Model, frozen=True, kw_only=True):
    """A container's mount of a volume, or its use as a device."""

    name: str = ""
    read_only: bool = False


class Container(Model, frozen=True, kw_only=True):
    name: str = ""
    image: str = ""
    volume_mounts: tuple[VolumeUse, ...] = ()
    volume_devices: tuple[VolumeUse, ...] = ()


class SchedulingGate(Model, frozen=True, kw_only=True):
    name: str = ""


class PodSpec(Model, frozen=True, kw_only=True):
    node_name: str = ""
    scheduling_gates: tuple[SchedulingGate, ...] = ()
    containers: tuple[Container, ...] = ()
    volumes: tuple[PodVolume, ...] = ()


class Waiting(Model, frozen=True, kw_only=True):
    reason: str = ""
    message: str = ""


class Running(Model, frozen=True, kw_only=True):
    """Its presence is all that is read."""


class Terminated(Model, frozen=True, kw_only=True):
    exit_code: int = 0
    reason: str = ""
    message: str = ""
    started_at: str | None = None
    finished_at: str | None = None


class ContainerState(Model, frozen=True, kw_only=True):
    waiting: Waiting | None = None
    running: Running | None = None
    terminated: Terminated | None = None


class ContainerStatus(Model, frozen=True, kw_only=True):
    name: str = ""
    ready: bool = False
    restart_count: int = 0
    image: str = ""
    image_id: str = field(default="", name="imageID")
    state: ContainerState = ContainerState()
    last_state: ContainerState = ContainerState()


class PodStatus(Model, frozen=True, kw_only=True):
    phase: str = ""
    reason: str = ""
    message: str = ""
    pod_ip: str = field(default="", name="podIP")
    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()


class Pod(Resource, frozen=True, kw_only=True):
    kind = Kind("v1", "Pod", "pods")

    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")


class Service(Resource, frozen=True, kw_only=True):
    kind = Kind("v1", "Service", "services")


class Secret(Resource, frozen=True, kw_only=True):
    kind = Kind("v1", "Secret", "secrets")

    type: str = ""
    data: dict[str, bytes] = {}  # Already decoded from base64.

    def __repr__(self) -> str:
        return f"Secret({self.key})"


class ConfigMap(Resource, frozen=True, kw_only=True):
    kind = Kind("v1", "ConfigMap", "configmaps")

    data: dict[str, str] = {}
    binary_data: dict[str, bytes] = {}


class Namespace(Resource, frozen=True, kw_only=True):
    kind = Kind("v1", "Namespace", "namespaces", namespaced=False)


class Event(Resource, frozen=True, kw_only=True):
    kind = Kind("v1", "Event", "events")

    involved_object: ObjectReference = ObjectReference()
    type: str = ""
    reason: str = ""
    message: str = ""
    last_timestamp: str | None = None
    event_time: str | None = None
    reporting_component: str = ""

    @property
    def time(self) -> str:
        """When it last happened, by whichever field its author filled."""
        return self.last_timestamp or self.event_time or self.metadata.creation_timestamp
