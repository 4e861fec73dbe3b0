"""Takes up a stored state, or another rank's."""

from msgspec.structs import replace

from flodl_py._base.run_name import finished_error
from flodl_py._localsgd import actions as a
from flodl_py._localsgd import checkpoint_actions as c
from flodl_py._localsgd.connection import RunOverError
from flodl_py._localsgd.local_state import LocalState, Phase, Saving
from flodl_py._localsgd.origin import continued
from flodl_py._localsgd.rivals import history_of, keep_if_displaced
from flodl_py._localsgd.saving import manifest_of, persistently
from flodl_py._localsgd.settings import compare_loop, compare_settings, settings_in
from flodl_py._localsgd.snapshot import TrainingSnapshot
from flodl_py._localsgd.spec import check_spec
from flodl_py._localsgd.start import Start
from flodl_py.errors import ConfigError


async def resume_from_checkpoint(local: LocalState) -> None:
    """If it is ahead of this rank. With none, a fresh rank begins the training."""
    run, state = local.spec.run, local.replicated
    found = await persistently(local, lambda: c.FindCheckpoint(state.lineage))
    manifest, ours = found.manifest, history_of(state)
    if manifest and manifest.finished and manifest.lineage != state.lineage:
        raise finished_error(run, found.path)
    is_ahead = manifest and manifest.history.outranks(ours) and not state.finished
    is_blank = local.is_fresh and not state.windows  # else a recovery that broke off has filled it
    if manifest and (is_blank or is_ahead):
        await _resume(local)
    elif found.finished and not state.finished:
        raise RunOverError("The run finished while this rank was out of it.")
    elif is_blank:
        await _begin(local)


async def _begin(local: LocalState) -> None:
    own = await a.Pack(with_optimizer=False)
    if not (origin := local.launch.origin):
        local.replicated.start = Start(settings=settings_in(own))
        await _point_out_a_rescue(local)
        return
    old, path = await persistently(local, lambda: c.Download(origin, own.arrays))
    await load(local, await continued(own, old, origin, path), with_optimizer=True)
    advice = "Epochs, steps and the schedule count from 0, with this script's settings."
    await a.Log("info", "started from another run", {"path": path, "advice": advice})


async def _resume(local: LocalState) -> None:
    own = await a.Pack(with_optimizer=False)
    snapshot, path = await persistently(local, lambda: c.Download(local.spec.run, own.arrays))
    header = snapshot.header
    advice = "Run the same script as before, or start another run with --run, and perhaps --from."
    theirs = replace(header.spec_for(local.spec), options={})
    check_spec(local.spec, theirs, f"the checkpoint {path}", advice)
    is_first = local.replicated.lineage != header.replicated.lineage  # so `own` is the script's
    await load(local, snapshot, with_optimizer=True)
    state = local.replicated
    fields = {"path": path, "epoch": state.ledger.epoch, "samples": state.ledger.done}
    await a.Log("info", "resumed from a checkpoint", fields)
    if is_first:
        if not state.start.settings:  # in version 1, where a schedule may have moved the others
            rate = {name: value for name, value in settings_in(snapshot).items() if name == "lr"}
            state.start = replace(state.start, settings=rate)
        await compare_settings(local, own, header)


async def note_length(local: LocalState, unit: str, count: int) -> None:
    """Whenever the script asks for one of its `count` epochs or steps."""
    local.launch.length = {unit: str(count)}
    await compare_loop(local)


async def load(local: LocalState, snapshot: TrainingSnapshot, *, with_optimizer: bool) -> None:
    theirs = snapshot.header.replicated
    if local.launch.origin not in ("", theirs.start.origin):
        began = f"from {theirs.start.origin!r}" if theirs.start.origin else "afresh"
        raise ConfigError(
            f"The run {local.spec.run!r} has already started {began}, so it cannot start from "
            f"{local.launch.origin!r}. Give every host the same --from and a new name with --run, "
            "or leave out --from to go on with it."
        )
    await keep_if_displaced(local, theirs)
    is_behind = local.is_fresh or local.replicated.ledger.epoch != theirs.ledger.epoch
    phase, local.phase = local.phase, Phase.APPLYING  # in which a failure leaves it
    local.replicated, local.saving = theirs, Saving.UNTRIED
    await a.AdoptWeights(snapshot.arrays, theirs.shared, theirs.written)
    await unpack(local, snapshot, with_optimizer=with_optimizer, is_behind=is_behind)
    local.phase = phase
    if local.is_fresh:
        await _point_out_a_rescue(local)


async def unpack(
    local: LocalState, snapshot: TrainingSnapshot, *, with_optimizer: bool, is_behind: bool = False
) -> None:
    """All but the weights."""
    # A rank that rests follows the epochs, but its script is not given them.
    has_rested = local.options.is_planned and local.lacks_optimizer and local.epoch is None
    await a.Unpack(snapshot, with_optimizer, with_settings=is_behind or has_rested)
    if snapshot.header.replicated.windows:  # else it keeps its own schedule
        epoch = local.replicated.ledger.epoch
        is_yet_to_step = local.epoch == epoch and not local.has_left_epoch
        local.scheduled_epochs = epoch + is_yet_to_step


async def _point_out_a_rescue(local: LocalState) -> None:
    """It is not taken up unasked, since the user may have meant to start again."""
    if rescue := await c.FindRescue(manifest_of(local)):
        event = "a folder on this rank's own disk holds more of this run's work"
        await a.Log("warning", event, rescue._asdict())
