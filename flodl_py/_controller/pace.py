"""A training's recent pace: how long it has left, and for which ranks the others wait."""

import math
from collections import deque
from collections.abc import Mapping
from itertools import pairwise

_MARK_EVERY_S = 1.0
_FORECAST_FROM_S = 600.0
_RECENT_S = 30.0  # of work, after which a window counts for 1 / e
_LEAST_WINDOWS = 3  # since the first may be of any length


class Forecast:
    """From the time that the last epochs took, with all that happened between them."""

    def __init__(self) -> None:
        self._marks: deque[tuple[float, float]] = deque()  # a time, and the epoch then
        self._epoch_s: float | None = None

    def restart(self) -> None:
        """For other ranks. The old pace stands in until theirs is known."""
        self._marks.clear()

    def add(self, at: float, epoch: float) -> None:
        marks = self._marks
        if marks and epoch < marks[-1][1]:
            marks.clear()
        if marks and (epoch == marks[-1][1] or at - marks[-1][0] < _MARK_EVERY_S):
            return
        if marks:
            self._epoch_s = (at - marks[0][0]) / (epoch - marks[0][1])
        marks.append((at, epoch))
        while len(marks) > 2 and at - marks[1][0] > _FORECAST_FROM_S:
            marks.popleft()

    def left_s(self, epochs: int, now: float) -> float | None:
        if self._epoch_s is None or not self._marks:
            return None
        at, epoch = self._marks[-1]
        # It counts down through the window that is not yet told and the open one, but no stall.
        window_s = max((b[0] - a[0] for a, b in pairwise(self._marks)), default=0.0)
        left_s = (epochs - epoch) * self._epoch_s - min(now - at, 2 * window_s)
        return max(left_s, 0.0) if math.isfinite(left_s) else None


class Delays:
    """From the ranks' own times, since a relay may send its host's offers all at once."""

    def __init__(self) -> None:
        self._windows = 0
        self._total_s = 0.0
        self._late_s: dict[int, float] = {}

    def add(self, work_s: Mapping[int, float]) -> None:
        """Of the ranks that trained in a window."""
        if not work_s:
            return
        least, most = min(work_s.values()), max(work_s.values())
        kept = math.exp(-most / _RECENT_S)
        self._windows += 1
        self._total_s = kept * self._total_s + most
        self._late_s = {rank: kept * late_s for rank, late_s in self._late_s.items()}
        for rank, seconds in work_s.items():
            self._late_s[rank] = self._late_s.get(rank, 0.0) + seconds - least

    def parts(self) -> dict[int, float]:
        """Of the time, for which each rank still works when the first is done."""
        if self._windows < _LEAST_WINDOWS or not 0 < self._total_s < math.inf:
            return {}
        return {rank: late_s / self._total_s for rank, late_s in self._late_s.items()}
