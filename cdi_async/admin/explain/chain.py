"""The tree of an object and those that it depends on, and how it is drawn."""

from collections.abc import Iterable

import msgspec
from rich.console import Group
from rich.text import Text
from rich.tree import Tree

from cdi_async.admin.receipts import Receipt
from cdi_async.admin.terminal import plain
from cdi_async.runtime import Json, Key, Resource

UNREADABLE = "you may not read it"
UNAVAILABLE = "the API server did not supply it"


class Link(msgspec.Struct, frozen=True):
    """One object in the tree."""

    kind: str
    name: str
    state: str = ""
    problem: str = ""  # Why it is in the way, and the remedy.
    needs: tuple["Link", ...] = ()
    receipt: Receipt | None = None
    note: str = ""  # What it waits for by design.


def link_to(
    kind: type[Resource],
    key: Key,
    *states: str,
    problem: str = "",
    needs: Iterable[Link] = (),
    receipt: Receipt | None = None,
    note: str = "",
) -> Link:
    return Link(kind.kind.name, str(key), ", ".join(filter(None, states)), problem, tuple(needs), receipt, note)


def blocker(link: Link) -> Link | None:
    """The root cause: the first link with a problem whose dependencies have none."""
    return next(filter(None, map(blocker, link.needs)), link if link.problem else None)


def _is_fully_read(link: Link) -> bool:
    return link.state not in (UNREADABLE, UNAVAILABLE) and all(map(_is_fully_read, link.needs))


def _tree(link: Link, cause: Link | None) -> Tree:
    label = Text.assemble(f"{link.kind} ", plain(link.name, "bold"), plain(f"  {link.state}" if link.state else ""))
    if link is cause:
        label.append("  <-- blocks", "bold red")
    # An object repeats the message of the one that it waits for.
    if link.problem and not (cause and cause is not link and cause.problem.partition(". Create it")[0] in link.problem):
        label.append("\n").append(plain(link.problem, "red" if link is cause else "yellow"))
    for line in filter(None, (link.note, *(link.receipt.lines() if link.receipt else ()))):
        label.append("\n").append(plain(line))
    tree = Tree(label, guide_style="dim")
    tree.children = [_tree(each, cause) for each in link.needs]
    return tree


def document(link: Link) -> Json:
    """All that `draw` shows, for programs."""
    cause = blocker(link)
    blocking = cause and {"kind": cause.kind, "name": cause.name, "problem": cause.problem}
    return {"blocked": bool(cause), "blocker": blocking, "fullyRead": _is_fully_read(link), "chain": link}


def draw(link: Link) -> Group:
    cause = blocker(link)
    all_clear = "Nothing blocks it." if _is_fully_read(link) else "Nothing that could be read blocks it."
    verdict = f"Blocked at {cause.kind} {cause.name}." if cause else all_clear
    return Group(_tree(link, cause), Text(), plain(verdict))
