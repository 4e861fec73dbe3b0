"""The collectives, and the element types that each is defined on."""

from typing import Literal, TypeAlias

import numpy as np

from flodl_py._reduce.dtypes import COMPLEX, FLOATS, INTEGERS, DType
from flodl_py._reduce.layout import Layout
from flodl_py.errors import ConfigError

ReduceOp: TypeAlias = Literal["sum", "min", "max", "prod", "and", "or", "xor"]
Op: TypeAlias = Literal[
    "average", "broadcast", "all_gather", "all_to_all", "barrier", "vote", "admit", ReduceOp
]


UFUNCS: dict[Op, np.ufunc] = {
    "average": np.add,
    "sum": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "prod": np.multiply,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}

_REAL = (FLOATS | INTEGERS, "real")
_BITS = (INTEGERS, "integer or boolean")
_DOMAINS: dict[Op, tuple[frozenset[DType], str]] = {
    "average": (FLOATS, "floating-point"),
    "min": _REAL,
    "max": _REAL,
    "and": _BITS,
    "or": _BITS,
    "xor": _BITS,
}
_ANYTHING = (FLOATS | INTEGERS | COMPLEX, "numeric")


def check_domain(op: Op, layout: Layout) -> None:
    allowed, kind = _DOMAINS.get(op, _ANYTHING)
    if not allowed.issuperset(layout.lanes):
        index, spec = next(item for item in enumerate(layout.specs) if item[1].dtype not in allowed)
        raise ConfigError(f"{op!r} needs {kind} tensors, but tensor {index} is {spec}.")


def check_slices(shape: tuple[int, ...], members: int) -> None:
    if not shape or shape[0] % members:
        raise ConfigError(
            f"reduce_scatter cuts axis 0 into {members} equal slices, one for each member, but the "
            f"tensor's shape is {list(shape)}. Pad it."
        )
