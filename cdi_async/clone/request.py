"""What a DataVolume clones: the claim or snapshot that it names, or that its DataSource led to."""

from typing import NamedTuple

from cdi_async.api import names
from cdi_async.api.datasource import DataSourceSource
from cdi_async.api.datavolume import DataVolume, DataVolumeSource
from cdi_async.api.storage import Claim
from cdi_async.runtime import Key


class CloneSource(NamedTuple):
    key: Key
    snapshot: bool = False

    @property
    def kind(self) -> str:
        return "snapshot" if self.snapshot else "pvc"

    def __str__(self) -> str:
        return f"{self.kind} {self.key}"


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


def source_of(volume: DataVolume) -> CloneSource | None:
    """None for what is no clone, and for a `sourceRef` that is not pinned yet. It is a wish, and proves no right."""
    if not volume.spec.source_ref:
        return named_by(volume.spec.source, volume.namespace)
    return parse(volume.annotations.get(names.CLONE_SOURCE, ""))


def parse(text: str) -> CloneSource | None:
    """The reverse of `str`."""
    kind, _, rest = text.partition(" ")
    key = _key(rest)
    return CloneSource(key, kind == "snapshot") if key and kind in ("pvc", "snapshot") else None


def copied_from(claim: Claim) -> Key | None:
    """The claim whose content this one asks for a copy of."""
    return _key(claim.annotations.get(names.CLONE_REQUEST, ""))


def is_driver_clone(claim: Claim) -> bool:
    """Whether the storage driver fills it for a DataVolume that clones, so that no worker does."""
    return bool(claim.spec.data_source) and names.CLONE_SIZE in claim.annotations


def restored_claim(volume: DataVolume, snapshot: Key) -> Key:
    """Where a snapshot is restored so that it can be copied."""
    return Key(snapshot.namespace, f"tmp-source-pvc-{volume.metadata.uid}")


def _key(text: str) -> Key | None:
    parts = text.strip().split("/")
    return Key(*parts) if len(parts) == 2 and all(parts) else None
