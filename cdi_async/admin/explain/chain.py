"""An object, and those that it depends on."""

from collections.abc import Iterable

import msgspec

from cdi_async.runtime import Key, Resource

UNREADABLE = "you may not read it"
UNAVAILABLE = "the API server did not supply it"


class Link(msgspec.Struct, frozen=True):
    kind: str
    name: str
    state: str = ""
    trouble: str = ""  # Why it is in the way, and the remedy.
    needs: tuple["Link", ...] = ()


def link_to(kind: type[Resource], key: Key, *states: str, trouble: str = "", needs: Iterable[Link] = ()) -> Link:
    return Link(kind.kind.name, str(key), ", ".join(filter(None, states)), trouble, tuple(needs))


def blocker(link: Link) -> Link | None:
    """The first link in trouble that needs no other in trouble: the cause, not its echoes."""
    return next(filter(None, map(blocker, link.needs)), link if link.trouble else None)


def is_whole(link: Link) -> bool:
    return link.state not in (UNREADABLE, UNAVAILABLE) and all(map(is_whole, link.needs))
