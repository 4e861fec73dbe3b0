"""What the run gains over its fastest rank alone. It is for people, and decides nothing."""

from collections.abc import Mapping

from msgspec.structs import replace

from flodl_py._base.text import duration, figure, name_ranks
from flodl_py._localsgd import actions as a
from flodl_py._localsgd import estimates
from flodl_py._localsgd.estimates import Conditions
from flodl_py._localsgd.link import Link
from flodl_py._localsgd.local_state import LocalState
from flodl_py._localsgd.planner import conditions_of
from flodl_py._localsgd.report import WindowReport
from flodl_py._localsgd.shares import fastest_first
from flodl_py._localsgd.strategy import Strategy
from flodl_py._protocol.overview import Speed

_ESTIMATE_EVERY_S = 2.0
_FIRST_WINDOWS = 4  # each of which is estimated, so that a short run has figures too
_CLEARLY_BETTER = 1.2


class SpeedMeter:
    def __init__(self, local: LocalState) -> None:
        self.speed: Speed | None = None
        self._local = local
        self._link = Link()  # for the policies that have no planner
        self._began: float | None = None
        self._ended = self._estimated_at = 0.0
        self._samples = self._useful = 0.0
        self._windows = self._epochs = 0
        self._given: Conditions | None = None
        self._now = local.strategy  # as of `_given`
        self._worth, self._adds = 1.0, 0.0
        self._told: Strategy | None = None
        self._has_advised = False

    def start(self) -> None:
        if self._began is None:
            self._began = self._local.now

    async def add_window(self, reports: Mapping[int, WindowReport], strategy: Strategy) -> None:
        """After its commit. The ranks trained it under `strategy`."""
        local, samples = self._local, sum(report.samples for report in reports.values())
        if self._began is None or not samples:
            return
        self._windows, self._ended = self._windows + 1, local.now
        self._epochs = max(report.epochs for report in reports.values())
        if not local.replicated.planner:
            self._link.learn([report.times for report in reports.values()])
        if self._windows <= _FIRST_WINDOWS or local.now - self._estimated_at >= _ESTIMATE_EVERY_S:
            await self._estimate(strategy)
        self._samples += samples
        self._useful += samples * self._worth
        if self._given and self._ended > self._began:
            self.speed = Speed(
                str(local.strategy),
                self._samples / (self._ended - self._began),
                1 / self._given.alone_s,
                strategy.mode == "whole" or strategy.is_alone,
                self._useful / self._samples,
                self._adds,
            )

    async def announce(self) -> None:
        """The planner's choice, when it is a new one."""
        local, planner = self._local, self._local.replicated.planner
        if not (planner and planner.has_chosen) or len(local.replicated.ledger.workers) < 2:
            return
        strategy, given = planner.strategy, planner.conditions(local.replicated.ledger)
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
        if not (self.speed and self._given and self._local.is_leader):
            return
        speed = self.speed
        ratio = speed.samples_per_s / speed.alone_samples_per_s
        alone = f"{figure(speed.alone_samples_per_s)} samples/s for the fastest rank alone"
        measured = [f"{figure(speed.samples_per_s)} samples/s", *[alone] * speed.is_alone_measured]
        estimated = [
            *[alone] * (not speed.is_alone_measured),
            f"this loss {ratio * speed.worth:.2f}x as soon as that rank",
            *(f"rank {r} adds {self._adds_of(r):+.2f}x" for r in list(self._given.profiles)[:16]),
        ]
        fields = {"measured": ", ".join(measured), "estimated": ", ".join(estimated)}
        await a.Log("info", "training finished", fields)

    async def _estimate(self, trained: Strategy) -> None:
        local, state = self._local, self._local.replicated
        self._estimated_at = local.now
        if state.planner:
            given = state.planner.conditions(state.ledger)
        else:
            given = conditions_of(state.ledger, self._link, local.noise, self._epochs, None)
        if not all(worker.profile.pace for worker in state.ledger.workers.values()):
            return
        if trained.shares and trained.shares.keys() <= given.profiles.keys():
            self._worth = estimates.worth(trained, given)
        if local.strategy.shares and local.strategy.shares.keys() <= given.profiles.keys():
            self._given, self._now = given, local.strategy
            self._adds = self._adds_of(local.rank) if local.rank in given.profiles else 0.0
            await self._advise(given)

    def _adds_of(self, rank: int) -> float:
        """To the speed-up. For a rank that rests, what it would add."""
        given, now = self._given, self._now
        assert given
        ranks = sorted(now.shares.keys() ^ {rank}) or fastest_first(given.profiles)[1:2]
        if not ranks:
            return 1.0
        if now.is_alone and len(ranks) > 1:
            other = estimates.best_together(given.among(ranks))
        else:
            other = replace(now, shares=estimates.shares_for(now.mode, given.among(ranks)))
        change = estimates.speedup(other, given) - estimates.speedup(now, given)
        return -change if rank in now.shares else change

    async def _advise(self, given: Conditions) -> None:
        local = self._local
        is_measured = self._windows >= _FIRST_WINDOWS - 1 and len(given.profiles) > 1
        if self._has_advised or local.options.policy != "cadence" or not is_measured:
            return
        best = estimates.best(given)
        ratio = estimates.speedup(best, given) / estimates.speedup(local.strategy, given)
        if ratio >= _CLEARLY_BETTER and best.mode != "whole":
            self._has_advised = True
            if local.is_leader:
                fields = {"estimated": f"{ratio:.1f}x as soon", "by": str(best)}
                await a.Log("info", 'policy="auto" would reach this loss sooner', fields)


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
