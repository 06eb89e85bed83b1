"""Looks a StorageClass up in the table of known provisioners."""

import re
from functools import cache
from importlib.resources import files
from typing import Literal

import msgspec

from cdi_async.api.storage import StorageClass
from cdi_async.api.storageprofile import ClaimPropertySet

_ACCESS_MODES = {"RWO": "ReadWriteOnce", "RWX": "ReadWriteMany", "ROX": "ReadOnlyMany"}


class Advice(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One entry of `provisioners.toml`, which explains the fields."""

    names: tuple[str, ...] = ()
    when: dict[str, str] = {}
    has: str = ""
    modes: tuple[str, ...] = ()
    clone_strategy: Literal["copy", "snapshot", "csi-clone"] = "snapshot"
    cron_format: Literal["pvc", "snapshot"] = "pvc"
    cron_read_write_once: bool = False
    cron_snapshot_parameters: dict[str, str] = {}
    minimum_size: str = ""

    @property
    def claim_property_sets(self) -> tuple[ClaimPropertySet, ...]:
        return tuple(
            ClaimPropertySet(access_modes=(_ACCESS_MODES[access],), volume_mode=volume)
            for access, volume in map(str.split, self.modes)
        )

    def suits(self, parameters: dict[str, str]) -> bool:
        return (not self.has or self.has in parameters) and all(
            re.fullmatch(pattern, parameters.get(name, ""), re.DOTALL) for name, pattern in self.when.items()
        )


@cache
def table() -> tuple[Advice, ...]:
    content = files(__package__).joinpath("provisioners.toml").read_bytes()
    return msgspec.toml.decode(content, type=dict[str, tuple[Advice, ...]])["provisioner"]


def advice_for(storage_class: StorageClass) -> Advice:
    """The table's entry for a class, or one without modes if it has none."""
    entries = (each for each in table() if storage_class.provisioner in each.names)
    return next((each for each in entries if each.suits(storage_class.parameters)), Advice())


def has_modes_for(provisioner: str) -> bool:
    """Whether some class of this provisioner would be known."""
    return any(provisioner in each.names and each.modes for each in table())
