"""A real Prometheus scrapes the installation, as the chart's ServiceMonitor tells it to."""

import json
import re

import pytest

from tests.e2e.harness.cluster import eventually
from tests.e2e.harness.imports import http
from tests.e2e.harness.prometheus import Prometheus, install_stand_in_crds

MONITORED = {
    "serviceMonitor": {"enabled": True, "interval": "2s"},
    "prometheusRule": {"enabled": True, "blockedSeconds": 2, "runbookUrl": "https://docs.example/monitoring.md"},
    "grafanaDashboard": {"enabled": True},
}
PODS = ["cdi-apiserver", "cdi-deployment", "cdi-operator", "cdi-uploadproxy"]
DISK = bytes(range(256)) * 4096


@pytest.fixture
def prometheus(node, release, tmp_path):
    install_stand_in_crds(node)
    return Prometheus(release, tmp_path)


def scraped(prometheus):
    """The Deployments whose pods answer, once all do."""
    prometheus.until(f"sum(up) == {len(prometheus.targets)}")
    return sorted(labels["pod"].rsplit("-", 2)[0] for labels, _ in prometheus.query("up"))


def test_a_blocked_volume_fires_an_alert_and_every_panel_has_data(node, release, prometheus, imports, namespace, web):
    release.install(MONITORED)
    url = web.put("monitored.raw", DISK)
    template = {"spec": {"source": http(url), "storage": {"resources": {"requests": {"storage": "16Mi"}}}}}
    cron = {"schedule": "", "managedDataSource": "never", "template": template}
    with prometheus.running():
        assert scraped(prometheus) == PODS
        ((_, before),) = prometheus.until('cdi_transferred_bytes_total{kind="import"}')
        node.apply(
            imports.data_volume("fine", http(url)),
            imports.data_volume("stuck", http(url, secretRef="absent")),
            imports.manifest("DataImportCron", "never", "cdi.kubevirt.io/v1beta1", spec=cron),
        )
        prometheus.until(f'ALERTS{{alertname="CDIVolumeBlocked", alertstate="firing", namespace="{namespace}"}}')
        (alert,) = (
            each for each in prometheus.api("alerts")["alerts"] if each["labels"].get("reason") == "FailedMount"
        )
        assert alert["annotations"]["runbook_url"] == "https://docs.example/monitoring.md#cdivolumeblocked"
        assert f"cdi-async status -n {namespace}" in alert["annotations"]["description"]

        prometheus.until(f'cdi_transferred_bytes_total{{kind="import"}} >= {before + len(DISK)}')
        prometheus.until('cdi_transfer_duration_seconds_count{kind="import"} > 0')
        prometheus.until("kubevirt_cdi_cr_ready == 1 and on() kubevirt_cdi_operator_up == 1")
        prometheus.until(f'kubevirt_cdi_dataimportcron_outdated{{exported_namespace="{namespace}"}} == 1')
        assert len(prometheus.query("cdi_certificate_expiration_timestamp_seconds > time()")) == 7
        assert {rule["health"] for group in prometheus.api("rules")["groups"] for rule in group["rules"]} == {"ok"}

        dashboard = json.loads(
            node.get("configmap", "cdi-async-dashboard", release.namespace)["data"]["cdi-async.json"]
        )
        queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
        for query in queries:
            assert prometheus.query(query.replace("$namespace", namespace).replace("$__rate_interval", "1m")), query
        # `or vector(0)` would hide a misspelt name.
        named = set(re.findall(r"\b(?:kubevirt_)?cdi_\w+", json.dumps(dashboard)))
        assert named <= set(prometheus.api("label/__name__/values"))


def test_authenticated_metrics_reach_prometheus_and_nobody_else(node, release, prometheus, namespace):
    release.install(MONITORED | {"metrics": {"authenticated": True}})
    # The kubelet would bring the new certificate into the operator's pod only at its next round, a minute away.
    node.kubectl(
        "annotate", "pods", "-n", release.namespace, "-l", "name=cdi-operator", f"woken-by={namespace}", "--overwrite"
    )
    eventually(lambda: node.get("serviceaccount", "default", namespace), "the tenant's account")
    tenant = ("--oauth2-bearer", node.kubectl("create", "token", "default", "-n", namespace).strip())

    def status(url, *options):
        quiet = ("--silent", "--insecure", "--noproxy", "*", "--output", "/dev/null", "--write-out", "%{http_code}")
        return node.run("curl", *quiet, *options, url).stdout

    with prometheus.running():
        assert scraped(prometheus) == PODS
    for pod, url in prometheus.targets.items():
        assert (url[:6], status(url), status(url, *tenant)) == ("https:", "401", "403"), pod
        if pod.startswith(("cdi-operator", "cdi-deployment")):
            assert status(url.replace("https", "http").replace(":8443", ":8444")) == "404"
