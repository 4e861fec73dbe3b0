"""Takes some weights' gradients to host memory for a round, and their mean back."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch

from flodl_py._reduce.dtypes import Array
from flodl_py._reduce.wires import GROUP
from flodl_py.worker._staging import Staging, as_array, copy_all


class GradientBuffer:
    """Flat, so that a round's cost does not grow with the number of tensors."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._weights = weights
        dtypes = [torch.promote_types(weight.dtype, torch.float32) for weight in weights]
        starts, sizes = [], Counter[torch.dtype]()
        for weight, dtype in zip(weights, dtypes, strict=True):
            starts.append(sizes[dtype])
            # A lossy wire scales each group as one, so no two tensors may share a group.
            sizes[dtype] += -(-weight.numel() // GROUP) * GROUP
        # Kept, since its buffers count as pinned only for as long as it lives.
        self._staging = Staging() if any(weight.is_cuda for weight in weights) else None
        self._flats = {dtype: _zeros(size, dtype, self._staging) for dtype, size in sizes.items()}
        self._places = [
            self._flats[dtype][start : start + weight.numel()].view(weight.shape)
            for weight, dtype, start in zip(weights, dtypes, starts, strict=True)
        ]
        # Which have a gradient, and which a sparse one. No wire narrows this dtype.
        self._flags = np.zeros((2, len(weights)), np.float64)
        self._uploads: list[torch.cuda.Event] = []

    def arrays(self) -> list[Array]:
        """For a round to read and write."""
        while self._uploads:
            self._uploads.pop().synchronize()
        return [*map(as_array, self._flats.values()), self._flags.reshape(-1)]

    @torch.no_grad()
    def read(self, loss_scale: float) -> None:
        gradients = [weight.grad for weight in self._weights]
        self._flags[0] = [each is not None for each in gradients]
        self._flags[1] = [each is not None and each.is_sparse for each in gradients]
        copies = []
        for place, gradient in zip(self._places, gradients, strict=True):
            if gradient is None:
                place.zero_()
            else:
                copies.append((place, gradient.to_dense() if gradient.is_sparse else gradient))
        for event in copy_all(copies):
            event.synchronize()
        self._multiply(1 / loss_scale)

    def length(self) -> float:
        """Of what was read."""
        return math.hypot(*(float(flat.norm()) for flat in self._flats.values()))

    @torch.no_grad()
    def write(self, loss_scale: float) -> None:
        """A gradient that no rank had stays None, so that the optimizer leaves its weight be."""
        self._multiply(loss_scale)
        copies = []
        rows = zip(self._weights, self._places, *self._flags.tolist(), strict=True)
        for weight, place, is_used, is_sparse in rows:
            if not is_used:
                weight.grad = None
            elif is_sparse:
                weight.grad = place.to(weight).to_sparse(1)
            else:
                if weight.grad is None:
                    weight.grad = torch.empty_like(weight)
                copies.append((weight.grad, place))
        self._uploads = copy_all(copies)

    def spoil(self) -> None:
        """For `write` to give what one process would have after a NaN in any part of its batch."""
        for place in self._places:
            place.fill_(torch.nan)
        self._flags[0] = [weight.requires_grad for weight in self._weights]

    def _multiply(self, factor: float) -> None:
        if factor != 1:
            for flat in self._flats.values():
                flat.mul_(factor)


def _zeros(size: int, dtype: torch.dtype, staging: Staging | None) -> torch.Tensor:
    if staging is None:
        return torch.zeros(size, dtype=dtype, device="cpu")
    return staging.slot(dtype, size * dtype.itemsize).view(dtype).zero_()
