"""How this rank's time for a batch depends on the batch's size."""

from collections import deque
from statistics import median_low

from flodl_py._localsgd.profile import USUAL_FIXED, relative_time

_TELLING_RATIO = 1.5  # of two sizes; between closer ones, noise would set the slope
_LARGEST_FIXED = 0.98


class StepTimes:
    """A line through two sizes that were timed one after the other, scaled to the latest steps."""

    def __init__(self, batch: int) -> None:
        self.fixed = USUAL_FIXED
        self._batch = batch
        self._span = 0.0  # between the sizes that `fixed` comes from
        self._steps: deque[tuple[float, float]] = deque(maxlen=9)  # a batch's fraction and seconds

    @property
    def whole_s(self) -> float:
        """For a whole batch, or 0 if no step has been timed."""
        times = [seconds / relative_time(self.fixed, part) for part, seconds in self._steps]
        return median_low(times) if times else 0.0

    def add(self, seconds: float, samples: float) -> None:
        """The means over the batches of one optimizer step."""
        self._steps.append((samples / self._batch, seconds))
        if len(self._steps) < 4:
            return
        *_, a, b, c, d = self._steps
        if a[0] == b[0] and c[0] == d[0]:
            # The quicker of each pair, since a new size may have to be compiled or tuned for.
            self._fit(*sorted((min(a, b), min(c, d))))

    def _fit(self, small: tuple[float, float], large: tuple[float, float]) -> None:
        span = large[0] - small[0]
        if large[0] >= _TELLING_RATIO * small[0] and 2 * span >= self._span:
            slope = max(large[1] - small[1], 0.0) / span
            at_zero = max(small[1] - slope * small[0], 0.0)
            if at_zero + slope:
                self.fixed, self._span = min(at_zero / (at_zero + slope), _LARGEST_FIXED), span
