import base64
import json
import sys
from contextlib import AsyncExitStack, chdir, suppress
from pathlib import Path

import aiohttp
import pytest
from greeting_operator import webhook
from greetings import Greeting, crd

from cdi_async.api import names
from cdi_async.api.core import ConfigMap
from cdi_async.api.crds import crds
from cdi_async.api.datasource import DataSource
from cdi_async.installation import MUTATING_WEBHOOK
from cdi_async.runtime import ApiError, eventually
from cdi_async.sandbox.control_plane import free_ports
from tests.support.kube import LEASE, NAMESPACE, Kube, annotations, condition
from tests.support.program import run, started

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("example", ["key_counter.py", "embedded.py"])
async def test_an_example_without_a_cluster_says_so_in_one_line(example):
    status, output = await run(sys.executable, EXAMPLES / example, 0)
    assert (status, output.count("\n"), "No current context" in output) == (1, 1, True), output


async def test_the_key_counter(kube):
    await kube.create(ConfigMap, "left-alone", data={"a": ""})
    await kube.create(ConfigMap, "counted", labels={"example.com/count": ""}, data={"a": "", "b": ""})
    async with started(sys.executable, EXAMPLES / "key_counter.py", env={"KUBECONFIG": kube.sandbox.kubeconfig}):
        await kube.until(ConfigMap, "counted", lambda found: annotations(found)["example.com/keys"] == "2")
        await kube.event("counted", "Counted", "It has 2 keys")
    assert not annotations(await kube.get(ConfigMap, "left-alone"))


async def test_the_embedded_controllers_live_as_long_as_their_host(own_kube):
    kube, [port] = own_kube, free_ports(1)
    await kube.sandbox.install(crds())
    await kube.create(NAMESPACE, "cdi")
    await kube.create(DataSource, "empty", spec={"source": {}})
    command = sys.executable, EXAMPLES / "embedded.py", port
    async with started(*command, env={"KUBECONFIG": kube.sandbox.kubeconfig}) as host:
        await kube.until(DataSource, "empty", lambda found: condition(found, "Ready")["reason"] == "NoSource")
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as http:
            answers = [await (await http.get(path)).text() for path in ("/", "/readyz")]
        assert answers == ["Hello from your own application\n", "ok"]
        host.process.terminate()
        assert await host.ended() == 0
    assert "Traceback" not in host.output
    lease = await Kube(kube.sandbox, kube.client, "cdi").get(LEASE, names.CONTROLLER_LEASE)
    assert lease["spec"]["holderIdentity"] == ""


async def test_the_greeting_operator(kube, tmp_path):
    async def signed():
        body, path = {"apiVersion": "example.com/v1", "kind": "Greeting", **hello}, Greeting.kind.path(kube.namespace)
        with suppress(ApiError):  # The operator is not listening yet.
            return annotations(json.loads(await kube.client.request("POST", path, body, query={"dryRun": "All"})))

    hello = {"metadata": {"name": "hello"}, "spec": {"text": "Hello"}}
    [port], keys = free_ports(1), kube.sandbox.directory
    await kube.sandbox.install([crd])
    target = {"url": f"https://localhost:{port}", "caBundle": base64.b64encode((keys / "ca.crt").read_bytes()).decode()}
    [hook] = webhook.manifest("sign.example.com", target, operations=["CREATE"])["webhooks"]
    hook["namespaceSelector"] = {"matchLabels": {"kubernetes.io/metadata.name": kube.namespace}}
    command = sys.executable, EXAMPLES / "greeting_operator.py", port, keys / "server.crt", keys / "server.key"
    with chdir(tmp_path):
        async with AsyncExitStack() as stack:
            await kube.create(MUTATING_WEBHOOK, kube.namespace, webhooks=[hook])
            stack.push_async_callback(kube.delete, MUTATING_WEBHOOK, kube.namespace)
            await stack.enter_async_context(started(*command, env={"KUBECONFIG": kube.sandbox.kubeconfig}))
            assert await eventually(signed) == {"example.com/author": "admin"}
            await kube.create(Greeting, "hello", spec=hello["spec"])
            found = await kube.until(Greeting, "hello", lambda found: condition(found, "Ready")["status"] == "True")
            file = tmp_path / f"{found['metadata']['uid']}.txt"
            assert file.read_text() == (await kube.get(ConfigMap, "hello"))["data"]["text"] == "Hello"
            await kube.delete(Greeting, "hello")
            await kube.gone(Greeting, "hello")
            assert not file.exists()
