"""Tells a script that resumes where its settings differ from the checkpoint's, and which win."""

import textwrap
from collections import defaultdict
from collections.abc import Mapping

from msgspec.structs import replace

from flodl_py._base.run_name import from_flags
from flodl_py._localsgd import actions as a
from flodl_py._localsgd.lazy_array import whole
from flodl_py._localsgd.local_state import LocalState
from flodl_py._localsgd.snapshot import Header, TrainingSnapshot
from flodl_py._localsgd.trees import ArrayName, leaves

_DERIVED = {"base_lrs", "_last_lr", "_step_count", "_is_initial", "_get_lr_called_within_step"}
_SHOWN_CHARACTERS = 80


def settings_in(snapshot: TrainingSnapshot) -> dict[str, str]:
    """Each setting of the optimizers' groups and the schedulers, with all the values it has."""
    header, values = snapshot.header, defaultdict(list)
    found = [("", *each) for each in leaves(header.settings)]
    found += [("scheduler.", *each) for each in leaves(header.schedule) if "scheduler" in each[0]]
    for prefix, path, leaf in found:
        names = [key for key in path if isinstance(key, str)]
        if names and _DERIVED.isdisjoint(names):
            value = (
                whole(snapshot.arrays[leaf.name]).tolist() if isinstance(leaf, ArrayName) else leaf
            )
            # A Counter's keys are the setting, as in MultiStepLR's milestones.
            value = path[-1] if names[-1] == "milestones" != path[-1] else value
            values[prefix + names[-1].lstrip("_")].append(_text(value))
    if "initial_lr" in values:  # a warm-up has replaced the rate that the script gave
        values["lr"] = values.pop("initial_lr")
    return {name: ", ".join(each) for name, each in values.items()}


def _text(value: object) -> str:
    return f"{value:.12g}" if isinstance(value, float) else str(value)


async def compare_settings(local: LocalState, own: TrainingSnapshot, stored: Header) -> None:
    """On a rank that has just taken up `stored`, and that held `own` before."""
    state, ours = local.replicated, settings_in(own)
    winners, losers = (
        {name: value for name, value in spec.options.items() if value != "any"}
        for spec in (local.spec, stored.spec)
    )
    local.launch.stored_length = stored.spec.options
    if not state.windows or _is_schedule_made_anew(own.header, stored):
        winners |= ours | _batches(own.header)
        losers |= state.start.settings | _batches(stored)
        state.start = replace(state.start, settings=ours)
    elif stored.schedule is None and any("initial_lr" in p for p, _ in leaves(stored.settings)):
        local.launch.settings = ours  # a callback may yet put them back, as Lightning's does
    else:
        await _tell_of_losers(local, ours)
    await _tell_of_winners(winners, losers)


async def compare_loop(local: LocalState) -> None:
    """As the script's loop begins, on a rank that has compared its settings."""
    launch, stored = local.launch, local.replicated.start.settings
    winners, losers = launch.length, launch.stored_length
    ours, launch.settings, launch.stored_length = launch.settings, {}, {}
    if _differences(ours, stored):
        if settings_in(await a.Pack(with_optimizer=False)) == ours:
            winners, losers = winners | ours, losers | stored
        else:
            await _tell_of_losers(local, ours)
    await _tell_of_winners(winners, losers)


async def _tell_of_losers(local: LocalState, ours: Mapping[str, str]) -> None:
    if losing := _differences(local.replicated.start.settings, ours):
        advice = (
            "Only what the script sets inside its loop overrides them. To go on from these weights "
            f"with this script's settings, counting from 0, give `{from_flags(local.spec.run)}`."
        )
        event = "the checkpoint's settings win over this script's"
        await a.Log("warning", event, losing | {"advice": advice})


async def _tell_of_winners(ours: Mapping[str, str], stored: Mapping[str, str]) -> None:
    if winning := _differences(ours, stored):
        await a.Log("warning", "this script's settings win over the checkpoint's", winning)


def _is_schedule_made_anew(own: Header, stored: Header) -> bool:
    """As `Schedule.begin_epoch` does, for a loader that the script has given another length."""
    state = stored.replicated
    had_others = any(path[:1] == ("earlier",) for path, _ in leaves(stored.schedule))
    return (
        bool(state.period) and not (state.steps or had_others) and _batches(own) != _batches(stored)
    )


def _batches(header: Header) -> dict[str, str]:
    found = (leaf for path, leaf in leaves(header.schedule) if path[-1:] == ("batches",))
    return {"batches": str(next(found, None))}


def _differences(winners: Mapping[str, str], losers: Mapping[str, str]) -> dict[str, str]:
    """Not of a setting that only one has, as after an upgrade of torch."""
    return {
        name.replace(" ", "_"): ", not ".join(
            textwrap.shorten(each, _SHOWN_CHARACTERS) for each in (value, losers[name])
        )
        for name, value in winners.items()
        if losers.get(name, value) != value
    }
