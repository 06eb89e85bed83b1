"""Imports aiohttp without what it loads for features that we do not use."""

import importlib
import mimetypes
import os
from collections.abc import Iterator
from contextlib import contextmanager


def import_aiohttp() -> None:
    """For a command that gives each connection its own TLS context. Call it before anything else imports aiohttp.

    It saves 3.5 MiB and a tenth of a second. aiohttp would parse the system's CAs into two default contexts, load the
    C++ library for its lists of callbacks, and read the system's table of file types for serving files.
    """
    mimetypes.knownfiles.clear()
    with _variable("SSL_CERT_FILE", os.devnull), _variable("FROZENLIST_NO_EXTENSIONS", "1"):
        importlib.import_module("aiohttp")


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
