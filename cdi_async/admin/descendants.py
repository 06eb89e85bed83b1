"""`cdi-async status --from`: the volumes whose receipts name one image."""

import re

import msgspec
from rich.console import Group, RenderableType

from cdi_async.admin.receipts import Receipt, receipt_on
from cdi_async.admin.terminal import aligned, plain, scope
from cdi_async.api import names
from cdi_async.api.storage import Claim
from cdi_async.errors import UserError
from cdi_async.runtime import Client

_DIGEST = re.compile(r"(?:.*@)?(?:sha256:)?([0-9a-f]{12,64})")


class Descendant(msgspec.Struct, frozen=True):
    namespace: str
    name: str  # As `explain` takes it.
    receipt: Receipt


def parse_digest(text: str) -> str:
    """A digest, or the start of one, as receipts spell it."""
    if not (found := _DIGEST.fullmatch(text.strip().lower())):
        raise UserError(
            f"{text[:200]!r} is not a digest. Write sha256: and its 64 hex digits, or at least the first 12, as "
            "`cdi-async explain` shows them for a finished volume."
        )
    return f"sha256:{found[1]}"


async def descendants(client: Client, namespace: str, digest: str) -> list[Descendant]:
    """The filled claims in a namespace, or in all, that hold the image or a clone of it."""
    return [
        Descendant(claim.namespace, f"pvc/{claim.name}", receipt)
        for claim in sorted(await client.list(Claim, namespace), key=lambda it: it.key)
        if names.POPULATOR_KIND not in claim.annotations  # A prime's volume is about to be its target's.
        and (receipt := receipt_on(claim))
        and receipt.digest.startswith(digest)
    ]


def table(found: list[Descendant], namespace: str, digest: str) -> RenderableType:
    if not found:
        return plain(f"No volume in {scope(namespace)} has a receipt for {digest}.")
    rows = [(it.namespace, it.name, it.receipt.parent or "-", it.receipt.time, it.receipt.origin) for it in found]
    cells = [("NAMESPACE", "NAME", "PARENT", "FETCHED", "ORIGIN"), *rows]
    header, *lines = aligned([row[bool(namespace) :] for row in cells])
    return Group(plain(header.rstrip(), "bold"), *(plain(line.rstrip()) for line in lines))
