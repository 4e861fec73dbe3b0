"""Which of a checkpoint's tensors an export holds, and under which keys."""

from collections import defaultdict
from typing import TypeAlias

from flodl_py._localsgd.checkpoint_format import (
    TENSORS_FILE,
    WEIGHTS_FILE,
    HeaderFile,
    stored_names,
    trained_in,
)
from flodl_py._localsgd.inventory import is_outside
from flodl_py._localsgd.trees import extra_arrays
from flodl_py._protocol.records import BASE_FILE
from flodl_py.errors import ConfigError

Choice: TypeAlias = dict[str, tuple[str, str]]  # by key, the file and the tensor's name in it

_NAMED_PARTS = 10


def choose(stored: HeaderFile, *, trainable: bool, part: str | None) -> Choice:
    model: Choice = {
        key: (BASE_FILE if name in stored.base else WEIGHTS_FILE, name)
        for key, name in stored_names(stored.header).items()
        if not is_outside(key)
    }
    chosen = model if part is None else _part(part, _modules_in_extra_state(stored), model)
    if not trainable:
        return chosen
    names = trained_in(stored.header)
    keys = {key for key, (_, name) in model.items() if name in names}
    chosen = {
        key: (file, name)
        for key, (file, name) in chosen.items()
        # A copy of the model has its keys, which AveragedModel puts under "module.".
        if ({key, key.removeprefix("module.")} & keys if file == TENSORS_FILE else name in names)
    }
    if not chosen:
        where = "the model" if part is None else repr(part)
        raise ConfigError(f"The run has trained no tensor of {where}. Leave out --trainable.")
    return chosen


def _modules_in_extra_state(stored: HeaderFile) -> dict[str, Choice]:
    """By their paths, as "extra_state.ema". A dict of tensors is as good as a module."""
    modules: dict[str, Choice] = defaultdict(dict)
    for (*path, key), name in extra_arrays(stored.header.extra).items():
        if isinstance(key, str):
            modules[".".join(["extra_state", *map(str, path)])][key] = TENSORS_FILE, name
    return modules


def _part(part: str, modules: dict[str, Choice], model: Choice) -> Choice:
    # By the end of its path too, since a callback nests the script's `extra_state` in its own.
    found = [path for path in modules if path in (part, f"extra_state.{part}")]
    found = found or [path for path in modules if path.endswith(f".{part}")]
    if len(found) > 1:
        raise ConfigError(f"--part {part} could be any of {_listed(found)}. Name one in full.")
    if found:
        return modules[found[0]]
    prefix = f"{part}."
    if inner := {k.removeprefix(prefix): v for k, v in model.items() if k.startswith(prefix)}:
        return inner
    extra = [path.removeprefix("extra_state.") for path in modules]
    own = list(dict.fromkeys(key.partition(".")[0] for key in model if "." in key))
    raise ConfigError(
        f"The checkpoint has no module {part!r}. Its extra_state has {_listed(extra)}, and its "
        f"model has {_listed(own)}."
    )


def _listed(names: list[str]) -> str:
    more = " and more" * (len(names) > _NAMED_PARTS)
    return ", ".join(map(repr, names[:_NAMED_PARTS])) + more or "none"
