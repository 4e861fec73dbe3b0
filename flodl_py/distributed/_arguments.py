"""Reads and checks the arguments of ProcessGroup's methods, before anything is queued."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor
from torch.distributed import ReduceOp as TorchOp

from flodl_py._reduce.ops import ReduceOp
from flodl_py.distributed._errors import mistake, unsupported

Reduction: TypeAlias = ReduceOp | Literal["avg"]

_REDUCTIONS: dict[str, Reduction] = {
    "SUM": "sum",
    "AVG": "avg",
    "PRODUCT": "prod",
    "MIN": "min",
    "MAX": "max",
    "BAND": "and",
    "BOR": "or",
    "BXOR": "xor",
}


@dataclass
class Options:
    op: Reduction = "sum"
    root: int = 0
    timeout_s: float | None = None
    blocking: bool = False


def read_options(*given: Any, **named: Any) -> Options:
    """Each method takes a struct of options, or else a bare root, op and timeout."""
    options = Options()
    for value in (*given, *named.values()):
        if isinstance(value, int):
            options.root = value
        elif isinstance(value, timedelta):
            options.timeout_s = _seconds(value)
        elif isinstance(value, TorchOp):
            options.op = _reduction(value)
        elif value is not None:
            options.timeout_s = _seconds(value.timeout)
            options.root = getattr(value, "rootRank", 0)
            options.blocking = not getattr(value, "asyncOp", True)
            if (op := getattr(value, "reduceOp", None)) is not None:
                options.op = _reduction(op)
    return options


def _seconds(timeout: timedelta) -> float | None:
    return timeout.total_seconds() if timeout > timedelta(0) else None  # torch's "unset" is -1 ms


def _reduction(op: Any) -> Reduction:
    name = getattr(op, "op", op).name
    if name not in _REDUCTIONS:
        raise unsupported(f"ReduceOp.{name}", f"It has {', '.join(_REDUCTIONS)}.")
    return _REDUCTIONS[name]


def only_tensor(name: str, tensors: Tensor | Sequence[Tensor]) -> Tensor:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise unsupported(f"{name} of {len(tensors)} tensors a rank", "Call it once for each.")
    return tensors[0]


def one_for_each_rank(name: str, tensors: Sequence[Any], size: int) -> list[Tensor]:
    """torch wraps such a list in another, which had one entry for each of a rank's devices."""
    if len(tensors) == 1 and not isinstance(tensors[0], Tensor):
        tensors = tensors[0]
    if len(tensors) != size:
        raise mistake(
            f"{name} needs a tensor for each of the {size} ranks, but got {len(tensors)}."
        )
    return list(tensors)


def check_rank(name: str, rank: int, size: int) -> None:
    if not 0 <= rank < size:
        raise mistake(f"{name} names rank {rank}, but the group has ranks 0 to {size - 1}.")


def check_dense(name: str, tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if tensor.layout is not torch.strided or tensor.is_nested:
            kind = "nested" if tensor.is_nested else tensor.layout
            raise unsupported(f"{name} of a {kind} tensor", "Make it dense first.")
        if tensor.is_meta:
            raise unsupported(f"{name} of a meta tensor", "It holds no data.")


def check_reducible(name: str, tensors: Sequence[Tensor], op: Reduction) -> None:
    for tensor in tensors:
        if op == "avg" and not (tensor.is_floating_point() or tensor.is_complex()):
            raise unsupported(f"{name} with ReduceOp.AVG on {tensor.dtype}", "Use SUM and divide.")


def check_one_dtype(name: str, tensors: Sequence[Tensor]) -> None:
    if len(dtypes := {str(tensor.dtype) for tensor in tensors}) > 1:
        raise mistake(f"{name} needs one dtype, but got {' and '.join(sorted(dtypes))}.")


def check_fits(name: str, target: Tensor, source: Tensor, *, out: int = 1, into: int = 1) -> None:
    """`out` targets must hold exactly what `into` sources do."""
    check_one_dtype(name, [source, target])
    if target.numel() * out != source.numel() * into:
        raise mistake(
            f"{name} of an input with {source.numel()} elements needs an output with "
            f"{source.numel() * into / out:.15g}, but it has {target.numel()}."
        )


def split_rows(name: str, tensor: Tensor, sizes: Sequence[int] | None, size: int) -> list[Tensor]:
    rows = len(tensor) if tensor.dim() else 0
    if not tensor.dim() or (not sizes and rows % size):
        raise mistake(
            f"{name} cannot split shape {tuple(tensor.shape)} evenly along axis 0 for {size} ranks."
        )
    sizes = list(sizes or [rows // size] * size)
    if len(sizes) != size or sum(sizes) != rows or min(sizes) < 0:
        raise mistake(
            f"{name} needs {size} split sizes that add up to {rows} rows, but got {sizes}."
        )
    return list(tensor.data.split_with_sizes(sizes))
