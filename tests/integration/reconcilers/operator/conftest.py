import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from cdi_async.api.crds import crds
from cdi_async.pki import certificates, store
from cdi_async.runtime import connect
from cdi_async.sandbox.control_plane import Sandbox
from cdi_async.sandbox.daemon import Daemon
from cdi_async.sandbox.programs import program
from tests.support.installation import Installation, upload_api_stand_in
from tests.support.kube import Kube


@pytest.fixture(scope="session")
def collecting_sandbox(tmp_path_factory):
    """An API server of its own, since the operator rewrites CRDs, with Kubernetes' real garbage collector."""
    sandbox, daemons = Sandbox(tmp_path_factory.mktemp("operator")), []

    async def start():
        await sandbox.start()
        await sandbox.install(crds())  # First, or the collector would take half a minute to learn of them.
        flags = ("--controllers=garbage-collector-controller", "--leader-elect=false", "--secure-port=0")
        command = [await program("kube-controller-manager"), f"--kubeconfig={sandbox.kubeconfig}", *flags]
        daemons.append(Daemon([*command, "--kube-api-qps=500"], sandbox.directory / "collector.log"))

    try:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, start()).result()
        with upload_api_stand_in(sandbox) as port:
            yield sandbox, port
    finally:
        for daemon in daemons:
            daemon.kill()
        sandbox.stop()


@pytest.fixture(scope="session")
def rsa_keys():
    return itertools.cycle([certificates.new_rsa_key() for _ in range(11)])


@pytest.fixture
async def installation(collecting_sandbox, rsa_keys, monkeypatch, tmp_path):
    monkeypatch.setattr(store, "new_rsa_key", lambda: next(rsa_keys))
    sandbox, port = collecting_sandbox
    async with connect(sandbox.kubeconfig) as client:
        installation = Installation(await Kube(sandbox, client, "").elsewhere(), port, tmp_path)
        await installation.grant_operator_rights()
        yield installation
        await installation.clear()


@pytest.fixture
def kube(installation):
    return installation.kube
