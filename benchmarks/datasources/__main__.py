"""Runs `cdi-async run` and the floor in turn, each on a new API server, and prints their medians and our targets.

It exits with 1 if a target is missed. The targets are set for 5,000 DataSources.
"""

import argparse
import compileall
import importlib.util
import json
import os
import shlex
import sys
from pathlib import Path
from statistics import median

import anyio

import cdi_async
from benchmarks.datasources import measure
from cdi_async.cli import process

HERE = Path(__file__).parent
OURS = [sys.executable, "-m", "cdi_async", "run", "--health-address=127.0.0.1:0"]
KOPF_COUNT = 1000  # At 5,000 it does not finish in minutes.


def parse():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.datasources",
        description=__doc__,
        epilog=measure.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("-n", "--count", type=int, default=5000, help="DataSources, and claims (default 5000)")
    parser.add_argument("--runs", type=int, default=3, help="runs of each program (default 3)")
    parser.add_argument("--kopf", action="store_true", help=f"also run the kopf peer, at up to {KOPF_COUNT}")
    parser.add_argument("--peer", type=shlex.split, metavar="COMMAND", help="also run this; it gets KUBECONFIG")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for one run (default 900)")
    options = parser.parse_args()
    if min(options.count, options.runs) < 1:
        parser.error("--count and --runs must be at least 1")
    if options.kopf and not importlib.util.find_spec("kopf"):
        parser.error("--kopf needs kopf: pip install kopf")
    return options


async def run_all(options):
    programs = {"cdi-async": (OURS, options.count), "floor": ([sys.executable, HERE / "floor.py"], options.count)}
    if options.kopf:
        programs["kopf"] = [sys.executable, HERE / "kopf_peer.py"], min(options.count, KOPF_COUNT)
    if options.peer:
        programs["peer"] = options.peer, options.count
    runs = {name: [] for name in programs}
    for _ in range(options.runs):
        for name, (command, count) in programs.items():
            load = os.getloadavg()[0]
            with anyio.fail_after(options.timeout):
                figures = {"count": count, **await measure.measure(command, count)}
            runs[name].append(figures)
            shown = {figure: round(value, 3) for figure, value in figures.items()}
            print(json.dumps({"program": name, "load_before": round(load, 2), **shown}), file=sys.stderr, flush=True)
    return {name: {figure: median(run[figure] for run in all_) for figure in all_[0]} for name, all_ in runs.items()}


def report(medians):
    """Print the table, and return whether every target holds."""
    ours = medians["cdi-async"]
    limits = {
        "ready_s": 1.3 * ours["ceiling_s"] + 1,
        "writes": ours["count"] + 1,
        "fresh_wait_s": 1,
        "cpu_s": 1.45 * medians["floor"]["cpu_s"],
        "peak_rss_mib": 100,
        "noise_writes": 0,
        "warm_writes": 0,
    }
    print(f"{'':14}{''.join(f'{name:>11}' for name in medians)}{'at most':>11}")
    for figure, value in ours.items():
        row = "".join(f"{round(figures[figure], 2):>11g}" for figures in medians.values())
        if (limit := limits.get(figure)) is not None:
            row += f"{round(limit, 2):>11g}  {'met' if value <= limit else 'MISSED'}"
        print(f"{figure:14}{row}")
    return all(ours[figure] <= limit for figure, limit in limits.items())


if __name__ == "__main__":
    chosen = parse()
    compileall.compile_dir(Path(cdi_async.__file__).parent, quiet=1)  # As pip does; a checkout may have no bytecode.
    sys.exit(0 if report(process.run(lambda: run_all(chosen))) else 1)
