"""Task groups that raise a task's error itself, not an exception group."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from anyio.abc import TaskGroup

from cdi_async.errors import leaves


@asynccontextmanager
async def task_group() -> AsyncIterator[TaskGroup]:
    """An anyio task group that raises its first failure unwrapped."""
    first = None
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
    except BaseExceptionGroup as group:
        first = leaves(group)[0]
    if first is not None:
        raise first


@asynccontextmanager
async def background() -> AsyncIterator[TaskGroup]:
    """A task group whose tasks are cancelled when the block ends."""
    async with task_group() as tasks:
        yield tasks
        tasks.cancel_scope.cancel()
