"""What the chart renders. These need helm, and no cluster."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from cdi_async.protocol.routes import PUBLIC_PATHS
from tests.e2e.harness.cluster import CommandError, run
from tests.e2e.harness.node import ROOT
from tests.e2e.harness.release import CHART, RELEASED

EVERYTHING = {
    "image": {"repository": "registry.example:5000/disks", "tag": "7", "pullSecrets": ["pull"]},
    "uploadProxy": {"replicas": 2, "ingress": {"enabled": True, "host": "disks.example"}},
    "serviceMonitor": {"enabled": True},
    "networkPolicy": {"enabled": True},
}
DIGEST = f"sha256:{'a' * 64}"


def render(values, chart=CHART):
    options = ("--namespace", "elsewhere", "--kube-version", "1.30.0", "--values", "-")
    return run("helm", "template", "release", chart, *options, stdin=json.dumps(values)).stdout


def rendered(kind, values):
    return {each["metadata"]["name"]: each for each in yaml.safe_load_all(render(values)) if each["kind"] == kind}


def deployed_spec(values):
    (job,) = (each for each in yaml.safe_load_all(render(values)) if each["metadata"]["name"] == "cdi-async-deploy")
    # The kubelet turns $$ into $.
    return json.loads(job["spec"]["template"]["spec"]["containers"][0]["args"][-1].replace("$$", "$"))


def test_rendering_is_repeatable_and_follows_the_namespace_and_image():
    text = render(EVERYTHING)
    assert text == render(EVERYTHING)
    objects = list(yaml.safe_load_all(text))
    assert {each["metadata"].get("namespace") for each in objects} == {"elsewhere", None}
    assert {"Ingress", "ServiceMonitor"} <= {each["kind"] for each in objects}
    assert not {"CustomResourceDefinition", "Namespace", "CDI"} & {each["kind"] for each in objects}
    assert "localhost/" not in text


def test_the_spec_is_laid_over_the_defaults_unless_they_are_turned_off():
    spec = {"priorityClass": "a$(HOME)$$", "config": {"featureGates": [], "preallocation": False}}
    linux = {"nodeSelector": {"kubernetes.io/os": "linux"}}
    assert deployed_spec({"cdi": {"spec": spec, "defaults": None}}) == spec
    assert deployed_spec({"cdi": {"spec": spec}, **EVERYTHING}) == {
        "priorityClass": "a$(HOME)$$",
        "config": spec["config"] | {"imagePullSecrets": [{"name": "pull"}]},
        "infra": linux | {"uploadProxyReplicas": 2},
        "workload": linux,
    }


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"image": {"pullPolicy": "Sometimes"}}, "pullPolicy"),
        ({"uploadProxy": {"ingress": {"enabled": True}}}, "host"),
        ({"operator": {"replica": 2}}, "replica"),
        ({"image": {"digest": "a" * 64}}, "digest"),
        ({"uploadProxy": {"service": {"type": "nodeport"}}}, "type"),
        ({"networkPolicy": {"metricsFrom": [{"matchLabels": {"app": "prometheus"}}]}}, "matchLabels"),
    ],
)
def test_mistaken_values_are_refused(values, named):
    with pytest.raises(CommandError, match=rf"(?s)schema.*{named}"):
        render(values)


def test_pull_secrets_are_added_to_the_specs_own():
    spec = {"config": {"imagePullSecrets": [{"name": "old"}]}}
    deployed = deployed_spec({"cdi": {"spec": spec}, "image": {"pullSecrets": ["new", "old"]}})
    assert deployed["config"]["imagePullSecrets"] == [{"name": "old"}, {"name": "new"}]


def test_the_ingress_has_only_the_upload_paths_and_follows_the_services_port():
    values = {"uploadProxy": EVERYTHING["uploadProxy"] | {"service": {"port": 8443}}}
    (rule,) = rendered("Ingress", values)["cdi-uploadproxy"]["spec"]["rules"]
    assert sorted(each["path"] for each in rule["http"]["paths"]) == sorted((*PUBLIC_PATHS, "/healthz"))
    assert {each["backend"]["service"]["port"]["number"] for each in rule["http"]["paths"]} == {8443}


def test_only_components_with_several_replicas_have_a_budget():
    assert not rendered("PodDisruptionBudget", {})
    values = {
        "operator": {"replicas": 2},
        "controller": {"replicas": 2},
        "cdi": {"spec": {"infra": {"apiServerReplicas": 3, "deploymentReplicas": 1}}},
    }
    budgets = rendered("PodDisruptionBudget", values)
    assert {name: each["spec"]["selector"]["matchLabels"] for name, each in budgets.items()} == {
        name: {"cdi.kubevirt.io": name} for name in ("cdi-operator", "cdi-apiserver")
    }
    assert not rendered("PodDisruptionBudget", values | {"podDisruptionBudget": {"enabled": False}})


def test_the_operator_is_spread_on_top_of_its_own_affinity():
    preferred = "preferredDuringSchedulingIgnoredDuringExecution"
    own = {"weight": 9, "podAffinityTerm": {"topologyKey": "rack"}}
    operator = {"affinity": {"podAntiAffinity": {preferred: [own]}}, "topologySpreadConstraints": [{"maxSkew": 1}]}
    pod = rendered("Deployment", {"operator": operator})["cdi-operator"]["spec"]["template"]
    keys = [each["podAffinityTerm"]["topologyKey"] for each in pod["spec"]["affinity"]["podAntiAffinity"][preferred]]
    assert keys == ["rack", "kubernetes.io/hostname", "topology.kubernetes.io/zone"]
    (constraint,) = pod["spec"]["topologySpreadConstraints"]
    assert constraint["labelSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()


def other_values(schema, defaults, definitions):
    """For each value in the schema, values that set only that one to something else."""
    for name, field in schema["properties"].items():
        kind = field.get("$ref", "").rpartition("/")[2]
        field, default = definitions.get(kind, field), defaults.get(name)
        if name in ("global", "enabled") and "image" in defaults:  # A parent chart's.
            continue
        if "properties" in field:
            yield from ({name: each} for each in other_values(field, default or {}, definitions))
        elif "enum" in field:
            yield {name: next(each for each in field["enum"] if each != default)}
        else:
            items = [{"podSelector": {}}] if kind in ("peers", "objects") else [1] if name == "ports" else ["other"]
            text = DIGEST if name == "digest" else "other"
            samples = {"boolean": not default, "integer": 7, "string": text, "array": items, "object": {"other": "1"}}
            yield {name: next(sample for type_, sample in samples.items() if type_ in field["type"])}


def test_every_value_changes_an_object_that_is_not_a_hook(tmp_path):
    """Argo CD compares only those."""
    base = tmp_path / "base.json"
    base.write_text(json.dumps({"uploadProxy": {"ingress": {"host": "disks.example"}}}))
    schema = json.loads((CHART / "values.schema.json").read_text())
    changes = [*other_values(schema, yaml.safe_load((CHART / "values.yaml").read_text()), schema["definitions"])]
    assert {"cdi": {"spec": {"other": "1"}}} in changes

    def tracked(values):
        command = ("helm", "template", CHART, "--kube-version=1.30.0", "--no-hooks", "-f", base, "-f", "-")
        return run(*command, stdin=json.dumps(values)).stdout

    before = tracked({})
    with ThreadPoolExecutor(2) as threads:
        assert [
            values for values, after in zip(changes, threads.map(tracked, changes), strict=True) if after == before
        ] == []
    assert tracked({"global": {"password": "the parent chart's"}}) == before


TURNED_ON = {
    "uploadProxy": {"replicas": 2, "service": {"type": "NodePort"}, "ingress": {"enabled": True, "host": "a.example"}},
    "metrics": {"authenticated": True},
    **{name: {"enabled": True} for name in ("networkPolicy", "serviceMonitor", "prometheusRule", "grafanaDashboard")},
}


@pytest.mark.parametrize("values", [{}, EVERYTHING, TURNED_ON])
def test_values_that_the_last_release_lacked_have_their_defaults_under_reuse_values(values, tmp_path):
    shutil.copytree(CHART, tmp_path, dirs_exist_ok=True)
    released = run("git", "-C", ROOT, "show", f"{RELEASED}:charts/cdi-async/values.yaml").stdout
    (tmp_path / "values.yaml").write_text(released)

    def objects(chart):
        """Less those that repeat the values, where the operator fills in the defaults."""
        found = yaml.safe_load_all(render(values, chart=chart))
        return [
            each
            for each in found
            if each["kind"] not in ("Deployment", "Job") and each["metadata"]["name"] != "cdi-async-values"
        ]

    assert objects(tmp_path) == objects(CHART)
