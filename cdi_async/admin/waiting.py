"""Polls the cluster until a condition holds, and logs what is being waited for."""

import logging
from collections.abc import Awaitable, Callable

import anyio

from cdi_async.errors import UserError
from cdi_async.runtime import UnreachableError

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.2


async def wait_for(obstacle: Callable[[], Awaitable[str]], deadline: float) -> None:
    """Call `obstacle` until it returns no message. Each new message is logged; at the deadline it is raised."""
    last = ""
    while True:
        try:
            current = await obstacle()
        except UnreachableError as error:
            current = str(error)
        if not current:
            return
        if anyio.current_time() >= deadline:
            raise UserError(f"Gave up waiting. {current}")
        if current != last:
            log.info("Waiting: %s", last := current)
        await anyio.sleep(_PAUSE_SECONDS)
