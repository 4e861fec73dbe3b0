"""Conversions between the type that is summed and the type that is sent."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from flodl_py._reduce.dtypes import BF16, F32, U8, Array, Bytes, DType


class SumOverflowError(ArithmeticError):
    """The sum of an average is not finite. If the ranks were screened, it overflowed."""


class Codec(Protocol):
    def nbytes(self, count: int) -> int: ...

    def encode(self, values: Array) -> Bytes:
        """Never a view of `values`. May raise SumOverflowError."""

    def decode(self, payload: Bytes, count: int) -> Array:
        """May be a view of `payload`, and of a narrower type than was encoded."""


@dataclass(frozen=True)
class Plain:
    dtype: DType

    def nbytes(self, count: int) -> int:
        return count * self.dtype.itemsize

    def encode(self, values: Array) -> Bytes:
        return values.astype(self.dtype).view(U8)

    def decode(self, payload: Bytes, count: int) -> Array:
        return payload.view(self.dtype)


def convert_into(values: Array, out: Array) -> None:
    """Narrowing rounds to nearest even, and NaN stays NaN."""
    if values.dtype == BF16 and out.dtype == F32:
        # bf16 is the top half of f32, and a shift is twice as fast as the cast.
        np.left_shift(values.view(np.uint16), 16, out=out.view(np.uint32), dtype=np.uint32)
    else:
        np.copyto(out, values, casting="unsafe")


def convert(values: Array, dtype: DType) -> Array:
    """`values` itself if it already has the dtype."""
    if values.dtype == dtype:
        return values
    out = np.empty(len(values), dtype)
    convert_into(values, out)
    return out
