"""Reads the flags of upstream CDI's components, which a CDI resource can pass on through `customizeComponents`.

They come after `--cdi-flags`. An unknown or malformed flag is ignored, so that the component still starts.
"""

import logging
import os
from collections.abc import Iterator
from urllib.parse import urlsplit

from cdi_async.cli import logs

MARKER = "--cdi-flags"
LONGEST_TOKEN = 604800
_DEBUG_FROM = 3

log = logging.getLogger(__name__)


def translate(arguments: list[str]) -> list[str]:
    """Replace upstream's flags in a command line with our equivalents."""
    if MARKER not in arguments:
        return arguments
    at = arguments.index(MARKER)
    ours = arguments[:at]
    logs.configure()
    for name, value in _pairs(arguments[at + 1 :]):
        if name == "v" and value.isdecimal():
            ours.append(f"--log-level={logs.Level.DEBUG if float(value) >= _DEBUG_FROM else logs.Level.INFO}")
        elif name == "kubeconfig" and os.path.isfile(value):
            ours.append(f"--kubeconfig={value}")
        elif (
            name == "token-lifetime" and "apiserver" in ours and value.isdecimal() and 0 < float(value) <= LONGEST_TOKEN
        ):
            ours.append(f"--token-lifetime={float(value):.0f}")
        elif name == "server" and (address := _address(value)):
            os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"] = address
        else:
            # Only the name: a value may be a secret.
            log.warning("Ignoring a flag that is unknown or has no usable value", extra={"flag": name})
    return ours


def _pairs(words: list[str]) -> Iterator[tuple[str, str]]:
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word.startswith("-"):
            name, equals, value = word.lstrip("-").partition("=")
            yield name, value if equals or following.startswith("-") else following


def _address(url: str) -> tuple[str, str] | None:
    try:
        parts = urlsplit(url if "//" in url else f"https://{url}")
        return (parts.hostname, str(parts.port or 443)) if parts.hostname and parts.scheme == "https" else None
    except ValueError:
        return None
