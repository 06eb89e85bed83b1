"""The operator's command-line settings."""

from typing import Literal

import msgspec

from cdi_async.runtime.objects import Json
from cdi_async.version import __version__


class ProxyService(msgspec.Struct, frozen=True, kw_only=True, rename="camel", forbid_unknown_fields=True):
    """How the Service of the upload proxy is exposed."""

    type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    port: int = 443
    node_port: int | None = None
    annotations: dict[str, str] = {}
    load_balancer_source_ranges: tuple[str, ...] = ()


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    namespace: str
    image: str
    pull_policy: str = "IfNotPresent"
    proxy_tls_secret: str = ""  # The admin's own certificate for the upload proxy.
    proxy_service: ProxyService = ProxyService()
    metrics_authenticated: bool = False
    resources: dict[str, Json] = msgspec.field(default_factory=dict)  # By the Deployment's name.
    rollout: str = ""  # Put on the CDI resource once these settings are in effect.
    version: str = __version__
