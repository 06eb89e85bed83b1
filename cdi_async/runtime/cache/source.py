"""A selection of objects to cache."""

from collections.abc import Collection, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic

from cdi_async.runtime.objects import Kind, R, Resource


@dataclass(frozen=True)
class Source(Generic[R]):
    """The objects of a kind that match selectors, written as for kubectl, in `namespace`, `namespaces` or all.

    An `optional` kind counts as empty while its API is not installed, and is picked up when it appears.
    """

    kind: type[R]
    _: KW_ONLY
    namespace: str = ""
    labels: str = ""
    fields: str = ""
    optional: bool = False
    namespaces: Collection[str] | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.kind, type) and issubclass(self.kind, Resource)):
            raise TypeError(f"{self.kind!r} is not a subclass of Resource. Give the class that objects are read as")
        if not isinstance(getattr(self.kind, "kind", None), Kind):
            raise TypeError(
                f'{self.kind.__name__} needs a line like `kind = Kind("v1", "Pod", "pods")`, with no annotation'
            )
        if not (isinstance(self.labels, str) and isinstance(self.fields, str)):
            raise TypeError('Selectors are text, as for kubectl: labels="app=mine,tier"')
        if self.namespaces is not None:
            names = () if isinstance(self.namespaces, str) else tuple(sorted(set(self.namespaces)))
            if self.namespace or not (names and all(names)):  # An empty one must not come to mean all.
                raise ValueError('Give either namespace="a", or namespaces=["a", "b"] with at least one name')
            object.__setattr__(self, "namespaces", names)


def as_source(source: type[R] | Source[R]) -> Source[R]:
    return source if isinstance(source, Source) else Source(source)


def distinct_sources(reader: str, declared: Iterable[type[Resource] | Source[Any]]) -> list[Source[Any]]:
    """Each source once. A cache is asked by type, so two selections of one type are refused."""
    sources = list(dict.fromkeys(as_source(source) for source in declared))
    kinds = [source.kind for source in sources]
    if twice := next((kind for kind in kinds if kinds.count(kind) > 1), None):
        raise ValueError(f"{reader} selects {twice.__name__} in two ways. Use one Source, or a subclass for each")
    return sources
