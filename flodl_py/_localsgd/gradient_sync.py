"""Averages the gradients as backward ends, in the "exact" mode.

Samples are still committed by windows, in which the ranks also agree their weights again. A window
begins only once a round of gradients has shown that every rank waits for it. So whatever a script
does on one rank alone, the ranks never call different rounds.
"""

import math
from dataclasses import dataclass, field
from typing import TypeAlias

import msgspec
import xxhash
from msgspec.structs import replace

from flodl_py._localsgd import actions as a
from flodl_py._localsgd.connection import BEHIND, take_note
from flodl_py._localsgd.flat_buffer import fragment_count
from flodl_py._localsgd.guard import Faults, are_alike
from flodl_py._localsgd.local_state import LocalState
from flodl_py._localsgd.move import GradientSizes, Move
from flodl_py._localsgd.report import WindowReport
from flodl_py._protocol.records import MissedRoundsError, Outcome
from flodl_py._reduce.dtypes import Array

Bucket: TypeAlias = tuple[str, ...]

_GRACES_BETWEEN_EPOCHS = 200  # one process would also wait for its validation


class GradientNote(msgspec.Struct, frozen=True, array_like=True):
    samples: int  # these two since the last window
    batches: int
    waits: bool = False  # for the window, so it brings no gradient
    closes: bool = False  # it asks for the window to close after this step
    is_stale: bool = False  # a gradient has grown since its bucket was sent
    remark: tuple[float, ...] = ()
    unstepped: int = 0  # batches
    move: Move | None = None  # its last step, with this bucket's gradient
    agreed: Move | None = None  # its last step that was like all the others'


_read_note = msgspec.msgpack.Decoder(GradientNote).decode


@dataclass
class StepsTaken:
    """What the rounds of gradients since the last window have shown."""

    samples: dict[int, int] = field(default_factory=dict)  # of each rank, that were averaged
    must_close: bool = False
    missed_one: bool = False  # so this rank's weights and optimizer are not the others'
    dropped: int = 0  # its last samples, whose step was left out for NaN
    dropped_batches: int = 0
    are_apart: bool = False  # the ranks' scripts have stepped after different batches
    is_culprit: bool = False  # of that
    faults: Faults = field(default_factory=dict)  # for which ranks are left out
    gradient: float = 0.0  # this rank's largest
    stalls_s: list[float] = field(default_factory=list)
    latency_s: float = 0.0


class GradientSync:
    def __init__(self, local: LocalState) -> None:
        self.taken = StepsTaken()
        self.buckets: tuple[Bucket, ...] = ()  # none unless the mode is "exact"
        self.step_batches = 0  # the fewest that the script has stepped after
        self.factor = 1.0  # for this batch's gradient, whose part of the batch is not the usual one
        self.is_pending = False  # the gradients may hold something that is not averaged
        self.is_spoiled = False  # by some rank's NaN or infinity
        self.is_patient = False  # its next round waits for a late rank, however late
        self.remark: tuple[float, ...] = ()  # a callback's, for the other ranks' on this batch
        self.remarks: list[tuple[float, ...]] = []  # of all ranks, once it is averaged
        self._local = local
        self._split: tuple[object, tuple[Bucket, ...]] = None, ()  # with what it was made from
        self._weight = 0.0
        self._unstepped = 0  # batches
        self._is_due = self._is_first_step = self._has_warned = False
        self._may_have_skipped = False  # a step, as a loss scaler does, and no hook tells of that
        self._sent: list[a.Task] = []  # the buckets of this backward
        self._averaged = self._before_step = GradientNote(0, 0)  # this rank's counts
        self._behind: Exception | None = None
        self._agreed: Move | None = None

    @property
    def is_on(self) -> bool:
        return bool(self.buckets) and self._local.share > 0

    @property
    def is_due(self) -> bool:
        """Whether a backward should now end in averaging."""
        return self._is_due and not self._behind

    @property
    def is_between_steps(self) -> bool:
        return not self._unstepped or self._behind is not None

    @property
    def is_step_spoiled(self) -> bool:
        """Its last gradients are in, and not finite."""
        return self.is_spoiled and not self._unstepped

    @property
    def backwards(self) -> int:
        """In a batch, of which only the last ends in averaging."""
        loop = self._local.replicated.steps
        return loop.shape.backwards if loop and loop.shape else 1

    async def open_window(self) -> None:
        local, strategy = self._local, self._local.strategy
        self.taken, self._behind = StepsTaken(), None
        self._averaged = self._before_step = GradientNote(0, 0)
        self.buckets = ()
        if strategy.mode == "exact":
            basis = local.replicated.shared, local.tensors, strategy.buckets
            if basis != self._split[0]:
                sizes = {n: local.tensors[n].size for n in local.shared_weights}
                count = max(strategy.buckets, fragment_count(sum(sizes.values())))
                self._split = basis, _split(sizes, count)
            self.buckets = self._split[1]
        if not self.is_on:
            self.forget_gradients()
        await self._measure_step()  # the window has moved the weights, and no step

    def forget_gradients(self) -> None:
        self._unstepped, self.factor = 0, 1.0
        self.is_pending = self.is_spoiled = False

    async def open_loader(self) -> None:
        # A script may count its batches afresh in each epoch, or on from the one before.
        self._is_first_step = not self._local.replicated.ledger.done
        await self._measure_step()  # it may have loaded weights

    def begin_batch(self) -> None:
        local, state = self._local, self._local.replicated
        assert state.planner
        index, workers = local.counter.batches - 1, state.ledger.workers
        whole = sum(w.slices[index] for w in workers.values() if index < len(w.slices))
        self._weight = local.share
        self.factor = (
            workers[local.rank].slices[index] * local.counter.batch / (whole * local.share)
        )
        self._unstepped += 1
        self.remark, self.remarks = (), []
        is_last = not local.batches_left
        self._is_due = (
            is_last or self._is_first_step or self._unstepped >= state.planner.step_batches
        )
        self.is_pending = True

    def take_again(self, batches: int) -> None:
        """After a window that came between them and their step."""
        self._unstepped = batches - 1
        self.begin_batch()

    def weigh(self, weight: float) -> None:
        """In place of its samples, for a batch that is a whole step."""
        self._weight, self.factor = weight * bool(self.factor), 1.0

    def expect_step(self) -> None:
        self._is_due = True

    async def end_batch(self, grace_s: float) -> None:
        if self._sent:  # the script has caught an error from backward
            await self.finish(grace_s, is_stale=True)
        self._is_due, self.factor = False, 1.0
        if self.is_step_spoiled:  # no hook tells when a loss scaler has skipped it
            self._local.counter.rest()

    def step(self) -> None:
        # An epoch's last step may be short.
        if self._unstepped and not self._may_have_skipped and self._local.batches_left:
            self.step_batches = min(self._unstepped, self.step_batches or self._unstepped)
        self._unstepped, self._before_step = 0, self._averaged
        self._is_first_step = self._may_have_skipped = self.is_spoiled = False

    def drop_step(self) -> None:
        """The script would step on NaN. Its samples go back, so that another rank can try them."""
        taken, counter, before = self.taken, self._local.counter, self._before_step
        taken.dropped, taken.must_close = counter.samples - before.samples, True
        taken.dropped_batches = counter.batches - before.batches

    async def send(self, count: int, grace_s: float) -> None:
        """The first `count` buckets are complete. They go while backward does the rest."""
        while len(self._sent) < min(count, len(self.buckets) - 1):
            round_ = await self._round(len(self._sent), self._note(), grace_s)
            self._sent.append(await a.Spawn(_after(self._sent[-1:], round_)))

    async def finish(self, grace_s: float, *, is_stale: bool = False) -> None:
        """Never raises for a rank that has fallen behind. The window that follows does."""
        local, began = self._local, self._local.now
        sent, self._sent = self._sent, []
        if self._behind:
            return
        note = self._note(is_stale=is_stale, length=await self._measure_step())
        try:
            outcomes = await self._exchange(note, grace_s, sent)
        except BEHIND as error:
            self._behind, self.taken.must_close = error, True
            if isinstance(error, MissedRoundsError):
                await a.SitOut(True)  # the script may not be back for a while
            return
        self._take_in(outcomes)
        await a.WriteGradients(self.buckets, self.is_spoiled)
        self.is_pending = False
        self.taken.stalls_s.append(local.now - began)
        if self.taken.are_apart and not self._has_warned:
            self._has_warned = True
            event = "the ranks step after different batches, so their steps are not one process's"
            advice = "Count batches afresh in each epoch, or accumulate a number that divides them."
            await a.Log("warning", event, {"advice": advice})

    async def wait_for_the_rest(self, grace_s: float | None) -> None:
        """Take part in the others' steps with no gradient, until they all come to the window."""
        if self._behind:
            raise self._behind
        while True:
            began = self._local.now
            outcomes = await self._exchange(self._note(waits=True), grace_s, [])
            if all(note.waits for note in _notes(outcomes[-1]).values()):
                self.taken.latency_s = self._local.now - began
                return
            self._take_in(outcomes)
            self.taken.missed_one = True

    def amended(self, report: WindowReport) -> WindowReport:
        """With what the rounds of gradients have shown, the last of which follow its making."""
        local, taken = self._local, self.taken
        local.lacks_optimizer |= taken.missed_one
        fault = taken.faults.get(local.rank, "")
        return replace(
            report,
            samples=local.counter.samples - taken.dropped,
            weight=0.0 if taken.missed_one or local.rests or fault else report.weight,
            fault=fault,
            move=report.move and replace(report.move, gradients=GradientSizes(taken.gradient)),
            culprit=taken.dropped * taken.is_culprit,
            dropped_batches=taken.dropped_batches,
            steps_apart=taken.are_apart,
            step_batches=self.step_batches,
            lacks_optimizer=local.lacks_optimizer,
        )

    async def _measure_step(self) -> float:
        return await a.MeasureStep() if self.is_on and self._local.is_guarded else 0.0

    def _note(
        self, *, waits: bool = False, is_stale: bool = False, length: float = 0.0
    ) -> GradientNote:
        local, planner = self._local, self._local.replicated.planner
        assert planner
        has_news = 0 < self.step_batches < planner.step_batches or local.has_slowed
        closes = local.drain is not None or local.stops or has_news
        samples, batches = local.counter.samples, local.counter.batches
        move = Move(length, rate=local.effort.rate) if local.is_guarded and not waits else None
        told = self.remark, self._unstepped, move, self._agreed
        return GradientNote(samples, batches, waits, closes, is_stale, *told)

    async def _round(self, index: int, note: GradientNote, grace_s: float | None) -> a.RunRound:
        local, names = self._local, self.buckets[index]
        weight = 0.0 if note.waits or local.rank in self.taken.faults else self._weight
        if self.is_patient:
            grace_s = None
        elif grace_s and self._is_first_step and local.options.policy == "exact":
            grace_s = max(grace_s, _GRACES_BETWEEN_EPOCHS * local.deadlines.grace_s)
        arrays: list[Array] = await a.ReadGradients(names, fetch=weight > 0)
        if note.move and weight:  # a gradient on fewer samples is longer
            length = await a.MeasureGradients(names) * math.sqrt(weight)
            note = replace(note, move=replace(note.move, gradients=GradientSizes(length)))
        encoded, key = msgspec.msgpack.encode(note), f"gradients {index}"
        follows, wire = local.rests and not local.drain, local.strategy.wire
        era = local.replicated.wire_era, len(self.taken.faults)
        contents = xxhash.xxh3_64_intdigest(msgspec.msgpack.encode((names, era)))
        return a.RunRound(
            "average", arrays, weight, encoded, grace_s, follows, wire, contents=contents, key=key
        )

    async def _exchange(
        self, note: GradientNote, grace_s: float | None, sent: list[a.Task]
    ) -> list[Outcome]:
        """Every bucket, and all again unless they are of the same ranks and the same backward.

        They also go again, without it, if some rank is wrong.
        """
        while True:
            outcomes: list[Outcome] = []
            for index in range(len(self.buckets)):
                if index < len(sent):
                    outcome: Outcome = await a.Wait(sent[index])
                else:
                    outcome = await (await self._round(index, note, grace_s))
                take_note(self._local, outcome)
                self.is_patient = False
                outcomes.append(outcome)
                notes = _notes(outcome)
                if all(each.waits for each in notes.values()):
                    return outcomes
            is_stale = len(outcomes) > 1 and any(each.is_stale for each in notes.values())
            is_whole = not is_stale and outcomes[0].notes.keys() == notes.keys()
            if is_whole and not self._finds_a_wrong_rank(outcomes):
                return outcomes
            note, sent = replace(note, is_stale=False), []

    def _finds_a_wrong_rank(self, outcomes: list[Outcome]) -> bool:
        local, taken, moves = self._local, self.taken, dict[int, Move]()
        left_out = {*taken.faults, *(rank for each in outcomes for rank in each.rejected)}
        for outcome in outcomes:
            for rank, note in _notes(outcome).items():
                if (move := note.move) and rank not in left_out:
                    one, other = moves.get(rank, Move()).gradients.exact, move.gradients.exact
                    sizes = GradientSizes(math.sqrt(one * one + other * other))
                    moves[rank] = replace(move, gradients=sizes)
        members = set(outcomes[-1].members).difference(taken.faults)
        pasts = {rank: each.agreed for rank, each in _notes(outcomes[-1]).items() if each.agreed}
        faults = local.replicated.guard.judge_step(moves, members, pasts)
        taken.faults |= faults
        if local.rank in moves:
            if are_alike(moves.values()):
                self._agreed = moves[local.rank]
            taken.gradient = max(taken.gradient, moves[local.rank].gradients.exact)
        return bool(faults)

    def _is_a_steps_end(self) -> bool:
        """For certain, which an epoch's or a run's first batches are not."""
        planner = self._local.replicated.planner
        assert planner
        return 0 < planner.step_batches <= self._unstepped or not self._local.batches_left

    def _take_in(self, outcomes: list[Outcome]) -> None:
        local, taken, last = self._local, self.taken, outcomes[-1]
        notes = _notes(last)
        stepping = {rank: note for rank, note in notes.items() if not note.waits}
        self.remarks = [note.remark for note in stepping.values() if note.remark]
        furthest = max(note.batches for note in stepping.values())
        taken.missed_one |= local.counter.batches < furthest
        phases = {note.unstepped for note in stepping.values() if note.batches == furthest}
        taken.are_apart |= len(phases) > 1
        taken.must_close |= (
            stepping.keys() != local.strategy.shares.keys()
            or any(note.batches < furthest for note in stepping.values())
            or any(note.closes for note in notes.values())
            or bool(taken.faults)
            or last.knocking
            or bool(last.drained)
            or (last.checkpoint_due and not local.checkpoint_was_due)
        )
        rejected = {rank for outcome in outcomes for rank in outcome.rejected}
        if self.is_spoiled and not rejected:  # the script has left that step out
            self._before_step = self._averaged
        if rejected and not self.is_spoiled:
            taken.is_culprit = local.rank in rejected
        self._may_have_skipped |= bool(rejected)
        if rejected and self._is_a_steps_end():
            self._unstepped = 0
        self.is_spoiled, self._averaged = bool(rejected), notes[local.rank]
        taken.samples |= {r: note.samples for r, note in stepping.items() if r not in taken.faults}


async def _after(earlier: list[a.Task], round_: a.RunRound) -> Outcome:
    for task in earlier:
        await a.Wait(task)
    return await round_


def _notes(outcome: Outcome) -> dict[int, GradientNote]:
    return {rank: _read_note(note) for rank, note in outcome.notes.items()}


def _split(sizes: dict[str, int], count: int) -> tuple[Bucket, ...]:
    """Into parts of about one size, from the model's end, where backward begins."""
    buckets: list[list[str]] = [[] for _ in range(count)]
    total, before = sum(sizes.values()) or 1, 0
    for name, size in reversed(sizes.items()):
        buckets[min((before + size // 2) * count // total, count - 1)].append(name)
        before += size
    return tuple(tuple(names) for names in buckets if names) or ((),)
