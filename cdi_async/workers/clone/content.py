"""Reads a source volume as records. It opens nothing for writing, and follows no link."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cdi_async.errors import UserError
from cdi_async.images.chunks import CHUNK, KIB, MIB, data_runs
from cdi_async.images.targets.directory import NOT_CONTENT
from cdi_async.protocol.jobs import DISK_FILE, Volume
from cdi_async.protocol.outcomes import Outcome, Result
from cdi_async.workers.clone.wire import Data, Entry, Header, Record, Type

_SMALLEST_HOLE = 64 * KIB  # Shorter runs of zeros compress to nothing anyway.
_KEEP_ALIVE_BYTES = 16 * MIB


@contextmanager
def _reading(volume: Volume) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = ""
        if isinstance(error, PermissionError):
            remedy = (
                " Turn on device_ownership_from_security_context in the node's container runtime."
                if volume.block
                else " A clone never changes its source, so make that readable by user or group 107."
            )
        path = error.filename or volume.path
        raise UserError(f"Cannot read {path} of the source: {error.strerror}.{remedy}") from error


def _disk(volume: Volume) -> Path | None:
    if volume.block:
        return Path(volume.path)
    path = Path(volume.path, DISK_FILE)
    try:
        return path if stat.S_ISREG(path.lstat().st_mode) and not volume.archive else None
    except FileNotFoundError:
        return None


def _length(path: Path) -> int:
    with path.open("rb", buffering=0) as file:
        return file.seek(0, os.SEEK_END)


def measure_disk(volume: Volume) -> Outcome:
    with _reading(volume):
        size = _length(disk) if (disk := _disk(volume)) else 0
    return Outcome(result=Result.COMPLETE, message=f"The disk has {size} bytes", disk_bytes=size)


def records(volume: Volume, *, disk_only: bool = False) -> Iterator[Record]:
    with _reading(volume):
        disk, root = _disk(volume), Path(volume.path)
        if disk_only and not disk:
            raise UserError(f"The source has no {DISK_FILE} to put on a Block volume. Clone it to a Filesystem one.")
        size, alone = _length(disk) if disk else 0, volume.block or disk_only
        yield Header(size + (0 if alone else sum(entry.size for _, entry in _entries(root, disk))))
        for path, entry in () if alone else _entries(root, disk):
            yield entry
            if entry.type is Type.FILE:
                yield from _data(path, entry.size)
        if disk:
            yield Entry(type=Type.DISK, size=size)
            yield from _data(disk, size)


def _entries(root: Path, disk: Path | None) -> Iterator[tuple[Path, Entry]]:
    """Every entry under `root` except the disk, each directory before its contents."""
    first_names: dict[int, bytes] = {}
    waiting = [path for path in root.iterdir() if path.name not in NOT_CONTENT and path != disk]
    while waiting:
        path = waiting.pop()
        status, name = path.lstat(), os.fsencode(path.relative_to(root))
        mode = stat.S_IMODE(status.st_mode)
        match stat.S_IFMT(status.st_mode):
            case stat.S_IFDIR:
                waiting += path.iterdir()
                yield path, Entry(type=Type.DIRECTORY, name=name, mode=mode)
            case stat.S_IFREG if status.st_nlink > 1 and first_names.setdefault(status.st_ino, name) != name:
                yield path, Entry(type=Type.HARD_LINK, name=name, link=first_names[status.st_ino])
            case stat.S_IFREG:
                yield path, Entry(type=Type.FILE, name=name, mode=mode, size=status.st_size, mtime=status.st_mtime)
            case stat.S_IFLNK:
                yield path, Entry(type=Type.SYMLINK, name=name, link=os.readlink(os.fsencode(path)))
            case stat.S_IFIFO:
                yield path, Entry(type=Type.FIFO, name=name, mode=mode)
            case stat.S_IFBLK | stat.S_IFCHR:  # A socket is left out: it means nothing without its server.
                raise UserError(f"{path} of the source is a device, which a copy cannot make. Remove it.")


def _data(path: Path, size: int) -> Iterator[Data]:
    changed = UserError(f"{path} of the source changed while it was read. Stop whatever writes to it.")
    with path.open("rb", buffering=0) as file:
        fd, offset, last_sent = file.fileno(), 0, 0
        before = os.fstat(fd)
        while (offset := _next_data(fd, offset, size)) < size:
            if not (view := memoryview(os.pread(fd, min(CHUNK, size - offset), offset))):
                raise changed
            for start, end in data_runs(view, offset, _SMALLEST_HOLE):
                last_sent = offset + end
                yield Data(offset + start, view[start:end])
            offset += len(view)
            if offset - last_sent >= _KEEP_ALIVE_BYTES:
                last_sent = offset
                yield Data(offset, b"")
        if file.seek(0, os.SEEK_END) != size or os.fstat(fd).st_mtime_ns != before.st_mtime_ns:
            raise changed


def _next_data(fd: int, offset: int, size: int) -> int:
    try:
        return os.lseek(fd, offset, os.SEEK_DATA)
    except OSError as error:
        return size if error.errno == errno.ENXIO else offset  # A device knows nothing of holes.
