"""A rank's place in the run: its rounds, what they tell it, and getting back in after a loss."""

from collections.abc import Iterator
from contextlib import contextmanager

from flodl_py._localsgd.actions import Connect, Disconnect, Interrupted, Log, RunRound, Sleep
from flodl_py._localsgd.local_state import Drain, LocalState, Phase, Saving
from flodl_py._protocol.records import DrainedError, MissedRoundsError, Outcome
from flodl_py.errors import ConfigError, ConnectionLostError, DeadlineError, EvictedError

LOST = (ConnectionLostError, EvictedError)
BEHIND = (MissedRoundsError, *LOST)
UNREACHABLE = (ConnectionLostError, DeadlineError)


class RunOverError(EvictedError):
    """Unlike other evictions, connecting again does not mend it."""


async def run_round(local: LocalState, round_: RunRound) -> Outcome:
    with noticing_loss(local):
        outcome = await round_
    take_note(local, outcome)
    return outcome


@contextmanager
def noticing_loss(local: LocalState) -> Iterator[None]:
    try:
        yield
    except (*LOST, Interrupted):
        local.last_round = None
        raise


def note_failure(local: LocalState, error: BaseException) -> None:
    """Of one that the script is to see. A rank that is cut off can count on no other to save."""
    if isinstance(error, UNREACHABLE):
        local.last_round = None
        if local.saving is Saving.NEEDLESS:  # since the script was to go on, and now will not
            local.saving = Saving.UNTRIED


def take_note(local: LocalState, outcome: Outcome) -> None:
    local.last_round = outcome
    if local.rank in outcome.drained:
        staying = set(outcome.members).difference(outcome.drained)
        if not staying or staying.difference(outcome.absent):  # else none has these weights
            local.drain = local.drain or Drain.COMMAND


async def fall_behind(local: LocalState, error: Exception) -> None:
    if local.is_current:
        fields = {"why": str(error)}
        if count := local.unsent.most:
            fields["lost"] = f"the part of its last {count:,} samples' work that it had yet to send"
        await Log("warning", "this rank fell behind, and will catch up", fields)
        local.enter(Phase.RECOVERING)
        local.lacks_optimizer |= local.replicated.is_exact  # the others' has taken further steps


async def connect(local: LocalState) -> None:
    """Returns once this rank is admitted, or a run has formed with it."""
    began, deadlines, rejoins = local.now, local.deadlines, local.rank >= 0
    wanted = local.rank if rejoins else None
    while local.last_round is None:
        try:
            local.rank, local.last_round = await Connect(rejoins, wanted, local.is_fresh)
        except DrainedError:
            local.drain = local.drain or Drain.COMMAND
            raise Interrupted from None
        except UNREACHABLE:
            if not rejoins or local.now - began > deadlines.patience_s:
                raise
            await Sleep(deadlines.reset_s)
        except ConfigError:  # its number is taken, perhaps only by its own old connection
            if wanted is None:
                raise
            if local.now - began > 2 * deadlines.silence_s:
                wanted = None
            await Sleep(deadlines.reset_s)


async def disconnect(local: LocalState) -> None:
    local.last_round = None
    await Disconnect()
