"""Packing without an accelerator. These run on the input's device, like any torch function."""

from torch import Tensor

from flodl_py.worker._arguments import Array, KernelCall
from flodl_py.worker._executor import Executor
from flodl_py.worker._packing import pack_call, quantize_call, unpack_call


def pack_ternary(trits: Array) -> Tensor:
    """Pack values of -1, 0 and 1 along the last axis: [..., K] to uint32 [..., ceil(K / 16)]."""
    return _run(pack_call(trits, out=None, device=None))[0]


def unpack_ternary(packed: Array, columns: int) -> Tensor:
    """The inverse of `pack_ternary`: int8 [..., columns]."""
    return _run(unpack_call(packed, columns))[0]


def quantize_ternary(weights: Array, group_size: int = 128) -> tuple[Tensor, Tensor]:
    """Approximate finite weights [..., K] by packed trits and f32 scales [..., ceil(K / group)].

    Each group keeps the signs of the entries above 0.7 times its mean magnitude, and its scale is
    the mean magnitude of those entries.
    """
    packed, scales = _run(quantize_call(weights, group_size, out=None, device=None))
    return packed, scales


def _run(call: KernelCall) -> tuple[Tensor, ...]:
    (source,) = call.reads.values()
    return Executor(source.device).run(call)
