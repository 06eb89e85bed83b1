"""A real etcd and kube-apiserver on loopback. Nothing schedules pods, binds claims or collects garbage."""

import json
import secrets
import socket
import tempfile
from collections.abc import AsyncIterator, Iterable
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

import anyio

from cdi_async.installation import CRD
from cdi_async.runtime import Client, Json, RequestError, Resource, connect
from cdi_async.sandbox.daemon import Daemon
from cdi_async.sandbox.field_check import unknown_fields
from cdi_async.sandbox.identity import write_pair
from cdi_async.sandbox.programs import SandboxError, program

_START_SECONDS = 150
# Variables, because each release of etcd refuses the flags that it does not know.
_ETCD_SETTINGS = {
    "ETCD_EXPERIMENTAL_WATCH_PROGRESS_NOTIFY_INTERVAL": "5s",  # Quiet watches get no bookmarks without it.
    "ETCD_UNSUPPORTED_ARCH": "arm64",
}


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Sandbox:
    """A control plane. `directory` holds an administrator's `kubeconfig`, the logs, and the CAs `ca` and `front-ca`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.kubeconfig = directory / "kubeconfig"
        self.port, self._etcd_port, self._peer_port = free_ports(3)
        self.server = f"https://127.0.0.1:{self.port}"
        self.etcd = f"http://127.0.0.1:{self._etcd_port}"
        self.token = secrets.token_hex()
        self._daemons: dict[str, Daemon] = {}

    async def start(self) -> None:
        here = self.directory
        write_pair(here, "ca", "sandbox")
        write_pair(here, "server", "kube-apiserver", issuer="ca")
        write_pair(here, "front-ca", "sandbox-front-proxy")
        write_pair(here, "front-client", "front-proxy-client", issuer="front-ca")
        (here / "tokens").write_text(f"{self.token},admin,admin,system:masters\n")
        self.write_kubeconfig(self.kubeconfig)
        flags = [
            f"--data-dir={here / 'etcd'}",
            f"--listen-client-urls={self.etcd}",
            f"--advertise-client-urls={self.etcd}",
            f"--listen-peer-urls=http://127.0.0.1:{self._peer_port}",
            "--unsafe-no-fsync",
        ]
        self._daemons["etcd"] = Daemon([await program("etcd"), *flags], here / "etcd.log", _ETCD_SETTINGS)
        await self.start_api_server()

    def write_kubeconfig(self, path: Path, *, user: Json | None = None, server: str | None = None) -> Path:
        """Write a kubeconfig for this cluster, as another user or through another address."""
        cluster = {"server": server or self.server, "certificate-authority": str(self.directory / "ca.crt")}
        document = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "sandbox",
            "clusters": [{"name": "sandbox", "cluster": cluster}],
            "users": [{"name": "sandbox", "user": {"token": self.token} if user is None else user}],
            "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": "sandbox"}}],
        }
        path.touch(mode=0o600)
        path.write_text(json.dumps(document, indent=2))
        return path

    async def start_api_server(self) -> None:
        here = self.directory
        flags = {
            "etcd-servers": self.etcd,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": self.port,
            "endpoint-reconciler-type": "none",
            "service-cluster-ip-range": "10.96.0.0/16",
            "tls-cert-file": here / "server.crt",
            "tls-private-key-file": here / "server.key",
            "client-ca-file": here / "ca.crt",
            "token-auth-file": here / "tokens",
            "authorization-mode": "RBAC",
            "service-account-issuer": "https://kubernetes.default.svc",
            "service-account-key-file": here / "server.key",
            "service-account-signing-key-file": here / "server.key",
            "requestheader-client-ca-file": here / "front-ca.crt",
            "requestheader-allowed-names": "front-proxy-client",
            "requestheader-username-headers": "X-Remote-User",
            "requestheader-group-headers": "X-Remote-Group",
            "requestheader-extra-headers-prefix": "X-Remote-Extra-",
            "proxy-client-cert-file": here / "front-client.crt",
            "proxy-client-key-file": here / "front-client.key",
            # Both wait for a controller manager: one for default accounts, one to remove its finalizers.
            "disable-admission-plugins": "ServiceAccount,StorageObjectInUseProtection",
        }
        command = [str(await program("kube-apiserver")), *(f"--{name}={value}" for name, value in flags.items())]
        self._daemons["kube-apiserver"] = Daemon(command, here / "kube-apiserver.log")
        async with connect(self.kubeconfig) as client:
            await self._until_served(client, "/readyz")
            await self._until_served(client, "/api/v1/namespaces/default")

    def kill_api_server(self) -> None:
        self._daemons.pop("kube-apiserver").kill()

    def stop(self) -> None:
        while self._daemons:
            self._daemons.popitem()[1].kill()

    async def install(self, crds: Iterable[Json]) -> None:
        """Apply CustomResourceDefinitions, and wait until their objects can be listed."""
        async with connect(self.kubeconfig) as client:
            paths = []
            for crd in crds:
                path, query = CRD.path(name=crd["metadata"]["name"]), {"fieldManager": "sandbox", "force": "true"}
                await client.request("PATCH", path, crd, query=query, content_type="application/apply-patch+yaml")
                spec = crd["spec"]
                version = next(version["name"] for version in spec["versions"] if version["storage"])
                paths.append(f"/apis/{spec['group']}/{version}/{spec['names']['plural']}")
            for path in paths:
                await self._until_served(client, path)

    async def check_fields(self, *resources: type[Resource]) -> None:
        """Raise `AssertionError` if one of these types declares a field that its kind does not have."""
        async with connect(self.kubeconfig) as client:
            problems = [problem for resource in resources for problem in await unknown_fields(client, resource)]
        if problems:
            raise AssertionError("\n".join(problems))

    async def new_namespace(self) -> str:
        """Create a namespace, and return its name."""
        name = f"test-{secrets.token_hex(4)}"
        async with connect(self.kubeconfig) as client:
            await client.request("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        return name

    async def _until_served(self, client: Client, path: str) -> None:
        with anyio.move_on_after(_START_SECONDS):
            while True:
                for daemon in self._daemons.values():
                    if failure := daemon.failure():
                        raise SandboxError(f"The sandbox did not start: {failure}")
                with suppress(RequestError):
                    await client.request("GET", path)
                    return
                await anyio.sleep(0.1)
        raise SandboxError(f"The sandbox did not serve {path} within {_START_SECONDS} s. Is this machine overloaded?")


@asynccontextmanager
async def open_sandbox() -> AsyncIterator[Sandbox]:
    """A running sandbox, whose processes and files go when the block ends."""
    with tempfile.TemporaryDirectory(prefix="cdi-async-sandbox-") as directory:
        sandbox = Sandbox(Path(directory))
        try:
            await sandbox.start()
            yield sandbox
        finally:
            sandbox.stop()
