"""Error feedback: what a lossy wire rounds away is added to the next round with the same key.

Each process that rounds keeps its own errors, one for each element, in the units of the mean. So
neither a change of weights nor a change of owners loses any. They are kept as bf16, which has the
range of f32 in half the memory.
"""

from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from flodl_py._base.limits import MAX_FEEDBACK_BYTES, MAX_FEEDBACK_KEYS
from flodl_py._reduce.codecs import convert
from flodl_py._reduce.dtypes import BF16, F32, Array
from flodl_py._reduce.fold import is_rounded
from flodl_py._reduce.layout import Chunk

_GOLDEN = 40503  # 2**16 over the golden ratio: its multiples cover 16 bits evenly from the start


class Residual:
    """One attempt's errors. They replace the earlier ones only if it is committed."""

    def __init__(
        self, key: Hashable, earlier: Array | None, chunks: Sequence[Chunk], age: int
    ) -> None:
        """`age` counts the rounds that were committed under this key."""
        self.key = key
        self.age = age
        sizes = (chunk.elements if is_rounded(chunk.dtype) else 0 for chunk in chunks)
        self._starts = list(accumulate(sizes, initial=0))
        self.errors = np.zeros(self._starts[-1], BF16)
        self._earlier = earlier if earlier is None or len(earlier) == len(self.errors) else None
        self._renewed: set[int] = set()

    def owed(self, index: int) -> Array | None:
        """A new f32 array."""
        source = self.errors if index in self._renewed else self._earlier
        return None if source is None else convert(source[self._span(index)], F32)

    def renew(self, index: int, errors: Array) -> None:
        """Takes the chunk's f32 errors, which must be far from overflowing, and spoils them.

        Rounding to nearest would drop a steady trickle for ever once its sum is 512 times as
        large. So the point at which they round up moves from round to round, with no bias.
        """
        bits = errors.view(np.uint32)
        bits += (self.age * _GOLDEN + 0x8000) & 0xFFFF
        bits >>= 16
        self.errors.view(np.uint16)[self._span(index)] = bits
        self._renewed.add(index)

    def keep(self, index: int) -> None:
        """For a chunk of which this process sends nothing."""
        if (owed := self.owed(index)) is not None:
            self.renew(index, owed)

    def _span(self, index: int) -> slice:
        return slice(self._starts[index], self._starts[index + 1])


class Feedback:
    """The committed errors of each key. Past the limits, the least recently used are dropped."""

    def __init__(self) -> None:
        self.errors: dict[Hashable, Array] = {}
        self._ages: dict[Hashable, int] = {}

    def residual(self, key: Hashable, chunks: Sequence[Chunk]) -> Residual:
        return Residual(key, self.errors.get(key), chunks, self._ages.get(key, 0))

    def has_room(self, key: Hashable, count: int, limit_bytes: int) -> bool:
        """For the errors of `count` values. A key that is there keeps its place."""
        held = sum(errors.nbytes for errors in self.errors.values())
        return key in self.errors or held + count * BF16.itemsize <= limit_bytes

    def drop(self, is_stale: Callable[[Any], bool]) -> None:
        for key in list(filter(is_stale, self.errors)):
            del self.errors[key], self._ages[key]

    def commit(self, residual: Residual) -> None:
        self.errors.pop(residual.key, None)
        spare = MAX_FEEDBACK_BYTES - sum(errors.nbytes for errors in self.errors.values())
        while spare < 0 or len(self.errors) >= MAX_FEEDBACK_KEYS:
            oldest = next(iter(self.errors))
            spare += self.errors.pop(oldest).nbytes
            del self._ages[oldest]
        self.errors[residual.key] = residual.errors
        self._ages[residual.key] = residual.age + 1
