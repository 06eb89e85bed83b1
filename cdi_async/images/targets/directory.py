"""Writes a tree of files in a hidden directory, and moves it into place when it is whole."""

import fcntl
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from cdi_async.images.chunks import Chunk
from cdi_async.images.errors import InvalidImageError, TargetError, TargetExistsError, TooLargeError, writing
from cdi_async.images.targets.spec import DirectoryTarget
from cdi_async.images.targets.system import free_bytes, sync_file_system
from cdi_async.images.targets.writer import FLUSH_BYTES, PAGE, Writer

_STAGING = ".cdi-async-partial"
NOT_CONTENT = frozenset({"lost+found", ".snapshot"})  # Made by the file system, or by the NFS server.
_MODE_BITS = 0o1777  # No set-user-ID or set-group-ID: owners are not kept, so they would grant ours.
_MAX_DEPTH = 256
_REMEMBERED_PARENTS = 1000
_MAX_LOCKED_NAME_BYTES = 16 << 20
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL  # It follows no link.
_NAME_CLASHES = (FileExistsError, NotADirectoryError, IsADirectoryError)


def _remove(path: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    with suppress(PermissionError):
        path.chmod(0o700)
    for child in path.iterdir():
        _remove(child)
    path.rmdir()


def _has_link(path: Path, root: Path) -> bool:
    return any(os.path.islink(each) for each in (path, *path.parents)[: len(path.parts) - len(root.parts)])


def _leads_outside(name: str) -> InvalidImageError:
    return InvalidImageError(f"The archive entry {name[:200]!r} leads outside the target. Remove it from the archive.")


def _split(name: str) -> tuple[str, str]:
    """An entry's directory and its own name, which is empty for the archive's root. A leading slash is dropped."""
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if "\0" in name or ".." in parts:
        raise _leads_outside(name)
    return "/".join(parts[:-1]), "".join(parts[-1:])


class Tree:
    """A directory that an archive's entries are added to. It refuses those that would write outside it."""

    def __init__(self, root: Path, fd: int, max_size: int | None) -> None:
        free = free_bytes(root)
        self.room = free if max_size is None else min(free, max_size)
        self.size = 0
        self.finished = False
        self._root, self._fd = root, fd
        self._staging = root / _STAGING
        self._unflushed = 0
        self._parents: dict[str, str] = {}  # Where directories of the archive lie, until a link changes.
        self._locked: dict[str, int] = {}  # Directories whose modes would shut us out, so they are set last.
        self._locked_bytes = 0

    def _resolve(self, name: str) -> Path:
        directory, own_name = _split(name)
        with suppress(RecursionError):  # A long chain of links.
            parent = os.path.realpath(self._staging / directory)
            if parent.count("/") > _MAX_DEPTH:
                raise InvalidImageError(f"The archive nests directories more than {_MAX_DEPTH} deep. Flatten it.")
            # After a loop of links, realpath leaves the rest of a path unresolved.
            if Path(parent).is_relative_to(self._staging) and not _has_link(Path(parent), self._staging):
                return Path(parent, own_name)
        raise _leads_outside(name)

    def _path(self, name: str) -> str:
        """The path for an entry, after making its directory."""
        parent, own_name = _split(name)
        self._count(PAGE)
        if parent not in self._parents:
            if len(self._parents) == _REMEMBERED_PARENTS:
                self._parents.clear()
            resolved = self._resolve(name).parent if own_name else self._staging
            resolved.mkdir(parents=True, exist_ok=True)
            self._parents[parent] = str(resolved)
        return f"{self._parents[parent]}/{own_name}"

    def _place(self, name: str, *, directory: bool = False) -> str:
        """The path for an entry, after removing an earlier entry of that name."""
        try:
            path = self._path(name)
            with suppress(FileNotFoundError):
                mode = os.lstat(path).st_mode
                if stat.S_ISLNK(mode):
                    self._parents.clear()
                if not (directory and stat.S_ISDIR(mode)):
                    os.unlink(path)
        except _NAME_CLASHES as error:
            raise InvalidImageError(f"The archive uses a name in {name[:200]!r} for a file and a directory.") from error
        return path

    def _create(self, name: str) -> int:
        try:
            return os.open(self._path(name), _NEW_FILE, 0o600)
        except _NAME_CLASHES:
            return os.open(self._place(name), _NEW_FILE, 0o600)

    def _count(self, written: int) -> None:
        self._unflushed += written
        if self._unflushed >= FLUSH_BYTES:
            self._unflushed = 0
            sync_file_system(self._fd)

    def add_file(self, name: str, mode: int, mtime: float, size: int, pieces: Iterable[tuple[int, Chunk]]) -> None:
        self.size += size
        if self.size > self.room:
            raise TooLargeError(self.size, self.room, exact=False)
        with writing(self._root):
            writer = Writer(self._create(name))
            try:
                write = writer.write_sparse if size > PAGE else writer.write
                for offset, data in pieces:
                    write(offset, data)
                writer.wait()
                if writer.written < size:
                    os.ftruncate(writer.fd, size)
                os.fchmod(writer.fd, mode & _MODE_BITS)
                with suppress(OverflowError, ValueError):
                    os.utime(writer.fd, (mtime, mtime))
            finally:
                writer.close()
                os.close(writer.fd)
            self._count(writer.written)

    def add_directory(self, name: str, mode: int) -> None:
        with writing(self._root):
            path = Path(self._place(name, directory=True))
            if path == self._staging:
                return
            path.mkdir(exist_ok=True)
            # An inherited set-group-ID bit is how a volume's group reaches the files below.
            mode = mode & _MODE_BITS | path.stat().st_mode & stat.S_ISGID
            path.chmod(mode | stat.S_IRWXU)
        if mode & stat.S_IRWXU != stat.S_IRWXU:
            self._locked[str(path.relative_to(self._staging))] = mode
            self._locked_bytes += len(str(path)) + 100
            if self._locked_bytes > _MAX_LOCKED_NAME_BYTES:
                raise InvalidImageError("The archive has too many read-only directories. Make them writable.")

    def add_symlink(self, name: str, destination: str) -> None:
        if "\0" in destination or not destination:
            raise InvalidImageError(f"The archive's link {name[:200]!r} points to no valid name.")
        with writing(self._root):
            os.symlink(destination, self._place(name))

    def add_hard_link(self, name: str, original: str) -> None:
        with writing(self._root):
            source = self._resolve(original)
            if not (source.is_symlink() or source.is_file()):
                raise InvalidImageError(f"The archive links {name[:200]!r} to a file that it does not hold.")
            if source != self._resolve(name):
                os.link(source, self._place(name), follow_symlinks=False)

    def add_fifo(self, name: str, mode: int) -> None:
        with writing(self._root):
            os.mkfifo(path := self._place(name))
            os.chmod(path, mode & _MODE_BITS)

    def finish(self) -> int:
        """Move the files into place and sync them. Returns their size."""
        with writing(self._root):
            sync_file_system(self._fd)
            for entry in self._staging.iterdir():
                if entry.name != _STAGING and not (entry.name in NOT_CONTENT and (self._root / entry.name).exists()):
                    _remove(self._root / entry.name)
                    entry.rename(self._root / entry.name)
            for name in sorted(self._locked, reverse=True):
                if name.partition("/")[0] not in {*NOT_CONTENT, _STAGING}:
                    (self._root / name).chmod(self._locked[name])
            _remove(self._staging)
            sync_file_system(self._fd)
        self.finished = True
        return self.size


def _open(target: DirectoryTarget, cleanup: ExitStack) -> Tree:
    root = Path(os.path.realpath(target.path))
    created = not root.exists()
    if not created and not root.is_dir():
        raise TargetExistsError(f"{target.path} is not a directory, so an archive cannot be unpacked into it.")
    root.mkdir(exist_ok=True)
    fd = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    cleanup.callback(os.close, fd)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise TargetError(f"Another import is writing {target.path}. Wait for it to end.") from error
    except OSError:
        pass  # NFS cannot lock a directory.
    old = [entry for entry in root.iterdir() if entry.name not in {*NOT_CONTENT, _STAGING}]
    if old and target.existing == "refuse":
        raise TargetExistsError(f"{target.path} is not empty.")
    for entry in [root / _STAGING, *(old if target.existing == "discard" else ())]:
        _remove(entry)
    (root / _STAGING).mkdir()
    sync_file_system(fd)
    tree = Tree(root, fd, target.max_size)

    @cleanup.callback
    def remove_unless_finished() -> None:
        if not tree.finished:
            with suppress(OSError):
                _remove(root / _STAGING)
                if created:
                    root.rmdir()

    return tree


@contextmanager
def open_tree(target: DirectoryTarget) -> Iterator[Tree]:
    """Open a directory for entries and `finish`. Leaving the block unfinished removes them."""
    with ExitStack() as cleanup:
        with writing(target.path):
            tree = _open(target, cleanup)
        yield tree
