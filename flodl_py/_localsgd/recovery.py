"""Brings every rank that is present to the same state: at the start, for a late joiner, for a rank
that fell behind, and at the end. It takes an admit, a roll call and, if needed, a transfer.

Where that transfer would be long, a newcomer leaves with a donor instead, and comes to a later one.
"""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np

from flodl_py._base.limits import KIB
from flodl_py._localsgd import actions as a
from flodl_py._localsgd import rivals, transfer
from flodl_py._localsgd.connection import BEHIND, RunOverError, connect, fall_behind, run_round
from flodl_py._localsgd.donor import Donor
from flodl_py._localsgd.link import transfer_s
from flodl_py._localsgd.local_state import Drain, LocalState, Phase, Saving
from flodl_py._localsgd.newcomer import Newcomer, wanted_of
from flodl_py._localsgd.planner import Planner
from flodl_py._localsgd.resuming import load, resume_from_checkpoint, unpack
from flodl_py._localsgd.roll_call import (
    ReplicaStatus,
    elect,
    is_long,
    nearest_donors,
    own_status,
)
from flodl_py._localsgd.snapshot import EXTRA, MODEL, TrainingSnapshot
from flodl_py._protocol.records import Outcome
from flodl_py._reduce.dtypes import F32, U8
from flodl_py.errors import PeerFailedError, SchemaMismatchError

_ROLL_CALL_GRACES = 10  # every rank is on its way to it, so only a stalled one misses it
_WORK_MARGIN = 3
_STRAY_ROUNDS = 3  # spoiled by a rank that came in by connect() and not by join()
PROBE_BYTES = 64 * KIB  # to time a transfer by; one of up to four times that is never long
_STALE_BYTES = 16 * KIB  # of a moving average's tensor, past which a snapshot's will do


class _Needs(NamedTuple):
    """What a rank is to have of the donor's."""

    weights: bool
    restart: bool  # all else but the optimizer
    optimizer: bool
    keeps_work: bool  # which a rank that restarts otherwise drops


async def recover(local: LocalState, donor: Donor, grace_s: float) -> None:
    """Returns with this rank current. If the training has finished, every member has it all."""
    admitted, strays, newcomer = False, 0, Newcomer(local)
    while True:
        try:
            if not admitted:
                await _get_in(local, grace_s)
            admitted = False
            await newcomer.finish()
            try:
                roll = await _call_the_roll(local, donor, newcomer)
            except SchemaMismatchError:
                admitted, strays = True, strays + 1
                if strays > _STRAY_ROUNDS:
                    raise
                continue
            if await _agree(local, roll, donor, newcomer):
                return
        except RunOverError:
            local.saving = Saving.NEEDLESS
            raise
        except BEHIND as error:
            if local.rank < 0:
                raise
            await fall_behind(local, error)
        except PeerFailedError:  # raised on every rank alike, so all call the roll again
            admitted = True


async def _get_in(local: LocalState, grace_s: float) -> None:
    if local.phase is Phase.TRAINING:
        # A rank that came for another's optimizer or schedule must not go on without that rank.
        may_rest = local.options.is_planned or local.is_suspect
        follows = local.lacks_schedule or (may_rest and local.lacks_optimizer)
        grace = None if follows else grace_s
        follows &= not local.owes_a_last_window
        await run_round(local, a.RunRound("admit", grace_s=grace, follows=follows))
        return
    if local.phase is Phase.FINISHING and local.drain is Drain.COMMAND:
        local.drain = None  # the training is over, so the script should get to its end
    if local.drain:  # it has nothing in hand, and may wait long
        raise a.Interrupted
    if local.last_round:
        await run_round(local, a.RunRound("admit", follows=True))
    else:
        await connect(local)


async def _call_the_roll(local: LocalState, donor: Donor, newcomer: Newcomer) -> Outcome:
    if local.phase is Phase.RECOVERING:
        await local.drop_work()
    fetching_s = 0.0  # a newcomer first fetches the window that has just let it in
    if rate := local.replicated.rotation.newcomer_rate:
        wire = local.strategy.window_wire(is_partial=False)
        fetching_s = transfer_s(local.shared_values, wire, rate)
    return await _tell_all(local, await own_status(local, donor, newcomer), fetching_s)


async def _tell_all(local: LocalState, note: object, work_s: float) -> Outcome:
    """Some rank is expected to have `work_s` to do before it comes."""
    grace_s = _ROLL_CALL_GRACES * local.deadlines.grace_s + _WORK_MARGIN * work_s
    encoded = msgspec.msgpack.encode(note)
    return await run_round(local, a.RunRound("barrier", note=encoded, grace_s=grace_s))


async def _agree(local: LocalState, roll: Outcome, server: Donor, newcomer: Newcomer) -> bool:
    """Take the state of the rank that is furthest on. Returns whether the recovery is over."""
    statuses = {r: msgspec.msgpack.decode(n, type=ReplicaStatus) for r, n in roll.notes.items()}
    donor = elect(statuses)
    theirs = statuses[donor]
    if roll.absent and not any(status.current for status in statuses.values()):
        return False  # a rank that is away may be further on, and the next admit waits for it
    if not theirs.current and donor == local.rank:
        await resume_from_checkpoint(local)
    apart, rate = await _send_apart(local, roll, statuses, donor, server, newcomer)
    if local.rank in apart:
        return False
    statuses = {rank: status for rank, status in statuses.items() if rank not in apart}
    behind = {rank for rank, s in statuses.items() if not s.current or s.digest != theirs.digest}
    wanting = {rank for rank, s in statuses.items() if s.wants_optimizer}
    old = {rank for rank, s in statuses.items() if s.is_loaded or s.keeps_optimizer}
    if local.options.is_planned and not theirs.finished:
        wanting |= behind if theirs.steps_as_one else behind - old  # they may have one by now
    if not (theirs.current or theirs.finished):  # so the history of those that are gives way
        wanting |= {rank for rank, s in statuses.items() if s.current}
    # A donor that has the best optimizer may lack a step of the schedule, and then all do alike.
    unscheduled = {r for r, s in statuses.items() if s.lacks_schedule or theirs.lacks_schedule}
    restarting = behind | wanting | unscheduled
    # Work in hand cannot be told from committed work that is in the same weights.
    dropping = behind | {rank for rank in restarting if not statuses[rank].has_unsent}
    present, run = tuple(statuses), partial(run_round, local)
    if restarting - {donor} or any(s.final_model != theirs.final_model for s in statuses.values()):
        if local.rank == donor:
            snapshot = await a.Pack(with_optimizer=bool(wanting - {donor}))
            contents = transfer.Contents.of(snapshot)
            present = await transfer.send(run, donor, contents, snapshot.arrays)
        else:
            groups = behind, restarting, wanting, restarting - dropping
            needs = _Needs(*(local.rank in ranks for ranks in groups))
            present = await _receive(local, donor, needs, newcomer)
    if local.rank in dropping:
        await a.Share(local.replicated.shared, local.replicated.written)
        # With none in hand, a donor keeps what its script has written to the weights.
        if local.rank != donor or local.counter.batches or local.counter.steps or donor in behind:
            await local.drop_work()
    if statuses[local.rank].keeps_optimizer:
        await a.Log("debug", "this rank goes on with its own, older optimizer")
    state, profiles = local.replicated, {rank: statuses[rank].profile for rank in present}
    if not theirs.current:
        rivals.branch_off(state, roll)
    if local.options.is_planned and not state.planner:
        state.planner = Planner(local.options.policy == "exact", local.options.wire)
    state.rotation.newcomer_rate = state.rotation.newcomer_rate or rate
    state.enrol(
        local.options.policy,
        profiles,
        dropping,
        {*present, *roll.absent, *apart},
        [rank for rank in present if not statuses[rank].current],
        has_old_optimizers=bool(old - wanting),
    )
    local.enter(Phase.FINISHING if state.finished else Phase.TRAINING)
    local.lacks_optimizer = False
    local.lacks_schedule = theirs.lingers and local.rank in restarting - {donor}
    savings = (s.saving for s in statuses.values() if s.history.lineage == state.lineage)
    if (best := max(savings, default=Saving.UNTRIED)) > Saving.FAILED:
        local.saving = best
    return not (state.finished and (roll.absent or roll.knocking))


async def _send_apart(
    local: LocalState,
    roll: Outcome,
    statuses: Mapping[int, ReplicaStatus],
    elected: int,
    server: Donor,
    newcomer: Newcomer,
) -> tuple[set[int], float]:
    """The ranks that catch up with a donor while the others train, and a guess at their speed."""
    theirs, nbytes = statuses[elected], statuses[elected].values * F32.itemsize
    far = [
        rank
        for rank, s in statuses.items()
        if not (s.current or s.has_given_up or (s.is_loaded and s.anchors == theirs.anchors))
    ]
    # Exact steps need the very optimizer that the others have, so they must wait for it anyway.
    may_train = theirs.current and not theirs.finished and local.options.policy != "exact"
    if not (far and may_train and nbytes > 4 * PROBE_BYTES):
        return set(), 0.0
    donors, began = nearest_donors(statuses, elected, far), local.now
    await run_round(local, a.RunRound("broadcast", [np.zeros(PROBE_BYTES, U8)], root=elected))
    own = [rank for rank in far if donors[rank] == local.rank]
    pin, rate = 0, PROBE_BYTES / max(local.now - began, 1e-6)
    is_resumed = any(statuses[rank].pin == server.pinned != 0 for rank in own)
    if own and (is_resumed or is_long(nbytes / rate)):
        wants = any(statuses[rank].lacks_optimizer for rank in own)
        pin = await server.pin(roll, is_resumed=is_resumed, with_optimizer=wants)
    copying_s = max(statuses[rank].profile.sync_s for rank in donors.values())
    told = await _tell_all(local, (pin, rate), copying_s)
    pins = {r: msgspec.msgpack.decode(n, type=tuple[int, float]) for r, n in told.notes.items()}
    if pins.keys() != statuses.keys():
        gone = min(statuses.keys() - pins.keys())
        raise PeerFailedError(f"Rank {gone} is gone.", gone)
    apart = {rank for rank in far if pins[donors[rank]][0]}
    if pin:
        await server.serve(roll, own, rate)
    if local.rank in apart:
        await newcomer.fetch(roll, donors[local.rank], pins[donors[local.rank]][0])
    return apart, min((pins[donors[rank]][1] for rank in apart), default=0.0)


async def _receive(
    local: LocalState, donor: int, needs: _Needs, newcomer: Newcomer
) -> tuple[int, ...]:
    """Returns the ranks that saw the transfer through."""
    run = partial(run_round, local)
    contents = await transfer.hear_contents(run, donor)
    header, entries, wanted = contents.header, contents.entries, []
    if needs.restart:
        wanted = wanted_of(local, contents, optimizer=needs.optimizer)
    elif header.replicated.finished:  # a frozen tensor may have been written to in place
        wanted = [name for name in entries if name.startswith((MODEL, EXTRA))]
    held = (await a.Pack(with_optimizer=False)).arrays if wanted else {}
    kept = {  # as a moving average, which each rank goes on with by itself
        name: held[name]
        for name in (() if header.replicated.finished else newcomer.moving)
        if name in held and name in entries and entries[name].shape == held[name].shape
        if entries[name].nbytes == held[name].nbytes > _STALE_BYTES
    }
    wanted = [name for name in wanted if name not in kept]
    arrays, present = await transfer.receive(run, donor, contents, held, wanted, newcomer.download)
    snapshot, newcomer.download = TrainingSnapshot(header, arrays | kept), transfer.Download()
    if needs.restart:
        if header.replicated.windows and needs.weights:
            fields = {"donor": donor, "epoch": header.replicated.ledger.epoch}
            await a.Log("info", "caught up", fields)
        if needs.keeps_work:
            await unpack(local, snapshot, with_optimizer=needs.optimizer)
        else:
            await load(local, snapshot, with_optimizer=needs.optimizer)
    elif wanted:
        await a.AdoptWeights(held | arrays, local.replicated.shared, local.replicated.written)
        await a.UnpackFinal(snapshot)
    return present
