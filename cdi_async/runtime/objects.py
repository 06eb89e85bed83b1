"""What every Kubernetes object has in common, as frozen msgspec types."""

from __future__ import annotations

from datetime import UTC, datetime
from functools import cache
from typing import Any, ClassVar, NamedTuple, NoReturn, TypeVar
from urllib.parse import quote

import msgspec

Json = dict[str, Any]


class Key(NamedTuple):
    """Names one object of a kind. The namespace is empty for a cluster-scoped kind."""

    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name


class Kind(NamedTuple):
    """Where the API server keeps the objects of one kind. `api_version` is as in a manifest."""

    api_version: str
    name: str
    plural: str
    namespaced: bool = True

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    def path(self, namespace: str = "", name: str = "", subresource: str = "") -> str:
        """The URL path of an object; without a name, of the collection."""
        path = f"/apis/{self.api_version}" if "/" in self.api_version else f"/api/{self.api_version}"
        if namespace and self.namespaced:
            path += f"/namespaces/{_segment(namespace)}"
        path += f"/{self.plural}"
        if name:
            path += f"/{_segment(name)}"
        return f"{path}/{subresource}" if subresource else path

    def __str__(self) -> str:
        return f"{self.plural}.{self.group}" if self.group else self.plural


def _segment(text: str) -> str:
    # Names come from users' manifests, and must not be able to reach another path.
    return text.replace(".", "%2E") if text in (".", "..") else quote(text, safe=":")


class Model(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel", gc=False):
    """Base of all API data. Fields are snake_case here and camelCase on the wire; undeclared ones are skipped.

    A field that equals its default is left out when written, unless the class says `omit_defaults=False`. A name with
    an acronym has to be spelled out: `pod_ip: str = field(default="", name="podIP")`.

    msgspec does not inherit `frozen` for type checkers, nor `kw_only` at all: repeat them on each subclass.
    """


class OwnerReference(Model, frozen=True, kw_only=True):
    """An entry of `metadata.ownerReferences`."""

    api_version: str
    kind: str
    name: str
    uid: str
    controller: bool = False
    block_owner_deletion: bool = False


class _EmptyMap(dict[str, str]):
    """The read-only empty map that all objects without labels or annotations share. It saves a fifth of each."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("An object's labels and annotations are shared. Copy them, or use metadata_patch")

    __setitem__ = __ior__ = setdefault = update = _refuse

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return dict, ()  # A copy is free to change.


_EMPTY_MAP = _EmptyMap()


class ObjectMeta(Model, frozen=True, kw_only=True):
    """An object's `metadata`, without `managedFields`."""

    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    creation_timestamp: str = ""
    deletion_timestamp: str = ""
    labels: dict[str, str] = msgspec.field(default_factory=lambda: _EMPTY_MAP)
    annotations: dict[str, str] = msgspec.field(default_factory=lambda: _EMPTY_MAP)
    owner_references: tuple[OwnerReference, ...] = ()
    finalizers: tuple[str, ...] = ()


class Resource(Model, frozen=True, kw_only=True):
    """An object of one kind. A subclass sets `kind` and declares only the fields that it reads."""

    kind: ClassVar[Kind]
    metadata: ObjectMeta = msgspec.field(default_factory=ObjectMeta)

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def namespace(self) -> str:
        return self.metadata.namespace

    @property
    def key(self) -> Key:
        return Key(self.metadata.namespace, self.metadata.name)

    @property
    def labels(self) -> dict[str, str]:
        return self.metadata.labels

    @property
    def annotations(self) -> dict[str, str]:
        return self.metadata.annotations

    @property
    def terminating(self) -> bool:
        return bool(self.metadata.deletion_timestamp)

    @property
    def controller(self) -> OwnerReference | None:
        """The owner that manages this object."""
        return next((owner for owner in self.metadata.owner_references if owner.controller), None)

    def controls(self, other: Resource) -> bool:
        """Whether this very object, not merely one of its name, manages `other`."""
        owner = other.controller
        return owner is not None and owner.uid == self.metadata.uid

    def as_owner(self) -> Json:
        """The entry for `metadata.ownerReferences` of an object that this one manages."""
        return {
            "apiVersion": self.kind.api_version,
            "kind": self.kind.name,
            "name": self.metadata.name,
            "uid": self.metadata.uid,
            "controller": True,
            "blockOwnerDeletion": True,
        }


class UserInfo(Model, frozen=True, kw_only=True):
    """A user as the API server has authenticated them."""

    username: str = ""
    uid: str = ""
    groups: tuple[str, ...] = ()
    extra: dict[str, tuple[str, ...]] = msgspec.field(default_factory=dict)


R = TypeVar("R", bound=Resource)


def kind_of(kind: Kind | type[Resource]) -> Kind:
    return kind if isinstance(kind, Kind) else kind.kind


def metadata_only(kind: Kind | type[Resource]) -> type[Resource]:
    """The type that reads nothing but the metadata of a kind's objects. The server then sends no more than that."""
    return _metadata_type(kind_of(kind))


@cache
def _metadata_type(kind: Kind) -> type[Resource]:
    made = msgspec.defstruct(kind.name, (), bases=(Resource,), namespace={"kind": kind}, frozen=True)
    assert issubclass(made, Resource)
    return made


def timestamp(moment: datetime) -> str:
    """A time as Kubernetes writes it: UTC, whole seconds, `Z`."""
    return moment.astimezone(UTC).isoformat(timespec="seconds")[:-6] + "Z"
