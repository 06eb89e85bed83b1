"""The CustomResourceDefinition of a type."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

from cdi_async.runtime.crd import CRD
from cdi_async.runtime.crd.openapi import resource_schema
from cdi_async.runtime.crd.schema import Rule, attach
from cdi_async.runtime.objects import Json, Resource


class Column(NamedTuple):
    """A column of `kubectl get`. `path` is a JSONPath; `type` is string, integer, number, boolean or date."""

    name: str
    path: str
    type: str = "string"


def crd_for(
    resource: type[Resource],
    *,
    short_names: Sequence[str] = (),
    categories: Sequence[str] = (),
    columns: Sequence[Column] = (),
    rules: Sequence[Rule] = (),
    status_subresource: bool = True,
    also_served: Sequence[str] = (),
) -> Json:
    """The manifest of a CRD whose schema is `resource`. The API server drops the fields that it does not declare.

    `rules` are about the whole object. `also_served` names further versions with the same schema.
    """
    kind = resource.kind
    if "." not in kind.group:
        raise ValueError(f'The Kind of {resource.__name__} needs a group with a dot in it, as in "example.com/v1"')
    names: Json = {
        "kind": kind.name,
        "listKind": f"{kind.name}List",
        "plural": kind.plural,
        "singular": kind.name.lower(),
    }
    if short_names:
        names["shortNames"] = list(short_names)
    if categories:
        names["categories"] = list(categories)
    schema = resource_schema(resource)
    for rule in rules:
        attach(rule, schema)
    version: Json = {"schema": {"openAPIV3Schema": schema}}
    if status_subresource and "status" in schema["properties"]:
        version["subresources"] = {"status": {}}
    if columns:
        version["additionalPrinterColumns"] = [
            {"name": column.name, "jsonPath": column.path, "type": column.type} for column in columns
        ]
    stored = kind.api_version.rpartition("/")[2]
    return {
        "apiVersion": CRD.api_version,
        "kind": CRD.name,
        "metadata": {"name": str(kind)},
        "spec": {
            "group": kind.group,
            "scope": "Namespaced" if kind.namespaced else "Cluster",
            "names": names,
            "versions": [
                {"name": name, "served": True, "storage": name == stored, **copy.deepcopy(version)}
                for name in (*also_served, stored)
            ],
        },
    }
