"""Fits the ledger to the script's loop as it opens: to its count of steps, or to its loader."""

from flodl_py._localsgd import actions as a
from flodl_py._localsgd.local_state import LocalState
from flodl_py._localsgd.resuming import note_length
from flodl_py._localsgd.sync import SyncReason
from flodl_py._localsgd.windows import Windows
from flodl_py.errors import ConfigError


async def begin_epochs(local: LocalState, count: int) -> None:
    if local.replicated.steps:
        raise _other_loop("run.epochs", "run.steps")
    await note_length(local, "epochs", count)
    if local.replicated.ledger.batches and local.epoch is None:
        await undo_repeated_writes(local)


async def begin_steps(windows: Windows, count: int) -> None:
    local, windows.sync.epochs = windows.local, 1
    if local.replicated.ledger.batches and not local.replicated.steps:
        raise _other_loop("run.steps", "run.epochs")
    await note_length(local, "steps", count)
    if local.replicated.ledger.batches:
        await undo_repeated_writes(local)
    while not local.replicated.finished:
        if (loop := local.replicated.steps) and loop.count == count:
            return
        if await windows.attend_to_duties():
            continue
        await windows.close(SyncReason(steps=count))
        state = local.replicated
        if state.steps and state.steps.count != count and not state.recovery_due:
            raise ConfigError(
                f"This rank asks for {count} steps, but the run has {state.steps.count}. "
                "Start every rank with one script."
            )


async def undo_repeated_writes(local: LocalState) -> None:
    """Of a rank that comes late to code whose effect the run's weights have trained on since."""
    await a.Inspect("the model has other tensors")  # which finds one that was replaced
    if await a.Inspect("weights were written between epochs"):
        await a.DropWork()
        event = "the script wrote to its weights at a point that the run has passed; that is undone"
        await a.Log("warning", event, {"fix": "To start from other weights, use a new run."})


async def follow_the_loader(windows: Windows) -> None:
    """The script may have changed its dataset, sampler or batch size since the last epoch."""
    local = windows.local
    size, profile, local.data = await a.ReadLoader()
    is_first, local.has_read_loader = not local.has_read_loader, True
    if is_first and size == local.spec.sampling.size != local.replicated.ledger.size:
        event = (
            "the run's last epoch had another length than this rank's loader has had since join()"
        )
        fix = "Size the dataset by the epoch's number as each begins, and not in one epoch only."
        await a.Log(
            "warning", event, {"here": size, "there": local.replicated.ledger.size, "fix": fix}
        )
    is_rebatched = profile.batch != local.counter.batch
    local.counter.take_up(profile)
    while size is not None and await windows.is_in_epoch():
        ledger = local.replicated.ledger
        if size == ledger.size and not is_rebatched:
            return
        is_rebatched = False
        await windows.close(SyncReason(size=size))
        ledger, is_unsure = local.replicated.ledger, local.replicated.recovery_due
        if ledger.size != size and ledger.epoch == local.epoch and not is_unsure:
            raise ConfigError(
                f"This rank's loader has {size} samples in epoch {local.epoch}, but the run's "
                f"has {ledger.size}. Change the dataset or sampler alike on all ranks, and by "
                "the epoch's number: a rank that joins late or resumes does not run every one."
            )


def _other_loop(ours: str, theirs: str) -> ConfigError:
    return ConfigError(
        f"This rank calls {ours}, but the run counts by {theirs}. Run the same script as the other "
        "ranks and as before, or start another run from this one with --from."
    )
