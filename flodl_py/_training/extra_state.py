"""The `extra_state` of `join`: plain values, tensors and objects with a `state_dict`."""

from collections import Counter
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch

from flodl_py.errors import ConfigError
from flodl_py.worker._values import overwrite, to_host


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def check_extra(extra: object) -> None:
    if not (extra is None or _is_stateful(extra) or isinstance(extra, MutableMapping | list)):
        raise ConfigError(
            "extra_state must be a dict, a list, or an object with state_dict() and "
            f"load_state_dict(), to be updated in place, but is a {type(extra).__name__}."
        )


def extra_state(extra: Any) -> Any:
    if _is_stateful(extra):
        return extra.state_dict()
    if isinstance(extra, Mapping) and not isinstance(extra, Counter):
        return {key: extra_state(value) for key, value in extra.items()}
    return [extra_state(value) for value in extra] if isinstance(extra, list) else extra


def tensors_in(extra: Any) -> Any:
    """As `extra_state`, with only the tensors that `load_extra` overwrites anyway."""
    if isinstance(extra, torch.nn.Module):
        return extra.state_dict()
    if _is_stateful(extra):
        return None
    if isinstance(extra, Mapping):
        return {key: tensors_in(value) for key, value in extra.items()}
    return [tensors_in(value) for value in extra] if isinstance(extra, list) else extra


def parts_of(extra: Any) -> list[Any]:
    """Itself, and all that its dicts and lists hold."""
    parts = extra.values() if isinstance(extra, Mapping) else extra if type(extra) is list else ()
    return [extra, *(inner for part in parts for inner in parts_of(part))]


def modules_in(extra: Any) -> list[torch.nn.Module]:
    return [part for part in parts_of(extra) if isinstance(part, torch.nn.Module)]


def load_objects(extra: Any, state: Any) -> None:
    """Only tensors, and objects with a `state_dict`. Plain values stay this rank's own."""
    if _is_stateful(extra) or isinstance(extra, torch.Tensor):
        load_extra(extra, state)
    elif isinstance(extra, Mapping) and isinstance(state, Mapping):
        for key in extra.keys() & state.keys():
            load_objects(extra[key], state[key])
    elif isinstance(extra, list) and isinstance(state, list):
        for pair in zip(extra, state, strict=False):
            load_objects(*pair)


def load_extra(extra: Any, state: Any) -> Any:
    """In place wherever it can be. Returns what takes the place of `extra`."""
    if _is_stateful(extra):
        if state is not None:
            extra.load_state_dict(state)
    elif isinstance(extra, MutableMapping) and isinstance(state, Mapping):
        for key, value in state.items():
            extra[key] = load_extra(extra.get(key), value)
    elif isinstance(extra, list) and isinstance(state, list):
        extra[:] = [
            load_extra(*pair) for pair in zip(extra + [None] * len(state), state, strict=False)
        ]
    elif isinstance(extra, torch.Tensor) and getattr(state, "shape", None) == extra.shape:
        if state is not extra:
            overwrite(extra, to_host(state) if isinstance(state, torch.Tensor) else state)
    else:
        return state
    return extra
