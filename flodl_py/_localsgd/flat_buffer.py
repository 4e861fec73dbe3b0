"""Tensors of one dtype and role as one vector, so that many small ones cost what their bytes do."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Literal, TypeAlias

import numpy as np
import xxhash

from flodl_py._localsgd.model_tensor import Fragment, ModelTensor, Piece, Vector
from flodl_py._reduce.dtypes import U8, Array
from flodl_py._reduce.wires import GROUP

# Windows send all but the "watched", which a script could change: they are compared instead.
Role: TypeAlias = Literal["trained", "written", "statistics", "buffers", "watched"]

FRAGMENT_VALUES = 1 << 22  # in a round. Fewer would spend a distant link on round trips.
_HASHED_VALUES = 1 << 18
_FREE_PADDING = 1 << 16  # values; past this and a quarter of the model, tensors share groups


def fragment_count(values: int, least: int = 1) -> int:
    """A power of two, as `least` is, so that a large model's cuts stay where they are."""
    return max(least, 1 << (max(values - 1, 0) // FRAGMENT_VALUES).bit_length())


def same_bits(one: Array, other: Array) -> Array:
    """For each value of two flat arrays."""
    size = min(one.itemsize, 8)
    equal: Array = one.view(f"u{size}") == other.view(f"u{size}")
    return equal if size == one.itemsize else equal[::2] & equal[1::2]


class FlatBuffer:
    anchor: Vector

    def __init__(self, role: Role, items: list[ModelTensor], *, pads: bool) -> None:
        """A lossy wire scales each group as one, so it `pads` each tensor to whole groups."""
        self.role, self.items = role, items
        self.dtype, self.wide = items[0].dtype, items[0].wide
        self.momentum: Vector | None = None
        self.has_infinities = False  # on purpose, since the anchor has them
        sizes = [item.size for item in items]
        padded = [size + -size % GROUP for size in sizes]
        self._pads = pads and sum(padded) - sum(sizes) <= max(sum(sizes) // 4, _FREE_PADDING)
        *self.starts, self.size = accumulate(padded if self._pads else sizes, initial=0)
        self._cuts: dict[int, list[Fragment]] = {}
        self._hashes = np.zeros(-(-self.size // _HASHED_VALUES), np.uint64)

    @property
    def digest(self) -> int:
        return xxhash.xxh3_64_intdigest(self._hashes.data)

    def rehash(self, span: slice) -> None:
        for block in range(span.start // _HASHED_VALUES, -(-span.stop // _HASHED_VALUES)):
            values = self.anchor[
                block * _HASHED_VALUES : min((block + 1) * _HASHED_VALUES, self.size)
            ]
            self._hashes[block] = xxhash.xxh3_64_intdigest(values.view(U8).data)

    def fragments(self, count: int | None = None) -> list[Fragment]:
        """Of about one size, and some may be empty. By default, as few as a round can take."""
        count = count or fragment_count(self.size)
        if count not in self._cuts:
            cuts = [self._cut_near(self.size * index // count) for index in range(count)]
            self._cuts[count] = [
                Fragment(self.wide, slice(*span), list(self._pieces(*span)))
                for span in pairwise([*cuts, self.size])
            ]
        return self._cuts[count]

    def given(self, anchor: Array) -> Array:
        """These anchors as the model holds them, which its dtype may have rounded."""
        return anchor if self.dtype == self.wide else anchor.astype(self.dtype).astype(self.wide)

    def items_at(self, offsets: Array) -> list[ModelTensor]:
        indices = np.unique(np.searchsorted(self.starts, offsets, "right")) - 1
        return [self.items[index] for index in indices]

    def _cut_near(self, offset: int) -> int:
        """Between two rows, which can be sliced whatever a tensor's strides or shards."""
        index = bisect_right(self.starts, offset) - 1
        item, start = self.items[index], self.starts[index]
        unit = math.lcm(math.prod(item.shape[1:]) or 1, GROUP if self._pads else 1)
        return start + min(offset - start, max(item.size - 1, 0)) // unit * unit

    def _pieces(self, first: int, stop: int) -> Iterator[Piece]:
        for index in range(bisect_right(self.starts, first) - 1, bisect_left(self.starts, stop)):
            item, start = self.items[index], self.starts[index]
            low, high = max(first - start, 0), min(stop - start, item.size)
            if high - low == item.size > 0:
                yield Piece(item, None, start - first)
            elif high > low:
                row = item.size // item.shape[0]
                yield Piece(item, slice(low // row, high // row), start + low - first)


@dataclass(frozen=True, slots=True)
class Place:
    """Of one tensor's anchor."""

    flat: FlatBuffer
    item: ModelTensor
    start: int

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.item.size)
