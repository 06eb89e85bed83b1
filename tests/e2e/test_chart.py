"""What the chart renders. These need helm, and no cluster."""

import json

import pytest
import yaml

from tests.e2e.harness.cluster import CommandError, run
from tests.e2e.harness.release import CHART

EVERYTHING = {
    "image": {"repository": "registry.example:5000/disks", "tag": "7", "pullSecrets": ["pull"]},
    "uploadProxy": {"replicas": 2, "ingress": {"enabled": True, "host": "disks.example"}},
    "serviceMonitor": {"enabled": True},
}


def render(values):
    options = ("--namespace", "elsewhere", "--kube-version", "1.30.0", "--values", "-")
    return run("helm", "template", "release", CHART, *options, stdin=json.dumps(values)).stdout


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
    ],
)
def test_mistaken_values_are_refused(values, named):
    with pytest.raises(CommandError, match=rf"(?s)schema.*{named}"):
        render(values)


def test_pull_secrets_are_added_to_the_specs_own():
    spec = {"config": {"imagePullSecrets": [{"name": "old"}]}}
    deployed = deployed_spec({"cdi": {"spec": spec}, "image": {"pullSecrets": ["new", "old"]}})
    assert deployed["config"]["imagePullSecrets"] == [{"name": "old"}, {"name": "new"}]
