"""The arithmetic of one attempt: a host folds its ranks, and an owner folds the hosts.

Both fold in the plan's order, in f32 or wider, and only the owner divides.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flodl_py.reduce.codecs import convert, convert_into
from flodl_py.reduce.dtypes import BF16, F32, NARROW_FLOATS, U8, Array, DType, largest
from flodl_py.reduce.ops import UFUNCS, Op, Wire

_SAFE_DIVISORS = (1e-15, 1e30)  # dividing what passed `_is_modest` by these stays within f32


class NotFiniteError(ArithmeticError):
    """An average met NaN or infinity in these inputs. With none named, the sum overflowed."""

    def __init__(self, positions: Sequence[int] = ()) -> None:
        self.positions = positions


def _is_modest(values: Array) -> bool:
    """The fastest screen there is. It also fails for finite values whose squares overflow."""
    return math.isfinite(values.dot(values))


def all_finite(values: Array) -> bool:
    return bool(np.isfinite(values).all())


@dataclass(frozen=True)
class Fold:
    op: Op
    wire: Wire = "f32"
    divisor: float = 1.0
    narrow_result: bool = False

    @property
    def concatenates(self) -> bool:
        """A gather lays contributions end to end, and a broadcast is a gather of one."""
        return self.op not in UFUNCS

    def input_dtype(self, dtype: DType) -> DType:
        return U8 if self.concatenates else dtype

    def sum_dtype(self, dtype: DType) -> DType:
        dtype = self.input_dtype(dtype)
        return F32 if dtype in NARROW_FLOATS else dtype

    def part_dtype(self, dtype: DType) -> DType:
        """What a host's part is sent as."""
        dtype = self.sum_dtype(dtype)
        return BF16 if self.wire == "bf16" and dtype == F32 else dtype

    def result_dtype(self, dtype: DType) -> DType:
        """What the result is sent as. A narrow tensor's own type is as small, and loses less."""
        dtype = self.input_dtype(dtype)
        return BF16 if self.narrow_result and dtype == F32 else dtype

    @np.errstate(all="ignore")
    def host_part(self, inputs: Sequence[Array], scales: Sequence[float], dtype: DType) -> Array:
        """The fold of a host's ranks, not yet divided. It may be one of the inputs."""
        total = self._combine(inputs, scales, self.sum_dtype(dtype))
        # One screen of the sum stands for one of every input.
        if self.op == "average" and not _is_modest(total) and not all_finite(total):
            raise NotFiniteError([i for i, values in enumerate(inputs) if not all_finite(values)])
        return total

    @np.errstate(all="ignore")
    def finish(self, parts: Sequence[Array], dtype: DType, out: Array) -> None:
        """Fold the hosts' parts into `out`, which has the result's dtype."""
        total = self._combine(parts, [1.0] * len(parts), self.sum_dtype(dtype))
        if self.op != "average":
            convert_into(total, out)
            return
        ordinary = _SAFE_DIVISORS[0] < self.divisor < _SAFE_DIVISORS[1] and _is_modest(total)
        if ordinary and out.dtype == total.dtype:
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
            raise NotFiniteError

    def _combine(self, inputs: Sequence[Array], scales: Sequence[float], dtype: DType) -> Array:
        if self.concatenates:
            return inputs[0] if len(inputs) == 1 else np.concatenate(inputs)
        ufunc = UFUNCS[self.op]
        total: Array | None = None
        total_is_ours = False  # inputs are never written to: a retry may need them
        for values, scale in zip(inputs, scales, strict=True):
            term = convert(values, dtype)
            if scale != 1.0:
                term = np.multiply(term, dtype.type(scale), out=None if term is values else term)
            if total is None:
                total, total_is_ours = term, term is not values
            else:
                total = ufunc(total, term, out=total if total_is_ours else None)
                total_is_ours = True
        assert total is not None
        return total
