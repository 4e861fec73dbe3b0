"""What this rank has done since its last committed window, and how fast it works."""

from collections import deque
from dataclasses import dataclass
from statistics import fmean, median, median_low

from msgspec.structs import replace

from flodl_py._localsgd.profile import RankProfile
from flodl_py._localsgd.step_times import StepTimes

_OUTLIER = 8  # times the median; a stall says nothing about the batches to come
_FASTEST_PACE = 1e-9


@dataclass
class Batch:
    samples: int
    asked_at: float
    excused_s: float = 0.0  # for which the rank did something else
    ends_step: bool = False
    is_deferred: bool = False  # its time will come from the device


class StepCounter:
    def __init__(self, profile: RankProfile, *, divides: bool = False) -> None:
        """If the rank's batches may be divided, their times are scaled to the whole batch's."""
        self.batch = profile.batch
        self.samples = 0
        self.batches = 0
        self.steps = 0
        self.all_steps = 0  # committed or not
        self.unstepped = 0  # batches since the optimizer's last step
        self.last_step_samples = 0
        self.sync_s = 0.0  # as in its profile
        self._unstepped_samples = 0
        self._profile = profile
        self._accumulations: deque[int] = deque(maxlen=5)
        self._timings: deque[tuple[float, int]] = deque(maxlen=48)  # seconds and samples a batch
        self._open: Batch | None = None  # that the script is working on
        self._deferred = 0  # batches that the script is done with, and its device is not
        self._step_times = StepTimes(profile.batch) if divides else None
        self._this_step: deque[tuple[float, int]] = deque(maxlen=256)  # its batches' timings

    @property
    def accumulation(self) -> int:
        """0 until the optimizer has stepped."""
        return median_low(self._accumulations) if self._accumulations else 0

    @property
    def is_in_batch(self) -> bool:
        return self._open is not None

    @property
    def backlog_s(self) -> float:
        """By which the device is behind the script. The oldest batch may be all but done."""
        return max(self._deferred - 1, 0) * self._timings[-1][0] if self._timings else 0.0

    def profile(self) -> RankProfile:
        pace, fixed = 0.0, self._profile.fixed
        if self._step_times and (whole_s := self._step_times.whole_s):
            pace, fixed = max(whole_s / self.batch, _FASTEST_PACE), self._step_times.fixed
        elif self._timings:
            limit_s = _OUTLIER * median(seconds for seconds, _ in self._timings)
            seconds = sum(min(seconds, limit_s) for seconds, _ in self._timings)
            pace = max(seconds / (sum(samples for _, samples in self._timings) or 1), _FASTEST_PACE)
        accumulation = self.accumulation or self._profile.accumulation
        return replace(
            self._profile, accumulation=accumulation, pace=pace, fixed=fixed, sync_s=self.sync_s
        )

    def take_up(self, profile: RankProfile) -> None:
        """How it is to take its batches from now on."""
        if profile.batch != self.batch:
            self._timings.clear()
            self._this_step.clear()
            self._step_times = self._step_times and StepTimes(profile.batch)
        self.batch, self._profile = profile.batch, profile

    def give_back(self) -> tuple[int, int]:
        """The samples and batches since the last step, as if they had not been taken."""
        held = min(self._unstepped_samples, self.samples), min(self.unstepped, self.batches)
        self.subtract(*held, 0)
        self.rest()
        return held

    def take_again(self, samples: int, batches: int) -> None:
        self.subtract(-samples, -batches, 0)
        self._unstepped_samples, self.unstepped = samples, batches

    def begin_batch(self, samples: int, asked_at: float) -> None:
        self.samples += samples
        self.batches += 1
        self.unstepped += 1
        self._unstepped_samples += samples
        self._open = Batch(samples, asked_at)

    def end_batch(self, at: float | None) -> bool:
        """Returns whether one was open. With no time, it says nothing of the pace."""
        batch, self._open = self._open, None
        if batch and at is not None and not batch.is_deferred:
            batch.ends_step = not self.unstepped
            self._add_timing(batch, at - batch.asked_at)
        return batch is not None

    def defer_timing(self) -> Batch | None:
        """Of the open batch, as it ends, until `add_deferred_timing`."""
        if batch := self._open:
            batch.ends_step, batch.is_deferred = not self.unstepped, True
            self._deferred += 1
        return batch

    def add_deferred_timing(self, batch: Batch, seconds: float) -> None:
        self._deferred -= 1
        self._add_timing(batch, seconds)

    def _add_timing(self, batch: Batch, seconds: float) -> None:
        self._timings.append((max(seconds - batch.excused_s, 0.0), batch.samples))
        if self._step_times:
            self._this_step.append(self._timings[-1])
            if batch.ends_step:
                seconds, samples = map(fmean, zip(*self._this_step, strict=True))
                if all(samples for _, samples in self._this_step):  # a stand-in has none
                    self._step_times.add(seconds, samples)
                self._this_step.clear()

    def excuse(self, seconds: float) -> None:
        if self._open:
            self._open.excused_s += seconds

    def step(self, *, is_cut_short: bool = False) -> None:
        """A step that is cut short by the end of its batches says nothing of the accumulation."""
        self.steps += 1
        self.all_steps += 1
        if self.unstepped:
            if not is_cut_short:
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
