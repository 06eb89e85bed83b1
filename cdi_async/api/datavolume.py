"""DataVolume: a PVC, and where its content comes from."""

from typing import Annotated

from msgspec import field

from cdi_async.api import names
from cdi_async.api.common import Empty, Reference
from cdi_async.api.conditions import Condition
from cdi_async.api.storage import ClaimSpec, FullClaimSpec
from cdi_async.runtime.crd.schema import Int32, Required, Schema, one_of
from cdi_async.runtime.objects import Kind, Model, Resource


class HttpSource(Model, frozen=True, kw_only=True):
    url: str
    """The image's http:// or https:// address."""
    secret_ref: str = ""
    """A Secret for basic authentication, with the user in `accessKeyId` and the password in `secretKey`."""
    cert_config_map: str = ""
    """A ConfigMap of PEM certificate authorities to trust besides the system's."""
    insecure_skip_verify: bool = False
    """Accept any certificate from the server."""
    extra_headers: tuple[str, ...] = ()
    """Request headers, each as `Name: value`."""
    secret_extra_headers: tuple[str, ...] = ()
    """Secrets whose values are request headers, each as `Name: value`. They are not sent to other origins."""
    checksum: Annotated[str, Schema(maxLength=256)] = ""
    """The digest of the file as downloaded, as `algorithm:hex` with md5, sha1, sha256 or sha512."""


class S3Source(Model, frozen=True, kw_only=True):
    url: str
    """The object's address, as http(s)://endpoint/bucket/key."""
    secret_ref: str = ""
    """A Secret with `accessKeyId` and `secretKey`. Without one the request is anonymous."""
    cert_config_map: str = ""
    """A ConfigMap of PEM certificate authorities to trust besides the system's."""


class GcsSource(Model, frozen=True, kw_only=True):
    url: str
    """The object's address, as gs://bucket/key or http(s)://endpoint/bucket/key."""
    secret_ref: str = ""
    """A Secret with a service account key in `credentials.json`. Without one the request is anonymous."""


class Platform(Model, frozen=True, kw_only=True):
    architecture: str = ""
    """Such as amd64 or arm64. Default: that of the node that runs the import."""


class RegistrySource(Model, frozen=True, kw_only=True):
    url: str = ""
    """The image, as docker://registry/repository:tag or @digest."""
    image_stream: str = ""
    """An OpenShift image stream in this namespace, as name or name:tag. It needs pullMethod `node`."""
    pull_method: str = ""
    """`pod` (the default): the worker downloads the image. `node`: the kubelet does, with the node's credentials."""
    secret_ref: str = ""
    """A pull Secret, or one with the user in `accessKeyId` and the password in `secretKey`."""
    cert_config_map: str = ""
    """A ConfigMap of PEM certificate authorities to trust besides the system's."""
    platform: Platform = Platform()
    """Which image of a multi-platform index to take."""


class ImageioSource(Model, frozen=True, kw_only=True):
    url: str
    """The address of the oVirt engine's API."""
    disk_id: str
    """The disk's identifier in oVirt."""
    secret_ref: str = ""
    """A Secret with the engine's credentials."""
    cert_config_map: str = ""
    """A ConfigMap with the engine's certificate authority."""
    insecure_skip_verify: bool = False
    """Accept any certificate from the engine."""


class VddkSource(Model, frozen=True, kw_only=True):
    url: str = ""
    """The address of vCenter or the ESXi host."""
    uuid: str = ""
    """The virtual machine that has the disk."""
    backing_file: str = ""
    """The disk's path in its datastore."""
    thumbprint: str = ""
    """The fingerprint of the host's certificate."""
    secret_ref: str = ""
    """A Secret with the host's credentials."""
    cert_config_map: str = ""
    """A ConfigMap with the host's certificate authority."""
    init_image_url: str = field(default="", name="initImageURL")
    """A container image that holds the VDDK library."""
    extra_args: str = ""
    """A ConfigMap with further settings for the library."""


class ImportSource(Model, frozen=True, kw_only=True):
    http: HttpSource | None = None
    """Download from a web server."""
    s3: S3Source | None = None
    """Download from an S3 object store."""
    gcs: GcsSource | None = None
    """Download from Google Cloud Storage."""
    registry: RegistrySource | None = None
    """Take the disk under /disk in a container image."""
    blank: Empty | None = None
    """Make an empty disk."""
    imageio: ImageioSource | None = None
    """Copy a disk from oVirt."""
    vddk: VddkSource | None = None
    """Copy a disk from VMware."""

    @property
    def member(self) -> str:
        """The name of the member that is set, or the empty string."""
        return next((name for name in self.__struct_fields__ if getattr(self, name) is not None), "")


class DataVolumeSource(ImportSource, frozen=True, kw_only=True):
    pvc: Reference | None = None
    """Clone a PersistentVolumeClaim."""
    snapshot: Reference | None = None
    """Clone a VolumeSnapshot."""
    upload: Empty | None = None
    """Wait for `virtctl image-upload` or `cdi-async upload` to send the content."""


class SourceRef(Model, frozen=True, kw_only=True):
    kind: str
    """Always DataSource."""
    name: str
    """The DataSource's name."""
    namespace: str = ""
    """The DataSource's namespace. Default: the DataVolume's."""


class Checkpoint(Model, frozen=True, kw_only=True):
    previous: str
    """The snapshot that the last stage copied."""
    current: str
    """The snapshot that this stage copies."""


class DataVolumeSpec(Model, frozen=True, kw_only=True):
    source: DataVolumeSource | None = None
    """Where the content comes from. Set exactly one member."""
    source_ref: SourceRef | None = None
    """Clone whatever a DataSource points at, in place of `source`."""
    pvc: FullClaimSpec | None = None
    """The PVC to make, exactly as given. Set this or `storage`."""
    storage: ClaimSpec | None = None
    """The PVC to make. Omitted modes come from the StorageProfile, and the size is that of the disk: filesystem
    overhead is added."""
    content_type: Annotated[str, one_of("kubevirt", "archive")] = ""
    """`kubevirt` (the default): a disk image, stored raw. `archive`: a tar file, unpacked into the volume."""
    preallocation: bool | None = None
    """Allocate all of the disk's space at once. Default: as the CDIConfig says."""
    priority_class_name: str = ""
    """The priority class of the worker pods."""
    service_account_name: str = ""
    """The service account of the worker pods."""
    checkpoints: tuple[Checkpoint, ...] = ()
    """The stages of a warm migration from imageio or vddk. Append one for each snapshot."""
    final_checkpoint: bool = False
    """The last entry of `checkpoints` ends the migration."""

    @property
    def claim(self) -> ClaimSpec:
        """Whichever of `pvc` and `storage` is set."""
        return self.pvc or self.storage or ClaimSpec()


class DataVolumeStatus(Model, frozen=True, kw_only=True):
    phase: str = ""
    """How far the volume has come. It is ready to use in Succeeded."""
    reason: str = ""
    """What the volume is waiting for, in one word. The condition with that reason has the details."""
    observed_generation: int = 0
    """The generation of the spec that this status is about."""
    progress: str = ""
    """The share of the transfer that is done, or N/A."""
    restart_count: Int32 = 0
    """RestartCount is the number of times the pod populating the DataVolume has been run again."""
    claim_name: str = ""
    """The PersistentVolumeClaim, once it exists."""
    conditions: tuple[Condition, ...] = ()
    """Bound, Running and Ready. They say why a volume is waiting."""


class DataVolume(Resource, frozen=True, kw_only=True):
    """A PersistentVolumeClaim that is filled by an import, an upload or a clone."""

    kind = Kind(names.API_VERSION, "DataVolume", "datavolumes")

    spec: Required[DataVolumeSpec] = DataVolumeSpec()
    """The PVC and its source. The size can be raised, and an import's source corrected until it has succeeded."""
    status: DataVolumeStatus = DataVolumeStatus()
    """DataVolumeStatus contains the current status of the DataVolume."""
