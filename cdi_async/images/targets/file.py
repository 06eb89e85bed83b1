"""A raw disk in a sparse file, written under a temporary name and renamed when it is whole."""

import errno
import fcntl
import hashlib
import os
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

from cdi_async.images.chunks import MIB
from cdi_async.images.errors import TargetError, TargetExistsError, writing
from cdi_async.images.targets.direct import DirectWriter
from cdi_async.images.targets.disk import Disk
from cdi_async.images.targets.spec import FileTarget
from cdi_async.images.targets.system import free_bytes, sync_directory
from cdi_async.images.targets.writer import Writer

_RESERVING_STEP = 256 * MIB  # Between checks for cancellation.


class _File(Disk):
    def __init__(self, target: FileTarget, path: Path, writer: Writer, stopped: threading.Event) -> None:
        super().__init__(target, writer, free_bytes(path.parent), stopped)
        self._path = path
        self._may_replace = target.existing != "refuse"

    def prepare_external_write(self, size: int) -> int:
        with writing(self._target.path):
            os.ftruncate(self.fd, size)
        return 0

    def _write(self, offset: int, view: memoryview) -> None:
        self._writer.write_sparse(offset, view)

    def _finish(self, size: int) -> int:
        self._writer.wait()
        os.ftruncate(self.fd, size)
        if self.preallocate:
            for offset in range(0, size, _RESERVING_STEP):
                self._check()
                # Where the file system cannot reserve blocks, the C library writes to each one.
                os.posix_fallocate(self.fd, offset, min(_RESERVING_STEP, size - offset))
                self._writer.sync()
        self._writer.sync()
        self._check()
        self._publish(_partial_path(self._path))
        sync_directory(self._path.parent)
        return size

    def _publish(self, partial: Path) -> None:
        if not self._may_replace:
            try:
                os.link(partial, self._path)  # Unlike a rename, it fails if the name was taken meanwhile.
            except OSError:  # Or the file system has no links.
                _refuse_existing(self._path)
            else:
                partial.unlink()
                return
        partial.replace(self._path)


def _partial_path(path: Path) -> Path:
    name = os.fsencode(path.name)
    return path.with_name(f".{path.name if len(name) < 200 else hashlib.sha256(name).hexdigest()}.cdi-async-partial")


def _refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise TargetExistsError(f"{path} already exists.")


def open_locked(path: Path, flags: int) -> int:
    """Open and lock the file that has this name, unless a running import holds it."""
    fd = None
    try:
        fd = os.open(path, os.O_RDWR | os.O_NOFOLLOW | flags, 0o666)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
        if os.path.samestat(os.fstat(fd), path.lstat()):
            locked, fd = fd, None
            return locked
    except (BlockingIOError, FileExistsError):
        pass
    finally:
        if fd is not None:
            os.close(fd)
    raise TargetError(f"Another import is writing {path}. Wait for it to end.")


def open_file(target: FileTarget, stopped: threading.Event, cleanup: ExitStack) -> Disk:
    if target.existing == "refuse":
        _refuse_existing(target.path)
    path = Path(os.path.realpath(target.path))
    if path.exists() and not path.is_file():
        raise TargetExistsError(f"{target.path} is neither a regular file nor a block device. Name another target.")
    partial = _partial_path(path)
    with suppress(FileNotFoundError), open(open_locked(partial, 0), "rb"):
        partial.unlink()
    fd = open_locked(partial, os.O_CREAT | os.O_EXCL)
    cleanup.callback(os.close, fd)

    @cleanup.callback
    def remove_partial() -> None:
        with suppress(OSError):
            if os.path.samestat(os.fstat(fd), partial.lstat()):
                partial.unlink()

    if target.mode is not None or path.exists():
        with suppress(PermissionError):  # Some network file systems fix the mode at mount time.
            os.fchmod(fd, path.stat().st_mode & 0o777 if target.mode is None else target.mode)
    if target.existing == "discard":
        path.unlink(missing_ok=True)
    sync_directory(path.parent)  # Some file systems count a removed file's blocks as free only after this.
    writer = DirectWriter(fd)
    cleanup.callback(writer.close)
    return _File(target, path, writer, stopped)
