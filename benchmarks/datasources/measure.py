"""One run against one controller. Its figures:

ceiling_s         this driver making N such writes itself, on a twin of the DataSource CRD
ready_s           process start until all N existing DataSources are Ready
fresh_wait_s      create until Ready, for one more DataSource made halfway through those
writes, cpu_s     until the controller is idle; no-ops, conflicts and that one more included
p50_ms, p99_ms    claim created until Ready, one at a time
noise_cpu_s       controller CPU per 1,000 changes to a claim's annotation (noise_writes: their writes)
warm_s            restart until a DataSource made during the downtime is Ready (warm_cpu_s: CPU until idle)
warm_writes       writes until idle after the restart, beyond the one which that DataSource needs
peak_rss_mib      the high-water marks of the process tree summed, in the larger of its two lives
"""

import asyncio
import re
import secrets
import ssl
from collections import defaultdict
from contextlib import asynccontextmanager
from time import monotonic

import aiohttp
import msgspec

from benchmarks.datasources.processes import running
from cdi_async.api.crds import crds
from cdi_async.sandbox.control_plane import open_sandbox

GROUP, TWIN = "cdi.kubevirt.io", "twin.bench.test"
CLAIMS = "/api/v1/namespaces/bench/persistentvolumeclaims"
MERGE = "application/merge-patch+json"
WORKERS, SAMPLES, NOISE = 16, 200, 2000
WRITES = re.compile(
    rf'^apiserver_request_total{{.*group="{GROUP}",resource="datasources".*verb="(?:PUT|PATCH|APPLY)".* (\S+)$',
    re.MULTILINE,
)


def data_sources(group=GROUP):
    return f"/apis/{group}/v1beta1/namespaces/bench/datasources"


def source(claim):
    return {"pvc": {"name": claim, "namespace": "bench"}}


async def each(action, names):
    remaining = iter(names)

    async def work():
        for name in remaining:
            await action(name)

    await asyncio.gather(*(work() for _ in range(WORKERS)))


class Load:
    """The driver's own requests. They go through plain aiohttp, so that no figure depends on our client."""

    def __init__(self, http):
        self.http = http

    async def call(self, method, path, body=None, media="application/json"):
        data = msgspec.json.encode(body) if body else None
        async with self.http.request(method, path, data=data, headers={"Content-Type": media}) as reply:
            content = await reply.read()
        if not reply.ok:
            raise RuntimeError(f"{method} {path}: {reply.status} {content[:300]!r}")
        return content

    async def claim(self, name):
        spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
        await self.call("POST", CLAIMS, {"metadata": {"name": name}, "spec": spec})

    async def annotate(self, name):
        patch = {"metadata": {"annotations": {"noise": secrets.token_hex(4)}}}
        await self.call("PATCH", f"{CLAIMS}/{name}", patch, MERGE)

    async def data_source(self, name, claim="", group=GROUP):
        body = {"kind": "DataSource", "metadata": {"name": name}, "spec": {"source": source(claim or name)}}
        await self.call("POST", data_sources(group), {"apiVersion": f"{group}/v1beta1", **body})

    async def make_twin_ready(self, name):
        ready = {"type": "Ready", "status": "True", "reason": "Ready", "message": "DataSource is ready to be consumed"}
        ready |= dict.fromkeys(("lastHeartbeatTime", "lastTransitionTime"), "2025-01-01T00:00:00Z")
        patch = {"status": {"source": source(name), "conditions": [ready]}}
        await self.call("PATCH", f"{data_sources(TWIN)}/{name}", patch, MERGE)

    async def writes(self):
        """Updates of DataSources, as the API server counts them. The driver sends none."""
        return round(sum(map(float, WRITES.findall((await self.call("GET", "/metrics")).decode()))))

    async def idle(self, process):
        """Wait for two seconds with no writes and under 4% of a core; return CPU seconds and writes so far."""
        now = process.cpu(), await self.writes()
        while True:
            await asyncio.sleep(2)
            before, now = now, (process.cpu(), await self.writes())
            if now[0] - before[0] < 0.08 and now[1] == before[1]:
                return now


@asynccontextmanager
async def open_load(sandbox):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.load_verify_locations(sandbox.directory / "ca.crt")
    async with aiohttp.ClientSession(
        sandbox.server,
        headers={"Authorization": f"Bearer {sandbox.token}", "Accept-Encoding": "identity"},
        connector=aiohttp.TCPConnector(ssl=tls),
        timeout=aiohttp.ClientTimeout(),
        read_bufsize=1 << 20,
    ) as http:
        yield Load(http)


class Observer:
    """When each DataSource of a group was first seen Ready. `events` are keyed by name, and by count."""

    def __init__(self):
        self.ready = {}
        self.events = defaultdict(asyncio.Event)

    async def watch(self, http, group):
        version = "0"
        while True:
            async with http.get(f"{data_sources(group)}?watch=1&resourceVersion={version}") as reply:
                if reply.status == 429:  # A new CRD's cache is still filling.
                    await asyncio.sleep(0.5)
                    continue
                reply.raise_for_status()
                async for line in reply.content:
                    version = self._see(msgspec.json.decode(line)["object"])

    def _see(self, item):
        if item["kind"] == "Status":
            raise RuntimeError(f"watch: {item['message']}")
        name, conditions = item["metadata"]["name"], item.get("status", {}).get("conditions") or ()
        if name not in self.ready and any((it["type"], it["status"]) == ("Ready", "True") for it in conditions):
            self.ready[name] = monotonic()
            self.events[name].set()
            self.events[len(self.ready)].set()
        return item["metadata"]["resourceVersion"]

    async def reached(self, *names):
        for name in names:
            await self.events[name].wait()
        return max(self.ready[name] for name in names)


async def measure(command, count):
    """The figures of one run. `command` gets KUBECONFIG."""
    async with open_sandbox() as sandbox, open_load(sandbox) as load, asyncio.TaskGroup() as tasks:
        await install(sandbox, load)
        names, seen = [f"disk-{number:06}" for number in range(count)], Observer()
        watch = tasks.create_task(seen.watch(load.http, GROUP))
        figures = await populate(load, names, tasks)
        async with running(command, sandbox.kubeconfig, tasks) as cold:
            figures |= await _backlog(load, seen, cold, names)
            figures |= await _steady(load, seen, cold, names)
        await load.call("DELETE", "/apis/coordination.k8s.io/v1/namespaces/cdi/leases")
        await load.data_source("while-down", names[0])  # Sorts after every other name.
        before = await load.writes()
        async with running(command, sandbox.kubeconfig, tasks) as warm:
            figures["warm_s"] = await seen.reached("while-down") - warm.started
            figures["warm_cpu_s"], after = await load.idle(warm)
        watch.cancel()
    return figures | {"warm_writes": after - before - 1, "peak_rss_mib": max(cold.peak_mib, warm.peak_mib)}


async def install(sandbox, load):
    ours = next(crd for crd in crds() if crd["metadata"]["name"] == f"datasources.{GROUP}")
    twin = {**ours, "metadata": {"name": f"datasources.{TWIN}"}, "spec": {**ours["spec"], "group": TWIN}}
    await sandbox.install([*crds(), twin])
    for namespace in "cdi", "bench":
        await load.call("POST", "/api/v1/namespaces", {"metadata": {"name": namespace}})


async def populate(load, names, tasks):
    """Create the DataSources and their claims, and measure the ceiling on as many twins."""
    twins = Observer()
    watch = tasks.create_task(twins.watch(load.http, TWIN))
    await each(load.claim, names)
    await each(load.data_source, names)
    await each(lambda name: load.data_source(name, group=TWIN), names)
    start = monotonic()
    await each(load.make_twin_ready, names)
    ceiling = await twins.reached(*names) - start
    watch.cancel()
    return {"ceiling_s": ceiling}


async def _backlog(load, seen, process, names):
    await seen.events[max(1, len(names) // 2)].wait()
    start = monotonic()
    await load.data_source("fresh", names[0])
    fresh, ready = await seen.reached("fresh") - start, await seen.reached(*names) - process.started
    cpu, writes = await load.idle(process)
    return {"ready_s": ready, "fresh_wait_s": fresh, "writes": writes, "cpu_s": cpu}


async def _steady(load, seen, process, names):
    late, waits = [f"late-{number:03}" for number in range(SAMPLES)], []
    await each(load.data_source, late)
    await load.idle(process)
    for name in late:
        start = monotonic()
        await load.claim(name)
        waits.append(1000 * (await seen.reached(name) - start))
    figures = {f"p{percent}_ms": sorted(waits)[SAMPLES * percent // 100 - 1] for percent in (50, 99)}
    before = await load.idle(process)
    await each(load.annotate, (names[number % len(names)] for number in range(NOISE)))
    cpu, writes = await load.idle(process)
    return figures | {"noise_cpu_s": (cpu - before[0]) * 1000 / NOISE, "noise_writes": writes - before[1]}
