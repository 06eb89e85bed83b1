"""Finds the fields of a type that the API server does not have, which would silently read as their defaults."""

from collections.abc import Iterator

import msgspec
from msgspec import inspect

from cdi_async.runtime import Client, Json, MissingApiError, NotFoundError, Resource


async def unknown_fields(client: Client, resource: type[Resource]) -> list[str]:
    """A message for each field of `resource` that the server's OpenAPI document lacks."""
    kind = resource.kind
    try:
        document = msgspec.json.decode(await client.request("GET", f"/openapi/v3{kind.path().rpartition('/')[0]}"))
    except NotFoundError:
        raise MissingApiError(kind) from None
    schemas = document["components"]["schemas"]
    wanted = {"group": kind.group, "version": kind.api_version.rpartition("/")[2], "kind": kind.name}
    for schema in schemas.values():
        if wanted in schema.get("x-kubernetes-group-version-kind", ()):
            return list(_compare(inspect.type_info(resource), schema, schemas, kind.name))
    raise MissingApiError(kind)


def _compare(ours: inspect.Type, schema: Json, schemas: Json, path: str) -> Iterator[str]:
    if reference := schema.get("allOf", [schema])[0].get("$ref"):
        schema = schemas[reference.rpartition("/")[2]]
    match ours:
        case inspect.Metadata():
            yield from _compare(ours.type, schema, schemas, path)
        case inspect.UnionType():
            for choice in ours.types:
                yield from _compare(choice, schema, schemas, path)
        case inspect.CollectionType():
            yield from _compare(ours.item_type, schema.get("items", {}), schemas, path)
        case inspect.DictType() if isinstance(values := schema.get("additionalProperties"), dict):
            yield from _compare(ours.value_type, values, schemas, path)
        case inspect.StructType() if known := schema.get("properties"):
            for field in ours.fields:
                name = field.encode_name
                if name in known:
                    yield from _compare(field.type, known[name], schemas, f"{path}.{name}")
                elif meant := next((each for each in known if each.lower() == name.lower()), None):
                    yield f'{path} has no field {name}. Declare {field.name} with msgspec.field(name="{meant}").'
                elif not schema.get("x-kubernetes-preserve-unknown-fields"):
                    yield f"{path} has no field {name}."
