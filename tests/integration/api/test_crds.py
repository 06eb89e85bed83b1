import json
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import yaml

from cdi_async.api.cdi import CDI
from cdi_async.api.cdiconfig import CDIConfig
from cdi_async.api.crds import crds
from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.api.datasource import DataSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.populators import SOURCE_KINDS
from cdi_async.api.storageprofile import StorageProfile
from cdi_async.installation import CRD
from cdi_async.runtime import Key

KINDS = [CDI, CDIConfig, StorageProfile, DataSource, DataImportCron, *SOURCE_KINDS, DataVolume]
# The fields of CDI's own CRDs: kind, path, type, and whether it is required or an enum.
CDI_FIELDS = [line.split("\t") for line in Path(__file__).with_name("cdi_fields.tsv").read_text().splitlines()]


def fields(schema, path=""):
    """Every node below `schema`, as its path, itself, and whether it is required."""
    children = [
        (f"{path}.{name}", child, name in schema.get("required", ()))
        for name, child in schema.get("properties", {}).items()
    ]
    for keyword, suffix in (("items", "[]"), ("additionalProperties", ".*")):
        if keyword in schema:
            children.append((path + suffix, schema[keyword], False))
    for child in children:
        yield child
        yield from fields(child[1], child[0])


def example(schema):
    """A value with every field set."""
    if "enum" in schema:
        return schema["enum"][0]
    if schema.get("format") == "date-time":
        return "2030-01-01T00:00:00Z"
    if "pattern" in schema:
        return "1"
    if schema["type"] == "array":
        return [example(schema["items"])]
    if "additionalProperties" in schema:
        return {"key": example(schema["additionalProperties"])}
    if "properties" in schema:
        return {name: example(child) for name, child in schema["properties"].items()}
    if schema["type"] == "object":
        return {"any": {"thing": [1]}} if schema.get("x-kubernetes-preserve-unknown-fields") else {}
    return {"string": "text", "integer": 7, "boolean": True}[schema["type"]]


async def served_schema(client, kind):
    crd = await client.get_json(CRD, Key("", str(kind.kind)))
    return crd["spec"]["versions"][-1]["schema"]["openAPIV3Schema"]


@pytest.mark.parametrize("kind", KINDS)
async def test_every_field_of_cdi_is_served_with_its_type_and_a_description(kube, kind):
    ours = {}
    for path, node, required in fields(await served_schema(kube.client, kind)):
        marks = ["required"] * required + [f"enum={'|'.join(node['enum'])}" for _ in node.get("enum", ())[:1]]
        ours[path] = [node.get("type", "int-or-string"), *([" ".join(marks)] if marks else [])]
        assert node.get("description") or path.endswith(("[]", ".*")) or path.startswith(".metadata"), path
    theirs = {path: facts for name, path, *facts in CDI_FIELDS if name == kind.kind.name}
    assert theirs
    assert {path: ours.get(path) for path in theirs} == theirs


@pytest.mark.parametrize("kind", KINDS)
async def test_the_types_carry_every_field_of_their_schema(kube, kind):
    properties = (await served_schema(kube.client, kind))["properties"]
    whole = {part: example(properties[part]) for part in ("spec", "status") if part in properties}
    again = json.loads(msgspec.json.encode(msgspec.convert(whole, kind)))
    assert {part: again[part] for part in whole} == whole


PLACEMENT = {
    "nodeSelector": {"kubernetes.io/os": "linux"},
    "tolerations": [{"key": "disks", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 5}],
    "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [{}]}}},
}
CLAIM = {
    "accessModes": ["ReadWriteOnce"],
    "resources": {"requests": {"storage": "1.5Gi"}, "limits": {"storage": 2**31}},
    "selector": {"matchLabels": {"a": "b"}, "matchExpressions": [{"key": "c", "operator": "In", "values": ["d"]}]},
    "storageClassName": "",
    "volumeAttributesClassName": "gold",
}
EMBEDDING = {
    CDI: {
        "infra": PLACEMENT,
        "workload": PLACEMENT,
        "config": {"podResourceRequirements": {"claims": [{"name": "gpu"}]}},
    },
    DataVolume: {"source": {"blank": {}}, "pvc": CLAIM},
    DataImportCron: {
        "schedule": "",
        "managedDataSource": "fedora",
        "template": {
            "metadata": {"name": "ignored", "labels": {"a": "b"}, "annotations": {"c": "d"}},
            "spec": {"source": {"registry": {"url": "docker://registry.example/fedora"}}, "pvc": CLAIM},
        },
    },
}


@pytest.mark.parametrize("kind", EMBEDDING)
async def test_embedded_kubernetes_types_are_not_pruned(kube, kind):
    body = {"apiVersion": kind.kind.api_version, "kind": kind.kind.name, "metadata": {"name": kube.namespace}}
    answer = await kube.client.request(
        "POST", kind.kind.path(kube.namespace), body | {"spec": EMBEDDING[kind]}, query={"dryRun": "All"}
    )
    assert json.loads(answer)["spec"] == EMBEDDING[kind]


async def test_discovery_has_the_short_names_and_subresources(kube):
    served = json.loads(await kube.client.request("GET", "/apis/cdi.kubevirt.io/v1beta1"))["resources"]
    assert {each["name"]: (each.get("shortNames"), each.get("categories")) for each in served} == {
        **{kind.kind.plural: (None, None) for kind in SOURCE_KINDS},
        "cdis": (["cdi", "cdis"], None),
        "cdis/status": (None, None),
        "cdiconfigs": (None, None),
        "storageprofiles": (None, None),
        "storageprofiles/status": (None, None),
        "datasources": (["das"], ["all"]),
        "dataimportcrons": (["dic", "dics"], ["all"]),
        "datavolumes": (["dv", "dvs"], ["all"]),
        "datavolumes/status": (None, None),
    }
    assert await kube.client.serves(CDI.kind._replace(api_version="cdi.kubevirt.io/v1alpha1"))


def test_the_command_prints_them_with_data_volumes_last():
    printed = subprocess.run([sys.executable, "-m", "cdi_async", "crds"], capture_output=True, check=True).stdout
    documents = list(yaml.load_all(printed, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    assert documents == crds()
    assert documents[-1]["metadata"]["name"] == "datavolumes.cdi.kubevirt.io"
    columns = documents[-1]["spec"]["versions"][0]["additionalPrinterColumns"]
    assert [column["name"] for column in columns] == ["Phase", "Progress", "Restarts", "Age", "Reason"]
