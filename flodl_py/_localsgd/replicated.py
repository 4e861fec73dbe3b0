"""The replicated state other than tensors. Only a committed round's notes ever change it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

import msgspec
import xxhash
from msgspec import Struct, field

from flodl_py._localsgd.interval import Policy, SyncInterval, Window
from flodl_py._localsgd.ledger import Assignment, Ledger, RankProfile
from flodl_py._localsgd.ranges import part, positions
from flodl_py._protocol.overview import Telemetry

_STRIKES = 3  # times that a sample may be caught giving NaN


class WindowReport(Telemetry, frozen=True, omit_defaults=True):
    """A rank's note in a window's round."""

    profile: RankProfile
    digest: int  # of its replicated state
    samples: int = 0
    batches: int = 0
    reserve: int = 0  # further samples that it may yield while the round is in flight
    starved: bool = False  # its queue ran out between two optimizer steps
    spent: bool = False
    leaving: bool = False
    closing: bool = False  # its epochs are over
    gave_up: bool = False  # by a decision of its own, which the others need not share
    reshapes: bool = False  # it trains other tensors than the shared ones
    culprit: int = 0  # how many of its last samples were in a step that gave NaN
    weight: float = 0.0
    moved: float = 0.0  # the square of the length of its change
    cost_s: float = 0.0  # these two are of the window before
    divergence: float = 0.0
    period: int = 0


@dataclass(frozen=True)
class WindowDecision:
    """Unless a window is applied, the ranks keep their work for the next one."""

    kind: Literal["apply", "carry on", "reshape"]
    poisonous: tuple[int, ...] = ()  # positions that have used up their retries


class ReplicatedState(Struct):
    """Stored in checkpoints, without the ledger's workers."""

    lineage: str
    seed: int  # of the epochs' orders
    ledger: Ledger
    shared: tuple[str, ...]  # the tensors that a window sends
    interval: SyncInterval = field(default_factory=SyncInterval, name="cadence")
    windows: int = 0
    period: int = 0  # batches between a scheduler's steps, or 0 if it is stepped by the epoch
    finished: bool = False
    leader: int = 0
    saver: int = 0  # unlike the leader, it took part in the last round
    recovery_due: bool = field(default=False, name="muster_due")
    wary: bool = False  # this epoch has seen NaN, so ranks check after every step
    strikes: dict[int, tuple[int, ...]] = {}  # the ranks that a position gave NaN

    @staticmethod
    def initial(
        lineage: str, seed: int, size: int | None, shared: tuple[str, ...]
    ) -> "ReplicatedState":
        ledger = Ledger(size)
        ledger.begin_epoch(0)
        return ReplicatedState(lineage, seed, ledger, shared)

    def window(self, policy: Policy) -> Window:
        return self.interval.window(policy, self.ledger.takers(), self.ledger.remaining)

    def digest(self, of_anchors: int) -> int:
        return xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(self), of_anchors)

    def at_rest(self) -> "ReplicatedState":
        """A copy with every queue back in the pool."""
        copy = msgspec.msgpack.decode(msgspec.msgpack.encode(self), type=ReplicatedState)
        copy.ledger.keep_only(())
        return copy

    def enrol(
        self,
        policy: Policy,
        profiles: Mapping[int, RankProfile],
        restarting: Collection[int],
        members: Collection[int],
    ) -> None:
        """After a recovery of the ranks in `profiles`. Those `restarting` have no work in hand."""
        ledger = self.ledger
        ledger.keep_only(profiles.keys())
        for rank, profile in profiles.items():
            ledger.workers.setdefault(rank, Assignment(profile)).profile = profile
            if rank in restarting:
                ledger.trim(rank, 0)
        ledger.workers = dict(sorted(ledger.workers.items()))
        self.recovery_due = False
        self._appoint(profiles.keys(), members)
        self._deal(policy)

    def settle(
        self,
        policy: Policy,
        reports: Mapping[int, WindowReport],
        rejected: Collection[int],
        members: Collection[int],
    ) -> WindowDecision:
        ledger = self.ledger
        if len({report.digest for report in reports.values()}) > 1:
            self.recovery_due = True  # some rank has drifted, and a recovery finds out which
            for rank in ledger.workers.keys() & reports.keys():
                ledger.workers[rank].pinned = reports[rank].samples + reports[rank].reserve
            return WindowDecision("carry on")
        ledger.keep_only(reports.keys())
        for rank, report in reports.items():
            worker = ledger.workers[rank]
            worker.profile, worker.spent, worker.benched = report.profile, report.spent, False
            worker.pinned = report.samples + report.reserve
            self.period = report.period or self.period
        poisonous = tuple(p for rank in rejected for p in self._reject(rank, reports[rank]))
        accepted = {rank: report for rank, report in reports.items() if rank not in rejected}
        if any(report.reshapes for report in accepted.values()):
            return WindowDecision("reshape", poisonous)
        if starved := self._starved(accepted):
            self._deal(policy, first=starved)
            return WindowDecision("carry on", poisonous)
        self._apply(accepted)
        staying = {rank: r for rank, r in reports.items() if not r.leaving}
        # Ranks that gave up end nothing for a member that is away. They keep the state for it.
        waits = len(reports) < len(members) and all(r.gave_up for r in staying.values())
        self.finished = bool(staying) and not waits and all(r.closing for r in staying.values())
        going_on = [rank for rank, r in staying.items() if self.finished or waits or not r.closing]
        ledger.keep_only(going_on)
        self._appoint(going_on or reports.keys(), set(members) - (reports.keys() - going_on))
        is_over = ledger.remaining == 0 if waits else ledger.is_exhausted()
        if is_over and not any(report.closing for report in reports.values()):
            ledger.end_epoch()
            self.wary, self.strikes = False, {}
        self._deal(policy)
        return WindowDecision("apply", poisonous)

    def _reject(self, rank: int, report: WindowReport) -> list[int]:
        ledger = self.ledger
        worker = ledger.workers[rank]
        suspects = positions(part(worker.queue, report.samples - report.culprit, report.culprit))
        ledger.trim(rank, 0)
        worker.benched = self.wary = self.recovery_due = True
        for position in suspects:
            self.strikes[position] = (*self.strikes.get(position, ()), rank)
        witnesses = min(len(ledger.workers), 2)  # one rank alone may only have a faulty device
        struck = ((position, self.strikes[position]) for position in suspects)
        return [p for p, by in struck if len(by) >= _STRIKES and len(set(by)) >= witnesses]

    def _starved(self, accepted: Mapping[int, WindowReport]) -> list[int]:
        """The ranks that can be given the batches to finish their step."""
        left = (self.ledger.remaining or 0) - sum(report.samples for report in accepted.values())
        return [
            r for r, report in accepted.items() if report.starved and report.profile.usable(left)
        ]

    def _apply(self, accepted: Mapping[int, WindowReport]) -> None:
        for rank, report in accepted.items():
            self.ledger.commit(rank, report.samples, report.batches)
            self.ledger.workers[rank].pinned = report.reserve
        self.windows += 1
        if timed := [report for report in accepted.values() if report.cost_s]:
            self.interval.adapt(
                min(report.cost_s for report in timed),  # the last to arrive waited for nobody
                max(report.divergence for report in timed),
                self.ledger.takers(),
            )

    def _appoint(self, present: Collection[int], members: Collection[int]) -> None:
        self.saver = min(present)
        if self.leader not in members:
            self.leader = self.saver

    def _deal(self, policy: Policy, first: Collection[int] = ()) -> None:
        window = self.window(policy)
        self.ledger.deal(window.quotas, window.speeds, first)
