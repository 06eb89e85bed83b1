"""The scripted oVirt and vSphere, run on the node for its pods, and a VDDK image with a stand-in for the library."""

import asyncio
import json
import shutil
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.e2e.harness.cluster import eventually, run
from tests.e2e.harness.node import ROOT, Node
from tests.support import ovirt, vsphere
from tests.support.chains import two_snapshots


@contextmanager
def running_hypervisors(node, authority, directory):
    """Yields `ovirt` and `vsphere`, their URLs, and `thumbprint`. Both have the disk of `two_snapshots`."""
    command = ("env", "-C", ROOT, sys.executable, "-m", __spec__.name, directory, authority.directory)
    with node.background(*command) as process:
        eventually(lambda: process.poll() is not None or (directory / "ready").exists(), "the hypervisors to start")
        yield json.loads((directory / "addresses").read_text())


def make_vddk_context(directory, chain):
    """Fill a directory with what the VDDK image is built from."""
    source, library = ROOT / "tests/e2e/vddk", directory / "vmware-vix-disklib-distrib"
    (library / "lib64").mkdir(parents=True)
    password, output = f'-DPASSWORD="{vsphere.PASSWORD}"', library / "lib64/libvixDiskLib.so.8"
    run("gcc", "-shared", "-fPIC", password, source / "library.c", "-o", output)
    for snapshot in chain.snapshots:
        shutil.copy(snapshot.flat, library)
    shutil.copy(source / "Containerfile", directory)


async def _serve(directory, authority):
    tls, stop = (authority / "server.crt", authority / "server.key"), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    snapshots = two_snapshots(directory / "chain").snapshots
    with ovirt.running_daemon(*tls, Node.address) as daemon:
        async with (
            ovirt.running_engine(daemon, [each.layer for each in snapshots]) as engine,
            vsphere.running_vsphere(snapshots, *tls, Node.address) as server,
        ):
            addresses = {"ovirt": engine.url, "vsphere": server.url, "thumbprint": server.thumbprint}
            (directory / "addresses").write_text(json.dumps(addresses))
            (directory / "ready").touch()
            await stop.wait()


if __name__ == "__main__":
    asyncio.run(_serve(*map(Path, sys.argv[1:])))
