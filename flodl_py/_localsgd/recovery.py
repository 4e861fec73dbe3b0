"""Brings every rank that is present to the same state: at the start, for a late joiner, for a rank
that fell behind, and at the end. It takes an admit, a roll call and, if needed, a transfer.
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import msgspec
import xxhash

from flodl_py._localsgd import actions as a
from flodl_py._localsgd import transfer
from flodl_py._localsgd.connection import BEHIND, RunOverError, connect, fall_behind, run_round
from flodl_py._localsgd.local_state import Drain, LocalState, Phase, Saving
from flodl_py._localsgd.planner import Planner
from flodl_py._localsgd.profile import RankProfile
from flodl_py._localsgd.resuming import load, resume_from_checkpoint
from flodl_py._localsgd.snapshot import EXTRA, MODEL, OPTIMIZER, RANDOM, UNLISTED, TrainingSnapshot
from flodl_py._localsgd.spec import check_spec
from flodl_py._protocol.records import Outcome
from flodl_py.errors import PeerFailedError, SchemaMismatchError

_ROLL_CALL_GRACES = 10  # every rank is on its way to it, so only a stalled one misses it
_STRAY_ROUNDS = 3  # spoiled by a rank that came in by connect() and not by join()


class ReplicaStatus(msgspec.Struct, frozen=True):
    """A rank's note in a roll call."""

    profile: RankProfile
    current: bool  # it has missed no window
    windows: int  # -1 if it is fresh
    digest: int
    spec: int  # a digest too
    finished: bool
    lacks_optimizer: bool
    lacks_schedule: bool
    wants_optimizer: bool  # the donor's, though its own may be as good
    saving: Saving
    final_model: int  # a digest of its frozen tensors too, once the training has finished
    has_rested: bool  # until the end, so what its script writes to frozen tensors is stale
    spent: bool  # its script has left this epoch, and may have stepped a scheduler for it
    lingers: bool  # its script has yet to do what follows the last epoch's batches


class _Needs(NamedTuple):
    """What a rank is to have of the donor's."""

    weights: bool
    restart: bool  # all else but the optimizer, and it drops its work in hand
    optimizer: bool


def elect(statuses: Mapping[int, ReplicaStatus]) -> int:
    """The donor: furthest on, and then with the majority, so that only the odd one out changes."""
    best = max((s.current, s.windows) for s in statuses.values())
    able = {rank: s for rank, s in statuses.items() if (s.current, s.windows) == best}
    versions = {rank: s.digest if s.current else s.spec for rank, s in able.items()}
    votes = Counter(versions.values())
    needs = {
        rank: (
            s.lacks_optimizer,
            s.lacks_schedule,
            s.wants_optimizer,
            s.has_rested,
            s.spent,
            s.lingers,
        )
        for rank, s in able.items()
    }
    return min(able, key=lambda rank: (-votes[versions[rank]], needs[rank], rank))


async def recover(local: LocalState, grace_s: float) -> None:
    """Returns with this rank current. If the training has finished, every member has it all."""
    admitted, strays = False, 0
    while True:
        try:
            if not admitted:
                await _get_in(local, grace_s)
            admitted = False
            try:
                roll = await _call_the_roll(local)
            except SchemaMismatchError:
                admitted, strays = True, strays + 1
                if strays > _STRAY_ROUNDS:
                    raise
                continue
            if await _agree(local, roll):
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
        follows = local.lacks_schedule or (local.options.is_planned and local.lacks_optimizer)
        grace = None if follows else grace_s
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


async def _call_the_roll(local: LocalState) -> Outcome:
    if local.phase is Phase.RECOVERING:
        await local.drop_work()
    state = local.replicated
    has_rested = local.lacks_optimizer and state.finished
    local.lacks_optimizer &= not state.finished
    takes_one = bool(state.planner and (state.planner.wants_one_optimizer or local.rests))
    is_in_an_old_epoch = local.epoch is not None and local.epoch < state.ledger.epoch
    status = ReplicaStatus(
        local.counter.profile(),
        local.is_current,
        -1 if local.is_fresh else local.replicated.windows,
        local.replicated.digest(await a.ReadDigest()),
        xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(local.spec)),
        local.replicated.finished,
        local.lacks_optimizer,
        local.lacks_schedule,
        local.lacks_optimizer or (takes_one and not state.finished),
        local.saving,
        transfer.digest_of_result(await a.Pack(with_optimizer=False)) if state.finished else 0,
        has_rested,
        local.has_left_epoch and local.epoch == state.ledger.epoch,
        is_in_an_old_epoch and not (local.has_left_epoch or state.finished),
    )
    note, grace_s = msgspec.msgpack.encode(status), _ROLL_CALL_GRACES * local.deadlines.grace_s
    return await run_round(local, a.RunRound("barrier", note=note, grace_s=grace_s))


async def _agree(local: LocalState, roll: Outcome) -> bool:
    """Take the state of the rank that is furthest on. Returns whether the recovery is over."""
    statuses = {r: msgspec.msgpack.decode(n, type=ReplicaStatus) for r, n in roll.notes.items()}
    donor = elect(statuses)
    theirs = statuses[donor]
    if not theirs.current and roll.absent:
        return False  # a rank that is away may be further on, and the next admit waits for it
    if not theirs.current and donor == local.rank:
        await resume_from_checkpoint(local)
    behind = {rank for rank, s in statuses.items() if not s.current or s.digest != theirs.digest}
    wanting = {rank for rank, s in statuses.items() if s.wants_optimizer}
    if local.options.is_planned and not theirs.finished:
        wanting |= behind  # the others may have gone over to one optimizer
    restarting = behind | wanting | {rank for rank, s in statuses.items() if s.lacks_schedule}
    present = roll.ranks
    if restarting - {donor} or any(s.final_model != theirs.final_model for s in statuses.values()):
        if local.rank == donor:
            snapshot = await a.Pack(with_optimizer=bool(wanting - {donor}))
            present = await transfer.send(local, snapshot)
        else:
            needs = _Needs(local.rank in behind, local.rank in restarting, local.rank in wanting)
            present = await _receive(local, donor, needs)
    if local.rank in restarting:
        await a.Share(local.replicated.shared, local.replicated.written)
        # With none in hand, a donor keeps what its script has written to the weights.
        if local.rank != donor or local.counter.batches or local.counter.steps or donor in behind:
            await local.drop_work()
    state, profiles = local.replicated, {rank: statuses[rank].profile for rank in present}
    if local.options.is_planned and not state.planner:
        state.planner = Planner(local.options.policy == "exact", local.options.wire)
    newcomers = [rank for rank in present if not statuses[rank].current]
    state.enrol(local.options.policy, profiles, restarting, {*present, *roll.absent}, newcomers)
    local.enter(Phase.FINISHING if state.finished else Phase.TRAINING)
    local.lacks_optimizer = False
    local.lacks_schedule = theirs.lingers and local.rank in restarting - {donor}
    if (best := max(status.saving for status in statuses.values())) > Saving.FAILED:
        local.saving = best
    return not (state.finished and (roll.absent or roll.knocking))


async def _receive(local: LocalState, donor: int, needs: _Needs) -> tuple[int, ...]:
    """Returns the ranks that saw the transfer through."""
    contents = await transfer.hear_contents(local, donor)
    header, wanted = contents.header, []
    if needs.restart:
        check_spec(
            local.spec, header.spec_for(local.spec), "the run", "Start every rank with one script."
        )
        if not local.is_fresh and header.replicated.lineage != local.replicated.lineage:
            raise RunOverError("This rank's training is over, and another has taken its place.")
        needless = (OPTIMIZER,) * (not needs.optimizer) + (RANDOM, UNLISTED) * (not local.is_fresh)
        wanted = [name for name in contents.entries if not name.startswith(needless)]
    elif header.replicated.finished:  # a frozen tensor may have been written to in place
        wanted = [name for name in contents.entries if name.startswith((MODEL, EXTRA))]
    held = (await a.Pack(with_optimizer=False)).arrays if wanted else {}
    arrays, present = await transfer.deliver(local, donor, contents, held, wanted)
    if needs.restart:
        if header.replicated.windows and needs.weights:
            await a.Log(
                "info", "caught up", {"donor": donor, "epoch": header.replicated.ledger.epoch}
            )
        await load(local, TrainingSnapshot(header, arrays), with_optimizer=needs.optimizer)
    elif wanted:
        await a.AdoptWeights(held | arrays, local.replicated.shared)
        await a.UnpackFinal(TrainingSnapshot(header, arrays))
    return present
