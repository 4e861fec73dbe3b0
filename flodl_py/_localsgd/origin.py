"""`--from`: a new training, whose tensors are those of another run's checkpoint."""

import xxhash
from msgspec.structs import replace

from flodl_py._localsgd import actions as a
from flodl_py._localsgd.checkpoint_format import stored_names, trained_in
from flodl_py._localsgd.lazy_array import Values, converted
from flodl_py._localsgd.settings import settings_in
from flodl_py._localsgd.snapshot import ANCHOR, MODEL, OPTIMIZER, TrainingSnapshot
from flodl_py._localsgd.start import Start
from flodl_py._localsgd.trees import extra_arrays
from flodl_py.errors import SchemaMismatchError

# torch's optimizers keep further state while one of these is on, and fail if it is missing.
_SWITCHES = ("amsgrad", "centered", "momentum")
_NAMED_TENSORS = 5


async def continued(
    own: TrainingSnapshot, old: TrainingSnapshot, origin: str, path: str
) -> TrainingSnapshot:
    """The script's `own` state, with the weights and the optimizer's state of `old`."""
    names = await _match_tensors(own, old, path)
    arrays = own.arrays | _weights(own, old, names) | await _extra(own, old)
    if why := _why_not_the_optimizer(own, old, names):
        await a.Log("warning", "the optimizer starts without the other run's state", {"why": why})
    else:
        arrays |= {name: array for name, array in old.arrays.items() if name.startswith(OPTIMIZER)}
    trained, state = trained_in(old.header), own.header.replicated
    start = Start(origin, settings_in(own), tuple(n for n in names if names[n] in trained))
    # Or a script with a fixed seed would go through the same orders again.
    seed = xxhash.xxh32_intdigest(f"{state.seed} {old.header.replicated.seed}".encode())
    # Before the first window, ranks keep their own optimizers.
    state = replace(state, seed=seed, start=start, windows=1)
    header = replace(own.header, replicated=state, optimizer=None if why else old.header.optimizer)
    return TrainingSnapshot(header, arrays)


async def _match_tensors(own: TrainingSnapshot, old: TrainingSnapshot, path: str) -> dict[str, str]:
    """The checkpoint's name for each of the script's tensors, by their `state_dict` keys."""
    ours, theirs = stored_names(own.header), stored_names(old.header)
    names = {ours[key]: theirs[key] for key in reversed(ours) if key in theirs}
    advice = "Build the model as that run left it, or load part of it from `flodl export`."
    if not names:
        raise SchemaMismatchError(
            f"None of this model's tensors, such as {next(iter(ours))!r}, is in {path}, which has "
            f"such as {next(iter(theirs))!r}. {advice}"
        )
    for name, other in reversed(names.items()):
        here, there = own.arrays[MODEL + name].shape, old.arrays[MODEL + other].shape
        if here != there:
            raise SchemaMismatchError(
                f"The tensor {name!r} is {list(here)} in this rank's model, but {list(there)} in "
                f"{path}. {advice}"
            )
    if lacking := [key for key, name in ours.items() if name not in names]:
        await _name("the other run lacks some tensors, which keep this script's values", lacking)
    if unused := [key for key in theirs if key not in ours]:
        await _name("this model lacks some of the other run's tensors", unused)
    return names


def _weights(
    own: TrainingSnapshot, old: TrainingSnapshot, names: dict[str, str]
) -> dict[str, Values]:
    arrays: dict[str, Values] = {}
    for name, other in names.items():
        values = old.arrays.get(ANCHOR + other, old.arrays[MODEL + other])  # the more precise
        for key in own.arrays.keys() & {MODEL + name, ANCHOR + name}:
            like = own.arrays[key]
            arrays[key] = converted(values, like.dtype, like.shape)
    return arrays


async def _extra(own: TrainingSnapshot, old: TrainingSnapshot) -> dict[str, Values]:
    """Tensors, such as a moving average, go with the weights. Counters start anew, as epochs do."""
    theirs = {path: old.arrays[name] for path, name in extra_arrays(old.header.extra).items()}
    ours = extra_arrays(own.header.extra)
    arrays = {
        name: theirs[path]
        for path, name in ours.items()
        if path in theirs and theirs[path].shape == own.arrays[name].shape
    }
    if lacking := [name for name in ours.values() if name not in arrays]:
        await _name("the other run lacks some tensors, which keep this script's values", lacking)
    return arrays


def _why_not_the_optimizer(
    own: TrainingSnapshot, old: TrainingSnapshot, names: dict[str, str]
) -> str:
    ours, theirs = own.header.spec.optimizer, old.header.spec.optimizer
    if ours != theirs:
        return f"it is {ours}, and that run had {theirs}"
    if renamed := next((name for name, other in names.items() if name != other), None):
        return f"{renamed!r} was {names[renamed]!r} in that run"
    before, now = _switched_on(old), _switched_on(own)
    return next((f"that run had no {name}" for name in now if name not in before), "")


def _switched_on(snapshot: TrainingSnapshot) -> list[str]:
    settings = settings_in(snapshot)
    return [n for n in _SWITCHES if set(settings.get(n, "0").split(", ")) - {"0", "False"}]


def _name(event: str, tensors: list[str]) -> a.Log:
    return a.Log("warning", event, {"count": len(tensors), "first": tensors[:_NAMED_TENSORS]})
