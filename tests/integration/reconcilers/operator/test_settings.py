"""The chart's values that the operator carries out, and the rotation of the signing key."""

import base64
import ssl
from datetime import UTC, datetime, timedelta

from cdi_async import installation as kinds
from cdi_async.api import names
from cdi_async.pki import signing_key, tokens
from cdi_async.reconcilers.operator.settings import ProxyService
from tests.support.installation import COMPONENTS
from tests.support.kube import annotations, idle, total, writes
from tests.support.waiting import eventually

PROXY = "cdi-uploadproxy"


def content(secret, key):
    return base64.b64decode(secret["data"][key])


async def test_the_proxys_service_is_exposed_and_taken_back(installation, kube):
    exposed = ProxyService(
        type="LoadBalancer",
        port=8443,
        node_port=30443,
        annotations={"example.com/pool": "inside"},
        load_balancer_source_ranges=("192.0.2.0/24",),
    )
    async with installation.operator(proxy_service=exposed):
        await installation.create()
        await installation.deployed()
    service = await kube.get(kinds.SERVICE, PROXY)
    spec, (port,) = service["spec"], service["spec"]["ports"]
    assert (spec["type"], spec["loadBalancerSourceRanges"]) == ("LoadBalancer", ["192.0.2.0/24"])
    assert (port["port"], port["nodePort"], annotations(service)["example.com/pool"]) == (8443, 30443, "inside")

    async with installation.operator(proxy_service=exposed) as again:
        await eventually(lambda: total(again, "controller_runtime_reconcile_total", controller="operator"))
        await idle(again)
        assert writes(again) == 0

    async with installation.operator():
        plain = await kube.until(kinds.SERVICE, PROXY, lambda it: it["spec"]["type"] == "ClusterIP")
    assert plain["spec"]["ports"] == [{"name": "upload", "port": 443, "protocol": "TCP", "targetPort": 8443}]
    assert "example.com/pool" not in annotations(plain)
    assert plain["spec"]["clusterIP"] == spec["clusterIP"]


async def test_replicas_are_spread_and_metrics_can_need_a_token(installation, kube):
    zones = {"maxSkew": 1, "topologyKey": "topology.kubernetes.io/zone", "whenUnsatisfiable": "DoNotSchedule"}

    def proxy_may_review():
        return installation.may(PROXY, "create", "tokenreviews", group="authentication.k8s.io")

    async with installation.operator():
        await installation.create(infra={"topologySpreadConstraints": [zones]})
        await installation.deployed()
    assert not await proxy_may_review()
    for name in COMPONENTS:
        pod, own = await installation.pod_spec(name), {"labelSelector": {"matchLabels": {"cdi.kubevirt.io": name}}}
        assert pod["topologySpreadConstraints"] == [zones | own]
        preferred = pod["affinity"]["podAntiAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"]
        assert [each["podAffinityTerm"] for each in preferred] == [
            own | {"topologyKey": key} for key in ("kubernetes.io/hostname", "topology.kubernetes.io/zone")
        ]

    async with installation.operator(metrics_authenticated=True):
        for name in COMPONENTS:
            await kube.until(kinds.DEPLOYMENT, name, lambda it: "--metrics-authenticated" in str(it["spec"]))
        await eventually(proxy_may_review)
    (volume,) = (await installation.pod_spec("cdi-deployment"))["volumes"]
    certificate = content(await kube.get(kinds.SECRET, volume["secret"]["secretName"]), "tls.crt")
    assert b"cdi-prometheus-metrics" in ssl.PEM_cert_to_DER_cert(certificate.decode())


async def test_raising_the_generation_replaces_the_signing_key(installation, kube, monkeypatch):
    monkeypatch.setattr(signing_key, "PROPAGATION", timedelta(seconds=0.5))
    flags, grant = {"api": {"token-lifetime": "3600"}}, tokens.Grant.upload("team", "disk")
    async with installation.operator():
        await installation.create(flags=flags)
        await installation.deployed()
        old = content(await kube.get(kinds.SECRET, names.SIGNING_KEY), "id_rsa")
        token = tokens.sign(grant, tokens.read_signing_key(old), datetime.now(UTC), timedelta(hours=1))

        await installation.change(flags=flags, certConfig={"tokenKeyGeneration": 1})
        secret = await kube.until(
            kinds.SECRET, names.SIGNING_KEY, lambda it: annotations(it)["cdi.kubevirt.io/tokenKeyGeneration"] == "1"
        )
    assert content(secret, "id_rsa") != old
    published = tokens.read_public_keys(content(secret, "id_rsa.pub"))
    assert tokens.verify(token, published, datetime.now(UTC) + timedelta(minutes=50)) == grant
