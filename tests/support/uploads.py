"""The upload path on loopback: certificates, the token API behind the aggregator, the proxy, and upload pods."""

import asyncio
import base64
import hashlib
import json
import socket
import ssl
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import UTC, datetime, timedelta
from functools import cache

import aiohttp
from aiohttp.abc import AbstractResolver

from cdi_async import installation
from cdi_async.api import names
from cdi_async.api.core import Service
from cdi_async.api.storage import Claim
from cdi_async.pki import tokens
from cdi_async.pki.certificates import (
    Identity,
    bundle_pem,
    issue_authority,
    issue_leaf,
    key_pem,
    new_ec_key,
    new_rsa_key,
    public_key_pem,
)
from cdi_async.protocol.jobs import PROXY_CLIENT_NAME, Scratch, UploadJob, Volume
from cdi_async.runtime import RequestError
from cdi_async.servers.apiserver import api_server
from cdi_async.servers.upload_proxy import upload_proxy
from cdi_async.storage.object_names import upload_service
from cdi_async.tasks import background
from cdi_async.workers.upload import upload_server
from tests.support.waiting import eventually

MIB = 1 << 20
DAY = timedelta(days=1)
LOOPBACK = ("127.0.0.1", 0)

signing_key = cache(new_rsa_key)


class Signer:
    """An authority whose certificate is in `bundle`."""

    def __init__(self, bundle):
        self.pair = issue_authority(bundle.stem, new_ec_key(), DAY, datetime.now(UTC))
        self.bundle, self.pem = bundle, bundle_pem([self.pair.certificate])
        bundle.write_text(self.pem)

    def issue(self, directory, name, *hosts):
        directory.mkdir(parents=True, exist_ok=True)
        leaf = issue_leaf(Identity(name, hosts), new_ec_key(), self.pair, DAY, datetime.now(UTC))
        for file, content in leaf.files().items():
            (directory / file).write_bytes(content)
        return directory

    def trust(self, showing=None):
        """A client's context, as strict as Python 3.13's."""
        context = ssl.create_default_context(cadata=self.pem)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        if showing:
            context.load_cert_chain(showing / "tls.crt", showing / "tls.key")
        return context


class Names(AbstractResolver):
    """Stands in for the cluster's DNS: each name is a port on loopback."""

    def __init__(self):
        self.ports = {}

    async def resolve(self, host, port=0, family=socket.AF_INET):
        if host not in self.ports:
            raise OSError(None, f"no such host {host}")
        address = {"host": "127.0.0.1", "port": self.ports[host], "family": socket.AF_INET}
        return [{"hostname": host, "proto": 0, "flags": socket.AI_NUMERICHOST, **address}]

    async def close(self):
        pass


@asynccontextmanager
async def in_own_task(manager):
    """A fixture starts and ends in different tasks, which a context that holds a task group does not allow."""
    entered, leave = asyncio.get_running_loop().create_future(), asyncio.Event()

    async def hold():
        async with manager as value:
            entered.set_result(value)
            await leave.wait()

    task = asyncio.create_task(hold())
    await asyncio.wait([task, entered], return_when=asyncio.FIRST_COMPLETED)
    try:
        yield entered.result()
    finally:
        leave.set()
        await task


class Pods:
    """What upload pods and their senders need, with no cluster."""

    def __init__(self, directory):
        self.directory = directory
        self.servers, self.clients = Signer(directory / "servers.crt"), Signer(directory / "clients.crt")
        self.proxy_identity = self.clients.issue(directory / "proxy-client", PROXY_CLIENT_NAME)

    def job(self, name="disk", host="localhost", *, size=8 * MIB, archive=False, spool_limit=64 * MIB, **more):
        home = self.directory / name
        tls = self.servers.issue(home / "tls", "pod", host)
        (tls / "ca.crt").write_text(self.clients.pem)
        for part in ("data", "scratch"):
            (home / part).mkdir(exist_ok=True)
        image_format = more.pop("image_format", "")
        return UploadJob(
            volume=Volume(path=str(home / "data"), requested_bytes=size, archive=archive, format=image_format),
            scratch=Scratch(path=str(home / "scratch"), limit_bytes=spool_limit),
            **{"tls_directory": str(tls), "host": "127.0.0.1", "port": 0, **more},
        )

    def disk(self, name="disk"):
        return self.directory / name / "data" / "disk.img"


class Uploads(Pods):
    """Enter it to start the proxy. The test plays the controller through `pod`."""

    def __init__(self, kube, directory):
        super().__init__(directory)
        self.kube, self.names, self._stack = kube, Names(), AsyncExitStack()
        self.public = Signer(directory / "public.crt")
        self.tls = self.public.issue(directory / "tls", "server", "localhost", f"cdi-api.{kube.namespace}.svc")
        (directory / "id_rsa").write_bytes(key_pem(signing_key()))
        (directory / "id_rsa.pub").write_bytes(public_key_pem(signing_key()))

    def proxy(self):
        return upload_proxy(
            LOOPBACK,
            tls_directory=self.tls,
            client_tls_directory=self.proxy_identity,
            server_authorities=self.servers.bundle,
            public_key=self.directory / "id_rsa.pub",
            kubeconfig=self.kube.sandbox.kubeconfig,
            resolver=self.names,
        )

    async def __aenter__(self):
        self.port = await self._stack.enter_async_context(in_own_task(self.proxy()))
        self.url = f"https://localhost:{self.port}"
        connector = aiohttp.TCPConnector(ssl=self.public.trust(), force_close=True)
        self.http = await self._stack.enter_async_context(aiohttp.ClientSession(connector=connector))
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    def token(self, name="disk", age=timedelta(), lifetime=tokens.LIFETIME):
        grant = tokens.Grant.upload(self.kube.namespace, name)
        return tokens.sign(grant, signing_key(), datetime.now(UTC) - age, lifetime)

    async def send(self, data, name="disk", *, route="/v1beta1/upload", method="POST", token=None, **options):
        headers = {"Authorization": f"Bearer {token or self.token(name)}", **options.pop("headers", {})}
        async with self.http.request(method, self.url + route, data=data, headers=headers, **options) as answer:
            return answer.status, await answer.text()

    def host(self, name):
        return f"{upload_service(name)}.{self.kube.namespace}.svc"

    @asynccontextmanager
    async def pod(self, name="disk", *, make_claim=True, recorded=True, **options):
        """An upload server for this claim, which is marked ready and, if `recorded`, in the end Succeeded."""

        async def record():
            if (outcome := await server.outcome()).result == "complete":
                await self.record(name, outcome)

        if make_claim:
            content = "archive" if options.get("archive") else "kubevirt"
            await self.kube.claim(name, annotations={names.UPLOAD_TARGET: "", names.CONTENT_TYPE: content})
        async with upload_server(self.job(name, self.host(name), **options)) as server:
            self.names.ports[self.host(name)] = server.port
            await self.kube.annotate(Claim, name, {names.POD_READY: "true", names.POD_PHASE: "Running"})
            async with background() as tasks:
                if recorded:
                    tasks.start_soon(record)
                yield server

    async def record(self, name, outcome):
        done = {names.POD_PHASE: "Succeeded", names.SOURCE_DIGEST: outcome.receipt.digest} if outcome.receipt else {}
        await self.kube.annotate(Claim, name, {names.POD_READY: "false", names.POD_PHASE: "", **done})

    async def run_pod(self, name="disk", **options):
        """Play the controller for a claim that someone else makes, until its pod ends."""
        await self.kube.until(Claim, name)
        async with self.pod(name, make_claim=False, recorded=False, **options) as server:
            outcome = await server.outcome()
        await self.record(name, outcome)
        return outcome

    def api(self, **options):
        return api_server(
            LOOPBACK,
            tls_directory=self.tls,
            signing_key=self.directory / "id_rsa",
            **{"kubeconfig": self.kube.sandbox.kubeconfig, **options},
        )

    @asynccontextmanager
    async def aggregated_api(self, **options):
        """The token API, reached through kube-apiserver."""
        kube = self.kube

        async def served():
            try:
                return await kube.client.request("GET", f"/apis/{names.UPLOAD_API_VERSION}")
            except RequestError:
                return False

        async with self.api(**options) as port:
            await kube.create(Service, "cdi-api", spec={"type": "ExternalName", "externalName": "localhost"})
            spec = {
                "group": names.UPLOAD_GROUP,
                "version": "v1beta1",
                "groupPriorityMinimum": 1000,
                "versionPriority": 15,
                "service": {"namespace": kube.namespace, "name": "cdi-api", "port": port},
                "caBundle": base64.b64encode(self.public.pem.encode()).decode(),
            }
            await kube.create(installation.API_SERVICE, installation.UPLOAD_API, spec=spec)
            try:
                await eventually(served)
                yield port
            finally:
                await kube.delete(installation.API_SERVICE, installation.UPLOAD_API)


async def request_token(client, namespace, claim="disk"):
    path = f"/apis/{names.UPLOAD_API_VERSION}/namespaces/{namespace}/uploadtokenrequests"
    return json.loads(await client.request("POST", path, {"spec": {"pvcName": claim}}))["status"]["token"]


def sha256(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


async def begin(port, context, route, length, token="", *, method="POST", more=""):
    """A request of which only the head has been sent. Returns its reader and writer."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port, ssl=context, server_hostname="localhost")
    framing = "Transfer-Encoding: chunked" if length is None else f"Content-Length: {length}"
    headers = f"Host: x\r\nAuthorization: Bearer {token}\r\n{more}{framing}\r\n"
    writer.write(f"{method} {route} HTTP/1.1\r\n{headers}\r\n".encode())
    return reader, writer


async def status_of(reader, writer):
    try:
        return int((await reader.readline()).split()[1])
    finally:
        writer.close()


def receiving(server, size=1):
    """Waits until an upload server has taken that many bytes."""
    return eventually(lambda: server.server.registry.get_sample_value("cdi_uploadserver_received_bytes") >= size)
