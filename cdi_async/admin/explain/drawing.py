"""Renders the tree for a terminal."""

from rich.console import Group
from rich.text import Text
from rich.tree import Tree

from cdi_async.admin.explain.chain import Link, blocker, is_fully_read
from cdi_async.admin.terminal import plain


def _tree(link: Link, cause: Link | None) -> Tree:
    label = Text.assemble(f"{link.kind} ", plain(link.name, "bold"), plain(f"  {link.state}" if link.state else ""))
    if link is cause:
        label.append("  <-- blocks", "bold red")
    # An object repeats the message of the one that it waits for.
    if link.problem and not (cause and cause is not link and cause.problem.partition(". Create it")[0] in link.problem):
        label.append("\n").append(plain(link.problem, "red" if link is cause else "yellow"))
    tree = Tree(label, guide_style="dim")
    tree.children = [_tree(each, cause) for each in link.needs]
    return tree


def draw(link: Link) -> Group:
    cause = blocker(link)
    all_clear = "Nothing blocks it." if is_fully_read(link) else "Nothing that could be read blocks it."
    verdict = f"Blocked at {cause.kind} {cause.name}." if cause else all_clear
    return Group(_tree(link, cause), Text(), plain(verdict))
