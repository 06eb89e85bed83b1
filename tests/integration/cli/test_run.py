import json
import os
import pty
import re
import signal
import socket
import subprocess

import aiohttp
import pytest

from cdi_async.api import names
from cdi_async.api.datasource import DataSource
from cdi_async.sandbox.control_plane import free_ports
from tests.support.kube import LEASE, condition
from tests.support.program import CDI_ASYNC, run, started
from tests.support.scripted import refusal, serving, write_kubeconfig

RUN = *CDI_ASYNC, "run", "--controllers=datasource", "--health-address=127.0.0.1:0"
READ = {"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list", "watch"]}
ELECT = {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["*"]}


def on(kube, kubeconfig=None):
    return *RUN, f"--kubeconfig={kubeconfig or kube.sandbox.kubeconfig}", f"--namespace={kube.namespace}"


async def complaint(*command, **options):
    """The one line of a failed start that is not routine logging."""
    status, output = await run(*command, **options)
    lines = [line for line in output.splitlines() if '"level": "info"' not in line]
    assert (status, len(lines)) == (1, 1), output
    return lines[0]


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
async def test_it_works_serves_its_probes_and_stops_cleanly(kube, stop):
    await kube.create(DataSource, "empty", spec={"source": {}})
    # A shell starts its background jobs with SIGINT ignored.
    command = "sh", "-c", 'trap "" INT; exec "$@"', "sh", *RUN, "-n", kube.namespace, "--workers=3"
    async with started(*command, env={"KUBECONFIG": kube.sandbox.kubeconfig}) as program:
        await kube.until(DataSource, "empty", lambda found: condition(found, "Ready"))
        await program.says('"health"')
        async with aiohttp.ClientSession(re.search(r"http://127[^\"]+", program.output)[0]) as http:
            *probes, metrics = [await (await http.get(path)).text() for path in ("/healthz", "/readyz", "/metrics")]
        program.process.send_signal(stop)
        assert await program.ended() == 0
    assert probes == ["ok", "ok"]
    assert 'controller_runtime_reconcile_total{controller="datasource",result="success"}' in metrics
    assert 'controller_runtime_max_concurrent_reconciles{controller="datasource"} 3' in metrics
    assert 'workqueue_depth{controller="datasource",name="datasource"' in metrics
    assert {json.loads(line)["level"] for line in program.output.splitlines()} == {"info"}
    assert (await kube.get(LEASE, names.CONTROLLER_LEASE))["spec"]["holderIdentity"] == ""


async def test_a_dry_run_needs_only_to_read(kube, tmp_path):
    before = await kube.create(DataSource, "empty", spec={"source": {}})
    async with started(*on(kube, await kube.kubeconfig_with([READ], tmp_path / "config")), "--dry-run") as program:
        await program.says(f'"Would patch", "kind": "DataSource", "object": "{kube.namespace}/empty"')
    assert "No source PVC set" in program.output
    assert '"level": "error"' not in program.output
    assert all(json.loads(line)["dry_run"] for line in program.output.splitlines())
    assert (await kube.get(DataSource, "empty"), await kube.list(LEASE)) == (before, [])


def test_logs_are_plain_on_a_terminal(sandbox):
    ours, theirs = pty.openpty()
    with subprocess.Popen([*RUN, "--dry-run", f"--kubeconfig={sandbox.kubeconfig}"], stderr=theirs) as program:
        os.close(theirs)
        with open(ours) as terminal:
            line = terminal.readline()
            program.kill()
    assert re.match(r"\d\d:\d\d:\d\d info +\w+", line)


FORBIDDEN = {
    "list": ([READ | {"verbs": ["get", "watch"]}, ELECT], "cannot list resource"),
    "watch": ([READ | {"verbs": ["get", "list"]}, ELECT], "cannot watch resource"),
    "lease": ([READ], 'cannot create resource "leases"'),
}


@pytest.mark.parametrize(("rules", "words"), FORBIDDEN.values(), ids=FORBIDDEN)
async def test_a_forbidden_verb_ends_the_start(kube, tmp_path, rules, words):
    line = await complaint(*on(kube, await kube.kubeconfig_with(rules, tmp_path / "config")))
    assert re.search(f"{words}.*Grant that verb", line)


async def test_a_forbidden_patch_is_one_line_however_many_objects_meet_it(kube, tmp_path):
    for name in "abc":
        await kube.create(DataSource, name, spec={"source": {}})
    async with started(*on(kube, await kube.kubeconfig_with([READ, ELECT], tmp_path / "config"))) as program:
        await program.says("cannot patch resource")
        program.process.terminate()
        assert await program.ended() == 0
    assert program.output.count("Grant that verb") == 1


async def test_a_missing_namespace(kube):
    assert "Create it with kubectl create namespace" in await complaint(*on(kube), "--namespace=absent")


async def test_missing_crds(tmp_path):
    async def only_core(request):
        return refusal(404) if names.GROUP in request.path else refusal(503)

    async with serving(only_core) as port:
        kubeconfig = write_kubeconfig(tmp_path / "config", {"server": f"http://127.0.0.1:{port}"})
        assert "cdi-async crds | kubectl apply" in await complaint(*RUN, f"--kubeconfig={kubeconfig}")


async def test_an_unreachable_server(tmp_path):
    server = f"https://127.0.0.1:{free_ports(1)[0]}"
    line = await complaint(*RUN, env={"KUBECONFIG": write_kubeconfig(tmp_path / "config", {"server": server})})
    assert re.search(f"Cannot reach the API server at {server}.*Check that the cluster is up", line)


async def test_no_kubeconfig(tmp_path):
    assert "Name one with --kubeconfig" in await complaint(*RUN, env={"KUBECONFIG": None, "HOME": tmp_path})


async def test_a_busy_port():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        line = await complaint(*RUN, f"--health-address=127.0.0.1:{busy.getsockname()[1]}")
    assert "the port is in use. Choose another address with --health-address" in line
