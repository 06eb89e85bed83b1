"""Stopping a process that has no event loop to do it.

In a pod we are process 1, and the kernel drops any signal for which that has no handler.
"""

import os
import signal
from typing import NoReturn


def exit_at_once(number: int, _frame: object) -> NoReturn:
    """What the default action does to any other process."""
    os._exit(128 + number)


def exit_on_sigterm() -> None:
    """The image starts us with SIGTERM blocked, so one that came while Python was loading is delivered now."""
    signal.signal(signal.SIGTERM, exit_at_once)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
