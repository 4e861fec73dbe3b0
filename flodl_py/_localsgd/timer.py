"""When this rank's window is due, and how long the others' may be waited for."""

from flodl_py._localsgd.counter import StepCounter
from flodl_py._localsgd.interval import Window
from flodl_py._localsgd.profile import RankProfile

_OVERRUN = 1.5  # of an epoch's last window, after which a rank that has slowed hands work back
_LONGEST_PROBE_S = 1.0
_GRACE_STEPS = 3  # of the slowest rank
_UNMEASURED_GRACES = 3  # a first step may have to warm a device up


class WindowTimer:
    def __init__(
        self, window: Window, rank: int, profile: RankProfile, least_grace_s: float, now: float
    ) -> None:
        self.quota = window.quotas.get(rank, 0)
        self.opened_at = self._agreed_at = now
        self.must_check_in = False  # before it spends a window on weights that may be stale
        self._window = window
        self._rank = rank
        self._step_s = profile.pace * profile.stride
        self._least_grace_s = least_grace_s
        # How many samples all ranks do for each of this one's.
        self.crowd = sum(window.speeds.values()) / window.speeds[rank] if self.quota else 1.0

    def restart(self, now: float) -> bool:
        """As an epoch begins. Returns whether others may have gone on since the last sync."""
        self.opened_at = now
        return self.opened_at - self._agreed_at > self._least_grace_s

    def is_due(self, counter: StepCounter, now: float) -> bool:
        window, elapsed_s = self._window, now + counter.backlog_s - self.opened_at
        samples, steps = counter.samples, counter.steps
        if window.batches is not None:
            return counter.batches >= max(window.batches.get(self._rank, 0), 1)
        if not samples:
            return False
        if window.steps:
            return samples >= self.quota or steps >= window.steps or elapsed_s > _LONGEST_PROBE_S
        if window.ends_epoch:
            return elapsed_s > _OVERRUN * window.seconds + window.slowest_step_s
        return elapsed_s + self._step_s / 2 >= window.seconds

    @property
    def slack_s(self) -> float:
        """By which a rank may be late."""
        window = self._window
        least_s = self._least_grace_s * (1 if window.all_measured else _UNMEASURED_GRACES)
        training_s = (_OVERRUN - 1) * window.seconds + _GRACE_STEPS * window.slowest_step_s
        return max(least_s, training_s) + _OVERRUN * window.slowest_sync_s

    def grace_s(self, now: float) -> float:
        """From now, until a rank that has not come is left out."""
        return max(self.opened_at + self._window.seconds - now, 0.0) + self.slack_s
