"""Signal handlers for when no event loop is running.

In a pod we are process 1, to which the kernel delivers only the signals that have a handler.
"""

import os
import signal
from typing import NoReturn


def exit_at_once(number: int, _frame: object) -> NoReturn:
    """Exit without cleaning up, as the signal's default action would."""
    os._exit(128 + number)


def exit_on_sigterm() -> None:
    """Handle SIGTERM and unblock it. The image blocks it, so that one sent while Python loads is not lost."""
    signal.signal(signal.SIGTERM, exit_at_once)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
