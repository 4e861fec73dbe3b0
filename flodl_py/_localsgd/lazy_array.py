"""An array that is read a piece at a time, so that no copy of a model's state is ever whole."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from flodl_py._base.limits import MIB
from flodl_py._reduce.dtypes import U8, Array, Bytes, DType

PIECE_BYTES = MIB  # which stays in the cache from one pass over it to the next


@dataclass(frozen=True, slots=True)
class LazyArray:
    dtype: DType
    shape: tuple[int, ...]
    pieces: Callable[[], Iterable[Array]]  # in C order; each is good until the next is asked for

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Values: TypeAlias = Array | LazyArray


def flat_pieces(values: Values) -> Iterator[Array]:
    pieces = values.pieces() if isinstance(values, LazyArray) else (values,)
    return (np.ascontiguousarray(piece).reshape(-1) for piece in pieces)


def byte_pieces(values: Values) -> Iterator[Bytes]:
    return (piece.view(U8) for piece in flat_pieces(values))


def converted(values: Values, dtype: DType, shape: tuple[int, ...]) -> Values:
    if (values.dtype, values.shape) == (dtype, shape):
        return values
    return LazyArray(dtype, shape, lambda: (piece.astype(dtype) for piece in flat_pieces(values)))


def whole(values: Values) -> Array:
    """An array is returned as it is, and a lazy one is read into new memory."""
    if not isinstance(values, LazyArray):
        return values
    flat, start = np.empty(math.prod(values.shape), values.dtype), 0
    for piece in flat_pieces(values):
        flat[start : (start := start + len(piece))] = piece
    return flat.reshape(values.shape)
