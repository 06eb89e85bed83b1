"""An importer against the imageio client and against nbdcopy, on a disk that is half empty.

    python -m benchmarks.migration [--size 8Gi] [--runs 3] [--directory DIR]

The real imageio daemon serves the disk with TLS, and the real nbdkit serves it from a file in place of VMware's
library. Our time is a whole worker's, with its login to a scripted engine or vSphere; the tools only copy. A time is
the best of the runs, and ends when the disk is synced. A ratio under 1 means that cdi-async is faster.
The start is the same run on a disk of 1 MiB, and is part of the time.
"""

import argparse
import asyncio
import os
import re
import sys
import tempfile
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from pathlib import Path

import msgspec

from benchmarks.images import MIB, make_disk, measure
from cdi_async.api import quantity
from cdi_async.protocol.jobs import JOB_VARIABLE, ImportJob, Volume
from tests.support import migrations, ovirt, vsphere
from tests.support.chains import Snapshot
from tests.support.image_server import self_signed

# The peak is read by the worker itself: the one that wait4 reports starts from this program's.
WORKER = """
import atexit, os, pathlib
from cdi_async.cli import main
from cdi_async.protocol import jobs
jobs.VDDK_DIRECTORY = os.path.abspath("vddk")
atexit.register(lambda: pathlib.Path("status").write_text(pathlib.Path("/proc/self/status").read_text()))
main()
"""
IMAGEIO_CLIENT = """
import os, sys
from ovirt_imageio import client
client.download(sys.argv[1], "out", "certificate.pem", fmt="raw")
os.fsync(os.open("out", os.O_RDONLY))
"""
NBDCOPY = ["nbdcopy", "--flush", "--", "[", "nbdkit", "--readonly", "file", "disk", "]", "out"]


async def costs_for(size, origin, theirs, directory, runs):
    """Our best and the tool's, from runs that take turns."""
    make_disk(directory / "disk", size)
    job = ImportJob(origin=origin, volume=Volume(path=".", requested_bytes=size))
    variables = (f"{JOB_VARIABLE}={msgspec.json.encode(job).decode()}", f"PATH={directory}/vddk:{os.environ['PATH']}")
    ours = ["env", *variables, sys.executable, "-c", WORKER, "worker", "import", "--log-level=warning"]
    cost_of = partial(measure, check="cmp disk out", directory=directory)
    async with theirs() as command:
        pairs = [[await asyncio.to_thread(cost_of, each) for each in (ours, command)] for _ in range(runs)]
    return [min(costs) for costs in zip(*pairs, strict=True)]


async def compare(name, goal, size, origin, theirs, directory, runs):
    our_start, their_start = await costs_for(MIB, origin, theirs, directory, runs)
    our_cost, their_cost = await costs_for(size, origin, theirs, directory, runs)
    ratio = our_cost.seconds / their_cost.seconds
    peak_mib = int(re.search(r"VmHWM:\s*(\d+)", (directory / "status").read_text())[1]) / 1024
    print(
        f"| {name} | {our_cost.seconds:.2f} / {their_cost.seconds:.2f} | {ratio:.2f} "
        f"| {goal:.2f}{'' if ratio <= goal else ', missed'} | {our_start.seconds:.2f} / {their_start.seconds:.2f} "
        f"| {our_cost.cpu_seconds:.2f} / {their_cost.cpu_seconds:.2f} "
        f"| {our_start.cpu_seconds:.2f} / {their_start.cpu_seconds:.2f} | {peak_mib:.0f} | {os.getloadavg()[0]:.1f} |",
        flush=True,
    )


async def run(directory, size, runs):
    disk = directory / "disk"
    (directory / "disk.img").symlink_to("out")
    (directory / "snapshot-0.vmdk").symlink_to(disk)
    self_signed(directory)
    tls = directory / "certificate.pem", directory / "key.pem"
    vsphere.stand_in_for_vddk(directory / "vddk", directory)

    @asynccontextmanager
    async def imageio_client():
        async with daemon.serving(disk, as_file=False) as ticket:
            yield [sys.executable, "-c", IMAGEIO_CLIENT, f"https://{daemon.host}:{daemon.port}/images/{ticket}"]

    print("| Ours / tool | Time, s | Ratio | Goal | Start, s | CPU, s | Start's CPU, s | Our peak, MiB | Load |")
    print("|---|---|---|---|---|---|---|---|---|")
    with ovirt.running_daemon(*tls) as daemon:
        async with ovirt.running_engine(daemon, [disk]) as engine:
            origin = migrations.imageio_origin(directory, engine, tls[0])
            await compare("imageio / its client", 1.0, size, origin, imageio_client, directory, runs)
    async with vsphere.running_vsphere([Snapshot("snapshot-0", b"", [], disk, disk)], *tls) as server:
        origin = migrations.vddk_origin(directory, server)
        await compare("vddk / nbdcopy", 1.25, size, origin, lambda: nullcontext(NBDCOPY), directory, runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=quantity.to_bytes, default="8Gi")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--directory", help="on the storage to measure; default: the temporary directory")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.directory) as temporary:
        asyncio.run(run(Path(temporary).resolve(), options.size, options.runs))


if __name__ == "__main__":
    main()
