"""How `cdi-async run`, with every controller on, grows with its own objects and with other people's.

Each row has a new API server. The figures:

ceiling_s       the benchmark making the same writes itself, on a twin of the DataSource CRD
ready_s         process start until every DataSource is Ready
cpu_s           until the controller is idle
peak_rss_mib    its high-water mark, in the larger of its two lives
stall_ms        the slowest answer from /healthz, asked ten times a second; the Lease allows 10,000
warm_s          restart until a DataSource made during the downtime is Ready
"""

import argparse
import asyncio
import http.client
import sys
import threading
from contextlib import contextmanager, suppress
from functools import partial
from time import monotonic

from benchmarks.datasources.measure import GROUP, Observer, each, install, open_load, populate
from benchmarks.datasources.processes import running
from cdi_async.cli import process
from cdi_async.sandbox.control_plane import free_ports, open_sandbox

UNRELATED = {
    "pods": {"spec": {"containers": [{"name": "app", "image": "app"}]}},
    "secrets": {"stringData": {"password": "x" * 1000}},
    "services": {"spec": {"clusterIP": "None"}},
}


@contextmanager
def probing(port):
    """Yields the times that the answers took. A thread asks, so that this process's own loop adds nothing."""
    times, stop = [], threading.Event()

    def ask():
        while not stop.wait(0.1):
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
            with suppress(OSError):
                start = monotonic()
                connection.request("GET", "/healthz")
                connection.getresponse().read()
                times.append(monotonic() - start)
            connection.close()

    thread = threading.Thread(target=ask)
    thread.start()
    try:
        yield times
    finally:
        stop.set()
        thread.join()


async def measure(count, unrelated):
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "cdi_async", "run", f"--health-address=127.0.0.1:{port}"]
    async with open_sandbox() as sandbox, open_load(sandbox) as load, asyncio.TaskGroup() as tasks:
        await install(sandbox, load)

        async def create(plural, name):
            body = {"metadata": {"name": name}, **UNRELATED[plural]}
            await load.call("POST", f"/api/v1/namespaces/bench/{plural}", body)

        for plural in UNRELATED:
            await each(partial(create, plural), (f"theirs-{number}" for number in range(unrelated)))
        names, seen = [f"disk-{number:06}" for number in range(count)], Observer()
        watch = tasks.create_task(seen.watch(load.http, GROUP))
        figures = await populate(load, names, tasks)
        with probing(port) as answers:
            async with running(command, sandbox.kubeconfig, tasks) as cold:
                figures |= {"ready_s": await seen.reached(*names) - cold.started, "cpu_s": (await load.idle(cold))[0]}
            await load.data_source("while-down", names[0])
            async with running(command, sandbox.kubeconfig, tasks) as warm:
                figures["warm_s"] = await seen.reached("while-down") - warm.started
                await load.idle(warm)
        watch.cancel()
    return figures | {"peak_rss_mib": max(cold.peak_mib, warm.peak_mib), "stall_ms": 1000 * max(answers)}


async def main(options):
    rows = (options.count, 0), (options.count, options.unrelated), (10 * options.count, 0)
    for number, (count, unrelated) in enumerate(rows):
        async with asyncio.timeout(options.timeout):
            figures = {"datasources": count, "unrelated": unrelated, **await measure(count, unrelated)}
        if not number:
            print("".join(f"{name:>14}" for name in figures))
        print("".join(f"{round(value, 1):>14g}" for value in figures.values()), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.scale", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("-n", "--count", type=int, default=5000, help="DataSources; the last row has ten times as many")
    parser.add_argument("--unrelated", type=int, default=20000, help="Pods, Secrets and Services: so many of each")
    parser.add_argument("--timeout", type=float, default=1800, help="seconds for one row")
    process.run(partial(main, parser.parse_args()))
