"""A batch, and how many samples it holds."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch


class Batch(NamedTuple):
    value: Any
    samples: int


def rows(batch: object) -> int:
    """The length of the first tensor in a batch, or 0 if it has none."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        return len(batch) if batch.ndim else 0
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    return next(filter(None, map(rows, batch)), 0) if isinstance(batch, list | tuple) else 0


def samples_in(batch: object, batch_size: int | None) -> int:
    return min(rows(batch) or batch_size, batch_size) if batch_size else 1
