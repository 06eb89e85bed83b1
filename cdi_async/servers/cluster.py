"""What a server needs of its cluster: a client, a few objects kept current, and the TLS profile."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from cdi_async.api import names
from cdi_async.api.cdiconfig import CDIConfig
from cdi_async.pki.tls import TlsSettings
from cdi_async.runtime import Cache, Client, Key, Source, UnreadableError, connect, open_cache
from cdi_async.runtime.auth.locate import Kubeconfig
from cdi_async.servers.tls_profiles import tls_settings


@dataclass(frozen=True)
class Cluster:
    client: Client
    cache: Cache

    def tls_settings(self) -> TlsSettings:
        config = None
        with suppress(UnreadableError):
            config = self.cache.get(CDIConfig, Key("", names.CONFIG))
        return tls_settings(config.spec.tls_security_profile if config else None)


@asynccontextmanager
async def open_cluster(
    kubeconfig: Kubeconfig, *watched: Source[Any], context: str | None = None
) -> AsyncIterator[Cluster]:
    """Connect, and cache the CDIConfig, which may be absent, and the sources in `watched`."""
    config = Source(CDIConfig, fields=f"metadata.name={names.CONFIG}", optional=True)
    async with connect(kubeconfig, context=context) as client, open_cache(client, config, *watched) as cache:
        yield Cluster(client, cache)
