"""The tree that `explain` builds: an object and those that it depends on."""

from collections.abc import Iterable

import msgspec

from cdi_async.runtime import Key, Resource

UNREADABLE = "you may not read it"
UNAVAILABLE = "the API server did not supply it"


class Link(msgspec.Struct, frozen=True):
    """One object in the tree."""

    kind: str
    name: str
    state: str = ""
    problem: str = ""  # Why it is in the way, and the remedy.
    needs: tuple["Link", ...] = ()


def link_to(kind: type[Resource], key: Key, *states: str, problem: str = "", needs: Iterable[Link] = ()) -> Link:
    return Link(kind.kind.name, str(key), ", ".join(filter(None, states)), problem, tuple(needs))


def blocker(link: Link) -> Link | None:
    """The root cause: the first link with a problem whose dependencies have none."""
    return next(filter(None, map(blocker, link.needs)), link if link.problem else None)


def is_fully_read(link: Link) -> bool:
    return link.state not in (UNREADABLE, UNAVAILABLE) and all(map(is_fully_read, link.needs))
