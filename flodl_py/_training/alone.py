"""A script with no run to join. It trains as it would without `join`."""

import contextlib
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any

from flodl_py.errors import ConfigError


class Alone:
    rank = 0
    is_leader = True

    def __init__(self, loader: Iterable[Any] | None) -> None:
        self._loader = loader
        self._batches = self._endless()
        self._is_stopped = False

    def epochs(self, count: int) -> Iterator[int]:
        return takewhile(lambda _: not self._is_stopped, range(count))

    steps = epochs

    def batches(self) -> Iterator[Any]:
        assert self._loader is not None
        for batch in () if self._is_stopped else self._loader:
            yield batch
            if self._is_stopped:
                return

    def next_batch(self) -> Any:
        return next(self._batches)

    def share(self, batch_size: int) -> int:
        return batch_size

    def stop(self) -> None:
        self._is_stopped = True

    def busy(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _endless(self) -> Iterator[Any]:
        assert self._loader is not None
        while True:
            batch = unset = object()
            for batch in self._loader:
                yield batch
            if batch is unset:
                raise ConfigError("The loader gives no batch. Check its dataset, and drop_last.")
