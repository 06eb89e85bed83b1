"""The chart's rules, run by promtool on made-up series. These need helm, and no cluster."""

import json
import re

import pytest
import yaml

from cdi_async.api import names
from cdi_async.storage import object_names
from tests.e2e.harness.cluster import run
from tests.e2e.harness.node import ROOT
from tests.e2e.harness.prometheus import PROGRAMS
from tests.e2e.harness.release import CHART


def selector(labels):
    return "{" + ",".join(f'{key}="{value}"' for key, value in labels.items()) + "}"


def series(name, values="1x60", **labels):
    """`values` has a sample each minute: `1x60` is 1 for an hour."""
    return {"series": name + selector(labels), "values": values}


def profile(name, **flags):
    usual = {"complete": "true", "default": "false", "virtdefault": "false", "degraded": "false"}
    return series("kubevirt_cdi_storageprofile_info", storageclass=name, provisioner="p", **usual | flags)


def operator(values, namespace="disks"):
    return series("up", values, namespace=namespace, pod="cdi-operator-a-b")


def restarts(count, pod, container):
    return series("kube_pod_container_status_restarts_total", f"{count}x60", pod=pod, container=container)


def cron(pending):
    return series("kubevirt_cdi_dataimportcron_outdated", namespace="images", cron_name="fedora", pending=pending)


def volumes(state, values="1x60"):
    return series("cdi_unfinished_volumes", values, namespace="team", state=state, reason="Error")


def certificate(start, end):
    """Time begins at 0."""
    return [
        series(f"cdi_certificate_{name}_timestamp_seconds", f"{seconds}x60", secret="proxy")
        for name, seconds in (("not_before", start), ("expiration", end))
    ]


PENDING, NONE_PENDING = (series("kubevirt_cdi_datavolume_pending", values) for values in ("2x60", "0x60"))
IMPORTER = (object_names.import_pod("a"), names.IMPORTER_ROLE)
BLOCKED = {"namespace": "team", "reason": "Error"}
QUIET = None

# For each alert: series, the minute at which it is looked at, and the labels with which it then fires.
CASES = {
    "CDIOperatorDown": {
        "it does not answer": ([operator("0x60")], 10, {}),
        "only another namespace has one": ([operator("1x60", "other")], 10, {}),
        "it is restarted": ([operator("0x8 1x50")], 10, QUIET),
    },
    "CDINotReady": {
        "not available": ([series("kubevirt_cdi_cr_ready", "0x60")], 10, {}),
        "unknown": ([series("kubevirt_cdi_cr_ready", "-1x60")], 10, QUIET),
    },
    "CDIDataVolumeUnusualRestartCount": {
        "an importer": ([restarts(4, *IMPORTER)], 5, {}),
        "an upload server": ([restarts(4, object_names.upload_pod("a"), names.UPLOAD_SERVER_ROLE)], 5, {}),
        "a clone's source": ([restarts(4, object_names.clone_source_pod("a"), names.CLONE_SOURCE_ROLE)], 5, {}),
        "three times": ([restarts(3, *IMPORTER), restarts(9, "database", "main")], 5, QUIET),
    },
    "CDIStorageProfilesIncomplete": {
        "one of two": ([profile("a", complete="false"), profile("b")], 5, {"storageclass": "a", "provisioner": "p"}),
        "none": ([profile("a")], 5, QUIET),
    },
    "CDIDataImportCronOutdated": {
        "for a quarter of an hour": ([cron("false")], 15, {"namespace": "images", "cron_name": "fedora"}),
        "during an import": ([cron("false")], 14, QUIET),
        "for lack of a default class": ([cron("true")], 15, QUIET),
    },
    "CDINoDefaultStorageClass": {
        "volumes wait for one": ([PENDING, profile("a")], 5, {}),
        "there is no class at all": ([PENDING], 5, {}),
        "none needs one": ([NONE_PENDING, profile("a")], 5, QUIET),
        "there is Kubernetes' own": ([PENDING, profile("a", default="true")], 5, QUIET),
        "there is one for machines": ([PENDING, profile("a", virtdefault="true")], 5, QUIET),
        "no controller is scraped": ([], 5, QUIET),
    },
    "CDIMultipleDefaultVirtStorageClasses": {
        "two": ([profile("a", virtdefault="true"), profile("b", virtdefault="true")], 5, {}),
        "one of each kind": ([profile("a", virtdefault="true"), profile("b", default="true")], 5, QUIET),
    },
    "CDIDefaultStorageClassDegraded": {
        "the only default": ([profile("a", default="true", degraded="true"), profile("b")], 5, {}),
        "the other is fine": (
            [profile("a", default="true", degraded="true"), profile("b", virtdefault="true")],
            5,
            QUIET,
        ),
        "there is no default": ([profile("a", degraded="true")], 5, QUIET),
    },
    "CDIVolumeBlocked": {
        "for half an hour": ([volumes("blocked")], 30, BLOCKED),
        "not yet": ([volumes("blocked")], 29, QUIET),
        "failed": ([volumes("failed")], 30, BLOCKED),
        "a worker keeps failing": ([volumes("blocked", "1 1 stale _ " * 15)], 30, BLOCKED),
        "put right": ([volumes("blocked", "1x40 stale")], 46, QUIET),
        "waiting by design": ([volumes("waiting"), volumes("running")], 60, QUIET),
    },
    "CDICertificateExpiring": {
        "two of 24 hours left": (certificate(-22 * 3600, 2 * 3600), 5, {"secret": "proxy"}),
        "expired": (certificate(-25 * 3600, -3600), 5, {"secret": "proxy"}),
        "due for renewal": (certificate(-19 * 3600, 5 * 3600), 5, QUIET),
    },
}


@pytest.fixture(scope="module")
def groups():
    options = ("--namespace=disks", "--kube-version=1.30.0", "--set=prometheusRule.enabled=true")
    text = run("helm", "template", "release", CHART, *options, "--show-only=templates/prometheusrule.yaml").stdout
    return yaml.safe_load(text)["spec"]["groups"]


@pytest.fixture(scope="module")
def alerts(groups):
    return {rule["alert"]: rule for rule in groups[1]["rules"]}


def promtool_test(directory, groups, tests):
    (directory / "rules.json").write_text(json.dumps({"groups": groups}))
    content = {"rule_files": ["rules.json"], "group_eval_order": [each["name"] for each in groups], "tests": tests}
    (directory / "tests.json").write_text(json.dumps(content))
    return run(PROGRAMS / "promtool", "test", "rules", directory / "tests.json").stdout


@pytest.mark.parametrize("alert", CASES)
def test_an_alert_fires_when_it_should(groups, alerts, alert, tmp_path):
    firing, tests = {"alertname": alert, "alertstate": "firing"}, []
    for name, (given, minute, labels) in CASES[alert].items():
        expected = [] if labels is QUIET else [firing | alerts[alert]["labels"] | labels]
        check = {
            "expr": f"ALERTS{selector(firing)}",
            "eval_time": f"{minute}m",
            "exp_samples": [{"labels": f"ALERTS{selector(each)}", "value": 1} for each in expected],
        }
        tests.append({"name": name, "interval": "1m", "input_series": given, "promql_expr_test": [check]})
    assert "SUCCESS" in promtool_test(tmp_path, groups, tests)


def test_recorded_series_have_both_of_their_names(groups, tmp_path):
    values = {"operator_up:sum": 1, "import_pods_high_restart:count": 1}
    values |= {"upload_pods_high_restart:count": 0, "clone_pods_high_restart:count": 0}
    checks = [
        {"expr": f"sum({name})", "eval_time": "1m", "exp_samples": [{"labels": "{}", "value": value}]}
        for tail, value in values.items()
        for name in (f"cluster:kubevirt_cdi_{tail}", f"kubevirt_cdi_{tail.partition(':')[0]}")
    ]
    test = {"interval": "1m", "input_series": [operator("1x60"), restarts(4, *IMPORTER)], "promql_expr_test": checks}
    assert "SUCCESS" in promtool_test(tmp_path, groups, [test])


def test_every_alert_is_tested_labelled_and_has_a_runbook_entry(alerts):
    assert (
        set(alerts)
        == set(CASES)
        == set(re.findall(r"^### (CDI\w+)", (ROOT / "docs/monitoring.md").read_text(), re.MULTILINE))
    )
    for name, rule in alerts.items():
        assert rule["annotations"]["runbook_url"].endswith(f"docs/monitoring.md#{name.lower()}")
        critical = name in ("CDIOperatorDown", "CDINotReady")
        assert rule["labels"]["operator_health_impact"] == ("critical" if critical else "none")
        assert rule["labels"]["kubernetes_operator_part_of"] == "kubevirt"
