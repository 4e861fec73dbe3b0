"""Refuses a model that the host has no memory to train, before any time is spent on it."""

from collections.abc import Collection

import torch

from flodl_py._base.limits import GIB, MIB
from flodl_py._base.logs import get_logger
from flodl_py._base.memory import available_bytes, spare_swap_bytes, total_bytes
from flodl_py._base.text import figure
from flodl_py._base.variables import variable
from flodl_py._localsgd.spec import TrainingOptions
from flodl_py._training.step_scaling import is_adaptive
from flodl_py._training.user_objects import UserObjects
from flodl_py.errors import ConfigError
from flodl_py.worker._shards import local_part

_FRAGMENT_BYTES = 160 * MIB  # of all buffers that hold one fragment, in the rank and its relay


def needs(
    objects: UserObjects, options: TrainingOptions, shared: Collection[str]
) -> dict[str, int]:
    """The host memory that this rank has yet to take. docs/architecture.md has the buffers."""
    items = [objects.tensors.items[name] for name in shared]
    wide = sum(item.size * item.wide.itemsize for item in items)
    has_momentum = options.outer is not None and options.policy != "exact"
    held = 0 if objects.is_sharded else wide  # a sharded replica keeps these in files
    return {
        "gradients and optimizer state": sum(map(_yet_to_come, objects.optimizers)),
        "the agreed weights": held,
        "their momentum": held * has_momentum,
        "a window's change": held * (1 + (options.policy == "async")),
        "buffers": min(4 * wide, _FRAGMENT_BYTES) + wide // 2 * (options.wire != "f32"),
    }


def check_memory(objects: UserObjects, options: TrainingOptions, shared: Collection[str]) -> None:
    parts = needs(objects, options, shared)
    need, swap = sum(parts.values()), spare_swap_bytes()
    processes = int(text) if (text := variable("LOCAL_WORLD_SIZE")).isdecimal() else 1
    ranks = max(processes // objects.members, 1)
    # The host's other ranks may have taken theirs already, so those count against all that it has.
    if need > (free := available_bytes() + swap):
        lack = f"only {_gib(free)} is free"
    elif need * ranks > (total := total_bytes() + swap):
        lack = f"this host has {_gib(total)} for {ranks} such ranks"
    else:
        if need * ranks > free:
            why = f"{ranks} ranks need {_gib(need)} more each, and {_gib(free)} is free"
            get_logger("training").warning("this host may run out of memory", why=why)
        return
    listed = ", ".join(f"{_gib(nbytes)} for {what}" for what, nbytes in parts.items() if nbytes)
    raise ConfigError(
        f"This model needs {_gib(need)} more of the host's memory to train, but {lack}. That is "
        f'{listed}. Start fewer ranks here, freeze some weights, or pass outer="average".'
    )


def _yet_to_come(optimizer: torch.optim.Optimizer) -> int:
    """Only what torch's own optimizers are sure to make, and none of it on a device."""
    nbytes = 0
    for group in optimizer.param_groups:
        is_known = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
        states = is_known * (2 if is_adaptive(group) else bool(group.get("momentum")))
        for weight in group["params"]:
            if weight.is_cpu and weight.requires_grad:
                copies = (weight.grad is None) + states * (weight not in optimizer.state)
                nbytes += copies * local_part(weight).nbytes
    return nbytes


def _gib(nbytes: int) -> str:
    return f"{figure(nbytes / GIB)} GiB"
