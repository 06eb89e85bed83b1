"""Creates many DataVolumes at once under `cdi-async run`, on a private API server. It needs Linux.

The benchmark binds the claims and plays the kubelet. A worker ends as soon as its DataVolume says that it runs, so
every volume is seen in progress. Requests are the API server's own counts, less each one that the benchmark sends.
"""

import argparse
import asyncio
import os
import re
import sys
from collections import Counter
from contextlib import contextmanager
from time import monotonic
from unittest import mock

import anyio
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.datasources.processes import running
from cdi_async.api.cdiconfig import CDIConfig
from cdi_async.api.core import Pod
from cdi_async.api.crds import crds
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import CSIDriver, StorageClass
from cdi_async.api.storageprofile import StorageProfile
from cdi_async.cli import process
from cdi_async.runtime import ApiError, Controller, connect
from cdi_async.runtime.client.transport import Transport
from cdi_async.sandbox.control_plane import open_sandbox
from cdi_async.transfer.settings import DEFAULT_NAMESPACE
from tests.support.csi import SNAPSHOTS, Driver
from tests.support.kube import NAMESPACE, Kube, open_crd
from tests.support.stand_in import StandIn

OURS = [sys.executable, "-m", "cdi_async", "run", "--health-address=127.0.0.1:0"]
COUNTED = (
    *("datavolumes", "volumeimportsources", "persistentvolumeclaims", "persistentvolumes"),
    *("pods", "events", "services", "secrets", "configmaps"),
)
PATH = re.compile(r"/(?:api|apis/[^/]+)/[^/]+(?:/namespaces/[^/]+)?/([^/]+)(/[^/]+)?(/[^/]+)?")
READS = ("GET", "LIST")
SPEC = {
    "source": {"http": {"url": "https://images.example.com/disk.qcow2"}},
    "storage": {"storageClassName": "disks", "resources": {"requests": {"storage": "1Gi"}}},
}


@contextmanager
def own_requests():
    """Counts what this process sends, in the way that the server does. The server cannot tell its clients apart."""
    counts, send = Counter(), Transport._send

    async def counting(transport, method, path, query, *more):
        def count(status):
            if (parts := PATH.fullmatch(path)) and "watch" not in (query or {}):
                resource, name, part = parts.groups("")
                counts["LIST" if method == "GET" and not name else method, resource + part, str(status)] += 1

        try:
            response = await send(transport, method, path, query, *more)
        except ApiError as error:
            count(error.status)
            raise
        count(response.status)
        return response

    with mock.patch.object(Transport, "_send", counting):
        yield counts


async def requests(client, own):
    """How many the server has answered to others, by verb, kind and status."""
    lines = (await client.request("GET", "/metrics")).decode().splitlines()
    text = "\n".join(line for line in lines if line.startswith("apiserver_request_total"))
    counts = Counter()
    for sample in (each for family in text_string_to_metric_families(text) for each in family.samples):
        verb, resource, part = (sample.labels[name] for name in ("verb", "resource", "subresource"))
        kind = f"{resource}/{part}" if part else resource
        if resource in COUNTED and verb != "WATCH":
            counts["GET" if verb == "CONNECT" else verb, kind, sample.labels["code"]] += sample.value
    return counts - own


class Tally:
    """Counts the DataVolumes that have succeeded."""

    def __init__(self, count):
        self._count, self._done, self.complete = count, set(), asyncio.Event()

    async def reconcile(self, context, key):
        volume = context.cache.get(DataVolume, key)
        if volume and volume.status.phase == "Succeeded":
            self._done.add(key)
        if len(self._done) == self._count:
            self.complete.set()


async def at_rest(kube, own):
    """The counts, once the pods have gone and the last Events have been sent."""
    before = None
    while (counts := await requests(kube.client, own)) != before or await kube.list(Pod):
        before = counts
        await asyncio.sleep(1)
    return counts


async def provide_storage(kube, stand_in, *, populators):
    """The class `disks`. Populators are used where a class has a CSI driver."""
    provisioner = "example.com/disks"
    if populators:
        stand_in.driver = Driver(None, stand_in.ledger, stand_in.namespaces)
        provisioner = stand_in.driver.name
        await kube.sandbox.install(open_crd(kind) for kind in SNAPSHOTS)
        await kube.create(CSIDriver, provisioner, spec={})
    await kube.create(StorageClass, "disks", provisioner=provisioner)


async def measure(count, own, *, populators):
    async with open_sandbox() as sandbox, connect(sandbox.kubeconfig) as client, asyncio.TaskGroup() as tasks:
        await sandbox.install(crds())
        kube = await Kube(sandbox, client, "").elsewhere()
        await kube.create(NAMESPACE, DEFAULT_NAMESPACE)
        stand_in, tally = StandIn(kube.namespace, patience=3600), Tally(count)
        await provide_storage(kube, stand_in, populators=populators)
        watching = kube.running(*stand_in.controllers(), Controller(DataVolume, tally.reconcile))
        async with watching, running(OURS, sandbox.kubeconfig, tasks) as controller:
            await kube.until(CDIConfig, "config", lambda it: it["status"])
            await kube.until(StorageProfile, "disks", lambda it: it["status"])
            before, names = await requests(client, own), iter(range(count))
            cpu, began = controller.cpu(), monotonic()

            async def create():
                for number in names:
                    await kube.create(DataVolume, f"disk-{number}", spec=SPEC)

            await asyncio.gather(*(create() for _ in range(16)))
            await tally.complete.wait()
            seconds = monotonic() - began
            counts = await at_rest(kube, own) - before
            figures = {"all_succeeded_s": seconds, "cpu_s": controller.cpu() - cpu, "peak_rss_mib": controller.peak_mib}
    if stand_in.ledger.violations:
        raise RuntimeError(min(stand_in.ledger.violations))
    return figures, counts


def report(count, figures, counts):
    def each(wanted):
        return sum(number for request, number in counts.items() if wanted(*request)) / count

    figures = {
        "volumes": count,
        **figures,
        "writes_each": each(lambda verb, kind, _: verb not in READS and kind != "events"),
        "of_them_refused": each(lambda verb, kind, status: verb not in READS and kind != "events" and status >= "400"),
        "events_each": each(lambda verb, kind, _: verb not in READS and kind == "events"),
        "reads_each": each(lambda verb, *_: verb in READS),
    }
    for name, value in figures.items():
        print(f"{name:18}{round(value, 2):>10g}")
    print(f"\n{'verb':8}{'kind':26}{'status':8}{'per volume':>10}")
    for (verb, kind, status), number in sorted(counts.items(), key=lambda row: (row[0][0] in READS, row[0][1], row[0])):
        print(f"{verb:8}{kind:26}{status:8}{number / count:>10.2f}")


async def main(options):
    print(f"Load before: {os.getloadavg()[0]:.1f}", file=sys.stderr)
    with anyio.fail_after(options.timeout or max(900, options.count / 2)), own_requests() as own:
        report(options.count, *await measure(options.count, own, populators=options.populators))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.volumes", description=__doc__)
    parser.add_argument("-n", "--count", type=int, default=1000, help="DataVolumes (default 1000)")
    parser.add_argument("--populators", action="store_true", help="on a class with a CSI driver, through populators")
    parser.add_argument("--timeout", type=float, help="seconds (default: half of --count, and at least 900)")
    chosen = parser.parse_args()
    if chosen.count < 1:
        parser.error("--count must be at least 1")
    process.run(lambda: main(chosen))
