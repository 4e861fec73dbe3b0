"""The arithmetic of one attempt: a host folds its ranks, and an owner folds the hosts.

Both fold in the plan's order, in f32 or wider, and only the owner divides.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from msgspec import Struct

from flodl_py._reduce.codecs import Codec, SumOverflowError, convert, convert_into
from flodl_py._reduce.dtypes import BF16, F32, NARROW_FLOATS, U8, Array, DType, largest
from flodl_py._reduce.ops import UFUNCS, Op
from flodl_py._reduce.wires import LOSSY, Wire

_SAFE_DIVISORS = (1e-15, 1e30)  # dividing what passed `is_modest` by these stays within f32


def is_modest(values: Array) -> bool:
    """The fastest screen there is. It also fails for finite values whose squares overflow."""
    return math.isfinite(values.dot(values))


def all_finite(values: Array) -> bool:
    return bool(np.isfinite(values).all())


def is_rounded(dtype: DType) -> bool:
    """By a lossy wire."""
    return dtype == F32 or dtype in NARROW_FLOATS


class Fold(Struct, frozen=True, array_like=True):
    op: Op
    wire: Wire = "f32"
    divisor: float = 1.0
    narrow_result: bool = False
    screens_ranks: bool = False  # for NaN and infinity, as each one is added

    @property
    def concatenates(self) -> bool:
        """A gather lays contributions end to end, and a broadcast is a gather of one."""
        return self.op not in UFUNCS

    def input_dtype(self, dtype: DType) -> DType:
        return U8 if self.concatenates else dtype

    def sum_dtype(self, dtype: DType) -> DType:
        dtype = self.input_dtype(dtype)
        return F32 if dtype in NARROW_FLOATS else dtype

    def part_codec(self, dtype: DType) -> Codec | None:
        """What rounds a host's part on its way, if anything does."""
        return LOSSY.get(self.wire) if is_rounded(self.input_dtype(dtype)) else None

    def result_codec(self, dtype: DType) -> Codec | None:
        """The same for the result. A narrow tensor's own type is as small as bf16, and closer."""
        if not self.narrow_result or (self.wire == "bf16" and dtype != F32):
            return None
        return self.part_codec(dtype)

    def add(self, values: Array, scale: float, total: Array, *, first: bool) -> bool:
        """Fold one rank's values into its host's `total`, unless an average must reject them.

        Call with numpy's floating-point warnings off.
        """
        values = convert(values, total.dtype)
        if first or self.concatenates:
            if scale == 1.0:
                total[:] = values
            else:
                np.multiply(values, total.dtype.type(scale), out=total)
        else:
            term = values if scale == 1.0 else values * total.dtype.type(scale)
            UFUNCS[self.op](total, term, out=total)
        # Screening the sum is cheaper than screening the values, because it is now in cache.
        return not self.screens_ranks or is_modest(total) or all_finite(values)

    @np.errstate(all="ignore")
    def finish(self, parts: Sequence[Array], dtype: DType, out: Array) -> None:
        """Fold the hosts' parts into `out`, which may be of another dtype."""
        total = self.combine(parts, self.sum_dtype(dtype))
        if self.op != "average":
            convert_into(total, out)
            return
        ordinary = _SAFE_DIVISORS[0] < self.divisor < _SAFE_DIVISORS[1] and is_modest(total)
        if ordinary and out.dtype == total.dtype:
            if math.frexp(self.divisor)[0] == 0.5:  # the same bits, in a third of the time
                np.multiply(total, 1 / self.divisor, out=out)
            else:
                np.divide(total, total.dtype.type(self.divisor), out=out)
        elif ordinary and out.dtype == BF16:
            convert_into(total / total.dtype.type(self.divisor), out)
        elif all_finite(total):
            # A mean lies between its terms, so only rounding can carry it past the type's range.
            mean = total / (
                total.dtype.type(self.divisor) if ordinary else np.float64(self.divisor)
            )
            limit = largest(out.dtype)
            convert_into(mean.clip(-limit, limit, out=mean), out)
        else:
            raise SumOverflowError

    def combine(self, parts: Iterable[Array], dtype: DType) -> Array:
        """Call with numpy's floating-point warnings off."""
        rest = iter(parts)
        first = total = convert(next(rest), dtype)
        if self.concatenates:
            return np.concatenate([first, *others]) if (others := list(rest)) else first
        for part in rest:
            total = UFUNCS[self.op](
                total, convert(part, dtype), out=None if total is first else total
            )
        return total
