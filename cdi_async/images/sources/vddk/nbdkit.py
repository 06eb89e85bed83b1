"""Runs nbdkit with its VDDK plugin, and reads its log."""

import io
import logging
import os
import re
import signal
import subprocess
import tempfile
from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
from anyio.abc import Process

from cdi_async.errors import printable
from cdi_async.images.chunks import KIB
from cdi_async.images.errors import VddkError
from cdi_async.images.sources.vddk.nbd import NbdError
from cdi_async.tasks import background

logger = logging.getLogger(__name__)

_START_SECONDS = 60
_STOP_SECONDS = 10  # For VDDK to tell vSphere that it has let go of the disk.
# Only the verbose log names VDDK's version and the host. The lines for each read are left out.
_OPTIONS = "--foreground --readonly --exit-with-parent --verbose -D nbdkit.backend.datapath=0 -D vddk.datapath=0"
_VERSION = re.compile(r"VMware VixDiskLib \(([\w.-]{1,40})\)")
_HOST = re.compile(r"Opened '.*@([\w.:\[\]-]{1,253}):\d+'")


class Log:
    """What nbdkit has said."""

    def __init__(self) -> None:
        self.version = self.host = ""
        self._first_error = ""
        self._last_errors: deque[str] = deque(maxlen=2)

    def add(self, line: str, password: str) -> None:
        if version := _VERSION.search(line):
            self.version = version[1]
        if host := _HOST.search(line):
            self.host = host[1]
        line = printable((line.replace(password, "***") if password else line)[:KIB])
        if " debug: " in line or "error: " not in line:
            logger.debug(line)
            return
        logger.warning(line)
        error = line.partition("error: ")[2].strip(" .")[:300]
        self._first_error = self._first_error or error
        if error != self._first_error and error not in self._last_errors:
            self._last_errors.append(error)

    def failure(self, otherwise: str) -> VddkError:
        cause = "; ".join((self._first_error, *self._last_errors)) if self._first_error else otherwise
        if "cannot open plugin" in cause:
            return VddkError("This image's nbdkit has no VDDK plugin. VDDK exists only for amd64: use such a node.")
        return VddkError(
            f"VDDK cannot read the disk ({cause}). Check that the VDDK version suits vSphere's, that port 902 of the "
            "ESXi host can be reached, and that the machine is off or a snapshot is named."
        )


async def _follow(process: Process, log: Log, password: str, ended: anyio.Event) -> None:
    assert process.stdout
    rest = b""
    with anyio.CancelScope(shield=True):  # nbdkit would block on a full pipe while it stops.
        async for chunk in process.stdout:
            *lines, rest = (rest + chunk).split(b"\n")
            for line in lines:
                log.add(line.decode(errors="replace"), password)
    ended.set()


async def _start(arguments: list[str], password: str, directory: Path) -> Process:
    with io.FileIO(os.memfd_create("password"), "w+") as secret:
        secret.write(password.encode())
        secret.seek(0)
        try:
            return await anyio.open_process(
                ["nbdkit", *arguments, f"password=-{secret.fileno()}"],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.STDOUT,
                pass_fds=[secret.fileno()],
                env={"PATH": os.environ.get("PATH", os.defpath), "HOME": str(directory)},
                start_new_session=True,
            )
        except FileNotFoundError:
            raise VddkError("A vddk source needs nbdkit, which is not on PATH. Install it.") from None


async def _stop(process: Process, ended: anyio.Event) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        if not ended.is_set():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, number)
        with anyio.move_on_after(_STOP_SECONDS, shield=True):
            await ended.wait()
    with anyio.CancelScope(shield=True):
        await process.aclose()


@asynccontextmanager
async def serving(settings: Mapping[str, str], password: str, log: Log) -> AsyncIterator[Path]:
    """The socket of an nbdkit that has the plugin's `settings`. An NbdError in the block is explained by its log."""
    with tempfile.TemporaryDirectory(prefix="nbdkit-") as name:
        socket, pidfile, ended = Path(name, "socket"), Path(name, "pid"), anyio.Event()
        arguments = [*_OPTIONS.split(), "--unix", str(socket), "--pidfile", str(pidfile), "--filter=retry", "vddk"]
        arguments += [f"{key}={value}" for key, value in settings.items() if value]
        process = await _start(arguments, password, Path(name))
        try:
            async with background() as tasks:
                tasks.start_soon(_follow, process, log, password, ended)
                try:
                    with anyio.move_on_after(_START_SECONDS):
                        while not (pidfile.exists() or ended.is_set()):  # noqa: ASYNC110
                            await anyio.sleep(0.01)
                    if not pidfile.exists():
                        raise NbdError("nbdkit did not start")
                    yield socket
                finally:
                    await _stop(process, ended)
        except NbdError as error:
            raise log.failure(str(error)) from error
