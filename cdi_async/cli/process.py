"""Runs a command's coroutine as the whole process."""

import asyncio
import gc
import signal
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from cdi_async.cli import signals

T = TypeVar("T")

TRIM_SECONDS = 30.0


def run(main: Callable[[], Awaitable[T]]) -> T:
    """Run to the end. SIGINT, SIGTERM and SIGHUP cancel it, so that it cleans up, and exit with 128 + the signal."""
    return _run(main, stopping_is_normal=False)


def serve(main: Callable[[], Awaitable[None]]) -> None:
    """Like `run`, for a program that works until it is told to stop: after a signal it exits with 0."""

    async def with_trimming() -> None:
        asyncio.get_running_loop().call_later(TRIM_SECONDS, _trim_memory)
        await main()

    _run(with_trimming, stopping_is_normal=True)


def _trim_memory() -> None:
    """Give unused memory back to the system, now and at intervals.

    Each broken connection leaves a reference cycle, and a process that mostly waits allocates too little for Python
    ever to collect it. glibc in turn keeps the pages of freed TLS buffers.
    """
    import ctypes

    gc.collect()
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
    asyncio.get_running_loop().call_later(TRIM_SECONDS, _trim_memory)


def report_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Report an event loop error, except uvloop's harmless one for a TLS connection closed as its handshake ends."""
    closed = "the handler is closed" in str(context.get("exception"))
    if not (closed and context.get("message") == "Fatal error on SSL protocol"):
        loop.default_exception_handler(context)


def _run(main: Callable[[], Awaitable[T]], *, stopping_is_normal: bool) -> T:
    import anyio
    import uvloop

    stops = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    received = 0

    async def supervise() -> T:
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(report_loop_error)
        with anyio.CancelScope() as scope:

            def stop(number: int) -> None:
                nonlocal received
                received = number
                scope.cancel()
                for each in stops:  # A second signal ends the process at once.
                    loop.remove_signal_handler(each)
                    signal.signal(each, signals.exit_at_once)

            for number in stops:
                if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup ignores it.
                    loop.add_signal_handler(number, stop, number)
            return await main()
        raise SystemExit(0 if stopping_is_normal else 128 + received)

    return uvloop.run(supervise())
