"""Any sampler, for an epoch of another length than its own."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any


class ResizedSampler:
    """It stops short of a pass's end, or goes on into further passes."""

    def __init__(self, sampler: Any, size: int) -> None:
        self._sampler = sampler
        self._size = size

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Any]:
        passes = -(-self._size // len(self._sampler))
        items = self._sampler if passes == 1 else chain.from_iterable(self._passes(passes))
        return islice(items, self._size)

    def _passes(self, count: int) -> Iterator[Any]:
        for index in range(count):
            if hasattr(self._sampler, "set_epoch"):
                self._sampler.set_epoch(index)
            yield self._sampler
