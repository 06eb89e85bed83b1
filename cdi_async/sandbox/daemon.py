"""A child process that cannot outlive this one."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cdi_async.sandbox.programs import SandboxError

# The guard waits on a pipe from us, which closes however we die, and then kills its own process group.
_GUARD = ("/bin/sh", "-c", "read -r _; kill -KILL 0")
# Go's garbage collector settings.
_INHERITED = ("GOGC", "GOMEMLIMIT")


class Daemon:
    """A child process in its guard's process group, so that Ctrl-C reaches only us and we stop it in order."""

    def __init__(self, command: Sequence[str | Path], log: Path, variables: Mapping[str, str] | None = None) -> None:
        self.name, self._log = Path(command[0]).name, log
        # Variables such as ETCD_DATA_DIR or HTTPS_PROXY are meant for the user's own servers.
        inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        environment = {"PATH": os.environ.get("PATH", os.defpath), **inherited, **(variables or {})}
        with log.open("ab") as output:
            common: dict[str, Any] = {"stdout": output, "stderr": output, "env": environment}
            self._guard = subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0, **common)
            try:
                self._process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, process_group=self._guard.pid, **common
                )
            except OSError as error:
                self._guard.communicate()
                raise SandboxError(
                    f"Cannot run {command[0]}: {error.strerror}. Replace it with a build for this machine."
                ) from error

    @property
    def pid(self) -> int:
        return self._process.pid

    def failure(self) -> str | None:
        """Its exit status and last log line, or None while it runs."""
        if self._process.poll() is None:
            return None
        last = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
        return f"{self.name} exited with {self._process.returncode}: {last[-300:]}"

    def kill(self) -> None:
        self._process.kill()
        self._guard.communicate()
        self._process.wait()
