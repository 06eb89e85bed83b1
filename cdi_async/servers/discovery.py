"""The documents by which kubectl, the aggregator and the namespace controller learn of the token API."""

from cdi_async.api import names
from cdi_async.api.upload import TOKEN_REQUESTS
from cdi_async.runtime import Json
from cdi_async.version import __version__

VERSION = names.UPLOAD_API_VERSION.rpartition("/")[2]
CREATE_PATH = f"/apis/{names.UPLOAD_API_VERSION}/namespaces/{{namespace}}/{TOKEN_REQUESTS.plural}"


def documents() -> dict[str, Json]:
    """The discovery and OpenAPI documents, by path."""
    version = {"groupVersion": names.UPLOAD_API_VERSION, "version": VERSION}
    group = {"name": names.UPLOAD_GROUP, "versions": [version], "preferredVersion": version}
    resource = {
        "name": TOKEN_REQUESTS.plural,
        "singularName": TOKEN_REQUESTS.name.lower(),
        "kind": TOKEN_REQUESTS.name,
        "namespaced": True,
        "verbs": ["create"],
        "shortNames": ["utr", "utrs"],
    }
    served: dict[str, Json] = {
        "/apis": {"kind": "APIGroupList", "apiVersion": "v1", "groups": [group]},
        f"/apis/{names.UPLOAD_GROUP}": {"kind": "APIGroup", "apiVersion": "v1", **group},
        f"/apis/{names.UPLOAD_API_VERSION}": {
            "kind": "APIResourceList",
            "apiVersion": "v1",
            "groupVersion": names.UPLOAD_API_VERSION,
            "resources": [resource],
        },
        "/openapi/v2": _swagger(),
    }
    return served | {"/": {"paths": [*served, "/healthz"]}}


def _swagger() -> Json:
    def text(description: str) -> Json:
        return {"type": "string", "description": description}

    def section(description: str, **properties: Json) -> Json:
        return {"type": "object", "description": description, **({"properties": properties} if properties else {})}

    kind = {"group": names.UPLOAD_GROUP, "version": VERSION, "kind": TOKEN_REQUESTS.name}
    definition = section(
        "Asks for a short-lived token with which to upload into one PVC. Nothing is stored.",
        apiVersion=text("The group and version of this object's schema."),
        kind=text("The kind of this object."),
        metadata=section("Standard metadata. No name is needed."),
        spec=section("What the token is for.", pvcName=text("The PersistentVolumeClaim to upload into.")),
        status=section("The answer.", token=text("Send it to the upload proxy as `Authorization: Bearer`.")),
    )
    name = f"io.kubevirt.cdi.upload.{VERSION}.{TOKEN_REQUESTS.name}"
    schema = {"$ref": f"#/definitions/{name}"}
    create = {
        "operationId": f"createNamespaced{TOKEN_REQUESTS.name}",
        "consumes": ["application/json"],
        "produces": ["application/json"],
        "parameters": [
            {"name": "namespace", "in": "path", "required": True, "type": "string"},
            {"name": "body", "in": "body", "required": True, "schema": schema},
        ],
        "responses": {"200": {"description": "The request, with its token.", "schema": schema}},
        "x-kubernetes-action": "post",
        "x-kubernetes-group-version-kind": kind,
    }
    return {
        "swagger": "2.0",
        "info": {"title": "CDI upload API", "version": __version__},
        "paths": {CREATE_PATH: {"post": create}},
        "definitions": {name: definition | {"x-kubernetes-group-version-kind": [kind]}},
    }
