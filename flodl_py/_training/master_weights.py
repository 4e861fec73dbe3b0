"""Keeps an optimizer's own copy of the weights, such as an f32 one, in step with the model."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Mapping
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer

from flodl_py.worker._shards import local_part
from flodl_py.worker._values import is_copy_of, update_copy


def may_hold_copies(optimizer: Optimizer) -> bool:
    return not type(optimizer).__module__.startswith("torch.optim.")


class MasterWeights:
    def __init__(self) -> None:
        self._keys: WeakKeyDictionary[Optimizer, set[Hashable]] = WeakKeyDictionary()  # in a state

    @contextlib.contextmanager
    def following(self, optimizers: Iterable[Optimizer]) -> Iterator[None]:
        """Around a write to the model, which the optimizer's next step would otherwise undo."""
        copies = [pair for optimizer in optimizers for pair in self._copies(optimizer)]
        yield
        for copy, weight in copies:
            update_copy(copy, weight)

    def keys_in(self, optimizer: Optimizer) -> list[str]:
        self._copies(optimizer)
        return sorted(key for key in self._keys.get(optimizer, ()) if isinstance(key, str))

    def take_up(self, optimizer: Optimizer, keys: Iterable[str]) -> None:
        """Another rank's copies, which hold work of its own that this model lacks."""
        self._keys.setdefault(optimizer, set()).update(keys)
        for copy, weight in self._copies(optimizer):
            update_copy(copy, weight)

    def _copies(self, optimizer: Optimizer) -> list[tuple[torch.Tensor, torch.Tensor]]:
        if not may_hold_copies(optimizer):
            return []
        known = self._keys.setdefault(optimizer, set())
        entries = [
            (key, local_part(value), local_part(weight), weight.requires_grad)
            for weight, state in optimizer.state.items()
            if isinstance(weight, torch.Tensor) and isinstance(state, Mapping)
            for key, value in state.items()
            if isinstance(value, torch.Tensor) and value.shape == weight.shape
        ]
        # By the largest trained weight, since a small or idle one may match by chance.
        moving = [entry[:3] for entry in entries if entry[3]]
        largest = {entry[0]: entry for entry in sorted(moving, key=lambda entry: entry[1].numel())}
        known.update(
            key for key, *pair in largest.values() if key not in known and is_copy_of(*pair)
        )
        return [(value, weight) for key, value, weight, _ in entries if key in known]
