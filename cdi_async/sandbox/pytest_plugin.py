"""Fixtures for a real API server. pytest loads this module wherever cdi-async is installed, so it imports late."""

from __future__ import annotations

import asyncio
import tempfile
from collections.abc import Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import pytest

if TYPE_CHECKING:
    from cdi_async.sandbox.control_plane import Sandbox

T = TypeVar("T")


@pytest.fixture(scope="session")
def kube_sandbox() -> Iterator[Sandbox]:
    """A real API server for the whole session. Use its `kubeconfig`, and `await kube_sandbox.install(crds)`."""
    from cdi_async.sandbox.control_plane import Sandbox

    with tempfile.TemporaryDirectory(prefix="cdi-async-sandbox-") as directory:
        sandbox = Sandbox(Path(directory))
        try:
            _run(sandbox.start())
            yield sandbox
        finally:
            sandbox.stop()


@pytest.fixture
def kube_namespace(kube_sandbox: Sandbox) -> str:
    """The name of a new namespace in `kube_sandbox`, for this test alone."""
    return _run(kube_sandbox.new_namespace())


def _run(work: Coroutine[Any, Any, T]) -> T:
    with ThreadPoolExecutor(1) as thread:  # A test's own event loop may be running in this one.
        return thread.submit(asyncio.run, work).result()
