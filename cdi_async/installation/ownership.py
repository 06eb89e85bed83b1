"""Rules about an installation that the operator, the Helm hooks and the uninstall guard must agree on."""

import re
from collections.abc import Sequence

from cdi_async import installation
from cdi_async.api import names
from cdi_async.api.cdi import CDI
from cdi_async.api.datavolume import DataVolume
from cdi_async.runtime import Client, Json, Resource, metadata_only

_VERSION = re.compile(r"v?([0-9]{1,9})\.([0-9]{1,9})\.([0-9]{1,9})([^+]*)(\+.*)?")
_MAX_LISTED = 5


def is_newer(version: str, than: str) -> bool:
    """Compare two versions; False if either is malformed. A suffix after the three numbers marks a pre-release."""

    def order(match: re.Match[str]) -> tuple[object, ...]:
        suffix = [(int(digits), "") if digits else (-1, word) for digits, word in _words(match[4])]
        return int(match[1]), int(match[2]), int(match[3]), not suffix, suffix

    first, second = _VERSION.fullmatch(version), _VERSION.fullmatch(than)
    return bool(first and second and order(first) > order(second))


def _words(text: str) -> list[tuple[str, str]]:
    return re.findall(r"([0-9]{1,9})|([A-Za-z]+)", text)


def installed_resource(resources: Sequence[CDI], config_map: Resource | None) -> CDI | None:
    """The active CDI resource: the owner of `cdi-config`, else the oldest, preferring those with our finalizer."""
    for resource in resources:
        if config_map and resource.controls(config_map):
            return resource
    accepted = [resource for resource in resources if installation.FINALIZER in resource.metadata.finalizers]
    new = [resource for resource in resources if resource.status.phase != "Error" and not resource.terminating]
    return min(accepted or new, key=lambda each: (each.metadata.creation_timestamp, each.name), default=None)


def is_cdi(kind: str, api_version: str) -> bool:
    return kind == CDI.kind.name and api_version.startswith(f"{names.GROUP}/")


def has_cdi_owner(owned: Resource) -> bool:
    return any(is_cdi(owner.kind, owner.api_version) for owner in owned.metadata.owner_references)


def other_owners(manifest: Json) -> list[Json]:
    """The manifest's owner references, without those to a CDI resource."""
    owners = manifest["metadata"].get("ownerReferences", ())
    return [owner for owner in owners if not is_cdi(owner["kind"], owner["apiVersion"])]


def as_label(version: str) -> str:
    """The version without its build suffix, since a label value cannot hold `+`."""
    return version.partition("+")[0]


async def uninstall_refusal(client: Client, resource: CDI) -> str:
    """An error message if `uninstallStrategy` forbids deleting the resource now; otherwise empty."""
    if resource.spec.uninstall_strategy != "BlockUninstallIfWorkloadsExist" or resource.status.phase in ("", "Error"):
        return ""
    # A cron's volumes do not count: it can import them again.
    keys = [str(each.key) for each in await client.list(metadata_only(DataVolume.kind), labels=f"!{names.CRON_LABEL}")]
    if not keys:
        return ""
    return (
        f"uninstallStrategy is BlockUninstallIfWorkloadsExist, and there are still {len(keys)} DataVolumes present: "
        f"{some_of(keys)}. Delete them, or unset uninstallStrategy to uninstall and keep them."
    )


def some_of(items: Sequence[str]) -> str:
    """The first few items and a count of the rest, for a message."""
    more = len(items) - _MAX_LISTED
    return ", ".join(sorted(items)[:_MAX_LISTED]) + (f" and {more} more" if more > 0 else "")
