"""The part of a DTensor that this process holds. Nothing here is a collective.

A plain tensor counts as one that every process holds whole.
"""

from typing import Any

import torch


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


def overlap(
    tensor: torch.Tensor, rows: torch.Tensor, first: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The same values in the local part, and in `rows` of the whole tensor from the `first` on."""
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
