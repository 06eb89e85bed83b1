"""`cdi-async explain`: the chain from an object to its source, and the link in it that blocks."""

from cdi_async.admin.diagnosis import NOT_INSTALLED
from cdi_async.admin.explain.chain import Link, blocker, document, draw
from cdi_async.admin.explain.walk import Walk
from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.api.datasource import DataSource
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.errors import UserError
from cdi_async.runtime import Client, Key, MissingApiError, Resource, UnreadableError

__all__ = ["Link", "blocker", "document", "draw", "explain", "parse_subject"]

_SHORT_NAMES: dict[type[Resource], tuple[str, ...]] = {
    DataVolume: ("dv", "dvs"),
    Claim: ("pvc", "pvcs"),
    DataSource: ("das",),
    DataImportCron: ("dic", "dics"),
}
_KINDS = {
    alias: kind for kind, short in _SHORT_NAMES.items() for alias in (*short, kind.kind.name.lower(), kind.kind.plural)
}


def parse_subject(*words: str) -> tuple[type[Resource], str]:
    """`KIND/NAME` or `KIND NAME`, with the kind in any spelling that kubectl takes or prints."""
    subject = "/".join(word.strip() for word in words)
    word, _, name = subject.partition("/")
    alias, _, group = word.lower().partition(".")
    kind = _KINDS.get(alias)
    if not kind or not name or "/" in name or (group and not group.endswith(kind.kind.group or "v1")):
        raise UserError(
            f"Cannot explain {subject[:300]!r}. Write dv/NAME, pvc/NAME, datasource/NAME or dataimportcron/NAME, "
            "and give the namespace with -n."
        )
    return kind, name


async def _exists(client: Client, kind: type[Resource], key: Key) -> bool:
    try:
        return await client.get(kind, key) is not None
    except UnreadableError:
        return True


async def explain(client: Client, kind: type[Resource], key: Key) -> Link:
    if not await _exists(client, kind, key) and not (kind is Claim and await _exists(client, DataVolume, key)):
        if not await client.serves(kind.kind):
            raise MissingApiError(kind.kind, remedy=NOT_INSTALLED)
        raise UserError(
            f"{kind.kind.name} {key.name!r} does not exist in namespace {key.namespace!r}. Check the name, and -n."
        )
    walk = Walk(client)
    if kind is DataImportCron:
        return await walk.cron(key)
    return await (walk.data_source(key) if kind is DataSource else walk.volume(key))
