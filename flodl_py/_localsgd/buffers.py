"""Tells a buffer that can be blended from one that the script has replaced.

A running mean is averaged, and a count or a flag takes the maximum. A blend of two masks or two
queues is neither, so such a buffer takes one rank's value, and so do the others of its module.
"""

from collections.abc import Collection, Mapping

import numpy as np

from flodl_py._localsgd.model_tensor import ModelTensor
from flodl_py._reduce.dtypes import Array


def is_running_statistic(name: str) -> bool:
    return name.rpartition(".")[2] in ("running_mean", "running_var", "num_batches_tracked")


def is_replaced(item: ModelTensor, old: Array, new: Array) -> bool:
    """The values are flat, and as wide as an anchor."""
    if is_running_statistic(item.name):
        return False
    if not item.is_averaged:
        return bool((new < old).any())
    if (is_kept := (new == old) | ((new != new) & (old != old))).all():
        return False
    if not np.isfinite(old).all():
        return True
    if np.isnan(new).any():  # which the round will reject
        return False
    is_discrete = (new == new.round()).all()
    is_in_part = is_kept.any()
    is_redrawn = old.any() and np.linalg.norm(new - old) > max(map(np.linalg.norm, (old, new)))
    return bool(np.isinf(new).any() or is_discrete or is_in_part or is_redrawn)


def queues(items: Mapping[str, ModelTensor], changed: Collection[str]) -> list[str]:
    """The pointers that have moved along with a float matrix of their module."""
    moved = [items[name] for name in changed if not is_running_statistic(name)]
    floats = {
        item.name.rpartition(".")[0] for item in moved if item.is_averaged and len(item.shape) > 1
    }
    pointers = (item.name for item in moved if not item.is_averaged)
    return [name for name in pointers if name.rpartition(".")[0] in floats]


def with_their_modules(replaced: Collection[str], buffers: Collection[str]) -> list[str]:
    modules = {name.rpartition(".")[0] for name in replaced}
    return [name for name in buffers if name.rpartition(".")[0] in modules]


def to_bits(chosen: Collection[str], buffers: Collection[str]) -> bytes:
    return np.packbits([name in chosen for name in buffers]).tobytes() if chosen else b""


def sources(bits_by_rank: Mapping[int, bytes], buffers: Collection[str]) -> dict[str, int]:
    """For each buffer that was replaced, the first of these ranks to have done so."""
    found: dict[str, int] = {}
    for rank, bits in bits_by_rank.items():
        for name, flag in zip(buffers, np.unpackbits(np.frombuffer(bits, np.uint8)), strict=False):
            if flag:
                found.setdefault(name, rank)
    return {name: found[name] for name in buffers if name in found}
