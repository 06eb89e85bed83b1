"""Keeps a long-lived process from holding on to memory that it no longer uses."""

import asyncio
import gc

INTERVAL_SECONDS = 30.0


def keep_tidy(loop: asyncio.AbstractEventLoop) -> None:
    """Until the loop ends.

    Each broken connection leaves old objects in a cycle, and a process that mostly waits allocates too little for
    Python ever to look at those. glibc in turn keeps the pages of freed TLS buffers.
    """
    loop.call_later(INTERVAL_SECONDS, _tidy, loop)


def _tidy(loop: asyncio.AbstractEventLoop) -> None:
    import ctypes

    gc.collect()
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
    keep_tidy(loop)
