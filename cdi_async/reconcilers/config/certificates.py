"""Types that cache only the certificate of a Secret or ConfigMap, and never a private key."""

from msgspec import field

from cdi_async.api.core import ConfigMap, Secret
from cdi_async.runtime import Model, Resource

CA_KEY = "ca.crt"


class TlsEntry(Model, frozen=True, kw_only=True):
    pem: bytes | None = field(default=None, name="tls.crt")


class TlsSecret(Resource, frozen=True, kw_only=True):
    kind = Secret.kind

    data: TlsEntry = TlsEntry()


class CaEntry(Model, frozen=True, kw_only=True):
    pem: str = field(default="", name=CA_KEY)


class CaConfigMap(Resource, frozen=True, kw_only=True):
    kind = ConfigMap.kind

    data: CaEntry = CaEntry()
