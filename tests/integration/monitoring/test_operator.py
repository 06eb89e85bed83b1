from datetime import UTC, datetime, timedelta

from cdi_async import installation
from cdi_async.api.cdi import CDI
from cdi_async.api.core import Secret
from cdi_async.monitoring import operator
from cdi_async.pki.certificates import issue_authority, new_ec_key
from cdi_async.runtime import Controller
from tests.support.cluster_wide import Scratch
from tests.support.metrics import reports, series
from tests.support.waiting import eventually

READY = "kubevirt_cdi_cr_ready"
EXPIRATION = "cdi_certificate_expiration_timestamp_seconds"


async def test_readiness_keeps_its_value_during_a_rollout(kube):
    collector, _ = operator.collectors(kube.namespace, ())
    cached = set()

    async def note_version(context, key):
        cached.update(each.metadata.resource_version for each in context.cache.list(CDI))

    async with Scratch(kube) as cluster_wide, kube.running(Controller(CDI, note_version), tasks=[collector.task]) as it:
        it.registry.register(collector)
        await reports({(): -1}, it.registry, READY)
        await cluster_wide.create(CDI, "cdi", spec={}, metadata={"finalizers": [installation.FINALIZER]})
        for holding, value in (("Available", 1), ("Progressing", 1), ("Degraded", 0), ("Progressing", 0)):
            written = await kube.set_status(CDI, "cdi", conditions=[{"type": holding, "status": "True"}])
            await eventually(lambda written=written: written["metadata"]["resourceVersion"] in cached)
            assert series(it.registry, READY) == {(): value}
        await kube.patch(CDI, "cdi", {"metadata": {"finalizers": None}})
        await reports({(): -1}, it.registry, READY)


async def test_the_certificates_in_use_tell_when_they_expire(kube):
    now = datetime(2030, 1, 1, tzinfo=UTC)
    files = issue_authority("proxy", new_ec_key(), timedelta(days=1), now).files()
    damaged = files | {"tls.crt": b"\xff no certificate"}
    for name, data in {"proxy": files, "unrelated": files, "damaged": damaged}.items():
        await kube.client.create(
            Secret, {"metadata": {"name": name, "namespace": kube.namespace}, "type": "kubernetes.io/tls", "data": data}
        )
    _, collector = operator.collectors(kube.namespace, {"proxy", "damaged", "absent"})
    async with kube.running(tasks=[collector.task]) as manager:
        manager.registry.register(collector)
        await reports({("proxy",): now.timestamp() + 86400}, manager.registry, EXPIRATION, "secret")
        assert series(manager.registry, "cdi_certificate_not_before_timestamp_seconds") == {(): now.timestamp() - 300}
