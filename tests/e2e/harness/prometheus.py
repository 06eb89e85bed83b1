"""Debian's Prometheus, on the node. Like the Prometheus operator, this turns the chart's objects into its files."""

import base64
import json
from contextlib import contextmanager

from cdi_async.runtime import Kind
from tests.e2e.harness.cluster import eventually
from tests.e2e.harness.node import CACHE
from tests.e2e.harness.sources import answers, curl, ports, serving
from tests.support.kube import open_crd

PROGRAMS = CACHE / "servers/debian/usr/bin"  # Filled by install-tools.sh.
_API = "monitoring.coreos.com/v1"
_KINDS = (Kind(_API, "ServiceMonitor", "servicemonitors"), Kind(_API, "PrometheusRule", "prometheusrules"))


def install_stand_in_crds(cluster):
    cluster.apply(*map(open_crd, _KINDS))
    cluster.kubectl("wait", "--for=condition=Established", *(f"crd/{kind}" for kind in _KINDS))


class Prometheus:
    def __init__(self, release, directory):
        self._node, self._namespace, self._directory = release.cluster, release.namespace, directory
        self._address = f"127.0.0.1:{next(ports)}"
        self.targets = {}  # The URL of each pod's metrics.

    @contextmanager
    def running(self):
        monitor, rules = (self._get(str(kind), "cdi-async")["spec"] for kind in _KINDS)
        selector = ",".join(f"{key}={value}" for key, value in monitor["selector"]["matchLabels"].items())
        slices = self._node.list("endpointslices", "-n", self._namespace, "-l", selector)
        config = {
            "global": {"evaluation_interval": "1s"},
            "rule_files": [self._file("rules.json", json.dumps(rules))],
            "scrape_configs": [self._job(endpoint, slices) for endpoint in monitor["endpoints"]],
        }
        command = (
            PROGRAMS / "prometheus",
            f"--config.file={self._file('config.json', json.dumps(config))}",
            f"--storage.tsdb.path={self._directory / 'data'}",
            f"--web.listen-address={self._address}",
        )
        ready = f"http://{self._address}/-/ready"
        with serving(self._node, self._directory, command, lambda: answers(self._node, ready)):
            eventually(lambda: curl(self._node, ready, check=False).returncode == 0, "Prometheus to be ready")
            yield self

    def query(self, expression):
        """The labels and value of each series."""
        found = self.api("query", "--data-urlencode", f"query={expression}")["result"]
        return [(each["metric"], float(each["value"][1])) for each in found]

    def until(self, expression):
        return eventually(lambda: self.query(expression), f"Prometheus to have {expression}", timeout=150)

    def api(self, path, *options):
        return json.loads(curl(self._node, f"http://{self._address}/api/v1/{path}", *options).stdout)["data"]

    def _job(self, endpoint, slices):
        name, scheme = endpoint["port"], endpoint.get("scheme", "http")
        addresses = {
            pod["targetRef"]["name"]: f"{pod['addresses'][0]}:{port['port']}"
            for each in slices
            for port in each["ports"] or ()
            for pod in each["endpoints"] or ()
            if port["name"] == name and pod["conditions"]["ready"]
        }
        self.targets |= {pod: f"{scheme}://{address}/metrics" for pod, address in addresses.items()}
        job = {
            "job_name": name,
            "scheme": scheme,
            "scrape_interval": endpoint["interval"],
            "static_configs": [
                {"targets": [address], "labels": {"namespace": self._namespace, "pod": pod}}
                for pod, address in addresses.items()
            ],
            "metric_relabel_configs": [
                {"source_labels": each["sourceLabels"], "regex": each["regex"], "target_label": each["targetLabel"]}
                for each in endpoint.get("metricRelabelings", ())
            ],
        }
        if tls := endpoint.get("tlsConfig"):
            bundle = tls["ca"]["configMap"]
            pem = self._get("configmap", bundle["name"])["data"][bundle["key"]]
            job["tls_config"] = {"server_name": tls["serverName"], "ca_file": self._file(f"{name}.crt", pem)}
        if secret := endpoint.get("authorization", {}).get("credentials"):
            data = eventually(lambda: self._get("secret", secret["name"]).get("data"), "the reader's token")
            job["authorization"] = {"credentials": base64.b64decode(data[secret["key"]]).decode()}
        return job

    def _get(self, kind, name):
        return self._node.get(kind, name, self._namespace)

    def _file(self, name, text):
        (self._directory / name).write_text(text)
        return str(self._directory / name)
