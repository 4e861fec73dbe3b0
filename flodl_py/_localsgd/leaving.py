"""How a rank leaves the run, and whether it must save the model first."""

from flodl_py._localsgd import actions as a
from flodl_py._localsgd.connection import disconnect
from flodl_py._localsgd.local_state import Drain, LocalState, Phase, Saving
from flodl_py._localsgd.saving import Saver


def others_carry_on(local: LocalState) -> bool:
    """Whether a committed round has shown that some other rank takes this state further."""
    workers, last = local.replicated.ledger.workers, local.last
    if local.phase is not Phase.TRAINING or last is None:
        return False
    others = set(filter(last.includes, workers))  # one may be lost between a window's two rounds
    if local.rank not in workers:  # its last window said that it is leaving
        return bool(others)
    # No round tells of a signal, so all ranks may have one, and each count on the rest.
    return local.drain is Drain.COMMAND and bool(others.difference(last.drained))


async def leave_drained(local: LocalState, saver: Saver) -> int:
    """Returns the exit status, which is 0 only if the model outlives this rank."""
    assert local.drain
    await a.Log("info", "leaving the run", {"on": local.drain.value})
    must_save = local.replicated.ledger.batches and not (local.is_fresh or others_carry_on(local))
    if must_save and local.phase is Phase.TRAINING:
        await saver.save_together(script_ends=True)
    elif must_save and local.saving is not Saving.ON_DISK:
        await disconnect(local)
        await saver.save_last(script_ends=True)
    await _leave(local, saver)
    return 1 if must_save and local.saving is not Saving.ON_DISK else 0


async def leave_loop(local: LocalState, saver: Saver) -> None:
    """What was committed is sound even if the script has failed."""
    if local.phase is Phase.TRAINING:
        await a.SitOut(True)
    state, is_sound = local.replicated, local.phase in (Phase.TRAINING, Phase.SYNCING)
    if is_sound and state.saver == local.rank and state.ledger.batches:
        await saver.save_last(script_ends=False, insists=False)
    await _leave(local, saver)


async def _leave(local: LocalState, saver: Saver) -> None:
    await disconnect(local)
    local.epoch = None  # only now, since a checkpoint notes it
    local.enter(Phase.LEFT)
    await saver.wait()
