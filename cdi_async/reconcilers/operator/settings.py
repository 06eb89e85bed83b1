"""The operator's command-line settings."""

import msgspec

from cdi_async.runtime.objects import Json
from cdi_async.version import __version__


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    namespace: str
    image: str
    pull_policy: str = "IfNotPresent"
    proxy_tls_secret: str = ""  # The admin's own certificate for the upload proxy.
    resources: dict[str, Json] = msgspec.field(default_factory=dict)  # By the Deployment's name.
    rollout: str = ""  # Put on the CDI resource once these settings are in effect.
    version: str = __version__
