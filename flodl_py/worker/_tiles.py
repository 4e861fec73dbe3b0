"""Kernels work in tiles, so that their scratch memory does not grow with the input."""

from collections.abc import Iterator

import torch

# On the CPU a tile should stay in cache. On a GPU it should be worth a launch.
CPU_TILE_BYTES = 8 << 20
CUDA_TILE_BYTES = 128 << 20


def rows_per_tile(row_bytes: int, device: torch.device) -> int:
    """How many rows fit in a tile if each takes `row_bytes` of scratch. At least one."""
    budget = CPU_TILE_BYTES if device.type == "cpu" else CUDA_TILE_BYTES
    return max(1, budget // max(1, row_bytes))


def spans(length: int, step: int) -> Iterator[slice]:
    """Consecutive slices of at most `step` that cover `length`."""
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def row_tiles(rows: int, row_bytes: int, device: torch.device) -> Iterator[slice]:
    return spans(rows, rows_per_tile(row_bytes, device))


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)
