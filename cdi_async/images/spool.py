"""The spool: temporary disk space for images that cannot be converted as they arrive."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec

from cdi_async.images.chunks import Chunk
from cdi_async.images.errors import OutOfSpaceError, SpoolFullError, writing
from cdi_async.images.targets.system import free_bytes
from cdi_async.images.targets.writer import Writer


class Spool(msgspec.Struct, frozen=True):
    """A directory that is touched only if an image needs it. Its files have no names, so a kill leaves none behind."""

    directory: Path
    limit_bytes: int | None = None  # None: its free space.
    # An estimate for an image of unknown length. If that would not fit, it is refused at its start, not midway.
    expected_bytes: int = 0


class SpoolFile:
    """A sparse file that is appended to."""

    def __init__(self, spool: Spool, writer: Writer, wanted_bytes: int | None) -> None:
        self.fd = writer.fd
        self.size = 0
        self._name = f"the spool in {spool.directory}"
        self._writer = writer
        free = free_bytes(spool.directory)
        self.room = free if spool.limit_bytes is None else min(free, spool.limit_bytes)
        self.full = SpoolFullError(spool.directory, self.room, wanted_bytes)
        self._filled_early = SpoolFullError(spool.directory, None, wanted_bytes)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with writing(self._name):
                yield
        except OutOfSpaceError as error:
            raise self._filled_early from error

    def append(self, data: Chunk) -> None:
        if self._writer.written + len(data) > self.room:
            raise self.full
        with self._writing():
            self._writer.write_sparse(self.size, data)
        self.size += len(data)

    def flush(self) -> None:
        """Make all that was appended readable."""
        with self._writing():
            self._writer.wait()
            os.ftruncate(self.fd, self.size)

    def read(self, offset: int, size: int) -> bytes:
        with self._writing():
            self._writer.wait()
            return os.pread(self.fd, size, offset).ljust(size, b"\0")  # The file may end in a hole.


@contextmanager
def open_spool(spool: Spool, wanted_bytes: int | None) -> Iterator[SpoolFile]:
    """Open a temporary file in the spool. `wanted_bytes` is the size that SpoolFullError will ask for."""
    with writing(f"the spool in {spool.directory}"):
        file = tempfile.TemporaryFile(dir=spool.directory)  # noqa: SIM115
    with file, closing(Writer(file.fileno(), keep_cache=True)) as writer:
        yield SpoolFile(spool, writer, wanted_bytes)
