"""The part of a DTensor that this process holds. Nothing here is a collective.

A plain tensor counts as one that every process holds whole.
"""

import math
from typing import Any

import torch

from flodl_py.worker._staging import as_array
from flodl_py.worker._values import overwrite


def is_sharded(tensor: object) -> bool:
    return isinstance(tensor, torch.Tensor) and hasattr(tensor, "device_mesh")  # slow to import


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Its own memory. A write to it does not move the DTensor's version counter."""
    held: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return held


def is_first_copy(tensor: Any) -> bool:
    """Of a DTensor's shard, which a mesh with a dimension of replicas holds several times."""
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
    return not any(index for placement, index in places if placement.is_replicate())


def is_cut_in_blocks(tensor: Any) -> bool:
    """Whether each shard of a DTensor is a block of its values: not strided, nor a partial sum."""
    return all(type(each).__name__ in ("Shard", "Replicate") for each in tensor.placements)


@torch.no_grad()
def zeros_beside(
    weight: torch.Tensor | None, shape: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    """For an optimizer's state. It is sharded as the weight is, if it has the weight's shape."""
    if weight is not None and shape and weight.shape == shape:
        return torch.zeros_like(weight, dtype=dtype)
    if weight is None or math.prod(shape) == 1:  # such as a count of steps
        return torch.zeros(shape, dtype=dtype, device="cpu")
    return weight.new_zeros(shape, dtype=dtype)


# In these three, each block is in host memory, and is rows of the whole tensor from the `first` on.


def read(tensor: torch.Tensor, first: int, block: torch.Tensor) -> None:
    local, place = _overlap(tensor, first, block)
    place.copy_(local)


def write(tensor: torch.Tensor, first: int, block: torch.Tensor) -> None:
    local, place = _overlap(tensor, first, block)
    overwrite(local, as_array(place))


def rebase(tensor: torch.Tensor, first: int, old: torch.Tensor, new: torch.Tensor) -> None:
    """Put its change since `old` on top of `new`."""
    local, old = _overlap(tensor, first, old)
    values = local.to(old.dtype) - old.to(local.device)
    local.copy_(values.add_(_overlap(tensor, first, new)[1].to(local.device)))


def _overlap(
    tensor: torch.Tensor, first: int, rows: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The values that the local part and a block both have, in each of them."""
    local = local_part(tensor).detach()
    if not tensor.dim():
        return local, rows
    top, *others = _offsets(tensor)
    low = max(first, top)
    high = max(min(first + len(rows), top + len(local)), low)
    columns = (slice(start, start + n) for start, n in zip(others, local.shape[1:], strict=True))
    return local[low - top : high - top], rows[low - first : high - first, *columns]


def _offsets(tensor: Any) -> list[int]:
    """Shards are cut as by `torch.chunk`, so the last may be short or empty."""
    offsets, sizes = [0] * tensor.dim(), list(tensor.shape)
    for axis, placement in enumerate(tensor.placements if is_sharded(tensor) else ()):
        if placement.is_shard():
            mesh, dim = tensor.device_mesh, placement.dim
            each = -(-sizes[dim] // mesh.size(axis))
            skipped = min(each * mesh.get_coordinate()[axis], sizes[dim])
            offsets[dim] += skipped
            sizes[dim] = min(each, sizes[dim] - skipped)
    return offsets
