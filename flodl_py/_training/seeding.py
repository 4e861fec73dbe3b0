"""Makes a sampler or a stream draw alike on every rank, and leaves the script's own draws alone."""

import contextlib
import os
import pickle
import random
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import msgspec
import numpy as np
import torch
import xxhash
from torch.utils.data import Dataset

_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.BitGenerator)
_LOCK = threading.RLock()  # ranks that are threads share the global generators
os.register_at_fork(after_in_child=_LOCK._at_fork_reinit)  # type: ignore[attr-defined]


class Survey(pickle.Pickler):
    """What an object holds, at any depth, less its datasets and models. No pickle is kept."""

    def __init__(self, root: object, dataset: object = None) -> None:
        state = xxhash.xxh3_64()
        super().__init__(SimpleNamespace(write=state.update))
        self.generators: list[Any] = []
        self.objects: list[Any] = []  # those with attributes, outermost first
        self.has_iterator = False  # whose place cannot be seen
        self._root, self._dataset = root, dataset
        self.dump(root)
        self.digest = state.intdigest()

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        inside: object = None
        is_apart = isinstance(value, Dataset | torch.nn.Module | type | ModuleType | FunctionType)
        if isinstance(value, np.random.Generator):
            inside = value.bit_generator
        elif isinstance(value, _GENERATORS):
            if not isinstance(value, random.SystemRandom):
                self.generators.append(value)
        elif isinstance(value, torch.Tensor):
            is_cheap = value.is_cpu and value.dtype in (torch.int64, torch.int32, torch.bool)
            inside = value.numpy() if is_cheap and value.layout is torch.strided else None
        elif isinstance(value, np.ndarray | np.generic):
            is_cheap = value.dtype.kind in "iub" and not isinstance(value, np.memmap)
            inside = xxhash.xxh3_64_intdigest(np.ascontiguousarray(value).data) if is_cheap else 0
        elif isinstance(value, dict | list | tuple | deque):
            inside = list(value.values() if isinstance(value, dict) else value)
        elif hasattr(value, "__dict__") and (value is self._root or not is_apart):
            self.objects.append(value)
            inside = [each for each in vars(value).values() if each is not self._dataset]
        else:
            self.has_iterator |= isinstance(value, Iterator)
        return tuple, (), [inside]


def mixed(*numbers: int) -> int:
    """One seed of 32 bits."""
    return xxhash.xxh32_intdigest(msgspec.msgpack.encode(numbers))


@contextlib.contextmanager
def seeded(generators: Iterable[Any], *numbers: int) -> Iterator[None]:
    """Inside, these and the global generators are seeded by `numbers`. Then they are put back."""
    with _LOCK, contextlib.ExitStack() as stack:
        for index, each in enumerate((torch.default_generator, random, np.random, *generators)):
            stack.callback(_reseed(each, mixed(*numbers, index)))
        yield


def _reseed(generator: Any, seed: int) -> Callable[[], object]:
    """Returns what undoes it."""
    if isinstance(generator, np.random.BitGenerator):
        bits, generator.state = generator.state, type(generator)(seed).state
        return lambda: setattr(generator, "state", bits)
    if generator is random or isinstance(generator, random.Random):
        get, put = generator.getstate, generator.setstate
    else:
        get, put = generator.get_state, generator.set_state
    before = get()
    (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(seed)
    return lambda: put(before)
