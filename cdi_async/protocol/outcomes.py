"""What a worker reports: `Progress` lines in its log, and an `Outcome` as its termination message."""

from enum import StrEnum

from cdi_async.protocol.jobs import Message


class Version(Message, frozen=True, kw_only=True):
    """The source's version that a poll found, with what an import needs to pin it."""

    digest: str
    validator: str = ""
    checksum: str = ""


class Receipt(Message, frozen=True, kw_only=True):
    """What a worker put on a volume."""

    digest: str = ""  # `sha256:<hex>` of the file as it arrived, or of an image's manifest. Empty if there was no file.
    format: str = ""
    disk_bytes: int = 0


class Progress(Message, frozen=True, kw_only=True):
    """One line of a worker's log, at most once a second."""

    progress: float | None  # Per cent; None while the length is unknown.
    done_bytes: int = 0
    total_bytes: int | None = None
    bytes_per_second: int = 0
    waiting_reason: str = ""  # Set while the source makes the worker wait, as for a locked disk.
    waiting_message: str = ""


class Result(StrEnum):
    """How a worker ended. Only `RETRY` exits with an error, so that the kubelet runs the worker again."""

    COMPLETE = "complete"
    RETRY = "retry"
    FATAL = "fatal"
    NEEDS_SCRATCH = "needsScratch"
    DEADLINE = "deadline"


class Outcome(Message, frozen=True, kw_only=True):
    """A worker's termination message. The kubelet keeps 4,096 bytes of it."""

    result: Result
    message: str = ""
    reason: str = ""  # For the Running condition, where there is a better one than `Error`.
    preallocation_applied: bool = False
    deadline_passed: bool = False
    scratch_bytes: int | None = None  # With NEEDS_SCRATCH: the room wanted, where it is known.
    disk_bytes: int = 0  # From a `MeasureJob`; 0 if the volume has no disk.
    labels: dict[str, str] = {}  # From a registry image's environment.
    version: Version | None = None  # From a poller.
    receipt: Receipt | None = None  # With COMPLETE.
    transferred_bytes: int = 0  # What this run received from its source.
    vddk_version: str = ""
    vddk_host: str = ""
