"""The model's gradients, as the arrays of a round."""

from functools import cached_property

import torch

from flodl_py._localsgd.flat_buffer import FRAGMENT_VALUES
from flodl_py._localsgd.gradient_sync import Bucket
from flodl_py._reduce.dtypes import Array
from flodl_py._training.instances import instances_of
from flodl_py._training.tensor_index import TensorIndex
from flodl_py.worker._gradients import GradientBuffer


class Gradients:
    def __init__(self, tensors: TensorIndex) -> None:
        self._tensors = tensors
        self._buffers: dict[Bucket, GradientBuffer] = {}
        self._generation = tensors.generation

    def read(self, names: Bucket, *, fetch: bool) -> list[Array]:
        if names not in self._buffers:
            self._buffers[names] = GradientBuffer(self._tensors.named(names))
        arrays = self._buffers[names].arrays()
        if fetch:
            self._buffers[names].read(self._loss_scale())
        return arrays

    def length(self, names: Bucket) -> float:
        return self._buffers[names].length()

    def write(self, buckets: tuple[Bucket, ...], *, is_spoiled: bool) -> None:
        self.keep_only(buckets)
        for buffer in self._buffers.values():
            if is_spoiled:
                buffer.spoil()
            buffer.write(self._loss_scale())

    def keep_only(self, buckets: tuple[Bucket, ...]) -> None:
        self._buffers = {names: each for names, each in self._buffers.items() if names in buckets}

    def make_room(self) -> None:
        """For a window's change, where the model is large."""
        if sum(x.size for each in self._buffers.values() for x in each.arrays()) > FRAGMENT_VALUES:
            self._buffers = {}

    def follow_the_model(self) -> None:
        """Call while no round of gradients is under way."""
        if self._generation != self._tensors.generation:
            self._generation, self._buffers = self._tensors.generation, {}

    def _loss_scale(self) -> float:
        """Gradients cross without it, since a newcomer's scaler has not come to the others' yet."""
        return float(self._scalers[0].get_scale()) if len(self._scalers) == 1 else 1.0

    @cached_property
    def _scalers(self) -> list[torch.amp.GradScaler]:
        """Nothing leads from a model or an optimizer to the scaler that a script uses on them."""
        found = instances_of(torch.amp.GradScaler)
        return [scaler for scaler in found if scaler.is_enabled() and scaler._scale is not None]
