"""Takes up a stored state, or another rank's."""

from flodl_py._base.run_name import finished_error
from flodl_py._localsgd import actions as a
from flodl_py._localsgd import checkpoint_actions as c
from flodl_py._localsgd.connection import RunOverError
from flodl_py._localsgd.local_state import LocalState, Phase, Saving
from flodl_py._localsgd.saving import persistently
from flodl_py._localsgd.snapshot import TrainingSnapshot
from flodl_py._localsgd.spec import check_spec


async def resume_from_checkpoint(local: LocalState) -> None:
    """If it is ahead of this rank."""
    run, state = local.spec.run, local.replicated
    found = await persistently(local, lambda: c.FindCheckpoint(state.lineage))
    manifest = found.manifest
    is_ours = manifest is not None and manifest.lineage == state.lineage
    if manifest and manifest.finished and not is_ours:
        raise finished_error(run, found.path)
    if not (manifest and (local.is_fresh or (is_ours and manifest.step > state.windows))):
        if found.finished and not state.finished:
            raise RunOverError("The run finished while this rank was out of it.")
        return
    snapshot, path = await persistently(local, c.Download)
    advice = "Run the same script as before, or start another run with --run."
    check_spec(local.spec, snapshot.header.spec, f"the checkpoint {path}", advice)
    await load(local, snapshot, with_optimizer=True)
    ledger = local.replicated.ledger
    fields = {"path": path, "epoch": ledger.epoch, "samples": ledger.done}
    await a.Log("info", "resumed from a checkpoint", fields)


async def load(local: LocalState, snapshot: TrainingSnapshot, *, with_optimizer: bool) -> None:
    theirs = snapshot.header.replicated
    # A rank that rests follows the epochs, but its script is not given them.
    has_rested = local.options.is_planned and local.lacks_optimizer and local.epoch is None
    is_behind = local.is_fresh or local.replicated.ledger.epoch != theirs.ledger.epoch
    phase, local.phase = local.phase, Phase.APPLYING  # in which a failure leaves it
    local.replicated, local.saving = theirs, Saving.UNTRIED
    await a.AdoptWeights(snapshot.arrays, theirs.shared)
    await a.Unpack(snapshot, with_optimizer, with_settings=is_behind or has_rested)
    local.phase = phase


async def note_length(local: LocalState, unit: str, count: int) -> None:
    """Whenever the script asks for one of its `count` epochs or steps."""
    launch = local.launch
    launch.length = {unit: str(count)}
    stored, launch.stored_length = launch.stored_length, {}
    if stored.get(unit, str(count)) != str(count):
        fields = {unit: f"{count}, not {stored[unit]}"}
        await a.Log("warning", "this script's settings win over the checkpoint's", fields)
