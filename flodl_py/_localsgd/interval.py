"""How long a window is. Every rank computes the same, from committed notes alone."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Literal, TypeAlias

from msgspec import Struct

from flodl_py._localsgd.profile import RankProfile

Policy: TypeAlias = Literal["cadence", "sync", "async", "exact", "auto"]

SHORTEST_STEPS = 20  # of the fastest rank
_LONGEST_STEPS = 1000
_SYNC_SHARE = 0.04  # aimed at, so that noise leaves it under 5%
_SYNC_SHARE_IF_CLOSE = 0.025  # under 3%; for ranks that drift apart, that costs more than it saves
_PROBE_STEPS = 3  # in a first window, which measures the ranks' pace
_DIVERGENCE_FLOOR = 0.05
_RISES = 3


@dataclass(frozen=True)
class Window:
    seconds: float  # 0 if no rank's pace is known
    quotas: dict[int, int]  # samples
    speeds: dict[int, float]  # by which the end of an epoch is shared out
    steps: int  # after which a rank stops, or 0 if it stops at `seconds`
    ends_epoch: bool = False
    slowest_step_s: float = 0.0
    all_measured: bool = False
    batches: dict[int, int] | None = None  # after which a rank stops, where batches are divided
    slowest_sync_s: float = 0.0  # of a rank's own work


class SyncInterval(Struct):
    steps: int = SHORTEST_STEPS
    costs: tuple[float, ...] = ()  # of the last syncs, in seconds
    divergences: tuple[float, ...] = ()

    @property
    def diverging(self) -> bool:
        recent = self.divergences
        rising = len(recent) > _RISES and all(a < b for a, b in pairwise(recent))
        return rising and recent[-1] > _DIVERGENCE_FLOOR

    @property
    def _stay_close(self) -> bool:
        return len(self.divergences) > _RISES and max(self.divergences) < _DIVERGENCE_FLOOR

    def adapt(self, cost_s: float, divergence: float, profiles: Mapping[int, RankProfile]) -> None:
        self.costs = (*self.costs[-2:], cost_s)
        self.divergences = (*self.divergences[-_RISES:], divergence)
        if not (steps_s := [p.pace * p.stride for p in profiles.values() if p.pace]):
            return
        share = _SYNC_SHARE_IF_CLOSE if self._stay_close else _SYNC_SHARE
        needed = math.ceil(median(self.costs) * (1 / share - 1) / min(steps_s))
        if needed > self.steps and not self.diverging:
            self.steps = min(needed, 2 * self.steps, _LONGEST_STEPS)
        elif 2 * needed < self.steps:  # only well below, so that the length does not flutter
            self.steps = max(self.steps * 3 // 4, SHORTEST_STEPS)

    def window(
        self, policy: Policy, profiles: Mapping[int, RankProfile], remaining: int | None
    ) -> Window:
        known = [profile.pace for profile in profiles.values() if profile.pace]
        paces = {rank: p.pace or max(known, default=0.0) for rank, p in profiles.items()}
        steps_s = {rank: paces[rank] * profile.stride for rank, profile in profiles.items()}
        slowest_s, measured = max(steps_s.values(), default=0.0), len(known) == len(profiles)
        if policy == "sync" or not known:
            steps = 1 if policy == "sync" else _PROBE_STEPS
            quotas = {rank: steps * profile.stride for rank, profile in profiles.items()}
            speeds = {rank: float(quota) for rank, quota in quotas.items()}
            return Window(slowest_s, quotas, speeds, steps, False, slowest_s, measured)
        speeds = {rank: 1 / pace for rank, pace in paces.items()}
        seconds, ends_epoch = max(self.steps * min(steps_s.values()), slowest_s), False
        if remaining is not None:  # equal windows, and not a stub at the epoch's end
            left_s = remaining / sum(speeds.values())
            count = max(round(left_s / seconds), 1)
            seconds, ends_epoch = left_s / count, count == 1
        if not ends_epoch:  # nobody then waits for the slowest to finish a step
            seconds = max(round(seconds / slowest_s), 1) * slowest_s
        quotas = {r: max(round(seconds / steps_s[r]), 1) * p.stride for r, p in profiles.items()}
        return Window(seconds, quotas, speeds, 0, ends_epoch, slowest_s, measured)
