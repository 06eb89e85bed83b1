"""The operator's metrics: whether the installation is ready, and when its certificates expire."""

from collections.abc import Collection, Iterator
from functools import partial

from msgspec import field
from prometheus_client.core import GaugeMetricFamily, Metric

from cdi_async import installation
from cdi_async.api.cdi import CDI
from cdi_async.monitoring.collector import CacheCollector
from cdi_async.pki.certificates import read_bundle
from cdi_async.runtime import Context, Model, Resource, Source

_UNKNOWN = -1


class _Files(Model, frozen=True, kw_only=True):
    certificate: bytes = field(default=b"", name="tls.crt")


class _TlsSecret(Resource, frozen=True, kw_only=True):
    """A Secret without its key, which has no business in a cache."""

    kind = installation.SECRET

    data: _Files = _Files()


def collectors(namespace: str, secrets: Collection[str]) -> list[CacheCollector]:
    """`secrets` are the names of the TLS Secrets that are in use."""
    tls_secrets = Source(_TlsSecret, namespace=namespace, fields="type=kubernetes.io/tls")
    return [
        CacheCollector("readiness", _Readiness(), Source(CDI, optional=True)),
        CacheCollector("certificate", partial(_validity, secrets), tls_secrets),
    ]


class _Readiness:
    """A rollout that is under way leaves the value as it was."""

    def __init__(self) -> None:
        self._value = _UNKNOWN

    def __call__(self, context: Context) -> Iterator[Metric]:
        resources = context.cache.list(CDI, skip_unreadable=True)
        installed = next((each for each in resources if installation.FINALIZER in each.metadata.finalizers), None)
        holding = {each.type for each in installed.status.conditions if each.holds} if installed else set()
        if not installed:
            self._value = _UNKNOWN
        elif "Available" in holding:
            self._value = 1
        elif "Progressing" not in holding:
            self._value = 0
        yield GaugeMetricFamily("kubevirt_cdi_cr_ready", "1 if CDI is available, 0 if not, -1 if unknown.", self._value)


def _validity(secrets: Collection[str], context: Context) -> Iterator[Metric]:
    start, end = (
        GaugeMetricFamily(f"cdi_certificate_{name}_timestamp_seconds", meaning, labels=("secret",))
        for name, meaning in (("not_before", "When it became valid."), ("expiration", "When it expires."))
    )
    for secret in context.cache.list(_TlsSecret, skip_unreadable=True):
        if secret.name in secrets and (chain := read_bundle(secret.data.certificate.decode(errors="replace"))):
            start.add_metric((secret.name,), chain[0].not_valid_before_utc.timestamp())
            end.add_metric((secret.name,), chain[0].not_valid_after_utc.timestamp())
    yield from (start, end)
