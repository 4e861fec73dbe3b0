"""What this rank has done since its last committed window, and how fast it works."""

from collections import deque
from statistics import median, median_low

from msgspec.structs import replace

from flodl_py._localsgd.ledger import RankProfile

_OUTLIER = 8  # times the median; a stall says nothing about the batches to come
_FASTEST_PACE = 1e-9


class StepCounter:
    def __init__(self, profile: RankProfile) -> None:
        self.batch = profile.batch
        self.samples = 0
        self.batches = 0
        self.steps = 0
        self.unstepped = 0  # batches since the optimizer's last step
        self.last_step_samples = 0
        self._unstepped_samples = 0
        self._profile = profile
        self._accumulations: deque[int] = deque(maxlen=5)
        self._timings: deque[tuple[float, int]] = deque(maxlen=48)  # seconds and samples a batch
        self._open: tuple[float, int] | None = None  # the batch that the script is working on

    @property
    def accumulation(self) -> int:
        """0 until the optimizer has stepped."""
        return median_low(self._accumulations) if self._accumulations else 0

    def profile(self) -> RankProfile:
        pace = 0.0
        if self._timings:
            limit_s = _OUTLIER * median(seconds for seconds, _ in self._timings)
            seconds = sum(min(seconds, limit_s) for seconds, _ in self._timings)
            pace = max(seconds / sum(samples for _, samples in self._timings), _FASTEST_PACE)
        return replace(self._profile, accumulation=self.accumulation or 1, pace=pace)

    def begin_batch(self, samples: int, asked_at: float) -> None:
        self.samples += samples
        self.batches += 1
        self.unstepped += 1
        self._unstepped_samples += samples
        self._open = (asked_at, samples)

    def end_batch(self, at: float | None) -> bool:
        """Returns whether one was open. With no time, it says nothing of the pace."""
        batch, self._open = self._open, None
        if batch and at is not None:
            self._timings.append((at - batch[0], batch[1]))
        return batch is not None

    def excuse(self, seconds: float) -> None:
        if self._open:
            self._open = (self._open[0] + seconds, self._open[1])

    def step(self) -> None:
        self.steps += 1
        if self.unstepped:
            self._accumulations.append(self.unstepped)
            self.last_step_samples = self._unstepped_samples
        self.rest()

    def rest(self) -> None:
        self.unstepped = self._unstepped_samples = 0

    def subtract(self, samples: int, batches: int, steps: int) -> None:
        self.samples -= samples
        self.batches -= batches
        self.steps -= steps

    def reset(self) -> None:
        self.samples = self.batches = self.steps = 0
        self.rest()
