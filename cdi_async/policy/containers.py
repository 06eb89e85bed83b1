"""What a worker pod's containers run and mount."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cdi_async.protocol import jobs
from cdi_async.runtime import Json


class Mount(NamedTuple):
    name: str
    path: str
    source: Json  # As in a pod's `volumes`, less the name.
    read_only: bool = False
    device: bool = False


@dataclass(frozen=True, kw_only=True)
class Program:
    """One container. Without an `image` it is ours."""

    name: str
    command: Sequence[str]
    job: jobs.Message | None = None
    mounts: Sequence[Mount] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    image: str = ""
    extra: Json = field(default_factory=dict)  # More fields of the container.
