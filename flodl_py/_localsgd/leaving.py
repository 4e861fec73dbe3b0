"""How a rank leaves the run, and whether it must save the model first."""

from flodl_py._localsgd import actions as a
from flodl_py._localsgd.connection import disconnect
from flodl_py._localsgd.local_state import Drain, LocalState, Phase, Saving
from flodl_py._localsgd.saving import Saver


def others_carry_on(local: LocalState) -> bool:
    """Whether a committed round has shown that some other rank takes this state further."""
    state, last = local.replicated, local.last_round
    if local.phase is not Phase.TRAINING or last is None:
        return False
    present = set(filter(last.includes, state.ledger.workers))  # a window may have two rounds
    if local.has_signed_off:
        return bool(present)
    # No round tells of a signal, so all ranks may have one, and each count on the rest.
    return local.drain is Drain.COMMAND and state.saver in present - {local.rank, *last.drained}


async def leave_drained(local: LocalState, saver: Saver) -> int:
    """Returns the exit status, which is 0 only if the model outlives this rank."""
    assert local.drain
    is_last = not others_carry_on(local)  # before a signal can come
    # A signal ends a resting rank's wait at once, though its offer may still count in the round.
    may_be_last = local.drain is Drain.SIGNAL and local.all_workers_rest
    must_save = _holds_work(local) and (is_last or may_be_last)
    await a.Log("info", "leaving the run", {"on": local.drain.value})
    if must_save and is_last and local.phase is Phase.TRAINING:
        await saver.save_together(script_ends=True)
    elif must_save and local.saving is not Saving.ON_DISK:
        await disconnect(local)
        await saver.save_last(script_ends=True)
    await _leave(local, saver)
    return 1 if must_save and local.saving is not Saving.ON_DISK else 0


async def leave_loop(local: LocalState, saver: Saver) -> None:
    """What was committed is sound even if the script has failed, or a daemon has stayed away."""
    if local.phase is Phase.TRAINING:
        await a.SitOut(True)
    appointed, last = local.replicated.saver, local.last_round
    is_gone = last is not None and not last.includes(appointed)  # as a round of gradients showed
    is_cut_off = last is None or local.phase is Phase.RECOVERING  # so it can count on no other
    is_its_turn = appointed == local.rank or is_gone or is_cut_off
    if is_its_turn and _holds_work(local) and local.saving is Saving.UNTRIED:
        script_ends = local.drain is Drain.SIGNAL or is_cut_off
        await saver.save_last(script_ends=script_ends, insists=False)
    await _leave(local, saver)


def _holds_work(local: LocalState) -> bool:
    is_whole = local.phase not in (Phase.JOINING, Phase.APPLYING, Phase.LEFT)
    return is_whole and local.replicated.ledger.batches > 0


async def _leave(local: LocalState, saver: Saver) -> None:
    await disconnect(local)
    local.epoch = None  # only now, since a checkpoint notes it
    local.enter(Phase.LEFT)
    await saver.wait()
