"""The part of the upload benchmark that needs no node: a link that breaks, a sparse disk, and the proxy against nginx.

The proxy runs in this process, and each upload server and client in one of its own, all on loopback.
"""

import asyncio
import json
import os
import re
import statistics
import tempfile
import time
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec

from cdi_async.api import names
from cdi_async.api.crds import crds
from cdi_async.api.storage import Claim
from cdi_async.protocol.outcomes import Outcome
from cdi_async.runtime import connect
from cdi_async.sandbox.control_plane import open_sandbox
from cdi_async.tasks import background
from tests.e2e.harness.ingress import STREAMING, nginx_before
from tests.support.disks import allocated
from tests.support.kube import Kube
from tests.support.link import link_to
from tests.support.program import CDI_ASYNC, run, started
from tests.support.uploads import MIB, Uploads

MB = 1_000_000
PAIRS = 5


async def succeed(*command, **options):
    status, output = await run(*command, **options)
    if status:
        raise SystemExit(f"{command[0]} failed: {output}")
    return output


def write_disk(path, pieces, size):
    """That many MB of random bytes, spread evenly over a sparse file."""
    with path.open("wb") as file:
        for piece in range(pieces):
            file.seek(piece * (size // pieces))
            file.write(os.urandom(MB))
        file.truncate(size)


@asynccontextmanager
async def pod(uploads, claim, disk):
    """Yield the port of a new claim's upload server. At the end its volume must hold `disk`."""

    async def record():
        await worker.ended()
        await uploads.record(claim, msgspec.json.decode(outcome.read_bytes(), type=Outcome))
        recorded.set()

    size, outcome, recorded = disk.stat().st_size, uploads.directory / "outcome", asyncio.Event()
    job = msgspec.json.encode(uploads.job(claim, uploads.host(claim), size=size + MIB)).decode()
    async with started(*CDI_ASYNC, "worker", "upload", "--termination-log", outcome, env={"CDI_JOB": job}) as worker:
        await worker.says('"address"')
        port = uploads.names.ports[uploads.host(claim)] = int(re.search(r"127\.0\.0\.1:(\d+)", worker.output)[1])
        await uploads.kube.claim(claim, annotations={names.UPLOAD_TARGET: ""})
        await uploads.kube.annotate(Claim, claim, {names.POD_READY: "true", names.POD_PHASE: "Running"})
        async with background() as tasks:
            tasks.start_soon(record)
            yield port
            await recorded.wait()
    await succeed("qemu-img", "compare", "-f", "raw", "-F", "raw", disk, uploads.disk(claim))


async def by_command(uploads, claim, disk, cut_every=None):
    async with pod(uploads, claim, disk), link_to(uploads.port) as link:
        marks = range(cut_every, 10 * disk.stat().st_size, cut_every) if cut_every else ()
        link.faults = dict.fromkeys(marks, link.reset)
        route = "--uploadproxy-url", link.server.replace("127.0.0.1", "localhost"), "--ca-file", uploads.public.bundle
        env, began = {"KUBECONFIG": uploads.kube.sandbox.kubeconfig, "no_proxy": "*"}, time.monotonic()
        await succeed(*CDI_ASYNC, "upload", disk, claim, "-n", uploads.kube.namespace, *route, env=env)
        seconds = time.monotonic() - began
    print(
        f"{claim}: {allocated(disk) / MB:.0f} MB of data in {disk.stat().st_size / MB:.0f} MB, "
        f"{len(marks) - len(link.faults)} cuts: {link.carried / MB:.1f} MB sent in {seconds:.1f} s, "
        f"{allocated(uploads.disk(claim)) / MB:.0f} MB on the volume",
        flush=True,
    )
    uploads.disk(claim).unlink()


async def by_curl(uploads, claim, disk, port, pid):
    """The rate in MB/s through the relay at `port`, and the seconds of CPU that its process took for each GB."""

    def cpu_seconds():
        return sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15])) / os.sysconf("SC_CLK_TCK")

    curl = "curl", "--silent", "--show-error", "--fail-with-body", "--noproxy", "*", "--cacert", uploads.public.bundle
    request = "-H", f"Authorization: Bearer {uploads.token(claim)}", "-X", "POST", "-T", disk
    before = cpu_seconds()
    said = await succeed(*curl, *request, "-w", "%{time_total}", f"https://localhost:{port}/v1beta1/upload-async")
    return disk.stat().st_size / MB / json.loads(said), (cpu_seconds() - before) / disk.stat().st_size * 1000 * MB


async def against_nginx(uploads, disk):
    identity, ours, theirs = uploads.proxy_identity, [], []
    settings = f"{STREAMING} proxy_ssl_certificate {identity}/tls.crt; proxy_ssl_certificate_key {identity}/tls.key;"
    for pair in range(PAIRS):
        async with pod(uploads, claim := f"proxy-{pair}", disk):
            ours.append(await by_curl(uploads, claim, disk, uploads.port, os.getpid()))
        uploads.disk(claim).unlink()
        async with pod(uploads, claim := f"nginx-{pair}", disk) as behind:
            with nginx_before(behind, uploads.tls, home := uploads.directory / claim / "nginx", settings) as port:
                theirs.append(await by_curl(uploads, claim, disk, port, int((home / "nginx.pid").read_text())))
        uploads.disk(claim).unlink()
    for name, runs in ("proxy", ours), ("nginx", theirs):
        rate, cpu = map(statistics.median, zip(*runs, strict=True))
        print(f"{name}: {rate:.0f} MB/s, {cpu:.2f} s of its CPU for each GB")
    ratios = sorted(proxy[0] / nginx[0] for proxy, nginx in zip(ours, theirs, strict=True))
    print(f"proxy / nginx: {statistics.median(ratios):.2f} ({ratios[0]:.2f}-{ratios[-1]:.2f}); the target is 0.7")


async def measure(parts, mib):
    with tempfile.TemporaryDirectory() as folder:
        disk = Path(folder, "disk.img")
        async with open_sandbox() as sandbox, connect(sandbox.kubeconfig) as client:
            await sandbox.install(crds())
            kube = await Kube(sandbox, client, "").elsewhere()
            async with Uploads(kube, Path(folder)) as uploads, uploads.aggregated_api():
                if "cuts" in parts:
                    write_disk(disk, 200, 200 * MB)
                    await by_command(uploads, "cuts", disk, cut_every=20 * MB)
                if "sparse" in parts:
                    write_disk(disk, 200, 20 << 30)
                    await by_command(uploads, "sparse", disk)
                if "nginx" in parts:
                    write_disk(disk, pieces := mib * MIB // MB, pieces * MB)
                    await against_nginx(uploads, disk)
