"""Finds the tensors of a script's models, each once, however many names it has."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, compress
from operator import attrgetter, is_not, methodcaller
from typing import TypeAlias

import torch
from torch import nn

from flodl_py._base.logs import get_logger
from flodl_py._localsgd.spec import Description
from flodl_py._reduce.dtypes import BY_NAME
from flodl_py.errors import ConfigError
from flodl_py.worker._shards import is_sharded
from flodl_py.worker._values import overwrite, to_host

Place: TypeAlias = tuple[Mapping[str, torch.Tensor | None], str]  # a module's dict, and a key

_children, _parameters, _buffers = map(attrgetter, ("_modules", "_parameters", "_buffers"))
_dimensions, _shape, _dtype = map(attrgetter, ("ndim", "shape", "dtype"))
_names, _values = methodcaller("keys"), methodcaller("values")


@dataclass
class TensorSurvey:
    descriptions: dict[str, Description] = field(default_factory=dict)  # under every name
    places: dict[str, list[Place]] = field(default_factory=dict)  # under a tensor's first
    weights: set[str] = field(default_factory=set)  # that can have a gradient


def kind_of(tensor: torch.Tensor) -> tuple[str, tuple[int, ...]]:
    return str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)


def own_name(name: str) -> str:
    """torch.compile's wrapper is no part of the model's own names."""
    return ".".join(part for part in name.split(".") if part not in ("", "_orig_mod"))


def outline(model: nn.Module) -> list[object]:
    """Different whenever a survey would be. Its loops are in C, since each window takes one."""
    modules, level = {id(model): model}, [model]
    found: list[object] = []
    while level:
        holders = list(filter(None, map(_children, level)))
        children = list(chain.from_iterable(map(_values, holders)))
        found += _keys(holders), list(map(id, children))
        new = dict(zip(map(id, children), children, strict=True))
        level = [each for key, each in new.items() if key not in modules and each is not None]
        modules |= new
    modules.pop(id(None), None)
    holders = list(filter(None, map(_parameters, modules.values())))
    weights = list(chain.from_iterable(map(_values, holders)))
    found += _keys(holders), list(map(id, weights)), _kinds(weights)
    for module in compress(modules.values(), map(_buffers, modules.values())):
        unlisted = module._non_persistent_buffers_set
        listed = {key: each for key, each in module._buffers.items() if key not in unlisted}
        found += id(module), list(listed), _kinds(listed.values())
    return found


def _keys(holders: list[Mapping[str, object]]) -> tuple[list[int], list[str]]:
    return list(map(len, holders)), list(chain.from_iterable(map(_names, holders)))


def _kinds(tensors: Iterable[torch.Tensor | None]) -> tuple[list[object], list[object]]:
    present = list(filter(partial(is_not, None), tensors))
    # As plain numbers, since so many live tuples would set off the garbage collector.
    sizes = chain(map(_dimensions, present), chain.from_iterable(map(_shape, present)))
    return list(sizes), list(map(_dtype, present))


def survey(
    model: nn.Module, outside: Mapping[str, torch.Tensor], *, may_be_sharded: bool
) -> TensorSurvey:
    found = TensorSurvey()
    first_names: dict[Hashable, str] = {}
    places = [*_places(model, are_listed=True), *((name, (outside, name)) for name in outside)]
    for name, (holder, key) in places:
        tensor = holder[key]
        assert tensor is not None
        first = first_names.setdefault(_memory(name, tensor, may_be_sharded), name)
        found.descriptions[name] = Description(*kind_of(tensor), "" if first == name else first)
        found.places.setdefault(first, []).append((holder, key))
        is_continuous = tensor.is_floating_point() or tensor.is_complex()
        if (
            is_continuous
            and first == name
            and (holder is outside or isinstance(tensor, nn.Parameter))
        ):
            found.weights.add(name)
    return found


def warn_of_extra_states(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            event = "a module's get_extra_state() is not shared, stored or exported"
            get_logger("training").warning(event, module=own_name(name))


def unlisted_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    """Those that are no part of the `state_dict`, if a round can carry them."""
    found = {name: holder[key] for name, (holder, key) in _places(model, are_listed=False)}
    return {name: each for name, each in found.items() if each is not None and _is_plain(each)}


def load_unlisted(model: nn.Module, theirs: Mapping[str, torch.Tensor]) -> None:
    """As DDP does, since one may be random. One of another size is a cache."""
    for name, ours in unlisted_buffers(model).items():
        if name in theirs and kind_of(theirs[name]) == kind_of(ours):
            overwrite(ours, to_host(theirs[name]))


def state_dict_keys(model: nn.Module) -> dict[str, str]:
    """Where a wrapper, such as activation checkpointing's, keeps its own name out of them."""
    keys: dict[int, list[str]] = {}
    for key, value in model.state_dict(keep_vars=True).items():
        keys.setdefault(id(value), []).append(own_name(key))
    found = {}
    for name, (holder, key) in _places(model, are_listed=True):
        if (theirs := keys.get(id(holder[key]))) and (their_name := theirs.pop(0)) != name:
            found[name] = their_name
    return found


def _places(model: nn.Module, *, are_listed: bool) -> Iterator[tuple[str, Place]]:
    for prefix, module in model.named_modules(remove_duplicate=False):
        for holder in (module._parameters, module._buffers):
            for key, tensor in holder.items():
                is_listed = (
                    holder is module._parameters or key not in module._non_persistent_buffers_set
                )
                if tensor is not None and is_listed == are_listed:
                    yield own_name(f"{prefix}.{key}"), (holder, key)


def _is_plain(tensor: torch.Tensor) -> bool:
    has_values = not (nn.parameter.is_lazy(tensor) or tensor.is_meta)
    return has_values and tensor.layout is torch.strided and kind_of(tensor)[0] in BY_NAME


def _memory(name: str, tensor: torch.Tensor, may_be_sharded: bool) -> Hashable:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise ConfigError(f"The model's {name!r} has no values yet. Initialise it before join().")
    if is_sharded(tensor) and not may_be_sharded:
        raise ConfigError(
            f"The model's {name!r} is a DTensor, so this process holds only a part of it. Call "
            "fully_shard before join(), and pass the group of its ranks as inner_group, such as "
            "dist.group.WORLD."
        )
    if not _is_plain(tensor):
        raise ConfigError(f"The model's {name!r} is {tensor.type()}, which a round cannot carry.")
    if is_sharded(tensor):
        return id(tensor)
    return (tensor.device, tensor.data_ptr() or id(tensor), kind_of(tensor), tensor.stride())
