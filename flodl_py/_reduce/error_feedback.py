"""Error feedback: what a lossy wire rounds away is added to the next round with the same key.

Each process that rounds keeps its own errors, one for each element, in the units of the mean. So
neither a change of weights nor a change of owners loses any.
"""

from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from flodl_py._base.limits import MAX_FEEDBACK_BYTES, MAX_FEEDBACK_KEYS
from flodl_py._reduce.dtypes import F32, Array
from flodl_py._reduce.layout import Chunk


class Residual:
    """One attempt's errors. They replace the earlier ones only if it is committed."""

    def __init__(self, key: Hashable, earlier: Array | None, chunks: Sequence[Chunk]) -> None:
        self.key = key
        self._starts = list(accumulate((chunk.elements for chunk in chunks), initial=0))
        self.errors = np.zeros(self._starts[-1], F32)
        self._earlier = earlier
        self._renewed: set[int] = set()

    def owed(self, index: int) -> Array | None:
        source = self.errors if index in self._renewed else self._earlier
        return None if source is None else source[self._starts[index] : self._starts[index + 1]]

    def renew(self, index: int) -> Array:
        """Where to write the chunk's new errors."""
        self._renewed.add(index)
        return self.errors[self._starts[index] : self._starts[index + 1]]

    def keep(self, index: int) -> None:
        """For a chunk of which this process sends nothing."""
        if (owed := self.owed(index)) is not None:
            self.renew(index)[:] = owed


class Feedback:
    """The committed errors of each key. Past the limits, the least recently used are dropped."""

    def __init__(self) -> None:
        self.errors: dict[Hashable, Array] = {}

    def residual(self, key: Hashable, chunks: Sequence[Chunk]) -> Residual:
        return Residual(key, self.errors.get(key), chunks)

    def has_room(self, key: Hashable, count: int, limit_bytes: int) -> bool:
        """For the errors of `count` values. A key that is there keeps its place."""
        held = sum(errors.nbytes for errors in self.errors.values())
        return key in self.errors or held + count * F32.itemsize <= limit_bytes

    def drop(self, is_stale: Callable[[Any], bool]) -> None:
        for key in list(filter(is_stale, self.errors)):
            del self.errors[key]

    def commit(self, residual: Residual) -> None:
        self.errors.pop(residual.key, None)
        spare = MAX_FEEDBACK_BYTES - sum(errors.nbytes for errors in self.errors.values())
        while spare < 0 or len(self.errors) >= MAX_FEEDBACK_KEYS:
            spare += self.errors.pop(next(iter(self.errors))).nbytes
        self.errors[residual.key] = residual.errors
