"""Conversions between the type that is summed and the type that is sent."""

import numpy as np

from flodl_py.reduce.dtypes import BF16, F32, Array, DType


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
