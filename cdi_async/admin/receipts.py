"""A volume's receipt, as `explain` and `status` show it."""

import msgspec

from cdi_async.api import names
from cdi_async.api.storage import Claim, VolumeSnapshot
from cdi_async.clone.request import is_driver_clone
from cdi_async.protocol import sizes
from cdi_async.storage.receipt import receipt_of
from cdi_async.storage.requests import count, is_filled, is_unfinished


class Receipt(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, rename="camel"):
    digest: str = ""
    origin: str = ""
    format: str = ""
    disk_bytes: int = 0
    time: str = ""
    parent: str = ""

    def lines(self) -> list[str]:
        disk = ", ".join(filter(None, (self.format, sizes.readable(self.disk_bytes) if self.disk_bytes else "")))
        fields = {"Origin": self.origin, "Digest": self.digest, "Disk": disk, "Time": self.time, "Parent": self.parent}
        return [f"{label + ':':8}{value}" for label, value in fields.items() if value]


def receipt_on(item: Claim | VolumeSnapshot | None) -> Receipt | None:
    """None for a claim that is yet to be filled, whose receipt can only have come with a copied manifest."""
    if isinstance(item, Claim) and (is_unfinished(item) or (is_driver_clone(item) and not is_filled(item))):
        return None
    if not (item and (found := receipt_of(item))):
        return None
    return Receipt(
        digest=found.get(names.SOURCE_DIGEST, ""),
        origin=found.get(names.SOURCE_ORIGIN, ""),
        format=found.get(names.SOURCE_FORMAT, ""),
        disk_bytes=count(found.get(names.SOURCE_SIZE)),
        time=found.get(names.SOURCE_TIME, ""),
        parent=found.get(names.SOURCE_PARENT, ""),
    )
