"""Lets a test wait for what a controller does."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar, cast

T = TypeVar("T")


async def eventually(check: Callable[[], Awaitable[T | None] | T | None], *, timeout: float = 60) -> T:
    """Call `check`, sync or async, until it returns something true without failing an assertion; return that.

    After `timeout` seconds, its last failure is raised as an `AssertionError`.
    """
    deadline, pause = time.monotonic() + timeout, 0.01
    while True:
        try:
            result = check()
            if inspect.isawaitable(result):
                result = await result
            if not result:
                raise AssertionError(f"still {result!r} after {timeout} s")
            return cast(T, result)
        except AssertionError:
            if time.monotonic() > deadline:
                raise
        await asyncio.sleep(pause)
        pause = min(pause * 1.5, 0.2)
