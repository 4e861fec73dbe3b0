"""The rounds of one window: one for each fragment, and one for buffers that are not averaged."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from flodl_py._localsgd import actions as a
from flodl_py._localsgd.buffers import BufferChange
from flodl_py._localsgd.guard import Faults, Guard
from flodl_py._localsgd.move import Tally
from flodl_py._localsgd.outer_step import Outer
from flodl_py._localsgd.pseudo_gradient import PseudoGradient, Squares
from flodl_py._localsgd.report import WindowReport
from flodl_py._protocol.records import MissedRoundsError, Outcome
from flodl_py._reduce.dtypes import F32
from flodl_py._reduce.wires import Wire

_read_report = msgspec.msgpack.Decoder(WindowReport).decode


@dataclass
class PendingSync:
    report: WindowReport
    change: PseudoGradient | None  # None while the planner calibrates
    steps: int
    grace_s: float | None
    wire: Wire
    part: float  # of the model, that the rounds carry
    values: int  # in all of it
    outer: Outer
    retains: float  # as in an `OuterStep`
    has_unsent: bool  # the ranks have, from earlier windows
    owes_a_last_window: bool
    trains_on: bool
    is_logged: bool  # by a donor, for which the mean must be in the wire's form
    guard: Guard
    wire_era: int
    leader: int
    effort: Tally
    work_s: float = 0.0  # that starting it took
    task: a.Task | None = None  # if the script trains on meanwhile

    @property
    def follows(self) -> bool:
        """Or a rank that rests would replace one that is only busy."""
        return self.report.rests and not (self.report.leaving or self.owes_a_last_window)


class Exchanged(NamedTuple):
    first: Outcome
    last: Outcome
    reports: dict[int, WindowReport]
    round_s: float  # of those that carried means, with the arithmetic round them
    # Whose changes each of those holds. They differ if a rank was lost between two fragments.
    contributors: set[frozenset[int]]
    step: a.OuterStep | None  # to take if the window is applied
    faults: Faults  # with any, the mean is of no use
    doubts: Faults


async def exchange_in_background(pending: PendingSync, rank: int) -> Exchanged:
    try:
        return await exchange(pending, rank)
    except MissedRoundsError:
        await a.SitOut(True)  # the script may not be back for a while
        raise


async def exchange(pending: PendingSync, rank: int) -> Exchanged:
    change, weight, began = pending.change, pending.report.weight, await a.ReadClock()
    squares = await a.Subtract(change) if change else Squares()
    note = msgspec.msgpack.encode(_measured(pending.report, squares))
    if change:
        _spoil_the_first_round(change, squares.trained)
        index, *others = change.changes
        first = last = await _average(pending, index, weight, note, follows=pending.follows)
    else:
        zeros, others = np.zeros(math.ceil(pending.values * pending.part), F32), []
        probe = a.RunRound("average", [zeros], float(pending.part > 0), note, pending.grace_s)
        probe.wire, probe.key, probe.follows = pending.wire, "probe", pending.follows
        first = last = await probe
    reports = {each: _read_report(note) for each, note in sorted(first.notes.items())}
    counted = {r: x for r, x in reports.items() if x.weight and r not in first.rejected}
    contributors = {_among(counted, first)}
    faults, doubts = _judge(pending, first, reports)
    if faults:
        return Exchanged(first, last, reports, 0.0, contributors, None, faults, {})
    for index in others if first.mass else ():
        last = await _average(pending, index, weight * (rank not in first.rejected))
        contributors.add(_among(counted, last))
    step = _outer_step(pending, change, first, reports) if change and first.mass else None
    if step and pending.trains_on and change and change.turn.is_partial:
        await a.PrepareStep(step)
    round_s = await a.ReadClock() - began
    if change and change.buffers and first.mass:
        last = await _exchange_buffers(change.buffers, counted, rank, pending.grace_s) or last
    return Exchanged(first, last, reports, round_s, contributors, step, {}, doubts)


def _measured(report: WindowReport, squares: Squares) -> WindowReport:
    if move := report.move:
        square = squares.trained + squares.written
        move = replace(move, length=math.sqrt(square / report.turn.part), part=report.turn.part)
        if 0 < (size := squares.anchors) < math.inf:
            reach, erased = math.sqrt(square / size), -squares.along / size
            move = replace(move, reach=reach, erased=erased, values=squares.values)
        elif square and not size:  # weights that grow from nothing are all change
            move = replace(move, reach=1.0)
    return replace(report, moved=squares.trained, move=move)


def _judge(
    pending: PendingSync, first: Outcome, reports: Mapping[int, WindowReport]
) -> tuple[Faults, Faults]:
    if len({each.digest for each in reports.values()}) > 1:  # so the ranks may not judge alike
        return {}, {}
    moves = {
        rank: each.move
        for rank, each in reports.items()
        if each.move and not each.fault and rank not in first.rejected
    }
    return pending.guard.judge_window(moves, first.members, pending.leader)


def _outer_step(
    pending: PendingSync, mean: PseudoGradient, first: Outcome, reports: Mapping[int, WindowReport]
) -> a.OuterStep:
    counted = [reports[rank] for rank in first.ranks if reports[rank].weight]
    moved = sum(each.weight * each.moved for each in counted) / first.mass
    # Momentum carries a trend on, and what follows the last epoch is none.
    closing = all(each.closing or each.leaving for each in reports.values())
    closing &= any(each.closing for each in reports.values())
    closing |= all(each.evaluates and not each.samples for each in counted)
    outer = None if closing and not pending.has_unsent else pending.outer
    return a.OuterStep(
        mean, moved, outer, True, pending.trains_on, pending.retains * (len(counted) > 1)
    )


async def _average(
    pending: PendingSync, index: int, weight: float, note: bytes = b"", *, follows: bool = False
) -> Outcome:
    assert pending.change
    with pending.change.arrays(index) as arrays:
        return await a.RunRound(
            "average",
            arrays,
            weight,
            note,
            pending.grace_s,
            follows,
            pending.wire,
            contents=pending.change.layout ^ pending.wire_era,
            key=f"window {index}",
            always_rounds=pending.is_logged,
        )


def _among(counted: Collection[int], outcome: Outcome) -> frozenset[int]:
    return frozenset(outcome.ranks).intersection(counted).difference(outcome.rejected)


def _spoil_the_first_round(change: PseudoGradient, moved: float) -> None:
    """If a later one has NaN, so that this rank is in none of them."""
    first, *later = change.changes.values()
    suspects = (x for each in later for x in each if x.flat.role == "written")
    if not math.isfinite(moved):
        suspects = (x for each in later for x in each)
    if not all(np.isfinite(each.values[:]).all() for each in suspects):
        for each in first:
            each.values[:1] = each.values[:1] * np.nan


async def _exchange_buffers(
    buffers: BufferChange, counted: Mapping[int, WindowReport], rank: int, grace_s: float | None
) -> Outcome | None:
    heaviest_first = sorted(counted, key=lambda each: (-counted[each].weight, each))
    sources = buffers.sources({each: counted[each].replaces for each in heaviest_first})
    if rank not in counted:
        buffers.withdraw_maxima()
    arrays = [*buffers.maxima.values(), *buffers.offer_copies(sources, rank)]
    if not arrays:
        return None
    last = await a.RunRound("max", arrays, grace_s=grace_s)
    for name, source in sources.items():
        if source not in last.ranks:
            buffers.withdraw_copy(name)
    return last
