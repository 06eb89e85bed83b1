"""The jobs that controllers give to worker pods, and the paths and ports that both sides agree on.

The controller puts a job, as JSON, in the environment variable `CDI_JOB`. The worker logs `Progress` lines and ends
with an `Outcome` as its termination message. A running worker outlives an upgrade, so fields are only ever added.
Workers import this module, so it must not import `api` or `runtime`.
"""

from datetime import datetime

import msgspec

JOB_VARIABLE = "CDI_JOB"
TERMINATION_LOG = "/dev/termination-log"
UPLOAD_PORT = 8443
CLONE_PATH = "/v1beta1/clone"
PROXY_CLIENT_NAME = "client.upload-server.cdi.kubevirt.io"
DATA_DIRECTORY = "/data"
DISK_FILE = "disk.img"
BLOCK_DEVICE = "/dev/cdi-block-volume"
SCRATCH_DIRECTORY = "/scratch"
TLS_DIRECTORY = "/etc/tls"
VDDK_DIRECTORY = "/vddk"  # The importer's view of what a VDDK image's entrypoint has copied to /opt.
VDDK_ARGUMENTS_DIRECTORY = "/vddk-args"

# Shared by an importer and the container that serves an image which the kubelet pulled.
SHARED_DIRECTORY = "/shared"
NODE_PULL_ADDRESS = "127.0.0.1:8100"


class Message(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    pass


class Volume(Message, frozen=True, kw_only=True):
    """The claim that a worker fills or reads."""

    path: str = DATA_DIRECTORY  # The mount point, or the device.
    block: bool = False
    archive: bool = False  # The content is files, not a disk.
    requested_bytes: int = 0
    overhead: float = 0.0  # The share of a filesystem that the disk must leave free.
    preallocate: bool = False
    format: str = ""  # "raw" takes any bytes as they are. Empty or "auto": the content tells.
    member: str = ""  # Which disk to take from an archive that holds several.


class Scratch(Message, frozen=True, kw_only=True):
    """Where a worker spools what it cannot convert as it arrives."""

    path: str = SCRATCH_DIRECTORY
    # The size limit of an emptyDir, past which a worker asks for a scratch claim. None: this is that claim.
    limit_bytes: int | None = None


class UploadJob(Message, frozen=True, kw_only=True):
    volume: Volume
    scratch: Scratch = Scratch()
    tls_directory: str = TLS_DIRECTORY  # Holds tls.crt, tls.key and ca.crt, the authorities of clients.
    client_name: str = PROXY_CLIENT_NAME  # The only common name that may send.
    host: str = ""  # Empty: all interfaces.
    port: int = UPLOAD_PORT
    deadline: datetime | None = None
    clone: bool = False  # Receive a clone's stream instead of an image.


class SendJob(Message, frozen=True, kw_only=True):
    """Send a volume's content to the server of a clone's target."""

    volume: Volume
    host: str
    server_name: str  # What the server's certificate must say.
    port: int = UPLOAD_PORT
    tls_directory: str = TLS_DIRECTORY  # Holds tls.crt, tls.key and ca.crt, the authorities of servers.
    disk_only: bool = False  # The target is a device, so other files have nowhere to go.


class MeasureJob(Message, frozen=True, kw_only=True):
    volume: Volume


class Origin(Message, frozen=True, kw_only=True):
    """Where an image comes from. Secrets and ConfigMaps are mounted; these are their directories."""

    # http, s3, gcs, registry, imageio, vddk, none for a blank disk, or node for an image that the kubelet has pulled.
    kind: str
    url: str = ""
    checksum: str = ""
    pin: str = ""  # Import only this version, which a poll found.
    headers: tuple[str, ...] = ()
    architecture: str = ""
    insecure: bool = False
    insecure_registries: tuple[str, ...] = ()
    secret_directory: str = ""
    header_directories: tuple[str, ...] = ()
    authority_directories: tuple[str, ...] = ()
    disk: str = ""  # oVirt's disk ID, or vSphere's backing file.
    machine_uuid: str = ""
    thumbprint: str = ""
    connections: int = 0  # The most that a download uses. 0: the default.


class Checkpoint(Message, frozen=True, kw_only=True):
    """One stage of a multi-stage import: the whole disk at `current`, or what changed since `previous`."""

    current: str
    previous: str = ""


class ImportJob(Message, frozen=True, kw_only=True):
    origin: Origin
    volume: Volume
    scratch: Scratch = Scratch()
    checkpoint: Checkpoint | None = None


class PollJob(Message, frozen=True, kw_only=True):
    origin: Origin
    checksum_url: str = ""
