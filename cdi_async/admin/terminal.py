"""Prints what users and servers wrote, as text and nothing else."""

import json
import sys
from collections.abc import Sequence

import msgspec
from rich.console import Console
from rich.text import Text

from cdi_async.errors import printable
from cdi_async.runtime.redaction import redacted, redacted_json

_UNWRAPPED = 100_000
_WIDEST_COLUMN = 64


def plain(text: str, style: str = "") -> Text:
    """Text to print, without markup, control characters or the secrets in URLs."""
    return Text(printable(redacted(text)), style)


def aligned(cells: Sequence[Sequence[str]]) -> list[str]:
    """The rows of a table, with each column padded."""
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)) for row in cells]


def scope(namespace: str) -> str:
    return f"namespace {namespace}" if namespace else "any namespace"


def print_json(document: object, *, indent: int | None = 2) -> None:
    """Print a document in ASCII, without the secrets in URLs."""
    print(json.dumps(redacted_json(msgspec.to_builtins(document)), indent=indent), flush=True)


def console() -> Console:
    """A console that does not wrap lines when it writes to a pipe, so that grep works."""
    return Console(width=None if sys.stdout.isatty() else _UNWRAPPED, markup=False, emoji=False, highlight=False)
