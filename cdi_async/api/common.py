"""Small types that several kinds share."""

from typing import Annotated

from cdi_async.runtime.crd.schema import Quantity, Required, Schema
from cdi_async.runtime.objects import Json, Key, Model, Resource


class Empty(Model, frozen=True, kw_only=True):
    """A choice that has no settings: its presence is the value."""


class Reference(Model, frozen=True, kw_only=True, omit_defaults=False):
    namespace: Required[str] = ""
    """The object's namespace."""
    name: str
    """The object's name."""

    def key(self, own_namespace: str) -> Key:
        """What this names, seen from an object in `own_namespace`."""
        return Key(self.namespace or own_namespace, self.name)


class LocalReference(Model, frozen=True, kw_only=True):
    name: Annotated[str, Schema(default="")] = ""
    """The object's name."""


class ObjectReference(Model, frozen=True, kw_only=True):
    """Kubernetes' pointer to one particular object of any kind."""

    api_version: str = ""
    kind: str = ""
    namespace: str = ""
    name: str = ""
    uid: str = ""


class SelectorRequirement(Model, frozen=True, kw_only=True):
    key: Annotated[str, Schema(maxLength=317)]
    """The label."""
    operator: Annotated[str, Schema(maxLength=64)]
    """In, NotIn, Exists or DoesNotExist."""
    values: Annotated[tuple[str, ...], Schema(maxItems=1024)] = ()
    """The values for In and NotIn."""


class LabelSelector(Model, frozen=True, kw_only=True):
    match_labels: dict[str, str] = {}
    """Labels that must have exactly these values."""
    match_expressions: Annotated[tuple[SelectorRequirement, ...], Schema(maxItems=64)] = ()
    """Further requirements, all of which must be met."""


class Resources(Model, frozen=True, kw_only=True):
    requests: dict[str, Quantity] = {}
    """The least that is needed, by resource name."""
    limits: dict[str, Quantity] = {}
    """The most that may be used, by resource name."""


def with_observed_generation(item: Resource, observed: int, changes: Json) -> Json:
    """A status patch that also sets `observedGeneration`, for a kind without the status subresource.

    There a change of the status raises the generation itself, so the value to write is the next one.
    """
    generation = item.metadata.generation
    return changes | {"observedGeneration": generation + 1} if changes or observed != generation else {}
