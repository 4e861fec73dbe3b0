"""Measures the ranks and their link, and picks the strategy. It is part of the replicated state."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from statistics import median_high

from msgspec import Struct, field
from msgspec.structs import replace

from flodl_py._localsgd import estimates
from flodl_py._localsgd import shares as division
from flodl_py._localsgd.estimates import Conditions
from flodl_py._localsgd.interval import SyncInterval, Window
from flodl_py._localsgd.ledger import Ledger
from flodl_py._localsgd.link import Link
from flodl_py._localsgd.ranges import length
from flodl_py._localsgd.report import WindowReport
from flodl_py._localsgd.strategy import Mode, Strategy
from flodl_py._reduce.wires import Wire

# Calibration takes three windows: on equal shares, on shares by speed, and on lopsided ones.
_EQUAL, _BY_SPEED, _LOPSIDED, _CALIBRATED = range(4)
_PROBED_PART = 1 / 16  # of the model, in the round that first times the link
_MOST_PROBED = 1 << 21  # values
_CALIBRATION_PART = 0.005  # of the time, for looking again at what is not in use
_WORTH_A_CHANGE = 1.1  # of mode or ranks
_WORTH_RECUTTING = 1.05  # another wire or other fragments, whose rounds have yet to be timed
_WORTH_RETUNING = 1.02  # new shares restart the prefetch, and may have to be compiled for
_STEPS_A_CHOICE, _SECONDS_A_CHOICE = 64, 1.0  # at least, but for the first few
_GROWTH = 4  # of a window over the last, since the first few set the shares and times right
_UNTIMED_PACE = 1e-3


class Planner(Struct):
    is_exact: bool  # by the script's policy
    wire: Wire | None  # that the script insists on
    strategy: Strategy = Strategy("divided", {}, 1, "int8")
    link: Link = field(default_factory=Link)
    noise: float = 0.0
    step_batches: int = 0  # in the script's shortest optimizer step, once that is known
    steps_apart: bool = False  # the ranks' scripts step after different batches
    wants_one_optimizer: bool = False  # for "exact", so the next recovery copies one rank's to all
    counts_steps: bool = False  # the script does
    stage: int = _EQUAL
    epochs: int = 0
    candidates: tuple[int, ...] = ()  # of the last choice
    steps: int = 0  # since the calibration
    due_at: int = 0  # the `steps` at which it chooses again

    @property
    def is_calibrating(self) -> bool:
        return self.stage < _CALIBRATED

    @property
    def defers_commit(self) -> bool:
        """The window carries no change, since the link may be too slow for so short a one."""
        return self.is_calibrating and self.strategy.mode != "exact"

    @property
    def has_chosen(self) -> bool:
        """Otherwise the strategy is a calibration's, or leads over to the one that it wants."""
        return bool(self.candidates) and not self.is_calibrating

    @property
    def probed_part(self) -> float:
        """Of the model's size, for such a window to send in zeros."""
        is_due = self.stage == _BY_SPEED and not self.link.transfers
        return min(_PROBED_PART, _MOST_PROBED / (self.link.values or 1)) if is_due else 0.0

    def recalibrate(self) -> None:
        self.stage = _EQUAL

    def observe(self, reports: Mapping[int, WindowReport], ledger: Ledger) -> None:
        """As a window ends."""
        strategy, notes = self.strategy, reports.values()
        self.link.learn([note.times for note in notes])
        self.epochs = max(note.epochs for note in notes)
        known = [self.step_batches, *(note.step_batches for note in notes)]
        self.step_batches = min(filter(None, known), default=0)
        self.steps_apart |= any(note.steps_apart for note in notes)
        self.noise = median_high(note.noise for note in notes)
        stalls = [note.times.gradients_s for note in notes if note.times.gradients_s]
        given = self.conditions(ledger)
        if self.is_calibrating:
            self.stage, self.steps, self.candidates = self.stage + 1, 0, ()
            return
        self.steps += strategy.steps
        if stalls and strategy.shares.keys() <= given.profiles.keys():
            hidden_s = estimates.backward_s(strategy, given)
            self.link.learn_stall(min(stalls), strategy.wire, strategy.buckets, hidden_s)

    def conditions(self, ledger: Ledger) -> Conditions:
        given = conditions_of(ledger, self.link, self.noise, self.epochs, self.wire)
        return dataclasses.replace(given, counts_steps=self.counts_steps)

    def make_way(self, newcomer_rate: float) -> None:
        """For a rank that catches up at so many bytes a second, or at 0 for none."""
        if self.link.follow(newcomer_rate):
            self.candidates = ()

    def plan(
        self, ledger: Ledger, starved: Collection[int], *, in_recovery: bool, has_unsent: bool
    ) -> bool:
        """Settle on a strategy for the next window, and deal the samples for it.

        Returns whether that window must be whole, since exact steps are to follow it.
        """
        given, now = self.conditions(ledger), self.strategy
        if not given.profiles:
            for rank in ledger.workers.keys() - now.shares.keys():
                ledger.trim(rank, ledger.workers[rank].pinned)
            return False
        wanted = self._calibration(given) if self.is_calibrating else self._choice(given)
        if wanted.mode == "exact" and self.steps_apart and not self.is_exact:
            mode: Mode = "divided" if given.stabiliser else "whole"
            wanted = estimates.tuned(mode, given.among(list(wanted.shares)))
        has_work_in_hand = any(worker.pinned for worker in ledger.workers.values())
        is_one_optimizer = now.mode == "exact" and wanted.shares.keys() <= now.shares.keys()
        if in_recovery:  # in which each rank that has rested was given the donor's
            is_one_optimizer = (
                self.wants_one_optimizer or now.mode == "exact" or len(now.shares) < 2
            )
        self.wants_one_optimizer = False
        rests_a_holder = now.mode == "exact" and not now.shares.keys() <= wanted.shares.keys()
        is_held_back = has_work_in_hand and (wanted.mode != now.mode or rests_a_holder)
        must_agree = wanted.mode == "exact" and (has_unsent or is_held_back)
        if is_held_back or must_agree:
            wanted = self._for_now(given, wanted)
        elif wanted.mode == "exact" and not is_one_optimizer:
            wanted, self.wants_one_optimizer = self._for_now(given, wanted), True
        self.strategy = wanted
        if wanted.mode == "whole":
            window = self.window(ledger)
            ledger.deal(window.quotas, window.speeds, starved)
        else:
            batches = wanted.steps * self._accumulation(ledger)
            ledger.deal_slices(wanted.shares, batches, in_step=wanted.mode == "exact")
        return must_agree

    def plan_one_step(self, ledger: Ledger) -> None:
        """For one rank, while nothing is known of how a step may be divided."""
        self.stage, self.candidates = _CALIBRATED, ()
        holders = [rank for rank, worker in ledger.workers.items() if worker.pinned]
        shares = dict.fromkeys([*holders, *ledger.takers()][:1], 1)
        self.strategy = Strategy("whole", shares, 1, self.wire or "f32")
        ledger.deal(shares, shares)

    def window(self, ledger: Ledger) -> Window:
        strategy, workers = self.strategy, ledger.workers
        takers = {r: workers[r].profile for r in strategy.shares if r in workers}
        if strategy.mode == "whole":
            takers = {rank: p for rank, p in ledger.takers().items() if rank in takers}
            return SyncInterval(strategy.steps).window("async", takers, ledger.remaining)
        batches = {}
        for rank in takers:
            held = workers[rank].slices_in(workers[rank].pinned)
            further = self.defers_commit or not held
            batches[rank] = held + further * self.batches_after(ledger, rank, held)
        step_s = max((p.step_s(strategy.shares[r]) for r, p in takers.items()), default=0.0)
        steps = max(batches.values(), default=0) / self._accumulation(ledger)
        return Window(
            step_s * (1 if strategy.mode == "exact" else steps),
            quotas={rank: count * strategy.shares[rank] for rank, count in batches.items()},
            speeds={rank: float(strategy.shares[rank]) for rank in takers},
            steps=0,
            slowest_step_s=step_s,
            all_measured=not self.is_calibrating,
            batches=batches,
        )

    def batches_after(self, ledger: Ledger, rank: int, taken: int) -> int:
        """In the window that follows a rank's first `taken`, leaving no stub at the epoch's end."""
        worker, stride = ledger.workers[rank], self._accumulation(ledger)
        usual = self.strategy.steps * stride
        if not self.strategy.overlaps:
            return usual
        left = len(worker.slices) - taken + -(-length(ledger.pool) // worker.profile.batch)
        return -(-left // (max(round(left / usual), 1) * stride)) * stride

    def _accumulation(self, ledger: Ledger) -> int:
        return max((worker.profile.accumulation for worker in ledger.workers.values()), default=1)

    def _calibration(self, given: Conditions) -> Strategy:
        profiles, steps = given.profiles, 1 if self.stage == _EQUAL else 2
        wire = self.wire or "int8"
        if (not given.divides and len(profiles) > 1) or given.is_stream:
            return Strategy("whole", estimates.shares_for("whole", given), steps, wire)
        shares = division.by_speed(given.batch, profiles)
        if self.stage == _LOPSIDED:
            whole_s = min(p.step_s(p.batch) for p in profiles.values())
            useful = {r: p for r, p in profiles.items() if p.step_s(p.least) <= 2 * whole_s}
            shares = division.lopsided(given.batch, profiles if self.is_exact else useful)
        is_exact = len(shares) > 1 and (self.is_exact or self.strategy.mode == "exact")
        return Strategy("exact" if is_exact else "divided", shares, steps, wire)

    def _choice(self, given: Conditions) -> Strategy:
        now, is_intact = self.strategy, self.candidates == tuple(given.profiles)
        if is_intact and self.steps < self.due_at:
            return now
        self.candidates = tuple(given.profiles)
        least_s = given.alone_s * given.batch / len(given.profiles)
        gap = max(_STEPS_A_CHOICE, round(_SECONDS_A_CHOICE / least_s))
        self.due_at = self.steps + min(self.steps, gap)
        if is_intact and self._is_calibration_stale(given):
            self.stage = _BY_SPEED
            return self._calibration(given)
        wanted = estimates.tuned("exact", given) if self.is_exact else estimates.best(given)
        if is_intact and now.shares.keys() <= given.profiles.keys():
            kept = estimates.tuned(now.mode, given.among(list(now.shares)))
            margin = _WORTH_A_CHANGE + estimates.switching_part(now, wanted, given)
            if not self.is_exact and not _beats(wanted, kept, margin, given):
                wanted = kept
            if wanted.is_like(now) and not estimates.syncs_too_often(now, given):
                same = replace(wanted, shares=now.shares) if now.mode == "exact" else now
                is_recut = (wanted.wire, wanted.fragments) != (now.wire, now.fragments)
                margin = _WORTH_RECUTTING if is_recut else _WORTH_RETUNING
                wanted = wanted if _beats(wanted, same, margin, given) else same
        round_s = given.link.round_s(wanted.wire, wanted.fragments) * (wanted.mode != "exact")
        longest = _GROWTH * max(now.steps, math.ceil(round_s / estimates.step_s(wanted, given)))
        return replace(wanted, steps=min(wanted.steps, longest))

    def _for_now(self, given: Conditions, wanted: Strategy) -> Strategy:
        """A last window in the present mode, after which no rank has any work in hand."""
        now, self.candidates = self.strategy, ()
        present = [rank for rank in now.shares if rank in given.profiles] or list(given.profiles)
        shares = estimates.shares_for(now.mode, given.among(present))
        if "exact" not in (now.mode, wanted.mode):  # a calibration's wire may be far too slow
            now = replace(wanted, mode=now.mode, steps=now.steps)
        return replace(now, shares=shares, overlaps=False)

    def _is_calibration_stale(self, given: Conditions) -> bool:
        """A rank that rests is not timed, and neither is a small batch while all are whole."""
        now = self.strategy
        if self.is_exact or (now.mode != "whole" and len(now.shares) == len(given.profiles)):
            return False
        slowest_s = max(
            p.step_s(p.least if given.divides else p.batch) for p in given.profiles.values()
        )
        cost_s = 4 * slowest_s + 3 * self.link.round_s(now.wire)
        cost_s += estimates.optimizer_copy_s(self.link) * (len(now.shares) < len(given.profiles))
        return self.steps * estimates.step_s(now, given) * _CALIBRATION_PART > cost_s


def conditions_of(
    ledger: Ledger, link: Link, noise: float, epochs: int, wire: Wire | None
) -> Conditions:
    profiles = ledger.takers()
    paces = [profile.pace for profile in profiles.values() if profile.pace]
    usual = median_high(paces) if paces else _UNTIMED_PACE
    profiles = {r: p if p.pace else replace(p, pace=usual) for r, p in profiles.items()}
    if not (ledger.size and profiles):
        return Conditions(profiles, link, noise, wire=wire, is_stream=True)
    steps = max(ledger.size / max(profile.stride for profile in profiles.values()), 1.0)
    run_steps = min(steps * max(epochs, 1), estimates.MOST_STEPS)
    done = (ledger.epoch + ledger.done / ledger.size) / max(epochs, 1)
    return Conditions(profiles, link, noise, steps, run_steps, wire, done=done)


def _beats(one: Strategy, other: Strategy, margin: float, given: Conditions) -> bool:
    return estimates.merit(one, given) > margin * estimates.merit(other, given)
