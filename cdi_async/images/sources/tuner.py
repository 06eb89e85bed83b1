"""Decides how many ranges a download fetches at once. It does no I/O, and the time comes in as an argument."""

from cdi_async.images.chunks import MIB

SAMPLE_SECONDS = 0.5
LEAST_BYTES = 32 * MIB  # With less than this to go, nothing new is tried.

_STEPS = (1, 4, 8)
_FAST_ENOUGH = 128 * MIB  # A second, over one stream. Ranges would cost more CPU than they save time.
_STARVED = 0.25  # The share of its time that the reader must spend waiting for the network.
_TRIAL_SAMPLES = 6  # Enough for handshakes and TCP's slow start on a long link.
_FIRST_PAUSE, _LONGEST_PAUSE = 20.0, 600.0


def _worthwhile_gain(fewer: int, more: int) -> float:
    return 1 + min(0.3, (more / fewer - 1) / 3)


class Tuner:
    """Tries the next step up or down now and then, and keeps the higher of two steps only if it is clearly faster."""

    def __init__(self, most: int, now: float) -> None:
        self._steps = sorted({min(step, most) for step in (*_STEPS, most)})
        self._step = 0
        self._step_before: int | None = None  # Set during a trial.
        self._rate_to_beat = 0.0
        self._rates: list[float] = []  # The latest at this step.
        self._raise_at = self._lower_at = now
        self._pause = _FIRST_PAUSE
        self._sampled_at, self._bytes, self._waited = now, 0, 0.0

    @property
    def connections(self) -> int:
        return self._steps[self._step]

    def observe(self, now: float, *, arrived: int, waited: float, remaining: int) -> None:
        """Record the bytes that arrived and the seconds that the reader waited for some, since the last call."""
        self._bytes += arrived
        self._waited += waited
        if (seconds := now - self._sampled_at) < SAMPLE_SECONDS:
            return
        self._rates = [*self._rates[-_TRIAL_SAMPLES:], self._bytes / seconds]
        is_starved = self._waited >= _STARVED * seconds
        self._sampled_at, self._bytes, self._waited = now, 0, 0.0
        if self._step_before is not None:
            self._judge(now, self._step_before)
        if self._step_before is None and self._rates and remaining >= LEAST_BYTES:
            self._consider_trial(now, is_starved=is_starved)

    def refused(self, now: float) -> None:
        """A range has failed. A step that fails on trial is given up for good; any other, for a while."""
        if self._step_before is not None and self._step_before < self._step:
            del self._steps[self._step :]
            self._move(self._step_before)
        else:
            self._move(0)
        self._raise_at = self._lower_at = self._after_pause(now)

    def _consider_trial(self, now: float, *, is_starved: bool) -> None:
        step, rate = self._step, max(self._rates[-2:])
        may_gain = is_starved and step + 1 < len(self._steps) and (step > 0 or rate < _FAST_ENOUGH)
        if may_gain and now >= self._raise_at:
            self._move(step + 1)
            self._rate_to_beat = rate * _worthwhile_gain(self._steps[step], self.connections)
        elif step > 0 and now >= self._lower_at:
            self._move(step - 1)
            self._rate_to_beat = rate / _worthwhile_gain(self.connections, self._steps[step])
        else:
            return
        self._step_before = step

    def _judge(self, now: float, before: int) -> None:
        was_raised = self._step > before
        if len(self._rates) >= 2 and min(self._rates[-2:]) > self._rate_to_beat:  # One sample may be a burst.
            self._step_before = None
            if was_raised:
                self._lower_at = now + self._pause
            else:
                self._raise_at = now + self._pause
        elif len(self._rates) >= _TRIAL_SAMPLES:
            self._move(before)
            if was_raised:
                self._raise_at = self._after_pause(now)
            else:
                self._lower_at = self._after_pause(now)

    def _move(self, step: int) -> None:
        self._step, self._step_before, self._rates = step, None, []

    def _after_pause(self, now: float) -> float:
        pause, self._pause = self._pause, min(2 * self._pause, _LONGEST_PAUSE)
        return now + pause
