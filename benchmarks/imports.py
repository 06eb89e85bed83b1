"""Time from `kubectl apply` to Succeeded, for imports over HTTP: `python -m benchmarks.imports`.

It runs on a single-node cluster (see tests/e2e/README.md) that already has the image, with nginx on the same machine,
`local` ext4 volumes that exist beforehand, and the default limit of 750m CPU. Every other MiB of a disk is empty, and
the rest is random. "First request" runs from the creation of the container's log, just before its process starts,
until nginx receives the request. Each volume's bytes are checked.

Then the small disk goes to dynamically provisioned volumes of an Immediate class, directly and through a populator in
turn. Those times include the provisioning.

Last, a raw disk of 512 MiB is imported and then cloned by copy, both to `local` volumes.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
import uuid
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from cdi_async.api import names
from tests.e2e.harness.cluster import run
from tests.e2e.harness.imports import Imports, backing, http, pvc
from tests.e2e.harness.node import running_node
from tests.e2e.harness.release import Release
from tests.e2e.harness.sources import Authority, Web
from tests.e2e.harness.volumes import IMMEDIATE, MIB, DynamicVolumes, LocalVolumes

RETAIN_POD = {"cdi.kubevirt.io/storage.pod.retainAfterCompletion": "true"}  # For its log.
CLONE_CONTAINERS = (names.UPLOAD_SERVER_ROLE, names.CLONE_SOURCE_ROLE)


def write_disk(path, mib):
    generator = random.Random(0)
    with path.open("wb") as file:
        for index in range(0, mib, 2):
            file.seek(index * MIB)
            file.write(generator.randbytes(MIB))
        file.truncate(mib * MIB)
    return path


def make_images(directory, large_mib):
    """Each image, and the raw disk that it holds."""
    small, large = write_disk(directory / "small.raw", 24), write_disk(directory / "large.raw", large_mib)
    run("qemu-img", "convert", "-f", "raw", "-O", "qcow2", large, directory / "large.qcow2")
    run("gzip", "-1", "--keep", large)
    return {small: small, directory / "large.qcow2": large, directory / "large.raw.gz": large}


@contextmanager
def new_namespace(node):
    namespace = f"bench-{uuid.uuid4().hex[:8]}"
    node.kubectl("create", "namespace", namespace)
    try:
        yield namespace
    finally:
        node.kubectl("delete", "namespace", namespace, "--wait=false")


def fill(release, namespace, volumes, name, source, raw):
    """Fill a `local` volume and compare it with `raw`. Returns when that began, and how long it took."""
    node, imports, size = release.cluster, Imports(release, namespace, volumes), raw.stat().st_size
    volume = imports.data_volume(name, source, mib=size // MIB, annotations=RETAIN_POD)
    node.wait("pv", backing(volume), namespace, ".status.phase", "Available")
    began = time.time()
    node.apply(volume)
    imports.succeed(name, timeout=280)
    seconds = time.time() - began
    node.run("cmp", f"--bytes={size}", raw, f"{volumes.path(backing(volume))}/disk.img")
    return began, seconds


def container_start(node, namespace, container):
    (log,) = node.directory.glob(f"log/pods/{namespace}_*/{container}/0.log")
    return float(run("stat", "--format=%.3W", log).stdout)


def measure(release, web, image, raw):
    node = release.cluster
    with closing(LocalVolumes(node)) as volumes, new_namespace(node) as namespace:
        began, seconds = fill(release, namespace, volumes, "disk", http(web.put(namespace, image)), raw)
        started = container_start(node, namespace, "importer")
        return seconds, started - began, min(web.requests(namespace)) - started


def measure_provisioned(release, volumes, url, content, *, populator):
    with new_namespace(release.cluster) as namespace:
        imports = Imports(release, namespace, volumes)
        mode = {"cdi.kubevirt.io/storage.usePopulator": str(populator).lower()}
        volume = imports.data_volume(
            "disk", http(url), mib=len(content) // MIB, storage_class=IMMEDIATE, annotations=mode
        )
        began = time.time()
        release.cluster.apply(volume)
        imports.succeed("disk")
        seconds = time.time() - began
        imports.holds("disk", content)
        assert ("dataSourceRef" in imports.get("disk", "pvc")["spec"]) == populator, "it took the other way"
        return seconds


def compare_with_a_clone(release, web, raw, runs):
    node, url, ratios = release.cluster, web.put("original.raw", raw), []
    for _ in range(runs):
        with closing(LocalVolumes(node)) as volumes, new_namespace(node) as namespace:
            _, imported = fill(release, namespace, volumes, "original", http(url), raw)
            began, cloned = fill(release, namespace, volumes, "copy", pvc(namespace, "original"), raw)
            target, source = (container_start(node, namespace, role) - began for role in CLONE_CONTAINERS)
        steps = f"the target's container after {target:.1f} s, the source's after {source:.1f} s"
        print(f"{raw.stat().st_size // MIB} MiB: imported in {imported:.1f} s, cloned in {cloned:.1f} s ({steps})")
        ratios.append(cloned / imported)
    print(f"A clone takes {statistics.median(ratios):.2f} times as long (the median; the target is 1.5)")


def compare_with_a_populator(release, web, raw, runs):
    url, content = web.put("provisioned.raw", raw), raw.read_bytes()
    with DynamicVolumes(release.cluster).provisioning() as volumes:
        measure_once = partial(measure_provisioned, release, volumes, url, content)
        measure_once(populator=False)  # This one also waits for the provisioner to start.
        pairs = [(measure_once(populator=False), measure_once(populator=True)) for _ in range(runs)]
    for direct, populated in pairs:
        print(f"{len(content) // MIB} MiB, provisioned: {direct:.1f} s directly, {populated:.1f} s through a populator")
    longer = statistics.median(populated - direct for direct, populated in pairs)
    print(f"A populator adds {longer:.1f} s (the median; the target is at most 2 s)")


def benchmark(release, runs, large_mib):
    with tempfile.TemporaryDirectory() as folder:
        directory = Path(folder)
        images = make_images(directory, large_mib)
        with Web(directory).running(release.cluster, Authority(directory)) as web:
            for image, raw in images.items():
                for _ in range(runs):
                    seconds, started, first = measure(release, web, image, raw)
                    what = f"{raw.stat().st_size // MIB} MiB as {image.name.partition('.')[2]}"
                    steps = f"container after {started:.1f} s, first request {first:.2f} s later"
                    print(f"{what}: Succeeded in {seconds:.1f} s ({steps})", flush=True)
            compare_with_a_populator(release, web, directory / "small.raw", runs)
            compare_with_a_clone(release, web, write_disk(directory / "original.raw", 512), runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--mib", type=int, default=1024, help="the size of the large disk")
    options = parser.parse_args()
    with running_node(keep_in=os.environ.get("CDI_E2E_NODE")) as node:
        release = Release(node, node.build())
        release.install()
        benchmark(release, options.runs, options.mib)


if __name__ == "__main__":
    main()
