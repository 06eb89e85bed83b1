"""What keeps a DataVolume from having a claim of its own."""

from cdi_async.api.conditions import Reason


class HoldError(Exception):
    """It becomes the Bound condition and, unless `routine`, a Warning. With `poll`, no watch will report its end."""

    def __init__(self, reason: Reason, *, phase: str = "Pending", routine: bool = False, poll: bool = False) -> None:
        super().__init__(reason.message)
        self.reason, self.phase, self.routine, self.poll = reason, phase, routine, poll
