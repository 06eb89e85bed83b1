"""CDI: the installation itself, as the operator sees it."""

from typing import Annotated

from cdi_async.api import names
from cdi_async.api.cdiconfig import CDIConfigSpec
from cdi_async.api.conditions import Condition
from cdi_async.runtime.crd.schema import Int32, Required, Schema, one_of
from cdi_async.runtime.objects import Json, Kind, Model, Resource

Duration = Annotated[str, Schema(maxLength=64)]


class CertLifetime(Model, frozen=True, kw_only=True):
    duration: Duration = ""
    """How long a certificate is valid, like 48h or 1h30m."""
    renew_before: Duration = ""
    """How long before its end it is renewed."""


class CertConfig(Model, frozen=True, kw_only=True):
    ca: CertLifetime = CertLifetime()
    """Certificate authorities. Default: 48h, renewed after 24h."""
    server: CertLifetime = CertLifetime()
    """Server certificates. Default: 24h, renewed after 12h."""
    client: CertLifetime = CertLifetime()
    """Client certificates. Default: 24h, renewed after 12h."""
    token_key_generation: Annotated[Int32, Schema(minimum=0)] | None = None
    """Raise it to replace the key that signs tokens. The tokens that exist stay good. Default: 0."""


class Placement(Model, frozen=True, kw_only=True):
    node_selector: dict[str, str] = {}
    """Labels that a node must have."""
    affinity: Json = {}
    """Affinity, as in a pod's spec."""
    tolerations: tuple[Json, ...] = ()
    """Tolerations, as in a pod's spec."""


class Infra(Placement, frozen=True, kw_only=True):
    deployment_replicas: Int32 | None = None
    """Replicas of the controller. Default: 1."""
    api_server_replicas: Int32 | None = None
    """Replicas of the API server. Default: 1."""
    upload_proxy_replicas: Int32 | None = None
    """Replicas of the upload proxy. Default: 1."""
    topology_spread_constraints: tuple[Json, ...] = ()
    """Constraints, as in a pod's spec. One without a labelSelector spreads each component's own replicas."""


class ComponentPatch(Model, frozen=True, kw_only=True):
    resource_type: str
    """The kind to patch, such as Deployment, or `*`."""
    resource_name: str
    """The name of the object to patch, or `*`."""
    type: str
    """`json`, `merge` or `strategic`."""
    patch: str
    """The patch, as JSON."""


class ComponentFlags(Model, frozen=True, kw_only=True):
    api: dict[str, str] = {}
    """Flags of the API server."""
    controller: dict[str, str] = {}
    """Flags of the controller."""
    upload_proxy: dict[str, str] = {}
    """Flags of the upload proxy."""


class CustomizeComponents(Model, frozen=True, kw_only=True):
    patches: tuple[ComponentPatch, ...] = ()
    """Patches to the Deployments, Services, webhook configurations and APIService."""
    flags: ComponentFlags = ComponentFlags()
    """Command-line flags that replace a component's arguments."""


class CDISpec(Model, frozen=True, kw_only=True):
    image_pull_policy: Annotated[str, one_of("Always", "IfNotPresent", "Never")] = ""
    """The pull policy of the components and the worker pods."""
    uninstall_strategy: Annotated[str, one_of("RemoveWorkloads", "BlockUninstallIfWorkloadsExist")] = ""
    """What deleting this resource does to DataVolumes: delete them and their disks, or refuse while any exist.
    Unset: they stay."""
    infra: Infra = Infra()
    """Where the components run, and how many of each."""
    workload: Placement = Placement()
    """Where worker pods run."""
    customize_components: CustomizeComponents = CustomizeComponents()
    """Changes to the objects that the operator makes."""
    clone_strategy_override: Annotated[str, one_of("copy", "snapshot", "csi-clone")] = ""
    """The strategy for all clones, whatever the StorageProfiles say."""
    config: CDIConfigSpec | None = None
    """The cluster-wide settings, which are copied to the CDIConfig."""
    cert_config: CertConfig = CertConfig()
    """The lifetimes of the certificates that the operator keeps, and the rotation of its signing key."""
    priority_class: str = ""
    """The priority class of the components. Default: kubevirt-cluster-critical, if it exists."""


class CDIStatus(Model, frozen=True, kw_only=True):
    phase: str = ""
    """Deploying, Deployed, Upgrading, Deleting, Deleted or Error."""
    conditions: tuple[Condition, ...] = ()
    """Available, Progressing and Degraded."""
    operator_version: str = ""
    """The version of the running operator."""
    target_version: str = ""
    """The desired version of the resource, which is being rolled out."""
    observed_version: str = ""
    """The version that was last rolled out in full."""
    observed_generation: int = 0
    """The generation of this resource that was last rolled out in full."""


class CDI(Resource, frozen=True, kw_only=True):
    """An installation of the Containerized Data Importer. The operator deploys the components for it."""

    kind = Kind(names.API_VERSION, "CDI", "cdis", namespaced=False)

    spec: Required[CDISpec] = CDISpec()
    """How to install and configure it."""
    status: CDIStatus = CDIStatus()
    """CDIStatus defines the status of the installation: how far it has come."""
