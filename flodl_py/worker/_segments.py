"""Tensors to and from one flat tensor on their device, in a few calls however many they are."""

import operator
from collections import deque
from collections.abc import Sequence
from itertools import repeat

import torch

from flodl_py._reduce.dtypes import Array
from flodl_py.worker._staging import as_array

_MANY = 64  # tensors, past which numpy's cheaper calls gain more than torch's threads


class Segments:
    def __init__(
        self,
        flat: torch.Tensor,
        tensors: Sequence[torch.Tensor],
        starts: Sequence[int],
        stay_resizable: bool,
    ) -> None:
        """Each tensor has its place in `flat` from its start on. They may have any strides."""
        self.flat = flat
        self._tensors = list(tensors)
        self._places = [
            flat[start : start + tensor.numel()].view(tensor.shape)
            for tensor, start in zip(tensors, starts, strict=True)
        ]
        self._has_gaps = sum(tensor.numel() for tensor in tensors) < len(flat)
        once = list(map(_without_repeats, tensors, self._places))
        self._targets, self._sources = [x for x, _ in once], [place for _, place in once]
        self._arrays = None
        is_many = len(tensors) > _MANY and not stay_resizable  # which a numpy view ends for good
        if is_many and flat.is_cpu and all(_is_like(tensor, flat) for tensor in tensors):
            self._arrays = list(map(as_array, tensors)), list(map(as_array, self._places))

    @torch.inference_mode()
    def gather(self) -> torch.Tensor:
        if self._has_gaps:
            self.flat.zero_()
        if self._arrays:
            _copy_each(self._arrays[1], self._arrays[0])
        elif self._tensors:
            torch._foreach_copy_(self._places, self._tensors)
        return self.flat

    @torch.inference_mode()
    def scatter(self) -> None:
        if self._arrays:
            _copy_each(*self._arrays)
            torch.autograd.graph.increment_version(self._tensors)  # it cannot see numpy's writes
        elif self._tensors:
            torch._foreach_copy_(self._targets, self._sources)


def _copy_each(targets: Sequence[Array], sources: Sequence[Array]) -> None:
    """With no Python step for each, and without the dispatch that np.copyto has."""
    deque(map(operator.setitem, targets, repeat(...), sources), 0)  # type: ignore[arg-type]


def _is_like(tensor: torch.Tensor, flat: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and not (tensor.is_conj() or tensor.is_neg())
    return is_plain and tensor.is_cpu and tensor.dtype == flat.dtype and 0 not in tensor.stride()


def _without_repeats(
    tensor: torch.Tensor, place: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """An expanded tensor has one value along each axis of stride 0."""
    if 0 not in tensor.stride():
        return tensor, place
    once = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
    return tensor[once], place[once]
