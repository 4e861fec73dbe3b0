"""A rank's progress, and what the run gains over its fastest rank. It decides nothing."""

import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from flodl_py._base.text import duration, name_ranks
from flodl_py._localsgd import actions as a
from flodl_py._localsgd import estimates
from flodl_py._localsgd.estimates import Conditions
from flodl_py._localsgd.link import Link
from flodl_py._localsgd.local_state import LocalState
from flodl_py._localsgd.planner import conditions_of
from flodl_py._localsgd.rank_gain import rank_gain
from flodl_py._localsgd.report import WindowReport
from flodl_py._localsgd.shares import fastest_first
from flodl_py._localsgd.strategy import Strategy
from flodl_py._protocol.overview import Progress, RankSpeed, Speed, StrategyMode, gain_in_words

_ESTIMATE_EVERY_S = 2.0
_FIRST_WINDOWS = 4  # of a strategy, each of which is estimated so that figures come soon
_RECENT_S = 30.0  # after which a window counts for 1 / e in the status
_SHORTEST_S = 1.0  # of windows, since one stall would swamp less
_CLEARLY_BETTER = 1.2
_NAMED_RANKS = 16
_LONGEST_REASON = 150


@dataclass
class _Tally:
    """Sums over windows."""

    seconds: float = 0.0
    samples: float = 0.0
    alone_s: float = 0.0  # that the fastest rank alone would take for these samples
    useful_s: float = 0.0  # and to reach the same loss
    is_alone_measured: bool = True

    def add(self, window: "_Tally", kept: float = 1.0) -> None:
        self.seconds = kept * self.seconds + window.seconds
        self.samples = kept * self.samples + window.samples
        self.alone_s = kept * self.alone_s + window.alone_s
        self.useful_s = kept * self.useful_s + window.useful_s
        self.is_alone_measured &= window.is_alone_measured

    def speed(self, strategy: Strategy) -> Speed:
        return Speed(
            strategy=str(strategy),
            mode=_mode(strategy),
            samples_per_s=self.samples / self.seconds,
            alone_samples_per_s=self.samples / self.alone_s,
            speedup=self.alone_s / self.seconds,
            is_alone_measured=self.is_alone_measured,
            estimated_useful_speedup=self.useful_s / self.seconds,
        )


class SpeedMeter:
    def __init__(self, local: LocalState) -> None:
        self._local = local
        self._link = Link()  # for the policies that have no planner
        self._since: float | None = None  # when the time that is not yet tallied began
        self._whole, self._recent = _Tally(), _Tally()
        self._estimated_at = 0.0
        self._windows = self._windows_alike = self._epochs = 0
        self._given: Conditions | None = None
        self._trained = local.strategy  # as of `_given`
        self._worth = 1.0
        self._speed: Speed | None = None
        self._gain: float | None = None
        self._useful_speedup = 0.0  # that `_gain` is a part of
        self._had_company = False
        self._told: Strategy | None = None
        self._has_advised = False
        self._process = local.replicated.lineage  # random, and its own until it has joined
        self._began: float | None = None
        self._rejected, self._why_rejected = 0, ""

    @property
    def progress(self) -> Progress:
        """As a window closes."""
        local, counter, state = self._local, self._local.counter, self._local.replicated
        profile, steps = counter.profile(), counter.batches / max(counter.accumulation, 1)
        return Progress(
            state.lineage,
            self._process,
            0.0 if self._began is None else local.now - self._began,
            min(state.steps.count, sys.maxsize) if state.steps else 0,
            counter.samples,
            steps * profile.step_s(local.share) if local.share else counter.samples * profile.pace,
            self._rejected,
            self._why_rejected,
        )

    def note_rejection(self, why: str) -> None:
        """Of this rank's window. The status names the rank, with the count and the last reason."""
        self._rejected, self._why_rejected = self._rejected + 1, why[:_LONGEST_REASON]

    @property
    def speed(self) -> RankSpeed | None:
        if self._speed is None:
            return None
        return RankSpeed(self._speed if self._local.is_leader else None, self._gain)

    def start(self) -> None:
        """As an epoch's loader opens. One machine would spend the time between epochs too."""
        self._since = self._local.now
        if self._began is None:
            self._began = self._since

    async def add_window(self, reports: Mapping[int, WindowReport], strategy: Strategy) -> None:
        """After its commit. The ranks trained it under `strategy`."""
        local, samples = self._local, sum(report.samples for report in reports.values())
        if self._since is None or not samples:
            return
        seconds, self._since = local.now - self._since, local.now
        self._windows += 1
        self._epochs = max(report.epochs for report in reports.values())
        self._had_company |= len(reports) > 1
        if not local.replicated.planner:
            self._link.learn([report.times for report in reports.values()])
        self._windows_alike = self._windows_alike + 1 if strategy.is_like(self._trained) else 1
        is_old = local.now - self._estimated_at >= _ESTIMATE_EVERY_S
        is_due = is_old or self._windows_alike <= _FIRST_WINDOWS
        is_estimated = is_due and self._estimate(strategy)
        if not (self._given and seconds > 0):
            return
        alone_s = samples * self._given.alone_s
        # Otherwise no rank has been timed on a whole batch, and its time is scaled up from slices.
        is_measured = strategy.mode == "whole" or strategy.is_alone
        window = _Tally(seconds, samples, alone_s, alone_s * self._worth, is_measured)
        self._whole.add(window)
        if self._windows_alike <= 2:  # a strategy's first window also pays for the change to it
            self._recent = _Tally()
        self._recent.add(window, math.exp(-seconds / _RECENT_S))
        if is_estimated and (self._recent.seconds >= _SHORTEST_S or not self._speed):
            self._speed = self._recent.speed(strategy)
        self._update_gain(reports, is_due=is_estimated)
        if is_estimated:
            await self._advise(strategy, self._given)

    async def announce(self) -> None:
        """The planner's choice, when it is a new one."""
        local, planner = self._local, self._local.replicated.planner
        if not (planner and planner.has_chosen):
            return
        strategy = planner.strategy
        if self._speed:  # the next estimate may be a long window away
            self._speed = replace(self._speed, strategy=str(strategy), mode=_mode(strategy))
        if len(local.replicated.ledger.workers) < 2:
            return
        given = planner.conditions(local.replicated.ledger)
        is_news = not (self._told and self._told.is_like(strategy))
        if is_news and strategy.shares and strategy.shares.keys() <= given.profiles.keys():
            self._told = strategy
            if local.is_leader:
                fields = {
                    "strategy": str(strategy),
                    "why": _reason(strategy, given, planner.is_exact),
                }
                await a.Log("info", "strategy chosen", fields | {"wire": strategy.wire})

    async def sum_up(self) -> None:
        if self._whole.seconds and self._had_company and self._local.is_leader:
            speed = self._whole.speed(self._trained)
            measured, estimated = speed.in_words()
            estimated = "; ".join([estimated, *self._gains(speed)])
            await a.Log("info", "training finished", {"measured": measured, "estimated": estimated})

    def _estimate(self, trained: Strategy) -> bool:
        """Returns whether it could: every rank that trained must still be there, and be timed."""
        local, state = self._local, self._local.replicated
        if state.planner:
            given = state.planner.conditions(state.ledger)
        else:
            given = conditions_of(state.ledger, self._link, local.noise, self._epochs, None)
        given = given.among([r for r in given.profiles if state.ledger.workers[r].profile.pace])
        if not (trained.shares and trained.shares.keys() <= given.profiles.keys()):
            return False
        self._given, self._trained, self._estimated_at = given, trained, local.now
        self._worth = estimates.worth(trained, given)
        return True

    def _update_gain(self, reports: Mapping[int, WindowReport], *, is_due: bool) -> None:
        """From the leader's figure, which is the one on show. Another's counts waiting for it."""
        heard = (report.speed.run for report in reports.values() if report.speed)
        speed = self._speed if self._local.is_leader else next(filter(None, heard), self._speed)
        if speed and (is_due or speed.estimated_useful_speedup != self._useful_speedup):
            self._useful_speedup = speed.estimated_useful_speedup
            self._gain = self._gain_of(self._local.rank, self._useful_speedup)

    def _gain_of(self, rank: int, useful: float) -> float | None:
        given, equal_steps = self._given, self._local.options.policy == "sync"
        if not (given and rank in given.profiles and len(given.profiles) > 1):
            return None
        return rank_gain(rank, self._trained, given, useful, equal_steps=equal_steps)

    def _gains(self, speed: Speed) -> Iterator[str]:
        assert self._given
        for rank in list(self._given.profiles)[:_NAMED_RANKS]:
            if (gain := self._gain_of(rank, speed.estimated_useful_speedup)) is not None:
                rests = rank not in self._trained.shares
                yield f"rank {rank} {'rests, and ' * rests}{gain_in_words(gain, rests=rests)}"

    async def _advise(self, strategy: Strategy, given: Conditions) -> None:
        local = self._local
        is_measured = self._windows >= _FIRST_WINDOWS - 1 and len(given.profiles) > 1
        if self._has_advised or local.options.policy != "cadence" or not is_measured:
            return
        best = estimates.best(given)
        ratio = estimates.speedup(best, given) / estimates.speedup(strategy, given)
        if ratio >= _CLEARLY_BETTER and best.mode != "whole":
            self._has_advised = True
            if local.is_leader:
                fields = {"estimated": f"{ratio:.1f}x as fast", "by": str(best)}
                await a.Log("info", 'policy="auto" would reach this loss sooner', fields)


def _mode(strategy: Strategy) -> StrategyMode:
    return "alone" if strategy.is_alone else strategy.mode


def _reason(strategy: Strategy, given: Conditions, is_exact: bool) -> str:
    fastest = given.profiles[fastest_first(given.profiles)[0]]
    text = f"a step takes {duration(fastest.step_s(fastest.batch))} on the fastest rank"
    if not strategy.is_alone and strategy.mode != "whole":
        text += f" and {duration(estimates.step_s(strategy, given))} divided"
    elif given.divides:
        text += f", of which dividing cannot save {fastest.fixed:.0%}"
    text += f", and a sync {duration(given.link.round_s(strategy.wire))}"
    if resting := sorted(given.profiles.keys() - strategy.shares.keys()):
        why = "the batch is too small for" if is_exact else "it would be no sooner with"
        text += f"; {why} {name_ranks(resting)}"
    return text
