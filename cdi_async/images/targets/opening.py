"""Opens whichever kind of disk a target names."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from cdi_async.images.errors import writing
from cdi_async.images.targets.device import open_device
from cdi_async.images.targets.disk import Disk
from cdi_async.images.targets.file import open_file
from cdi_async.images.targets.spec import DiskTarget, FileTarget


@contextmanager
def open_disk(target: DiskTarget, stopped: threading.Event | None = None) -> Iterator[Disk]:
    """Open a target for `write` and `finish`. Leaving the block unfinished removes the file or wipes the device.

    Every call blocks, so use a thread. Once `stopped` is set, they raise StoppedError.
    """
    stopped = stopped or threading.Event()
    with ExitStack() as cleanup:
        with writing(target.path):
            if isinstance(target, FileTarget):
                disk = open_file(target, stopped, cleanup)
            else:
                disk = open_device(target, stopped, cleanup)
        yield disk
