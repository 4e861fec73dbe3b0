"""The wires: how an average is rounded between hosts. Each has a name in `Wire`, and a codec.

Every codec is idempotent: what it has decoded, it encodes again without changing a bit.

An int8 or ternary payload is an f32 scale for each group, and then the codes.

Ternary is the worker's packed form of one row: a trit takes two bits, where 00 is 0, 01 is +1,
10 is -1 and 11 reads as 0. Sixteen fill a little-endian 32-bit word, lowest bits first.
"""

from typing import Literal, TypeAlias

import numpy as np

from flodl_py._reduce.codecs import Codec, Plain, SumOverflowError
from flodl_py._reduce.dtypes import BF16, F32, U8, Array, Bytes
from flodl_py._reduce.sparse import Sparse

Wire: TypeAlias = Literal["f32", "bf16", "int8", "ternary", "sparse"]

GROUP = 128
TRITS_PER_BYTE = 4
TRITS_PER_WORD = 16
# Keeps about the error-minimising share of both normally and uniformly distributed values.
KEEP_ABOVE_MEAN = 0.7

_PAIRS = np.arange(256)[:, None] >> np.arange(0, 8, 2)
_BYTE_TRITS = ((_PAIRS & 1) - (_PAIRS >> 1 & 1)).astype(F32)  # 256 x 4

_GATHER_PAIRS = np.uint32(1 << 24 | 1 << 18 | 1 << 12 | 1 << 6)  # into a word's top byte
_MEAN = np.full(GROUP, 1 / GROUP, F32)  # a product with this is quick, and its sum stays in range
_RANGE = np.finfo(F32)
_NEARLY = np.float32(1 - 2**-15)  # a mean of equal values is rounded by less
_LEVELS = np.float32(127)
_SMALLEST_STEP = 256 * _RANGE.smallest_subnormal  # a smaller one is too coarse to span its peak
_LARGEST_STEP = np.nextafter(_RANGE.max / _LEVELS, np.float32(0))


def _groups(count: int) -> int:
    return -(-count // GROUP)


def _rows(values: Array) -> Array:
    if spare := -len(values) % GROUP:
        values = np.concatenate([values, np.zeros(spare, values.dtype)])
    return values.reshape(-1, GROUP)


def _peaks(magnitudes: Array) -> Array:
    # Magnitudes sort as their bits do, NaN last, and integers reduce faster than floats.
    bits = magnitudes.view(np.int32).reshape(-1)  # and a third of the time of max(axis=1)
    peaks: Array = np.maximum.reduceat(bits, np.arange(0, len(bits), GROUP)).view(F32)
    if not np.isfinite(peaks).all():
        raise SumOverflowError
    return peaks


def _join(scales: Array, codes: Array) -> Bytes:
    return np.concatenate([scales.view(U8), codes.view(U8)])


def _split(payload: Bytes, count: int) -> tuple[Array, Bytes]:
    scale_bytes = _groups(count) * F32.itemsize
    return payload[:scale_bytes].view(F32), payload[scale_bytes:]


def _scaled(levels: Array, scales: Array, count: int) -> Array:
    rows = _rows(levels)
    rows *= scales[:, None]
    return rows.reshape(-1)[:count]


class Int8:
    """Each value goes to the nearest of 255 levels, which span its group's largest magnitude."""

    def nbytes(self, count: int) -> int:
        return _groups(count) * F32.itemsize + count

    def encode(self, values: Array) -> Bytes:
        rows = _rows(values)
        work = np.abs(rows)
        steps = (_peaks(work) / _LEVELS).clip(_SMALLEST_STEP, _LARGEST_STEP)
        np.rint(np.divide(rows, steps[:, None], out=work), out=work)
        return _join(steps, work.reshape(-1)[: len(values)].astype(np.int8))

    def decode(self, payload: Bytes, count: int) -> Array:
        steps, codes = _split(payload, count)
        return _scaled(codes.view(np.int8).astype(F32), steps, count)


class Ternary:
    """A group's larger values become plus or minus their mean magnitude, and the rest zero."""

    def nbytes(self, count: int) -> int:
        return (_groups(count) + -(-count // TRITS_PER_WORD)) * F32.itemsize

    def encode(self, values: Array) -> Bytes:
        rows = _rows(values)
        magnitudes = np.abs(rows)
        peaks = _peaks(magnitudes)
        bars = np.minimum(magnitudes @ _MEAN, peaks)
        bars *= KEEP_ABOVE_MEAN
        bars[-1] *= GROUP / (len(values) % GROUP or GROUP)  # the padding is no part of the mean
        kept = magnitudes >= np.maximum(bars, _RANGE.smallest_normal)[:, None]
        marks = kept.astype(F32)
        shares = np.maximum(marks @ _MEAN, _MEAN[0])
        scales = np.multiply(magnitudes, marks, out=marks) @ _MEAN / shares
        scales = np.where(scales >= peaks * _NEARLY, peaks, scales.clip(_RANGE.smallest_normal))
        pairs = kept.view(U8) + (kept & (rows < 0)).view(U8)
        codes = (pairs.reshape(-1).view("<u4") * _GATHER_PAIRS >> 24).astype(U8)
        return _join(scales, codes)[: self.nbytes(len(values))]

    def decode(self, payload: Bytes, count: int) -> Array:
        scales, codes = _split(payload, count)
        # Seen as one 16-byte element, a byte's four floats move in one step.
        trits = _BYTE_TRITS.view(np.complex128).reshape(-1).take(codes, mode="wrap")
        return _scaled(trits.view(F32), scales, count)


LOSSY: dict[Wire, Codec] = {
    "bf16": Plain(BF16),
    "int8": Int8(),
    "ternary": Ternary(),
    "sparse": Sparse(),
}
