"""Runs importers as processes that can be killed in mid-write. They are forked, since a fresh start is slow."""

import asyncio
import json
import os
import signal
import sys
import tempfile
import traceback
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec

from cdi_async.protocol import jobs


@asynccontextmanager
async def forked_importers(vddk_directory):
    """Yields a function that runs a job and returns its exit status.

    With `dies_after`, the importer gets SIGKILL when it has written that many bytes, or else when it syncs.
    """
    pipe, path = asyncio.subprocess.PIPE, f"{vddk_directory}:{os.environ['PATH']}"
    command = (sys.executable, "-m", "tests.support.importers", vddk_directory)
    temporary = tempfile.TemporaryDirectory(dir="/tmp")  # For the sockets that killed importers leave.
    environment = {"PATH": path, "SSL_CERT_FILE": os.devnull, "SSL_CERT_DIR": os.devnull, "TMPDIR": temporary.name}
    parent = await asyncio.create_subprocess_exec(
        *command, stdin=pipe, stdout=pipe, env=environment, cwd=Path(__file__).parents[2]
    )

    async def run(job, dies_after=None):
        parent.stdin.write(msgspec.json.encode([job, dies_after]) + b"\n")
        return int(await parent.stdout.readline())

    try:
        yield run
    finally:
        parent.stdin.close()
        await parent.wait()
        temporary.cleanup()


def _die_after(budget):
    pwrite = os.pwrite

    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def write(fd, data, offset):
        nonlocal budget
        if len(data) > budget:
            die(pwrite(fd, data[: budget - budget % 4096], offset))
        budget -= len(data)
        return pwrite(fd, data, offset)

    os.pwrite, os.fsync = write, die


def _main():
    from cdi_async.images.sources.imageio import source  # noqa: F401
    from cdi_async.images.sources.vddk import source as _  # noqa: F401
    from cdi_async.workers import importer, migration  # noqa: F401

    jobs.VDDK_DIRECTORY = sys.argv[1]
    for line in sys.stdin:
        job, dies_after = json.loads(line)
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        os.dup2(2, 1)
        if dies_after is not None:
            _die_after(dies_after)
        try:
            outcome = asyncio.run(importer.fetch(msgspec.convert(job, jobs.ImportJob)))
            assert outcome.result == "complete", outcome
        except Exception:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)


if __name__ == "__main__":
    _main()
