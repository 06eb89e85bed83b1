"""Prints what users and servers wrote, as text and nothing else."""

import sys

from rich.console import Console
from rich.text import Text

from cdi_async.errors import printable
from cdi_async.runtime.redaction import redacted

_UNWRAPPED = 100_000


def plain(text: str, style: str = "") -> Text:
    """Text to print, without markup, control characters or the secrets in URLs."""
    return Text(printable(redacted(text)), style)


def console() -> Console:
    """A console that does not wrap lines when it writes to a pipe, so that grep works."""
    return Console(width=None if sys.stdout.isatty() else _UNWRAPPED, markup=False, emoji=False, highlight=False)
