"""What a rank tells the guard of its window, and what it tells the user of a verdict."""

import math
from collections.abc import Iterable

from msgspec.structs import replace

from flodl_py._localsgd import actions as a
from flodl_py._localsgd.guard import Faults
from flodl_py._localsgd.local_state import LocalState
from flodl_py._localsgd.meter import SpeedMeter
from flodl_py._localsgd.move import Move
from flodl_py._localsgd.pseudo_gradient import PseudoGradient
from flodl_py._localsgd.report import WindowReport
from flodl_py._localsgd.window_rounds import PendingSync
from flodl_py.errors import FlodlError

REJECTED = "a wrong rank's work is dropped"
DOUBTED = "this rank looks wrong, but another just did, so the samples are taken to be the cause"
_FIX = "Check its rate, its device, and what its script writes to weights."
_IF_MEANT = "If ranks are meant to differ so much, set FLODL_GUARD=off."


async def own_move(local: LocalState, change: PseudoGradient, has_written: bool) -> Move | None:
    """But for its length, which is known once the anchors are subtracted."""
    effort, is_written = local.effort, bool(change.wanted.written)
    effort.has_loaded |= has_written
    if not local.is_guarded or (local.leads and is_written):  # as one process would at that step
        return None
    steps, rate = effort.of(change.turn)
    trained, gradients = await a.ReadGauges()
    move = Move(0.0, steps, rate, trained, is_written=is_written, is_loaded=effort.has_loaded)
    retained = effort.retained(change.turn)
    return replace(move, gradients=gradients, retained=retained) if steps else move


def note_commit(local: LocalState, pending: PendingSync, reports: Iterable[WindowReport]) -> None:
    """A rank's distance from the mean is at most twice the longest move."""
    lengths = (each.move.length for each in reports if each.move and each.weight)
    longest = max(filter(math.isfinite, lengths), default=0.0)
    local.effort.commit(pending.report.turn, pending.effort, 2 * longest * pending.retains)


async def announce(local: LocalState, meter: SpeedMeter, faults: Faults, doubts: Faults) -> None:
    """Once the guard has noted the `faults`. The `doubts` were let through."""
    guard = local.replicated.guard
    for rank, why in faults.items():
        if rank == local.rank:
            meter.note_rejection(why)
        if local.rank in (rank, local.replicated.leader):
            rest = guard.suspects[rank].rest
            then = "it is repaired from the others" + f", and rests for {rest} windows" * bool(rest)
            fields = {"wrong_rank": rank, "why": why, "then": then, "fix": f"{_FIX} {_IF_MEANT}"}
            await a.Log("warning", REJECTED, fields)
    if local.rank in doubts:
        await a.Log("warning", DOUBTED, {"why": doubts[local.rank]})
    assert local.last_round
    if local.rank in faults and all(map(guard.is_convicted, local.last_round.members)):
        raise FlodlError(
            f"This rank went wrong again after a repair, and no sound rank is left: "
            f"{faults[local.rank]}. {_FIX} {_IF_MEANT}"
        )
