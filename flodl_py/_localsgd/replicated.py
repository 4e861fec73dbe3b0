"""The replicated state other than tensors. Only a committed round's notes ever change it."""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

import msgspec
import xxhash
from msgspec import Struct, field
from msgspec.structs import replace

from flodl_py._localsgd.guard import Guard
from flodl_py._localsgd.interval import Policy, SyncInterval, Window
from flodl_py._localsgd.inventory import Inventory
from flodl_py._localsgd.ledger import Assignment, Ledger
from flodl_py._localsgd.link import transfer_s
from flodl_py._localsgd.planner import Planner
from flodl_py._localsgd.profile import RankProfile
from flodl_py._localsgd.ranges import length, part, positions
from flodl_py._localsgd.report import WindowReport
from flodl_py._localsgd.rotation import Rotation
from flodl_py._localsgd.shards import Shards
from flodl_py._localsgd.start import Start
from flodl_py._localsgd.step_loop import StepLoop, StepShape

_LOTS_OF_STEPS = 8  # in a window
_STRIKES = 3  # times that a sample may be caught giving NaN


@dataclass(frozen=True)
class WindowDecision:
    """Unless a window is applied or dropped, the ranks keep their work for the next one."""

    kind: Literal["apply", "carry on", "reshape", "calibrate", "drop"]
    poisonous: tuple[int, ...] = ()  # positions that have used up their retries


class ReplicatedState(Struct):
    """Stored in checkpoints, without the planner, the ledger's workers and its `epoch_batches`."""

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
    start: Start = Start()
    wary: bool = False  # this epoch has seen NaN, so ranks check after every step
    strikes: dict[int, tuple[int, ...]] = {}  # the ranks that a position gave NaN
    planner: Planner | None = None  # under "exact" and "auto"
    inventory: Inventory | None = None  # unless it is still the spec's
    written: tuple[str, ...] = ()  # the shared weights that scripts write to between steps
    once_shared: tuple[str, ...] = ()  # and not now
    steps: StepLoop | None = None  # if the script counts those, and not epochs
    stopped: bool = False  # by a script, so only the closing window is left
    rotation: Rotation = field(default_factory=Rotation)
    branches: tuple[tuple[str, int], ...] = ()  # see `histories.py`
    guard: Guard = field(default_factory=Guard)
    voided: int = 0  # windows whose mean was not used

    @staticmethod
    def initial(
        lineage: str,
        seed: int,
        size: int | None,
        shared: tuple[str, ...],
        shards: Shards | None = None,
    ) -> "ReplicatedState":
        ledger = Ledger(size, shards=shards)
        ledger.begin_epoch(0)
        return ReplicatedState(lineage, seed, ledger, shared)

    @property
    def is_exact(self) -> bool:
        return self.planner is not None and self.planner.strategy.mode == "exact"

    @property
    def is_settling(self) -> bool:
        """The epoch lacks only a whole window, which leaves all ranks with the same weights."""
        return self.rotation.must_agree and self.ledger.is_exhausted()

    @property
    def wire_era(self) -> int:
        """It changes after a mean that was not used, whose rounding errors may be a wrong rank's.

        A lossy wire then forgets those that it carries.
        """
        return xxhash.xxh3_64_intdigest(msgspec.msgpack.encode((self.voided, self.branches)))

    def share(self, names: tuple[str, ...]) -> None:
        dropped = {*self.once_shared, *self.shared}.difference(names)
        self.shared, self.once_shared = names, tuple(sorted(dropped))

    @property
    def awaits_first_step(self) -> bool:
        return self.steps is not None and self.steps.shape is None

    def fitted(self, profile: RankProfile) -> RankProfile:
        return self.steps.fitted(profile) if self.steps else profile

    def window(self, policy: Policy) -> Window:
        if self.planner:
            window = self.planner.window(self.ledger)
        else:
            window = self.interval.window(policy, self.ledger.takers(), self.ledger.remaining)
        syncs_s = (worker.profile.sync_s for worker in self.ledger.workers.values())
        return dataclasses.replace(window, slowest_sync_s=max(syncs_s, default=0.0))

    def digest(self, of_anchors: int) -> int:
        return xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(self), of_anchors)

    def at_rest(self) -> "ReplicatedState":
        """A copy with every queue back in the pool."""
        copy = msgspec.msgpack.decode(msgspec.msgpack.encode(self), type=ReplicatedState)
        copy.ledger.keep_only(())
        copy.planner, copy.rotation = None, Rotation()  # the next ranks may be others
        copy.guard = replace(self.guard, suspects={})
        return copy

    def enrol(
        self,
        policy: Policy,
        profiles: Mapping[int, RankProfile],
        restarting: Collection[int],
        members: Collection[int],
        newcomers: Collection[int] = (),
        *,
        has_old_optimizers: bool = False,
    ) -> None:
        """After a recovery of the ranks in `profiles`. Those `restarting` have no work in hand."""
        ledger = self.ledger
        ledger.keep_only(profiles.keys())
        profiles = {rank: self.fitted(profile) for rank, profile in profiles.items()}
        for rank, profile in profiles.items():
            ledger.workers.setdefault(rank, Assignment(profile)).profile = profile
            if rank in restarting:
                ledger.empty(rank)
        ledger.workers = dict(sorted(ledger.workers.items()))
        self.recovery_due, self.guard = False, self.guard.after_restarting(newcomers)
        # A checkpoint does not hold the count, but it took at least this many.
        batch = max(profile.batch for profile in profiles.values())
        ledger.epoch_batches = max(ledger.epoch_batches, -(-ledger.done // batch))
        # Not for a rank that the last calibration had no batch for, or recoveries would never end.
        if self.planner and not all(profiles[rank].pace for rank in newcomers):
            self.planner.recalibrate()
        self._deal(policy, {}, in_recovery=not has_old_optimizers)
        self._appoint(profiles.keys(), members)

    def settle(
        self,
        policy: Policy,
        reports: Mapping[int, WindowReport],
        rejected: Collection[int],
        members: Collection[int],
        averaged: Mapping[int, int] | None = None,
    ) -> WindowDecision:
        """In the "exact" mode, `averaged` is each rank's samples whose gradients all ranks got."""
        ledger, planner = self.ledger, self.planner
        if len({report.digest for report in reports.values()}) > 1:
            self.recovery_due = True  # some rank has drifted, and a recovery finds out which
            return self.hold(reports)
        rotation, turn = self.rotation, next(iter(reports.values())).turn
        rotation.must_agree |= any(r.asks_agreement or r.has_written for r in reports.values())
        rates = (report.newcomer_rate for report in reports.values() if report.newcomer_rate)
        rotation.newcomer_rate = min(rates, default=0.0)
        accepted = {r: each for r, each in reports.items() if not (r in rejected or each.fault)}
        reshapes = any(report.reshapes for report in accepted.values())
        if self._lay_out_anew(policy, reports):
            return WindowDecision("calibrate")
        if self.is_exact and reshapes:
            return WindowDecision("reshape")
        for rank, report in reports.items():
            worker = ledger.workers[rank]
            worker.profile = self.fitted(report.profile)
            worker.spent, worker.benched = report.spent, False
            ledger.hear(rank, report.stream)
            worker.pinned = report.samples + report.reserve
            self.period = report.period or self.period
        if self.is_exact:
            rotation.advance(turn, 0)
            return self._settle_steps(policy, reports, accepted, members, averaged or {})
        ledger.keep_only(reports.keys())
        poisonous = tuple(p for rank in rejected for p in self._reject(rank, reports[rank]))
        if planner and planner.defers_commit:
            planner.observe(reports, ledger)
            self._deal(policy, reports, first=self._starved(accepted))
            return WindowDecision("calibrate")
        if reshapes:
            return WindowDecision("reshape", poisonous)
        if starved := self._starved(accepted):
            self._deal(policy, reports, first=starved)
            # A planner may give them none, and then they would ask for ever.
            if any(length(ledger.workers[r].queue) > reports[r].samples for r in starved):
                return WindowDecision("carry on", poisonous)
        rotation.advance(turn, sum(report.samples for report in accepted.values()))
        self._apply(accepted)
        self._go_on(policy, reports, members)
        return WindowDecision("apply", poisonous)

    def hold(self, reports: Mapping[int, WindowReport]) -> WindowDecision:
        """For a window whose mean cannot be used."""
        for rank in self.ledger.workers.keys() & reports.keys():
            work = reports[rank].samples + reports[rank].reserve
            self.ledger.workers[rank].pinned = 0 if self.is_exact else work
        self.period = max(report.period for report in reports.values()) or self.period
        self.voided += 1
        self.recovery_due |= self.is_exact  # which deals the samples again
        return WindowDecision("drop" if self.is_exact else "carry on")

    def turn_away(
        self, reports: Mapping[int, WindowReport], wrong: Collection[int]
    ) -> WindowDecision:
        """For a window whose mean holds the change of a rank that the guard finds wrong."""
        decision = self.hold(reports)
        for rank in wrong:
            self._suspect(rank)
        return decision

    def _suspect(self, rank: int) -> None:
        self.guard, self.recovery_due = self.guard.after_rejecting(rank), True
        if worker := self.ledger.workers.get(rank):
            self.ledger.empty(rank)
            worker.benched = True

    def _lay_out_anew(self, policy: Policy, reports: Mapping[int, WindowReport]) -> bool:
        """For a loop that counts steps, or a loader that has changed, before any work on it."""
        ledger, notes = self.ledger, reports.values()
        counts = [note.steps for note in notes if note.steps is not None]
        sizes = [note.size for note in notes if note.size is not None and not ledger.done]
        if not (counts or sizes) or any(note.samples or note.reserve for note in notes):
            return False
        if counts and self.steps and len(counts) < len(reports):
            return False  # the others are in their loop already
        ledger.keep_only(reports.keys())
        has_other_batches = False
        for rank, report in reports.items():
            has_other_batches |= ledger.workers[rank].profile.batch != report.profile.batch
            ledger.workers[rank].profile = report.profile
        if counts:
            self.steps = StepLoop(counts[0], self.steps.shape if self.steps else None)
            self.steps.lay_out(ledger)
        else:
            ledger.size = sizes[0]
            ledger.begin_epoch(ledger.epoch)
        if self.planner and has_other_batches:
            self.planner.recalibrate()
        self._deal(policy, reports)
        return True

    def _settle_steps(
        self,
        policy: Policy,
        reports: Mapping[int, WindowReport],
        accepted: Mapping[int, WindowReport],
        members: Collection[int],
        averaged: Mapping[int, int],
    ) -> WindowDecision:
        """Any one rank's weights hold every rank's samples, also those of a rank that is gone."""
        ledger = self.ledger
        whole = [report for report in accepted.values() if report.weight]
        is_whole = bool(whole)
        batches = max((report.batches - report.dropped_batches for report in whole), default=0)
        for rank in ledger.workers.keys() - accepted.keys():
            stepped_on = sum(ledger.workers[rank].slices[:batches])
            ledger.commit(rank, min(averaged.get(rank, 0), stepped_on), 0)
        self._apply(accepted if is_whole else {})
        ledger.keep_only(reports.keys())
        poisonous: list[int] = []
        for rank, report in reports.items():
            ledger.workers[rank].pinned = report.reserve
            if report.fault:
                self._suspect(rank)
            elif report.culprit or rank not in accepted:
                # What is left of its queue begins with the step that was left out.
                suspects = report.culprit if is_whole or not report.samples else 0
                poisonous += self._reject(rank, replace(report, samples=suspects, culprit=suspects))
        self._go_on(policy, reports, members)
        return WindowDecision("apply", tuple(poisonous))

    def _go_on(
        self, policy: Policy, reports: Mapping[int, WindowReport], members: Collection[int]
    ) -> None:
        """After a commit: to the next window, the next epoch or the end."""
        ledger = self.ledger
        staying = {rank: r for rank, r in reports.items() if not r.leaving}
        # Ranks that gave up end nothing for a member that is away. They keep the state for it.
        waits = len(reports) < len(members) and all(r.gave_up for r in staying.values())
        waits |= any(r.evaluates for r in staying.values())
        self.stopped |= any(r.stops for r in reports.values())
        self.finished = bool(staying) and not waits and all(r.closing for r in staying.values())
        going_on = [rank for rank, r in staying.items() if self.finished or waits or not r.closing]
        if self.planner:
            self.planner.observe(reports, ledger)
            takers = self._of_takers(reports)
            if ledger.size and takers and all(r.spent and not r.gave_up for r in takers):
                for worker in ledger.workers.values():  # the script ends its epochs early
                    worker.spent = True
        ledger.keep_only(going_on)
        if self.steps and self.awaits_first_step and ledger.done:
            shapes = (report.shape for report in reports.values() if report.shape)
            self.steps.take_shape(next(shapes, StepShape()), ledger)
            if self.planner:
                self.planner.recalibrate()
        is_over = ledger.remaining == 0 if waits else ledger.is_exhausted()
        ends_epoch = is_over and not any(report.closing for report in reports.values())
        if ends_epoch and self.rotation.has_unsent:  # scripts validate and save here
            self.rotation.must_agree, ends_epoch = True, False
        if ends_epoch:
            ledger.end_epoch()
            self.wary, self.strikes = False, {}
        self._deal(policy, reports)
        if ends_epoch:
            self.recovery_due |= any(r.awaits_epoch for r in self._of_takers(reports))
        self.recovery_due |= any(r.lacks_schedule for r in self._of_takers(reports))
        if len(reports) > 1 and any(r.leads for r in reports.values()):
            # In a long window, two ranks would each come to such a step before either heard.
            self.recovery_due, self.interval = True, SyncInterval()
        trained = [rank for rank, report in reports.items() if not report.lacks_optimizer]
        self._appoint(
            going_on or reports.keys(), set(members) - (reports.keys() - going_on), trained
        )

    def _reject(self, rank: int, report: WindowReport) -> list[int]:
        ledger = self.ledger
        worker = ledger.workers[rank]
        suspects = positions(part(worker.queue, report.samples - report.culprit, report.culprit))
        ledger.empty(rank)
        worker.benched = self.wary = self.recovery_due = True
        if rank in self.guard.suspects:  # so it is unlikely to be the samples
            self.guard = self.guard.after_rejecting(rank)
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
            self.ledger.commit(rank, report.samples, report.batches, report.stream)
            self.ledger.workers[rank].pinned = report.reserve
        self.windows += 1
        moves = {rank: report.move for rank, report in accepted.items() if report.move}
        self.guard = self.guard.after_window(moves)
        batches = [report.batches for report in accepted.values()]
        divides = self.planner and self.planner.strategy.mode != "whole"
        self.ledger.epoch_batches += max(batches, default=0) if divides else sum(batches)
        for rank, report in accepted.items():
            if divides and not report.rests and report.batches < max(batches):
                self.ledger.workers[rank].lags = True
        if not self.planner and (timed := [each for each in accepted.values() if each.cost_s]):
            cost_s = min(report.cost_s for report in timed)  # the last to arrive waited for nobody
            if rate := self.rotation.newcomer_rate:  # as if it were in, so that it gains on the log
                cost_s = max(cost_s, transfer_s(timed[0].times.values, timed[0].times.wire, rate))
            self.interval.adapt(
                cost_s,
                max(report.divergence for report in timed),
                self.ledger.takers(),
            )

    def _takers(self) -> Collection[int]:
        if self.planner:
            return self.planner.strategy.shares.keys()
        return [rank for rank in self.ledger.workers if not self.guard.rests(rank)]

    def _of_takers(self, reports: Mapping[int, WindowReport]) -> list[WindowReport]:
        return [reports[rank] for rank in self._takers() if rank in reports]

    def _appoint(
        self, present: Collection[int], members: Collection[int], trained: Collection[int] = ()
    ) -> None:
        """Not a rank that rests, whose optimizer is stale and whose script gets no epoch."""
        takers = [rank for rank in present if rank in self._takers()]
        able = [rank for rank in present if rank in trained] or takers or present
        self.saver = min(able, key=lambda rank: (rank in self.guard.suspects, rank))
        is_settled = self.planner.has_chosen if self.planner else self.guard.rests(self.leader)
        rests = is_settled and self.leader in present
        if self.leader not in members:
            self.leader = self.saver
        elif rests and takers and self.leader not in takers:
            self.leader = min(takers)

    def _deal(
        self,
        policy: Policy,
        reports: Mapping[int, WindowReport],
        first: Collection[int] = (),
        *,
        in_recovery: bool = False,
    ) -> None:
        for rank, worker in self.ledger.workers.items():
            worker.barred = self.guard.rests(rank)
        if not self.planner:
            self.recovery_due |= any(report.rests for report in self._of_takers(reports))
            window = self.window(policy)
            # In small lots, so that the ranks' step numbers, and so their rates, stay close.
            lots = _LOTS_OF_STEPS if self.steps else 1
            self.ledger.deal(window.quotas, window.speeds, first, lots)
        elif self.awaits_first_step:
            self.planner.plan_one_step(self.ledger)
        elif not self.finished:
            self.planner.counts_steps = self.steps is not None
            self.planner.make_way(self.rotation.newcomer_rate)
            self.rotation.must_agree |= self.planner.plan(
                self.ledger, first, in_recovery=in_recovery, has_unsent=self.rotation.has_unsent
            )
            is_stale = any(report.lacks_optimizer for report in self._of_takers(reports))
            self.recovery_due |= is_stale or self.planner.wants_one_optimizer
