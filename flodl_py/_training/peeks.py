"""Batches that a script only looked at, which it is given again when it opens the loader anew."""

from typing import Any

from flodl_py._localsgd.counter import StepCounter
from flodl_py._training.inner_optimizer import InnerOptimizer

_MOST_BATCHES = 16


class Peeks:
    def __init__(self, inner: InnerOptimizer, counter: StepCounter) -> None:
        self._inner = inner
        self._counter = counter
        self._batches: list[Any] = []
        self._untrained: object = None  # as the loader opened, until the script trains

    def begin(self) -> None:
        self._batches, self._untrained = self.again(), self._progress()

    def keep(self, batch: Any) -> Any:
        if self._is_untrained() and len(self._batches) < _MOST_BATCHES:
            self._batches.append(batch)
        elif self._untrained:
            self.forget()
        return batch

    def again(self) -> list[Any]:
        return self._batches if self._is_untrained() else []

    def forget(self) -> None:
        self._batches, self._untrained = [], None

    def _is_untrained(self) -> bool:
        return self._untrained is not None and self._untrained == self._progress()

    def _progress(self) -> object:
        return self._counter.all_steps, self._inner.gradient_versions()
