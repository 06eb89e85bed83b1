"""What a server needs of its cluster: a client, a few objects kept current, and the TLS profile."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from cdi_async.api import names
from cdi_async.api.cdiconfig import CDIConfig
from cdi_async.pki.tls import TlsSettings
from cdi_async.runtime import Cache, Client, Key, Source, UnreadableError, WatchTiming
from cdi_async.runtime.auth.locate import Kubeconfig, find_cluster
from cdi_async.runtime.cache.informers import SharedInformers
from cdi_async.runtime.client.client import open_transport
from cdi_async.servers.tls_profiles import tls_settings
from cdi_async.tasks import background


@dataclass(frozen=True)
class Surroundings:
    client: Client
    cache: Cache

    def tls_settings(self) -> TlsSettings:
        config = None
        with suppress(UnreadableError):
            config = self.cache.get(CDIConfig, Key("", names.CONFIG))
        return tls_settings(config.spec.tls_security_profile if config else None)


@asynccontextmanager
async def surroundings(kubeconfig: Kubeconfig, *watched: Source[Any]) -> AsyncIterator[Surroundings]:
    """Entered once the CDIConfig, which may be absent, and everything `watched` have been read."""
    cluster = await find_cluster(kubeconfig)
    shared = SharedInformers(WatchTiming())
    config = Source(CDIConfig, fields=f"metadata.name={names.CONFIG}", optional=True)
    informers = {source.kind: shared.subscribe(source) for source in (config, *watched)}
    async with AsyncExitStack() as stack:
        watches = await stack.enter_async_context(open_transport(cluster, Counter(), pooled=False))
        requests = await stack.enter_async_context(open_transport(cluster, Counter()))
        tasks = await stack.enter_async_context(background())
        tasks.start_soon(shared.run, watches, requests)
        await shared.synced()
        yield Surroundings(Client(requests), Cache(informers))
