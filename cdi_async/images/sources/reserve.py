"""Keeps a download's stream open while ranges do the work, in case the server stops granting them.

A signed URL is checked only when a request starts. Once it has expired, the open stream is the only way to the rest.
"""

from contextlib import suppress

import anyio
from anyio.abc import TaskGroup

from cdi_async.images.chunks import MIB
from cdi_async.images.sources.client import BROKEN, Response

_KEEP_ALIVE_SECONDS = 5  # Servers hang up on a client that reads nothing, some within 20 seconds.


class Reserve:
    """A response that stands at `position`, and trails the download. `goal` is how far that has come."""

    def __init__(self, response: Response | None, position: int, tasks: TaskGroup) -> None:
        self._response = response
        self._position = self.goal = position
        self._reading = anyio.Lock()
        self._keeping_alive = anyio.CancelScope()
        tasks.start_soon(self._keep_alive)

    @property
    def lag(self) -> int:
        return self.goal - self._position

    async def catch_up(self) -> Response | None:
        """Skip to the goal, and hand the response back. None if it has broken off."""
        self._keeping_alive.cancel()
        await self._skip_to(self.goal)
        response, self._response = self._response, None
        return response

    def close(self) -> None:
        self._keeping_alive.cancel()
        if self._response:
            self._response.close()
        self._response = None

    async def _keep_alive(self) -> None:
        with self._keeping_alive:
            while True:
                await anyio.sleep(_KEEP_ALIVE_SECONDS)
                await self._skip_to(min(self.goal, self._position + MIB))

    async def _skip_to(self, position: int) -> None:
        async with self._reading:
            with suppress(*BROKEN):
                while self._response and self._position < position:
                    if not (chunk := await self._response.content.read(min(MIB, position - self._position))):
                        break
                    self._position += len(chunk)
            if self._position < position:
                self.close()
