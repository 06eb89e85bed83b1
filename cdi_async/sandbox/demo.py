"""What `cdi-async run --sandbox` shows: a sample or two for each controller."""

import shlex
import shutil
import sys
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio

from cdi_async.api.core import Namespace
from cdi_async.api.crds import crds
from cdi_async.runtime import AlreadyExistsError, Client, Json, Key, Kind, connect
from cdi_async.sandbox.control_plane import open_sandbox
from cdi_async.sandbox.programs import installed
from cdi_async.sandbox.samples import Sample, samples_for

_WAIT_SECONDS = 60


class Demo:
    def __init__(self, kubeconfig: Path, client: Client, samples: list[Sample]) -> None:
        self.kubeconfig, self._client, self._samples = kubeconfig, client, samples

    async def show(self, *, changes_expected: bool) -> None:
        for sample in self._samples:
            for kind, body in sample.objects:
                await self._client.request("POST", kind.path(body["metadata"].get("namespace", "")), body)
            seen = await self._wait(sample.kind, sample.key, sample.outcome) if changes_expected else None
            _say(f"{sample.title}\n  {sample.kind.name} {sample.key.name}: {seen or 'unchanged'}")
        kubectl = installed("kubectl")
        command = "kubectl" if shutil.which("kubectl") or not kubectl else shlex.quote(str(kubectl))
        program = "cdi-async" if shutil.which("cdi-async") else f"{shlex.quote(sys.executable)} -m cdi_async"
        _say(
            f"\nLook around from another terminal:\n\n  export KUBECONFIG={shlex.quote(str(self.kubeconfig))}\n"
            f"  {command} get datasources,datavolumes,pvc,pods\n  {program} status\n\n"
            "There is no node, so pods never run. Ctrl-C stops the sandbox and removes it."
        )

    async def _wait(self, kind: Kind, key: Key, outcome: Callable[[Json], str | None]) -> str | None:
        with anyio.move_on_after(_WAIT_SECONDS):
            while True:
                with suppress(LookupError):
                    if (found := await self._client.get_json(kind, key)) and (seen := outcome(found)):
                        return seen
                await anyio.sleep(0.05)
        return None


def _say(text: str) -> None:
    print(text, flush=True)


@asynccontextmanager
async def open_demo(namespace: str, controllers: Collection[str]) -> AsyncIterator[Demo]:
    """A sandbox with our CRDs and the install namespace."""
    _say("Starting etcd and kube-apiserver on loopback.")
    async with open_sandbox() as sandbox, connect(sandbox.kubeconfig) as client:
        await sandbox.install(crds())
        with suppress(AlreadyExistsError):
            await client.create(Namespace, {"metadata": {"name": namespace}})
        samples = [sample for sample in samples_for(namespace) if set(sample.controllers) <= set(controllers)]
        yield Demo(sandbox.kubeconfig, client, samples)
