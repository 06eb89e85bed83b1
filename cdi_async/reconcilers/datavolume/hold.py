"""What keeps a DataVolume from having a claim of its own."""

from cdi_async.api.conditions import Reason


class HoldError(Exception):
    """It becomes the Bound condition and, unless `routine`, a Warning. With `poll`, no watch will report its end."""

    def __init__(self, why: Reason, *, phase: str = "Pending", routine: bool = False, poll: bool = False) -> None:
        super().__init__(why.message)
        self.why, self.phase, self.routine, self.poll = why, phase, routine, poll
