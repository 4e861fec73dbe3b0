"""The element types that a round can carry."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Bytes: TypeAlias = NDArray[np.uint8]  # flat and contiguous
DType: TypeAlias = np.dtype[Any]

U8: DType = np.dtype(np.uint8)
F32: DType = np.dtype(np.float32)
BF16: DType = np.dtype(ml_dtypes.bfloat16)

NARROW_FLOATS: frozenset[DType] = frozenset(
    np.dtype(kind)
    for kind in (np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)
)
FLOATS: frozenset[DType] = NARROW_FLOATS | {F32, np.dtype(np.float64)}
COMPLEX: frozenset[DType] = frozenset(map(np.dtype, ("complex64", "complex128")))
INTEGERS: frozenset[DType] = frozenset(
    [np.dtype(bool), *(np.dtype(f"{sign}{size}") for sign in "iu" for size in (1, 2, 4, 8))]
)

BY_NAME: dict[str, DType] = {dtype.name: dtype for dtype in FLOATS | COMPLEX | INTEGERS}
NAMES: dict[DType, str] = {dtype: name for name, dtype in BY_NAME.items()}


def largest(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
