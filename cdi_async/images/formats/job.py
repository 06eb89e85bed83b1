"""The input, output and callbacks that a format's converter is given."""

from collections.abc import Callable

import msgspec

from cdi_async.images.chunks import Reader
from cdi_async.images.spool import Spool
from cdi_async.images.targets.disk import Disk
from cdi_async.images.threads import ThreadPool


class Job(msgspec.Struct, frozen=True, kw_only=True):
    reader: Reader
    disk: Disk
    spool: Spool
    threads: ThreadPool
    # Call once, when only conversion remains. It reads and checks the rest of the source.
    received: Callable[[], None]
    # Reads the rest of the source and checks it, for a converter that must trust the bytes before it goes on.
    verify: Callable[[], None]
    converting: Callable[[float], None]  # Reports the fraction of a spooled image that is converted.
    read_at: Callable[[int, int], bytes | None] | None = None  # (offset, size); None without range support.
    local_fd: int | None = None  # The same bytes as `reader`, as a regular file.
