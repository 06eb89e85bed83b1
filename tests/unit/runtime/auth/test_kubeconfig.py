import json
import subprocess
import sys

import pytest
import yaml

from cdi_async.runtime import ConfigError
from cdi_async.runtime.auth.locate import find_cluster
from tests.support.scripted import write_kubeconfig

PLAIN = """\
apiVersion: v1
kind: Config
current-context: here
preferences: {}
clusters:
- name: here
  cluster:
    server: https://api.example:6443
    extensions: null
contexts:
- name: here
  context: {cluster: here, user: me, namespace: team}
users:
- name: me
  user:
    token: hunter2
"""
SAVED = {
    "plain": PLAIN.encode(),
    "BOM and CRLF": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16, from PowerShell": PLAIN.encode("utf-16"),
    "JSON with tabs": json.dumps(yaml.safe_load(PLAIN), indent="\t").encode(),
    "document markers": f"---\n{PLAIN}---\n".encode(),
    "trailing blanks": PLAIN.replace("\n", " \t\n").encode(),
    "a Latin-1 comment": f"# Zoë\n{PLAIN}".encode("latin-1"),
    "a name like a date": PLAIN.replace("here", "2024-01-01").encode(),
    "a slash after the server": PLAIN.replace("6443", "6443/").encode(),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
async def test_files_as_people_save_them(tmp_path, content):
    (tmp_path / "config").write_bytes(content)
    cluster = await find_cluster(tmp_path / "config")
    assert (cluster.server, cluster.namespace) == ("https://api.example:6443", "team")
    assert (await cluster.credentials.current()).authorization == "Bearer hunter2"


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))
TOKEN = "token: hunter2"
BROKEN = {
    "empty": ("", "No current context"),
    "not YAML": (PLAIN.replace(TOKEN, "token: hunter2: ["), "not valid YAML at line 16"),
    "another document": ("hunter2", "is not a kubeconfig"),
    "aliases without end": (BOMB, "not valid YAML"),
    "an unknown context": (PLAIN.replace("current-context: here", "current-context: x"), r"\(there are: here\)"),
    "an unknown cluster": (PLAIN.replace("cluster: here", "cluster: x"), "has no server"),
    "a server that is no URL": (PLAIN.replace("api.example:6443", "me:hunter2@api:port"), "server is not a URL"),
    "an authority that is not base64": (PLAIN.replace("extensions: null", "certificate-authority-data: '!'"), "base64"),
    "an authority that is not PEM": (PLAIN.replace("extensions: null", "certificate-authority-data: eA=="), "PEM"),
    "a missing authority": (PLAIN.replace("extensions: null", "certificate-authority: gone"), "Cannot read.*gone"),
    "a missing token file": (PLAIN.replace(TOKEN, "tokenFile: gone"), "Cannot read the tokenFile"),
    "a token of two lines": (PLAIN.replace(TOKEN, r'token: "hunter2\nX-Evil: 1"'), "line break"),
    "a certificate without a key": (PLAIN.replace(TOKEN, "client-certificate-data: eA=="), "not a matching"),
    "a provider that kubectl dropped": (PLAIN.replace(TOKEN, "auth-provider: {name: gcp}"), "credential plugin"),
}


async def log_in(*arguments):
    cluster = await find_cluster(*arguments)
    cluster.tls((await cluster.credentials.current()).certificate)


@pytest.mark.parametrize(("content", "words"), BROKEN.values(), ids=BROKEN)
async def test_a_broken_file_gets_one_line_without_its_secrets(tmp_path, content, words):
    (tmp_path / "config").write_text(content)
    with pytest.raises(ConfigError, match=words) as caught:
        await log_in(tmp_path / "config")
    assert "hunter2" not in str(caught.value)
    assert "\n" not in str(caught.value)


async def test_the_order_is_argument_variable_pod_home(tmp_path, monkeypatch):
    def config(path):
        return write_kubeconfig(path, {"server": f"https://{path.name}.example"})

    with pytest.raises(ConfigError, match="No kubeconfig found"):
        await find_cluster()
    (tmp_path / ".kube").mkdir()
    config(tmp_path / ".kube/config")
    assert (await find_cluster()).server == "https://config.example"
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "variable"))
    with pytest.raises(ConfigError, match="No file in KUBECONFIG"):
        await find_cluster()
    config(tmp_path / "variable")
    assert (await find_cluster()).server == "https://variable.example"
    assert (await find_cluster(config(tmp_path / "argument"))).server == "https://argument.example"
    with pytest.raises(ConfigError, match="Cannot read the kubeconfig"):
        await find_cluster(tmp_path / "missing")


async def test_in_a_list_the_first_file_wins_and_paths_start_from_their_own_file(tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/token").write_text("beside\n")
    (tmp_path / "first").write_text(PLAIN.replace("user: me", "user: far"))
    (tmp_path / "other/second").write_text(
        "current-context: there\n"
        "clusters: [{name: here, cluster: {server: 'https://loser.example'}}]\n"
        "contexts: [{name: there, context: {cluster: here, user: me}}]\n"
        "users: [{name: far, user: {tokenFile: token}}]\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KUBECONFIG", ":missing:first:other/second")
    cluster, chosen = await find_cluster(), await find_cluster(None, "there")
    monkeypatch.chdir("/")
    assert (cluster.server, cluster.namespace) == ("https://api.example:6443", "team")
    assert (await cluster.credentials.current()).authorization == "Bearer beside"
    assert (chosen.server, chosen.namespace) == ("https://api.example:6443", "default")


def test_controllers_load_neither_kubernetes_asyncio_nor_other_unused_parts(tmp_path):
    (tmp_path / "config").write_text(PLAIN)
    program = """
import asyncio, sys, cdi_async
from cdi_async.runtime.auth.locate import find_cluster
cdi_async.create_manager()
unused = [name for name in sys.modules if name.endswith(("kubernetes_asyncio", "runtime.webhooks", "crd.openapi"))]
print(asyncio.run(find_cluster(sys.argv[1])).server, unused, "kubernetes_asyncio" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path / "config"], text=True)
    assert output == "https://api.example:6443 [] False\n"
