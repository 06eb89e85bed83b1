"""The real token API, upload proxy and upload servers, on loopback, for pods that the controller makes.

A server runs in this process, with its pod's Secret and a directory for its volume. A pod's name resolves only while
its Service exists.
"""

import asyncio
import shutil
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import msgspec

from cdi_async.api import names
from cdi_async.api.core import Pod, Secret, Service
from cdi_async.pki.store import CertificateStore
from cdi_async.protocol.jobs import PROXY_CLIENT_NAME, Scratch, UploadJob, Volume
from cdi_async.runtime import Key
from cdi_async.tasks import background
from cdi_async.workers.upload import upload_server
from tests.support.uploads import MIB, Uploads, in_own_task, sha256
from tests.support.volumes import job_of, uid

DISK_BYTES = 4 * MIB  # Whatever the claim asks for.


class UploadServers:
    def __init__(self, uploads, ledger, tasks):
        self._uploads, self._ledger, self._tasks = uploads, ledger, tasks
        self._outcomes = {}  # By the UID of the pod; None while its server runs.

    async def outcome(self, context, pod, claim):
        """What the pod's server has ended with, if it has. The first call starts it."""
        if pod.metadata.uid not in self._outcomes and (job := await self._mount(context.client, pod)):
            self._outcomes[pod.metadata.uid] = None
            self._tasks.start_soon(self._run, context.cache, pod, claim, job)
        return self._outcomes.get(pod.metadata.uid)

    async def _mount(self, client, pod):
        (name,) = (each.secret.secret_name for each in pod.spec.volumes if each.secret)
        secret, live = await client.get(Secret, Key(pod.namespace, name)), await client.get_json(Pod.kind, pod.key)
        if not (secret and live and uid(live) == pod.metadata.uid):
            return None
        home = self._uploads.directory / pod.metadata.uid
        for part in ("tls", "data", "scratch"):
            (home / part).mkdir(parents=True)
        for file, content in secret.data.items():
            (home / "tls" / file).write_bytes(content)
        job = msgspec.convert(job_of(live), UploadJob)
        volume = Volume(path=str(home / "data"), requested_bytes=DISK_BYTES, preallocate=job.volume.preallocate)
        scratch = Scratch(path=str(home / "scratch"), limit_bytes=job.scratch.limit_bytes)
        return UploadJob(volume=volume, scratch=scratch, tls_directory=str(home / "tls"), host="127.0.0.1", port=0)

    async def _run(self, cache, pod, claim, job):
        async with upload_server(job) as server, background() as tasks:
            tasks.start_soon(self._keep_reachable, cache, pod, server.port, tasks.cancel_scope)
            outcome = await server.outcome()
            if outcome.result == "complete":
                written = self._uploads.disk(pod.metadata.uid).read_bytes()
                self._ledger.complete(pod, claim, digest=sha256(written))
            self._outcomes[pod.metadata.uid] = msgspec.to_builtins(outcome)
        shutil.rmtree(self._uploads.directory / pod.metadata.uid)

    async def _keep_reachable(self, cache, pod, port, server_scope):
        """Until the pod is deleted or evicted, which stops its server."""
        service, ports = Key(pod.namespace, pod.labels["service"]), self._uploads.names.ports
        host = f"{service.name}.{service.namespace}.svc"
        try:
            while (now := cache.get(Pod, pod.key)) and now.metadata.uid == pod.metadata.uid:
                if now.terminating or now.finished:
                    break
                if cache.get(Service, service):
                    ports[host] = port
                else:
                    ports.pop(host, None)
                await asyncio.sleep(0.1)
            server_scope.cancel()
        finally:
            if ports.get(host) == port:
                del ports[host]


@asynccontextmanager
async def open_upload_path(home, directory, stand_in):
    """Yields the `Uploads` whose proxy trusts, and is trusted by, the pods of the controller in `home`."""
    directory.mkdir()
    uploads = Uploads(home, directory)
    store = CertificateStore(home.client, home.namespace, labels=names.CONTROLLER_LABELS)
    servers = await store.obtain_authority(names.UPLOAD_SERVER_SIGNER, datetime.now(UTC))
    uploads.servers.bundle.write_text(servers.bundle_pem)
    uploads.clients.pair = (await store.obtain_authority(names.UPLOAD_CLIENT_SIGNER, datetime.now(UTC))).signer
    uploads.clients.issue(uploads.proxy_identity, PROXY_CLIENT_NAME)
    async with uploads, in_own_task(uploads.aggregated_api()), background() as tasks:
        stand_in.real_worker = UploadServers(uploads, stand_in.ledger, tasks).outcome
        yield uploads
