"""CDIConfig: the settings that were asked for, and those in effect."""

from typing import Annotated

from msgspec import field

from cdi_async.api import names
from cdi_async.api.common import Empty, LocalReference, Resources
from cdi_async.runtime.crd.schema import Int32, Required, Schema, one_of
from cdi_async.runtime.objects import Json, Kind, Model, Resource

Percent = Annotated[str, Schema(pattern=r"^(0(\.[0-9]{1,3})?|1)$")]


class FilesystemOverhead(Model, frozen=True, kw_only=True):
    global_: Percent = field(default="", name="global")
    """The share for classes that are not listed, from "0" to "1". Default: "0.06"."""
    storage_class: dict[str, Percent] = {}
    """The share for each StorageClass, by name."""


class ImportProxy(Model, frozen=True, kw_only=True):
    http_proxy: str | None = field(default=None, name="HTTPProxy")
    """The proxy for http:// sources."""
    https_proxy: str | None = field(default=None, name="HTTPSProxy")
    """The proxy for https:// sources."""
    no_proxy: str | None = None
    """Hosts, domain suffixes and CIDRs that are reached directly, separated by commas."""
    trusted_ca_proxy: str | None = field(default=None, name="trustedCAProxy")
    """A ConfigMap in the install namespace with certificate authorities that every import trusts."""
    secret_ref: str = ""
    """A Secret in the install namespace with the keys username and password, for both proxies."""


class ImportProxyStatus(ImportProxy, frozen=True, kw_only=True):
    secret_version: str = ""
    """The resourceVersion of that Secret. When it changes, failing workers are replaced."""


class PodResources(Resources, frozen=True, kw_only=True):
    claims: tuple[Json, ...] = ()
    """Accepted and ignored."""


class CustomTlsProfile(Model, frozen=True, kw_only=True):
    ciphers: tuple[str, ...]
    """The ciphers allowed up to TLS 1.2, by their OpenSSL names."""
    min_tls_version: Annotated[str, one_of("VersionTLS10", "VersionTLS11", "VersionTLS12", "VersionTLS13")] = field(
        name="minTLSVersion"
    )
    """The oldest version of TLS that is accepted."""


class TlsSecurityProfile(Model, frozen=True, kw_only=True):
    type: Annotated[str, one_of("Old", "Intermediate", "Modern", "Custom")] = ""
    """Which profile applies. Default: Intermediate."""
    old: Empty | None = None
    """TLS 1.0 and up, as far as the system's OpenSSL allows."""
    intermediate: Empty | None = None
    """TLS 1.2 and up, with forward secrecy and authenticated encryption."""
    modern: Empty | None = None
    """TLS 1.3 only."""
    custom: CustomTlsProfile | None = None
    """The settings for the type Custom."""


class CDIConfigSpec(Model, frozen=True, kw_only=True):
    upload_proxy_url_override: str | None = field(default=None, name="uploadProxyURLOverride")
    """The address at which clients reach the upload proxy, in place of the one found in an Ingress or Route."""
    import_proxy: ImportProxy | None = None
    """The proxy and the authorities that imports use."""
    scratch_space_storage_class: str = ""
    """The StorageClass of scratch PVCs. Default: that of the target."""
    pod_resource_requirements: PodResources | None = None
    """CPU and memory of worker pods."""
    feature_gates: tuple[str, ...] = ()
    """Optional behaviour, such as HonorWaitForFirstConsumer and DataVolumeClaimAdoption."""
    filesystem_overhead: FilesystemOverhead | None = None
    """The share of a Filesystem volume that the disk leaves to the filesystem."""
    preallocation: bool | None = None
    """Allocate all of a disk's space at once, unless its DataVolume says otherwise."""
    insecure_registries: tuple[str, ...] = ()
    """Registries, as host or host:port, that may be reached without verified TLS."""
    data_volume_ttl_seconds: Int32 | None = field(default=None, name="dataVolumeTTLSeconds")
    """Accepted and ignored: finished DataVolumes are never collected."""
    tls_security_profile: TlsSecurityProfile | None = None
    """The TLS versions and ciphers that the API server and the upload proxy accept."""
    image_pull_secrets: tuple[LocalReference, ...] = ()
    """Secrets for pulling the images of our own pods."""
    log_verbosity: Int32 | None = None
    """How much the components log."""
    webhook_pvc_rendering: str = ""
    """`Disabled` stops PVCs labelled applyStorageProfile from being completed. Default: `Enabled`."""


class CDIConfigStatus(Model, frozen=True, kw_only=True):
    upload_proxy_url: str | None = field(default=None, name="uploadProxyURL")
    """The calculated upload proxy URL, at which clients reach it."""
    upload_proxy_ca: str | None = field(default=None, name="uploadProxyCA")
    """The PEM certificates with which to verify that address."""
    import_proxy: ImportProxyStatus | None = None
    """The proxy and the authorities that imports use."""
    scratch_space_storage_class: str = ""
    """The StorageClass of scratch PVCs. Unset: that of the target."""
    default_pod_resource_requirements: PodResources | None = None
    """CPU and memory of worker pods."""
    filesystem_overhead: FilesystemOverhead | None = None
    """The share of a Filesystem volume that the disk leaves to the filesystem, for every class."""
    preallocation: bool = False
    """Whether disks are preallocated by default."""
    image_pull_secrets: tuple[LocalReference, ...] = ()
    """Secrets for pulling the images of our own pods."""
    observed_generation: int = 0
    """The generation of this object that the status describes."""


class CDIConfig(Resource, frozen=True, kw_only=True):
    """The cluster-wide settings. Only the object named `config` counts."""

    kind = Kind(names.API_VERSION, "CDIConfig", "cdiconfigs", namespaced=False)

    spec: Required[CDIConfigSpec] = CDIConfigSpec()
    """What was asked for. Where a CDI resource exists, edit its `spec.config`, which replaces this."""
    status: CDIConfigStatus = CDIConfigStatus()
    """CDIConfigStatus provides the most recently observed status of the CDI settings in effect."""
