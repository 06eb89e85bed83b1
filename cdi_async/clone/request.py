"""What is to be cloned, where to, and on whose behalf.

A DataSource can change while a clone runs, so the source that it named is recorded in an annotation: the pin.
"""

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

from cdi_async.api import names
from cdi_async.api.datasource import DataSourceSource
from cdi_async.api.datavolume import DataVolume, DataVolumeSource
from cdi_async.api.storage import Claim, ClaimSpec
from cdi_async.runtime import Key
from cdi_async.runtime.objects import R
from cdi_async.storage.prime import prime_name, prime_spec

RESTORED_PREFIX = "tmp-source-pvc-"


class CloneSource(NamedTuple):
    key: Key
    snapshot: bool = False

    @property
    def kind(self) -> str:
        return "snapshot" if self.snapshot else "pvc"

    def __str__(self) -> str:
        return f"{self.kind} {self.key}"


@dataclass(frozen=True, kw_only=True)
class CloneRequest(Generic[R]):
    """A request for a clone. `owner` stores the clone's state and owns its temporary objects."""

    owner: R
    target: Key
    named: CloneSource | None = None
    data_source: Key | None = None  # In place of `named`.
    token: str = ""  # For a source in another namespace.
    spec: ClaimSpec  # The target's, as far as it was given.
    exact_spec: bool = False  # It is not completed from a StorageProfile.
    content_type: str = "kubevirt"
    priority_class: str = ""
    for_populator: bool = False  # The target is a prime claim: it binds at once, and may lie beside the source.
    on_behalf_of: "CloneRequest[Any] | None" = None  # The request whose token counts, if not this one's.

    @property
    def source(self) -> CloneSource | None:
        """The named or pinned source; None until it is pinned. A tenant can write the pin, so it grants nothing."""
        return parse(self.owner.annotations.get(names.CLONE_SOURCE, "")) if self.data_source else self.named

    @property
    def snapshot_name(self) -> str:
        """The name of this clone's temporary snapshot, and of its mirror's VolumeSnapshot and content."""
        return f"tmp-snapshot-{self.owner.metadata.uid}"

    def restored_claim(self, snapshot: Key) -> Key:
        """Where a snapshot is restored so that it can be copied."""
        return Key(snapshot.namespace, f"{RESTORED_PREFIX}{self.owner.metadata.uid}")

    def claim_to_copy(self, source: CloneSource) -> Key:
        return self.restored_claim(source.key) if source.snapshot else source.key


def request_of(volume: DataVolume) -> CloneRequest[DataVolume]:
    """A DataVolume's clone request. It has no source if the DataVolume is not a clone."""
    return CloneRequest(
        owner=volume,
        target=volume.key,
        named=named_by(volume.spec.source, volume.namespace),
        data_source=data_source_of(volume),
        token=volume.annotations.get(names.CLONE_TOKEN, ""),
        spec=volume.spec.claim,
        exact_spec=volume.spec.pvc is not None,
        content_type=volume.spec.content_type or "kubevirt",
        priority_class=volume.spec.priority_class_name,
    )


def populator_request_of(
    target: Claim, source: CloneSource, priority_class: str, on_behalf_of: CloneRequest[Any] | None = None
) -> CloneRequest[Claim]:
    """The request that fills a populator's prime claim."""
    return CloneRequest(
        owner=target,
        target=Key(target.namespace, prime_name(target)),
        named=source,
        spec=prime_spec(target),
        exact_spec=True,
        content_type=target.annotations.get(names.CONTENT_TYPE) or "kubevirt",
        priority_class=priority_class,
        for_populator=True,
        on_behalf_of=on_behalf_of,
    )


def named_by(source: DataVolumeSource | DataSourceSource | None, own_namespace: str) -> CloneSource | None:
    if source and source.pvc:
        return CloneSource(source.pvc.key(own_namespace))
    if source and source.snapshot:
        return CloneSource(source.snapshot.key(own_namespace), snapshot=True)
    return None


def data_source_of(volume: DataVolume) -> Key | None:
    reference = volume.spec.source_ref
    return Key(reference.namespace or volume.namespace, reference.name) if reference else None


def is_clone(volume: DataVolume) -> bool:
    return bool(volume.spec.source_ref or named_by(volume.spec.source, volume.namespace))


def parse(text: str) -> CloneSource | None:
    """Read a source as `str` writes it. None if the text is invalid."""
    kind, _, rest = text.partition(" ")
    key = _key(rest)
    return CloneSource(key, kind == "snapshot") if key and kind in ("pvc", "snapshot") else None


def copied_from(claim: Claim) -> Key | None:
    """The source claim in this claim's clone annotation."""
    return _key(claim.annotations.get(names.CLONE_REQUEST, ""))


def is_driver_clone(claim: Claim) -> bool:
    """Whether the claim is a clone that the CSI driver fills, with no worker pod."""
    return bool(claim.spec.data_source) and names.CLONE_SIZE in claim.annotations


def expected_annotation(request: CloneRequest[Any], claim: Claim) -> dict[str, str]:
    """The clone annotation that the target claim should have. Empty if it should have none."""
    if is_driver_clone(claim):
        return {}
    if source := request.source:
        return {names.CLONE_REQUEST: str(request.claim_to_copy(source))}
    # A clone that CDI began through a DataSource has no pin to compare with.
    return {
        key: value for key, value in claim.annotations.items() if key == names.CLONE_REQUEST and request.data_source
    }


def _key(text: str) -> Key | None:
    parts = text.strip().split("/")
    return Key(*parts) if len(parts) == 2 and all(parts) else None
