"""Cleans up what an object has outside the cluster, or wherever owner references do not reach."""

from collections.abc import Awaitable, Callable

from cdi_async.runtime.controller.controller import Context
from cdi_async.runtime.objects import R


async def finalizer(
    context: Context, item: R | None, name: str, clean_up: Callable[[Context, R], Awaitable[None]]
) -> R | None:
    """The object with the finalizer `name` on it, ready to be worked on; None if it is gone or being deleted.

    For one that is being deleted, `clean_up` is called, and the finalizer is removed only when that has returned. After
    an error, a crash or a conflict it is called again, so it must not mind if there is nothing left to do.
    """
    if item is None:
        return None
    if not item.terminating:
        return await context.client.add_finalizer(item, name)
    if name in item.metadata.finalizers:
        # A stale cache would have us clean up what a successor of the same name has made.
        await context.client.verify_current(item, unchanged=True)
        await clean_up(context, item)
        await context.client.remove_finalizer(item, name)
    return None
