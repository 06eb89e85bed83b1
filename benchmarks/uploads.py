"""Uploads through the proxy on a single-node cluster (see tests/e2e/README.md): one large disk, then many at once.

The many are sent in two sizes, to show whether memory follows the bytes.
The disks are random bytes, so that nothing is skipped. A time runs from curl's start to its answer, which comes once
the PVC is marked as filled. Workers have their default limit of 750m CPU. Memory is the proxy's high-water mark.
Before that come the parts of upload_links.py, which need no node.
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import uvloop

from benchmarks import upload_links
from benchmarks.install import memory_mib
from tests.e2e.harness.node import running_node
from tests.e2e.harness.release import Release
from tests.e2e.harness.uploads import Uploads
from tests.e2e.harness.volumes import LocalVolumes

MIB = 1 << 20
PARTS = ("cuts", "sparse", "nginx", "node")
# At the default request, twenty workers do not fit on two cores at once.
SMALL_REQUESTS = {"cdi": {"spec": {"config": {"podResourceRequirements": {"requests": {"cpu": "25m"}}}}}}


def send_small(release, volumes, disk, claim):
    """Seconds from the creation of a claim until it is marked as holding a 24 MiB disk."""
    uploads = Uploads(release, "default")
    disk.write_bytes(os.urandom(24 * MIB))
    release.cluster.wait("pv", volumes.add(mib=32), "default", ".status.phase", "Available")
    began = time.monotonic()
    uploads.create_claim(claim, mib=28)
    uploads.send(claim, disk)
    seconds = time.monotonic() - began
    check(volumes, claim, disk.read_bytes())
    return seconds


def check(volumes, claim, content):
    if not volumes.read("default", claim).startswith(content):
        raise SystemExit(f"{claim} does not hold what was sent")


def send_all(release, volumes, disk, count, mib):
    """Seconds for `count` uploads of `mib` each, all at once."""
    uploads, claims = Uploads(release, "default"), [f"disk-{mib}-{number}" for number in range(count)]
    with disk.open("wb") as file:
        file.writelines(os.urandom(MIB) for _ in range(mib))
    for claim in claims:
        volumes.add(mib=mib + mib // 8)
        uploads.create_claim(claim, mib=mib + mib // 16)
    for claim in claims:
        uploads.wait_until_ready(claim)
    tokens = [uploads.token(claim) for claim in claims]
    with uploads.curl() as curl, ThreadPoolExecutor(count) as threads:

        def send(token):
            request = "-H", f"Authorization: Bearer {token}", "-X", "POST", "-T", disk
            release.cluster.run(*curl, *request, "https://cdi-uploadproxy/v1beta1/upload")

        began = time.monotonic()
        list(threads.map(send, tokens))
        seconds = time.monotonic() - began
    content = disk.read_bytes()
    for claim in claims:
        uploads.wait_until_done(claim)
        check(volumes, claim, content)
    return seconds


def on_node(options):
    with running_node() as node, tempfile.TemporaryDirectory() as folder:
        release, volumes = Release(node, node.build()), LocalVolumes(node)
        release.install(SMALL_REQUESTS)
        (proxy,) = (pod for pod in release.pods() if pod["metadata"]["name"].startswith("cdi-uploadproxy"))
        print(f"idle: proxy {memory_mib(node, proxy, 'VmHWM')[1]:.0f} MiB", flush=True)
        try:
            for run in range(3):
                seconds = send_small(release, volumes, Path(folder, "disk.img"), f"small-{run}")
                print(f"24 MiB, from the PVC's creation: {seconds:.1f} s", flush=True)
            for count, mib in (1, options.mib), (options.count, options.mib // 32), (options.count, options.mib // 8):
                seconds = send_all(release, volumes, Path(folder, "disk.img"), count, mib)
                rate, peak = count * mib * MIB / seconds / 1e6, memory_mib(node, proxy, "VmHWM")[1]
                print(f"{count} x {mib} MiB: {seconds:.1f} s, {rate:.0f} MB/s, proxy {peak:.0f} MiB", flush=True)
        finally:
            volumes.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=1024, help="the large disk; the many are 1/32 and 1/8 of it")
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    if set(options.only) != {"node"}:
        uvloop.run(upload_links.measure(options.only, options.mib))
    if "node" in options.only:
        on_node(options)


if __name__ == "__main__":
    main()
