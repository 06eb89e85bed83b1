"""An importer against the imageio client and against nbdcopy, on a disk that is half empty.

    python -m benchmarks.migration [--size 8Gi] [--runs 3] [--directory DIR]

The real imageio daemon serves the disk with TLS, and the real nbdkit serves it from a file in place of VMware's
library. Our time is a whole worker's, with its login to a scripted engine or vSphere; the tools only copy. A time is
the best of the runs, and ends when the disk is synced. A ratio under 1 means that cdi-async is faster.
"""

import argparse
import asyncio
import os
import re
import sys
import tempfile
from pathlib import Path

import msgspec

from benchmarks.images import make_disk, measure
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


async def compare(name, origin, theirs, goal, directory, runs):
    job = ImportJob(origin=origin, volume=Volume(path=".", requested_bytes=(directory / "disk").stat().st_size))
    variables = (f"{JOB_VARIABLE}={msgspec.json.encode(job).decode()}", f"PATH={directory}/vddk:{os.environ['PATH']}")
    ours = ["env", *variables, sys.executable, "-c", WORKER, "worker", "import", "--log-level=warning"]
    pairs = [[await asyncio.to_thread(measure, each, directory) for each in (ours, theirs)] for _ in range(runs)]
    our_cost, their_cost = (min(costs) for costs in zip(*pairs, strict=True))
    ratio = our_cost.seconds / their_cost.seconds
    peak_mib = int(re.search(r"VmHWM:\s*(\d+)", (directory / "status").read_text())[1]) / 1024
    print(
        f"| {name} | {our_cost.seconds:.2f} | {their_cost.seconds:.2f} | {ratio:.2f} "
        f"| {goal:.2f}{'' if ratio <= goal else ', missed'} "
        f"| {our_cost.cpu_seconds:.2f} | {their_cost.cpu_seconds:.2f} | {peak_mib:.0f} |",
        flush=True,
    )


async def run(directory, size, runs):
    make_disk(disk := directory / "disk", size)
    (directory / "disk.img").symlink_to("out")
    (directory / "snapshot-0.vmdk").symlink_to(disk)
    self_signed(directory)
    tls = directory / "certificate.pem", directory / "key.pem"
    vsphere.stand_in_for_vddk(directory / "vddk", directory)
    print("| Source, and tool | cdi-async, s | Tool, s | Ratio | Goal | cdi-async, CPU s | Tool, CPU s | Peak MiB |")
    print("|---|---|---|---|---|---|---|---|")
    with ovirt.running_daemon(*tls) as daemon:
        async with ovirt.running_engine(daemon, [disk]) as engine, daemon.serving(disk, as_file=False) as ticket:
            client = [sys.executable, "-c", IMAGEIO_CLIENT, f"https://{daemon.host}:{daemon.port}/images/{ticket}"]
            origin = migrations.imageio_origin(directory, engine, tls[0])
            await compare("imageio, its client", origin, client, 1.0, directory, runs)
    async with vsphere.running_vsphere([Snapshot("snapshot-0", b"", [], disk, disk)], *tls) as server:
        await compare("vddk, nbdcopy", migrations.vddk_origin(directory, server), NBDCOPY, 1.25, directory, runs)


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
